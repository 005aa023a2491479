"""Two workers agree on which plug-in protocols they share, so that neither sends a frame that the other cannot read.

    PROTOCOLS(all of ours) -->          <-- PROTOCOLS(those that we both have)

A worker that has plug-ins asks this on each link before its first operation. One that has none never asks, and pays
nothing. libucp is not asked, and so gets only the built-in protocols.
"""

import struct
import zlib
from collections.abc import Collection

import attrs

from pyucp.base.errors import ProtocolError, UcpError
from pyucp.proto.engine import Engine
from pyucp.proto.flush import LinkRequest
from pyucp.proto.lane import PeerKind
from pyucp.proto.link import Link
from pyucp.proto.plug_in_header import PROTOCOLS, PlugInHeader
from pyucp.proto.protocol import SomeProtocol
from pyucp.transports.base import Origin


class Agreement(LinkRequest):
    """Stands at the head of a link's queue until the peer has said which plug-ins it has."""

    __slots__ = ("_asked",)

    verb = "agreement on protocols"
    _internal = True

    def __init__(self, link: Link) -> None:
        super().__init__(link)
        self._asked = False

    def advance(self) -> bool:
        link = self.link
        if link.config is None:
            return False
        if link.config.plug_ins is not None or link.config.peer is not PeerKind.PYUCP:
            self._end()
        elif not self._asked and link.has_remote_id():
            self._asked = True
            _send(link, link.engine.selector.plug_ins, is_reply=False)
        return self.done

    def abort(self, error: UcpError) -> None:
        self._end()  # The user's own operations report the link's error.


def agree_on_protocols(link: Link) -> None:
    """Hold back what is posted on the link from now on, until it is known which protocols that may use."""
    if link.engine.selector.plug_ins and (link.config is None or link.config.plug_ins is None):
        link.enqueue(Agreement(link))


def handle_agreement(engine: Engine) -> None:
    def on_protocols(frame: memoryview, origin: Origin) -> None:
        link_id, is_reply = PROTOCOLS.parse(frame)
        listed = frame[PROTOCOLS.size :]
        if len(listed) % 4:
            raise ProtocolError(f"a PROTOCOLS frame lists {len(listed)} bytes, which is no whole number of codes")
        if (link := engine.links.find(link_id)) is None:
            return
        theirs = {code for (code,) in struct.iter_unpack("<I", listed)}
        shared = [protocol for protocol in engine.selector.plug_ins if _code(protocol) in theirs]
        if not is_reply:
            _send(link, shared, is_reply=True)
        if link.config is not None:
            link.configure(attrs.evolve(link.config, plug_ins=frozenset(protocol.name for protocol in shared)))
            link.on_room()

    engine.handle(PROTOCOLS, on_protocols)


def _send(link: Link, protocols: Collection[type[SomeProtocol]], *, is_reply: bool) -> None:
    codes = struct.pack(f"<{len(protocols)}I", *map(_code, protocols))
    link.send_control(PROTOCOLS.am_id, PROTOCOLS.pack(link.remote_id, is_reply) + codes)


def _code(protocol: type[SomeProtocol]) -> int:
    """Two versions of a protocol that differ in a header get different codes, and so are not used with each other."""
    headers = [header.code for header in protocol.headers if isinstance(header, PlugInHeader)]
    return zlib.crc32(repr((protocol.name, headers)).encode())
