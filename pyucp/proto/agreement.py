"""Two workers agree on which plug-in protocols they share, so that neither sends a frame that the other cannot read.

    PROTOCOLS(all of ours) -->          <-- PROTOCOLS(those that we both have)

A worker that has plug-ins asks this on each link before its first operation. One that has none never asks, and only
answers. libucp is not asked, and so gets only the built-in protocols.

The outcome becomes part of the link's configuration, so selection offers a plug-in only on a link that has agreed on
it. What is posted meanwhile waits in the link's queue, and selects its protocol when its turn comes.
"""

import struct
import zlib
from collections.abc import Collection

import attrs

from pyucp.base.errors import ProtocolError, UcpError
from pyucp.proto.engine import Engine
from pyucp.proto.flush import LinkRequest
from pyucp.proto.lane import PeerKind
from pyucp.proto.link import Link, LinkPart
from pyucp.proto.plug_in_header import PROTOCOLS, own_headers
from pyucp.proto.protocol import SomeProtocol
from pyucp.transports.base import Origin


class _Question(LinkRequest):
    """Asks the peer which plug-ins it has, and stands at the head of the link's queue until the answer has come."""

    __slots__ = ("_asked",)

    verb = "agreement on protocols"
    _internal = True

    def __init__(self, link: Link) -> None:
        super().__init__(link)
        self._asked = False

    def advance(self) -> bool:
        link = self.link
        if not self.done and link.config is not None:
            if not is_agreeing(link):
                self._end()
            elif not self._asked and link.has_remote_id():
                self._asked = True
                _send(link, link.engine.selector.plug_ins, is_reply=False)
        return self.done

    def abort(self, error: UcpError) -> None:
        self._end()  # The user's own operations report the link's error.


class _Agreement(LinkPart):
    """A link's question, kept so that the link can say why it is blocked, and so that a close can withdraw it."""

    __slots__ = ("_question",)

    def __init__(self, link: Link) -> None:
        super().__init__(link)
        self._question: _Question | None = None  # The question is unanswered unless this is None or done.

    def start(self) -> None:
        if self._question is None or self._question.done:
            self._question = _Question(self.link)
            self.link.enqueue(self._question)

    def on_endpoint_closed(self, error: UcpError) -> None:
        """Withdraw the question if nothing has been sent, since an unused endpoint closes without the peer's help."""
        if self._question is not None and not self._question.done and not self.link.sends.unconfirmed:
            self._question.abort(error)
            # The link would drop it only once wireup's own frames have left, and those may need the peer too.
            self.link.withdraw(self._question)

    def why_blocked(self) -> str | None:
        if self._question is None or self._question.done or not self.link.am.connected:
            return None
        return "waiting for the peer to say which plug-in protocols it has, which it does only while it makes progress"


def agree_on_protocols(link: Link) -> None:
    """Hold back what is posted on the link from now on, until it is known which protocols that may use."""
    if is_agreeing(link):
        link.part(_Agreement).start()


def is_agreeing(link: Link) -> bool:
    """Say whether the worker has plug-ins, and does not know yet which of them it may use on this link."""
    config = link.config
    unknown = config is None or (config.peer is PeerKind.PYUCP and config.plug_ins is None)
    return unknown and bool(link.engine.selector.plug_ins)


def handle_agreement(engine: Engine) -> None:
    """Install the handler of PROTOCOLS. A question tells us as much as a reply does, so both end the waiting."""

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
        # A link that has no lanes yet asks for itself once it has them.
        if link.config is not None and engine.selector.plug_ins:
            link.configure(attrs.evolve(link.config, plug_ins=frozenset(protocol.name for protocol in shared)))
            link.on_room()

    engine.handle(PROTOCOLS, on_protocols)


def _send(link: Link, protocols: Collection[type[SomeProtocol]], *, is_reply: bool) -> None:
    codes = struct.pack(f"<{len(protocols)}I", *map(_code, protocols))
    link.send_control(PROTOCOLS.am_id, PROTOCOLS.pack(link.remote_id, is_reply) + codes)


def _code(protocol: type[SomeProtocol]) -> int:
    """Give the checksum that stands for a protocol in PROTOCOLS.

    It covers the name and the headers, so two versions that differ in a header are not used with each other.
    """
    codes = sorted(header.code for header in own_headers(protocol))
    return zlib.crc32(protocol.name.encode() + struct.pack(f"<{len(codes)}I", *codes))
