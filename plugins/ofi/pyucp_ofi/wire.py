"""Defines addresses and headers. libucp has no such transport, so the format is this plug-in's own."""

import enum
import hmac
import struct
from typing import Final, NamedTuple, Self

from pyucp import ProtocolError

VERSION: Final = 1
TOKEN_SIZE: Final = 16

HEADER: Final = struct.Struct(f"<{TOKEN_SIZE}sQQIBB")
"""A header has a token, a sequence number, the count of the peer's messages handled, a channel, a kind and an AM id."""

WINDOW: Final = 32
"""Frames are refused while the peer has yet to confirm this many messages."""

_ADDRESS: Final = struct.Struct("<B8s8s4s4s")


class Kind(enum.IntEnum):
    """The kinds of message in a session."""

    HELLO = 0  # This is each side's first message, and carries its address.
    FRAME = 1
    ASK = 2  # The sender wants an ACK at once.
    ACK = 3  # This carries nothing but the header's count.
    CLOSE = 4  # The sender has closed that channel.
    DROP = 5  # The sender takes no more from that channel, and says why.
    BYE = 6  # The sender's interface is closing.
    ABORT = 7  # The sender has given the session up.


class Address(NamedTuple):
    """An interface address: libfabric's name for the endpoint, and what is needed to judge whether it is reachable."""

    place: bytes  # This identifies the machine and the network namespace.
    identity: bytes  # This is random, since a port or a pid may be used again.
    protocol: bytes  # This is a digest of the provider and its protocol.
    key_check: bytes
    name: bytes  # This comes from `fi_getname`.

    def pack(self) -> bytes:
        return _ADDRESS.pack(VERSION, *self[:-1]) + self.name

    @classmethod
    def parse(cls, packed: bytes) -> Self:
        if len(packed) <= _ADDRESS.size:
            raise ProtocolError("its address is cut short")
        version, place, identity, protocol, check = _ADDRESS.unpack_from(packed)
        if version != VERSION:
            raise ProtocolError(f"its address is of version {version}, and this side knows {VERSION}")
        return cls(place, identity, protocol, check, packed[_ADDRESS.size :])


def key_check(key: bytes, identity: bytes) -> bytes:
    """Digest the key for an address, so that a peer with another key is refused with a reason and not ignored."""
    return hmac.digest(key, b"check" + identity, "sha256")[:4]


def token(key: bytes, sender: bytes, receiver: bytes) -> bytes:
    """Make the token that says whom a message is from, given both packed addresses. That takes the key."""
    return hmac.digest(key, b"token" + bytes([len(sender)]) + sender + receiver, "sha256")[:TOKEN_SIZE]
