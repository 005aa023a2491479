"""Addresses and headers. libucp has no such transport, so the format is this plug-in's own."""

import enum
import hmac
import struct
from typing import Final, NamedTuple, Self

from pyucp import ProtocolError

VERSION: Final = 1
TOKEN_SIZE: Final = 16

HEADER: Final = struct.Struct(f"<{TOKEN_SIZE}sQQIBB")
"""Token, number of this message, count of the other side's that have been handled, channel, kind, AM id."""

WINDOW: Final = 32
"""How many messages may be unhandled before frames are refused."""

_ADDRESS: Final = struct.Struct("<B8s8s4s4s")


class Kind(enum.IntEnum):
    HELLO = 0  # each side's first message, with its address
    FRAME = 1
    ASK = 2  # for an ACK, now
    ACK = 3  # nothing but the header's count
    CLOSE = 4  # the sender has closed that channel
    DROP = 5  # the sender takes no more from that channel, and says why
    BYE = 6  # the sender's interface is closing
    ABORT = 7  # the sender has given the session up


class Address(NamedTuple):
    place: bytes  # the machine and network namespace
    identity: bytes  # random, since a port or a pid comes round again
    dialect: bytes  # a digest of the provider and its protocol
    key_check: bytes
    name: bytes  # libfabric's

    def pack(self) -> bytes:
        return _ADDRESS.pack(VERSION, *self[:-1]) + self.name

    @classmethod
    def parse(cls, packed: bytes) -> Self:
        if len(packed) <= _ADDRESS.size:
            raise ProtocolError("its address is cut short")
        version, place, identity, dialect, check = _ADDRESS.unpack_from(packed)
        if version != VERSION:
            raise ProtocolError(f"its address is of version {version}, and this side knows {VERSION}")
        return cls(place, identity, dialect, check, packed[_ADDRESS.size :])


def key_check(key: bytes, identity: bytes) -> bytes:
    """So that a peer with another key is refused with a reason, where its messages would only be ignored."""
    return hmac.digest(key, b"check" + identity, "sha256")[:4]


def token(key: bytes, sender: bytes, receiver: bytes) -> bytes:
    """Says whom a message is from, given the two packed addresses. It cannot be made without the key."""
    return hmac.digest(key, b"token" + bytes([len(sender)]) + sender + receiver, "sha256")[:TOKEN_SIZE]
