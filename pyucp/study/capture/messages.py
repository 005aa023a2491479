"""Decodes one frame into a name and fields, by the stack's own layouts. The user's data is counted, and never shown."""

import struct
from collections.abc import Callable, Mapping
from typing import Any, Final

import attrs

from pyucp.base.errors import ProtocolError
from pyucp.base.header import Header
from pyucp.proto.am_id import AmId
from pyucp.proto.plug_in_header import PlugInHeader
from pyucp.rma.wire import AtomicOp
from pyucp.study.capture.addresses import address_facts, key_facts, parse_address
from pyucp.study.headers import FOOTERS, HEADERS, decode_header, frame_name, header_for
from pyucp.transports.tcp import wire as tcp

_TCP_HEADERS: Final = {each.am_id: each for each in (tcp.CONNECTION_EVENT, tcp.PUT_REQUEST, tcp.PUT_ACK, tcp.KEEPALIVE)}
_EVENTS: Final[dict[int, str]] = {
    tcp.Event.REQUEST: "CONN_REQ",
    tcp.Event.ACK: "CONN_ACK",
    tcp.Event.ACK_AND_REQUEST: "CONN_ACK_AND_REQ",
    tcp.Event.FIN: "CONN_FIN",
}
# Nothing follows the header in these frames.
_HEADER_ONLY: Final = {
    AmId.EAGER_SYNC_ACK,
    AmId.RNDV_ATS,
    AmId.RNDV_ATP,
    AmId.GET_REQ,
    AmId.CMPL,
    AmId.CREDIT_REQUEST,
    AmId.CREDIT_GRANT,
}
_HEADER_ONLY_TCP: Final = {tcp.PUT_REQUEST.am_id, tcp.PUT_ACK.am_id}

LAST_ID: Final = tcp.KEEPALIVE.am_id


@attrs.define(eq=False)
class Side:
    """One end of a connection. A lane's ends go by their workers' listening addresses, once those are known."""

    name: str
    # This differs from `name` only on the connection manager's socket, which keeps its own address as its name.
    worker: str


@attrs.define
class Message:
    """One decoded frame, or one step of the connection manager or of the key challenge."""

    time: float
    source: Side
    target: Side
    connection: int
    name: str
    am_id: int | None = None  # This is None for a message that is not a lane's frame.
    length: int = 0  # This is the size of the body, with any raw bytes that follow a PUT_REQ.
    fields: dict[str, Any] = attrs.Factory(dict)
    header: bytes = b""
    unknown: int = 0  # This counts the bytes that could not be decoded.


def _layout(am_id: int, length: int) -> Header | None:
    header = _TCP_HEADERS.get(am_id)
    return header if header is not None and length >= header.size else header_for(am_id, length)


def is_plausible(am_id: int, length: int) -> bool:
    """Say whether a frame could have that id and length."""
    header = _layout(am_id, length)
    return header is not None and (length == header.size or am_id not in _HEADER_ONLY | _HEADER_ONLY_TCP)


def read_frame(message: Message, am_id: int, body: bytes) -> None:
    """Fill in `message` from a frame's body. `body` is shorter than `message.length` if the capture lacks the rest."""
    plain = _PLAIN.get(am_id)
    # Most frames of a large capture are only a header and data, so they take this short way.
    if plain is not None and len(body) >= (size := plain.size):
        message.name, message.header = plain.name, body[:size]
        message.fields = dict(zip(plain.fields, plain.unpack_from(body)), data=message.length - size)  # noqa: B905
        return
    header = _layout(am_id, len(body))
    if header is None:
        known = _TCP_HEADERS.get(am_id) or HEADERS.get(am_id)
        message.name = frame_name(am_id) if known is None else known.name
        _give_up(message, len(body), "its id is unknown" if known is None else "its header is not all there")
        return
    size = header.size
    message.name, message.header = header.name, body[:size]
    message.fields = header.decode(body) if am_id in _TCP_HEADERS else decode_header(am_id, body)
    if len(body) == message.length:
        try:
            _READ_REST[am_id](message, body[size:])
        except ProtocolError as error:
            _give_up(message, len(body) - size, str(error))


