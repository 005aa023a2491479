"""Reads the packets of a pcap or pcapng file, which may be gzipped. It never seeks, so the file may be a pipe."""

import gzip
import io
import struct
import zlib
from collections.abc import Callable, Iterator
from typing import Final

from pyucp.base.errors import InvalidParam

Packet = tuple[float, int, bytes]
"""Unix time, link type, and the bytes that were kept."""

# A pcap file's magic number gives its byte order, and whether its times count microseconds or nanoseconds.
_PCAP_KINDS: Final = {
    struct.pack(f"{order}I", magic): (order, tick)
    for order in "<>"
    for magic, tick in ((0xA1B2C3D4, 1e-6), (0xA1B23C4D, 1e-9))
}
# A pcapng file starts with a section block, whose type reads the same in both byte orders.
_SECTION: Final = b"\x0a\x0d\x0d\x0a"
_BYTE_ORDERS: Final = {struct.pack(f"{order}I", 0x1A2B3C4D): order for order in "<>"}
# These are pcapng's block types, and then the codes of two options of an interface block.
_INTERFACE, _OLD_PACKET, _SIMPLE_PACKET, _PACKET = 1, 2, 3, 6
_RESOLUTION, _TIME_OFFSET = 9, 14
_GZIP: Final = b"\x1f\x8b"
_LARGEST_RECORD: Final = 1 << 24


class _Unreadable(Exception):
    """The file is damaged, so that nothing from this point on can be read."""


class PacketFile:
    """An iterable of the packets in a file. If the file is cut off or damaged, it calls `note` and stops."""

    def __init__(self, file: io.BufferedReader, note: Callable[[str], object]) -> None:
        self._read = gzip.GzipFile(fileobj=file).read if file.peek(2).startswith(_GZIP) else file.read
        self._note = note
        self._offset = 0  # This is where the record being read starts.
        self.count = 0

    def __iter__(self) -> Iterator[Packet]:
        try:
            magic = self._read(4)
            if magic != _SECTION and magic not in _PCAP_KINDS:
                reason = f"it starts with {magic!r}" if magic else "it is empty"
                raise InvalidParam(f"this is not a pcap or pcapng file: {reason}")
            yield from self._pcapng() if magic == _SECTION else self._pcap(*_PCAP_KINDS[magic])
        except (_Unreadable, EOFError, OSError, zlib.error, struct.error) as error:
            problem = "is cut off" if isinstance(error, EOFError) else f"is damaged ({error})"
            self._note(f"the capture {problem} after packet {self.count}, which ends at byte {self._offset}")

    def _take(self, size: int) -> bytes:
        """Read exactly `size` bytes. The size comes from the file, so an absurd one is refused."""
        if not 0 <= size <= _LARGEST_RECORD:
            raise _Unreadable(f"a record claims {size} bytes")
        data = self._read(size)
        if len(data) < size:
            raise EOFError
        return data

    def _pcap(self, order: str, tick: float) -> Iterator[Packet]:
        """Yield the packets of a pcap file whose magic number has been read. `tick` is its unit of time in seconds."""
        link_type = struct.unpack(f"{order}16xI", self._take(20))[0] & 0xFFFF
        record = struct.Struct(f"{order}III4x")
        self._offset = 24
        while head := self._read(16):
            if len(head) < 16:
                raise EOFError
            seconds, ticks, size = record.unpack(head)
            data = self._take(size)
            self.count += 1
            self._offset += 16 + size
            yield seconds + ticks * tick, link_type, data

    def _pcapng(self) -> Iterator[Packet]:
        """Yield the packets of a pcapng file whose first four bytes have been read. Unknown blocks are skipped."""
        order, time = "<", 0.0
        interfaces: list[tuple[int, float, int]] = []
        head = _SECTION + self._take(8)
        while head:
            if len(head) < 12:
                raise EOFError
            if head.startswith(_SECTION):
                if head[8:] not in _BYTE_ORDERS:
                    raise _Unreadable("a section has no byte order")
                order, interfaces = _BYTE_ORDERS[head[8:]], []
            kind, size = struct.unpack_from(f"{order}II", head)
            body = head[8:] + self._take(size - 12)
            if body[-4:] != head[4:8]:
                raise _Unreadable("a block's two lengths differ")
            if kind == _INTERFACE:
                interfaces.append(_interface(body[:-4], order))
            elif kind in (_PACKET, _OLD_PACKET, _SIMPLE_PACKET):
                number, ticks, data = _packet(kind, body, order)
                if number >= len(interfaces):
                    raise _Unreadable(f"a packet names interface {number}, which is not described")
                link_type, tick, start = interfaces[number]
                time = time if ticks is None else start + ticks * tick
                self.count += 1
                yield time, link_type, data
            self._offset += size
            head = self._read(12)


def _packet(kind: int, body: bytes, order: str) -> tuple[int, int | None, bytes]:
    """Return a packet block's interface number, its time in that interface's ticks if it has one, and its bytes."""
    if kind == _SIMPLE_PACKET:
        return 0, None, body[4:-4][: struct.unpack_from(f"{order}I", body)[0]]
    number, high, low, size = struct.unpack_from(order + ("IIII" if kind == _PACKET else "H2xIII"), body)
    return number, high << 32 | low, body[20 : 20 + size]


def _interface(body: bytes, order: str) -> tuple[int, float, int]:
    """Return an interface block's link type, the seconds in one tick, and the offset in seconds of its clock."""
    tick, start, offset = 1e-6, 0, 8
    while offset < len(body):
        code, size = struct.unpack_from(f"{order}HH", body, offset)
        if code == _RESOLUTION:
            (power,) = struct.unpack_from("B", body, offset + 4)
            tick = 2.0 ** -(power & 0x7F) if power & 0x80 else 10.0**-power
        elif code == _TIME_OFFSET:
            (start,) = struct.unpack_from(f"{order}q", body, offset + 4)
        offset += 4 + size + -size % 4
    return struct.unpack_from(f"{order}H", body)[0], tick, start
