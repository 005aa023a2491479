"""Time and memory of `pyucp decode` on a large capture: python -m benchmarks.decoding [MEGABYTES]

The captures are written here, in the shapes that tagged messages take on loopback. The time goes by the count of
messages, so the worst is small ones that TCP has joined. Linux only.
"""

import os
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from pyucp.tag.wire import EAGER_ONLY
from pyucp.transports.tcp.wire import MAGIC, frame

SHAPES = {"8 KiB each": (8184, 1), "8 B each": (8, 1), "8 B, 20 to a packet": (8, 20)}
ETHERNET = bytes(12) + b"\x08\x00"
LOOPBACK = bytes([127, 0, 0, 1]) * 2
TIMESTAMP_OPTION = b"\1\1\x08\x0a" + bytes(8)


def record(sequence: int, data: bytes, flags: int = 0x10) -> bytes:
    tcp = struct.pack("!HHIIBBH4x", 40000, 5000, sequence % 2**32, 0, 8 << 4, flags, 512) + TIMESTAMP_OPTION + data
    packet = ETHERNET + struct.pack("!BxH4xBB2x", 0x45, 20 + len(tcp), 64, 6) + LOOPBACK + tcp
    return struct.pack("<8xII", len(packet), len(packet)) + packet


def write_capture(path: Path, size: int, payload: int, joined: int) -> int:
    """Gives the count of its messages."""
    data = frame(EAGER_ONLY.am_id, EAGER_ONLY.pack(7) + bytes(payload)) * joined
    packets = size // len(record(0, data))
    with path.open("wb") as file:
        file.write(struct.pack("<IHH8xII", 0xA1B2C3D4, 2, 4, 1 << 18, 1) + record(0, b"", 0x02) + record(1, MAGIC))
        file.writelines(record(1 + len(MAGIC) + number * len(data), data) for number in range(packets))
    return packets * joined


def measure(path: Path, messages: int) -> tuple[float, float, float]:
    """Seconds, seconds of CPU, and peak MiB, to list every message as text."""
    listing = path.with_suffix(".txt")
    start = time.perf_counter()
    with listing.open("wb") as file:
        process = subprocess.Popen([sys.executable, "-m", "pyucp", "decode", path], stdout=file)
        _, status, usage = os.wait4(process.pid, 0)
    seconds, process.returncode = time.perf_counter() - start, os.waitstatus_to_exitcode(status)
    with listing.open("rb") as file:
        if process.returncode or sum(b"  EAGER_ONLY tag" in line for line in file) != messages:
            raise SystemExit("the capture was not decoded in full")
    return seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main(megabytes: float = 100) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for shape, (payload, joined) in SHAPES.items():
            messages = write_capture(path := Path(folder, "capture.pcap"), int(megabytes * 1e6), payload, joined)
            seconds, cpu, peak = measure(path, messages)
            figures = f"{seconds:5.1f} s ({cpu:.1f} of CPU) {peak:4.0f} MiB"
            print(f"{megabytes:g} MB, {messages:>8} messages of {shape:<20} {figures}")


if __name__ == "__main__":
    main(*map(float, sys.argv[1:2]))