def read_plug_in(message: Message, body: bytes, headers: Mapping[int, PlugInHeader]) -> None:
    """Go on with a PLUG_IN frame that `read_frame` has read, if its code is that of one of `headers`."""
    header = headers.get(message.fields.get("code", -1))
    if header is not None and len(body) >= header.size:
        message.name, message.header = header.name, body[: header.size]
        # The trace of a capture must be able to hold each value, so bytes are given in hex.
        fields = {name: value.hex() if type(value) is bytes else value for name, value in header.decode(body).items()}
        message.fields = fields | {"data": message.length - header.size}


def _give_up(message: Message, count: int, problem: str) -> None:
    """Record that `count` bytes of a message could not be decoded, and why."""
    message.unknown = count
    message.fields |= {"unknown_bytes": count, "problem": problem}


def _nothing(message: Message, rest: bytes) -> None:
    if rest:
        raise ProtocolError("nothing should follow its header")


def _connection_event(message: Message, rest: bytes) -> None:
    """Decode a frame of tcp's connection handshake. A request gives the address by which its sender is then named."""
    event = message.fields["event"]
    if event not in _EVENTS:
        raise ProtocolError("its event is unknown")
    message.name, message.fields = _EVENTS[event], {}
    if event != tcp.Event.REQUEST:
        _nothing(message, rest)
        return
    body = message.header + rest
    _, flags, number = tcp.CONNECTION_REQUEST.parse(body)
    listens_on = str(tcp.SocketAddress.parse(body[tcp.CONNECTION_REQUEST.size :]))
    message.fields = {"key" if flags & tcp.PAIRED else "conn_sn": number, "listens_on": listens_on}
    message.source.name = message.source.worker = listens_on


def _keepalive(message: Message, rest: bytes) -> None:
    if rest == tcp.GOODBYE:
        message.fields["goodbye"] = True
    else:
        _nothing(message, rest)


def _wireup(message: Message, rest: bytes) -> None:
    message.fields["worker_address"] = address_facts(parse_address(rest, in_wireup=True))


def _key(message: Message, rest: bytes) -> None:
    """Decode the remote key after an RTS or RTR. In an active message's RTS, the user's header follows the key."""
    key_length = len(rest) - message.fields.get("header_length", 0)
    if key_length < 0:
        raise ProtocolError("its user header is longer than the frame")
    if key_length:
        message.fields["rkey"] = key_facts(rest[:key_length])


def _active_message(message: Message, rest: bytes) -> None:
    """Decode an active message's footer, and count its data apart from the user's header."""
    footer = FOOTERS.get(message.am_id or 0)
    data = len(rest) - message.fields.get("header_length", 0) - (footer.size if footer else 0)
    if data < 0:
        raise ProtocolError("its user header and footer are longer than the frame")
    message.fields |= (footer.decode(rest[-footer.size :]) if footer else {}) | {"data": data}


def _protocols(message: Message, rest: bytes) -> None:
    if len(rest) % 4:
        raise ProtocolError("it lists no whole number of codes")
    message.fields["codes"] = ",".join(f"{code:#x}" for (code,) in struct.iter_unpack("<I", rest)) or "none"


def _atomic(message: Message, rest: bytes) -> None:
    operands = 2 if message.fields["opcode"] == AtomicOp.CSWAP.name else 1
    if len(rest) != operands * message.fields["size"]:
        raise ProtocolError("its operands do not have the size that it states")
    message.fields["data"] = len(rest)


# Each function decodes what follows the header of one kind of frame, and raises `ProtocolError` if it cannot.
_READ_REST: Final[dict[int, Callable[[Message, bytes], None]]] = {
    **dict.fromkeys(_HEADER_ONLY | _HEADER_ONLY_TCP, _nothing),
    **dict.fromkeys((AmId.AM_SINGLE, *FOOTERS), _active_message),
    AmId.WIREUP: _wireup,
    AmId.RNDV_RTS: _key,
    AmId.RNDV_RTR: _key,
    AmId.ATOMIC_REQ: _atomic,
    AmId.PROTOCOLS: _protocols,
    tcp.CONNECTION_EVENT.am_id: _connection_event,
    tcp.KEEPALIVE.am_id: _keepalive,
}
# Every other frame is a header of plain numbers, followed by the user's data.
_PLAIN: Final = {am_id: header for am_id, header in HEADERS.items() if am_id not in _READ_REST}
