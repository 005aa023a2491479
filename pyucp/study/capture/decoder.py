"""Follows every TCP connection of a capture, and yields its UCX messages in the order of their last bytes."""

import io
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Final

import attrs

from pyucp.proto.plug_in_header import headers_by_code
from pyucp.proto.protocol import SomeProtocol
from pyucp.study.capture.files import PacketFile
from pyucp.study.capture.framing import Connection, Framer, Kind
from pyucp.study.capture.messages import Message, Side
from pyucp.study.capture.segments import ACK, FIN, LINK_TYPES, PKTAP, RST, SYN, inside_pktap, tcp_segment
from pyucp.study.capture.streams import Stream
from pyucp.transports.tcp.wire import SocketAddress

# At most this many bytes, over all connections, wait behind gaps for a retransmission. That is more than a usual TCP
# window, so beyond it the missing packet is taken to have been dropped by the capture.
_MOST_HELD: Final = 32 << 20
_MOST_NOTES: Final = 50


@attrs.define
class Summary:
    """The totals of a capture, and warnings about what could not be decoded."""

    packets: int = 0
    connections: int = 0  # This counts only UCX's connections.
    other_connections: int = 0
    messages: Counter[str] = attrs.Factory(Counter)
    bytes: int = 0  # This and the next two count only the bytes of UCX's connections.
    unknown_bytes: int = 0
    missing_bytes: int = 0
    notes: list[str] = attrs.Factory(list)


class Decoder:
    """An iterable of the messages in a capture. It can be iterated once, after which `summary` is complete.

    It keeps state for each connection, but no message once that has been yielded.

    A plug-in's frame carries only a code, so it is shown as PLUG_IN unless its protocol is among `protocols`.
    """

    def __init__(self, file: io.BufferedReader, protocols: Iterable[type[SomeProtocol]] = ()) -> None:
        self._plug_in_headers = headers_by_code(protocols)
        self.summary = Summary()
        self.start: float | None = None  # This is the Unix time of the first packet.
        self._packets = PacketFile(file, self.summary.notes.append)
        self._ready: list[Message] = []
        # Framers and streams are indexed by a segment's addresses and ports, so each direction has its own.
        self._framers: dict[bytes, Framer] = {}
        self._streams: dict[bytes, Stream] = {}
        self._opened = self._held = self._unidentified = self._notes_left_out = 0
        self._unknown_link_types: Counter[int] = Counter()

    def __iter__(self) -> Iterator[Message]:
        for time, link_type, packet in self._packets:
            if self.start is None:
                self.start = time
            if link_type in PKTAP and (inner := inside_pktap(packet)) is not None:
                link_type, packet = inner
            if link_type not in LINK_TYPES:
                self._unknown_link_types[link_type] += 1
            elif (segment := tcp_segment(link_type, packet)) is not None:
                self._add(time, *segment)
                if self._ready:
                    yield from self._drain()
        while self._framers:
            self._close(next(iter(self._framers)))
            yield from self._drain()
        self._sum_up()

    def _drain(self) -> list[Message]:
        """Take the messages that have become whole, and count them in the summary."""
        ready, summary = self._ready.copy(), self.summary
        self._ready.clear()
        counts = summary.messages
        for message in ready:
            counts[message.name] += 1
            if message.unknown:
                summary.unknown_bytes += message.unknown
        return ready

    def _add(self, time: float, ends: bytes, sequence: int, flags: int, data: bytes, length: int) -> None:
        """Pass a segment to the stream of its direction, and open a connection if it is the first."""
        if flags & RST or not (length or flags & (SYN | FIN)):
            return
        stream = self._streams.get(ends)
        if flags & SYN:
            sequence = (sequence + 1) & 0xFFFFFFFF
            # A SYN with another sequence number starts a new connection on the same ports.
            if stream is not None and stream.first_sequence != sequence:
                self._close(ends)
                stream = None
        if stream is None:
            if ends not in self._framers:
                self._open(_reversed(ends) if flags & SYN and flags & ACK else ends, bool(flags & SYN))
            stream = self._streams[ends] = Stream(self._framers[ends], sequence)
        held = stream.held_bytes
        stream.add(time, sequence, data, length, bool(flags & FIN))
        self._held += stream.held_bytes - held
        while self._held > _MOST_HELD:
            self._give_up_hole(max(self._streams.values(), key=lambda each: each.held_bytes))

    def _give_up_hole(self, stream: Stream) -> None:
        held = stream.held_bytes
        stream.give_up_hole()
        self._held += stream.held_bytes - held

    def _open(self, ends: bytes, seen_from_start: bool) -> None:
        """Make the framers for both directions of a connection. `ends` is the direction from the side that dialled."""
        self._opened += 1
        connection = Connection(self._opened, self._ready.append, self._note, seen_from_start, self._plug_in_headers)
        dialler, acceptor = _source(ends), _source(_reversed(ends))
        first, second = Side(str(dialler), str(dialler)), Side(str(acceptor), str(acceptor))
        self._framers[_reversed(ends)] = Framer(connection, acceptor.ip, second, first, dialler=False)
        self._framers[ends] = Framer(connection, dialler.ip, first, second, dialler=True)

    def _close(self, ends: bytes) -> None:
        """Decode what a connection still holds behind gaps, and add its totals to the summary."""
        framers = []
        for direction in dict.fromkeys((ends, _reversed(ends))):
            stream = self._streams.pop(direction, None)
            while stream is not None and stream.held_bytes:
                self._give_up_hole(stream)
            framers.append(self._framers.pop(direction))
        summary, connection = self.summary, framers[0].connection
        for framer in framers:
            framer.finish()
        if connection.kind in (Kind.LANE, Kind.SESSION):
            summary.connections += 1
            summary.bytes += sum(framer.total for framer in framers)
            summary.unknown_bytes += sum(framer.unknown for framer in framers)
            summary.missing_bytes += sum(framer.missing for framer in framers)
        else:
            summary.other_connections += 1
            start_missing = not connection.seen_from_start or any(framer.missing for framer in framers)
            self._unidentified += (
                connection.kind is Kind.UNDECIDED and start_missing and any(each.total for each in framers)
            )

    def _note(self, words: str) -> None:
        if len(self.summary.notes) < _MOST_NOTES:
            self.summary.notes.append(words)
        else:
            self._notes_left_out += 1

    def _sum_up(self) -> None:
        self.summary.packets, notes = self._packets.count, self.summary.notes
        if self._notes_left_out:
            notes.append(f"{self._notes_left_out} more warnings are left out")
        for link_type, count in self._unknown_link_types.items():
            notes.append(f"{count} packets have link type {link_type}, which is not Ethernet, Linux cooked or raw IP")
        if self._unidentified:
            notes.append(
                f"{self._unidentified} of the connections start mid-stream, and no frame was found in them;"
                " start the capture before the programs"
            )


def _reversed(ends: bytes) -> bytes:
    """Return the addresses and ports of the opposite direction."""
    size = (len(ends) - 4) // 2
    return ends[size:-4] + ends[:size] + ends[-2:] + ends[-4:-2]


def _source(ends: bytes) -> SocketAddress:
    return SocketAddress(ends[: (len(ends) - 4) // 2], int.from_bytes(ends[-4:-2], "big"))
