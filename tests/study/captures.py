"""Writes packet captures, so that a test chooses how the bytes of a connection are cut up and wrapped."""

import json
import struct

from click.testing import CliRunner

from pyucp.cli import main

FIN, SYN, ACK = 0x01, 0x02, 0x10


def decode(*words, status=0):
    result = CliRunner().invoke(main, ["decode", *map(str, words)], catch_exceptions=False)
    assert status in (None, result.exit_code), result.output
    return result


def decoded(path):
    """The messages, and the summary."""
    *messages, last = map(json.loads, decode(path, "--json").stdout.splitlines())
    return messages, last["summary"]


class Wire:
    """One connection, which gives IP packets. Side 0 dials. The sequence numbers soon wrap."""

    def __init__(self, version=4, ports=(40000, 5000), start=2**32 - 100):
        self.version, self.ports = version, ports
        self.next = [start, start + 50]

    def open(self):
        return [self.packet(0, b"", SYN), self.packet(1, b"", SYN | ACK)]

    def packet(self, side, data, flags=ACK, again=0):
        """`again` is how many of its first bytes have been sent before."""
        sequence = self.next[side] - again
        self.next[side] = sequence + len(data) + bool(flags & (SYN | FIN))
        ports = self.ports[side], self.ports[1 - side]
        tcp = struct.pack("!HHIIBBH4x4s", *ports, sequence % 2**32, 0, 6 << 4, flags, 999, b"\1" * 4) + data
        if self.version == 4:
            hosts = bytes([192, 0, 2, 1 + side, 192, 0, 2, 2 - side])
            return struct.pack("!BxHHHBB2x", 0x45, 20 + len(tcp), 0, 0x4000, 64, 6) + hosts + tcp
        hosts = b"".join(b"\x20\x01\x0d\xb8" + bytes(11) + bytes([last]) for last in (1 + side, 2 - side))
        return struct.pack("!B3xHBB", 0x60, 8 + len(tcp), 0, 64) + hosts + b"\6" + bytes(7) + tcp


def wrapped(packet, link):
    ether_type = b"\x08\x00" if packet[0] >> 4 == 4 else b"\x86\xdd"
    return {
        "ethernet": (1, (bytes(12) + ether_type + packet).ljust(70, b"\xff")),
        "vlan": (1, bytes(12) + b"\x81\x00\0\5" + ether_type + packet),
        "old qinq": (1, bytes(12) + b"\x91\x00\0\4\x81\x00\0\5" + ether_type + packet),
        "pktap": (258, struct.pack("<III96x", 108, 1, 1) + bytes(12) + ether_type + packet),
        "apple pktap": (149, struct.pack("<III144x", 156, 1, 0) + b"\2\0\0\0" + packet),
        "cooked": (113, bytes(14) + ether_type + packet),
        "cooked2": (276, ether_type + bytes(18) + packet),
        "loopback": (0, b"\2\0\0\0" + packet),
        "raw": (101, packet),
    }[link]


def pcap(packets, link="ethernet", order="<", snap=1 << 18):
    """Packet n is at n milliseconds."""
    out = [struct.pack(f"{order}IHH8xII", 0xA1B2C3D4, 2, 4, snap, wrapped(b"\x45", link)[0])]
    for number, packet in enumerate(packets):
        data = wrapped(packet, link)[1]
        out += struct.pack(f"{order}IIII", *divmod(1000 * number, 10**6), len(data[:snap]), len(data)), data[:snap]
    return b"".join(out)


def pcapng(packets, link="ethernet", order="<"):
    """Every other packet is on a second interface, with raw IP and a clock in nanoseconds."""

    def block(kind, body):
        body += bytes(-len(body) % 4)
        return struct.pack(f"{order}II", kind, 12 + len(body)) + body + struct.pack(f"{order}I", 12 + len(body))

    out = [
        block(0x0A0D0D0A, struct.pack(f"{order}IHHq", 0x1A2B3C4D, 1, 0, -1)),
        block(1, struct.pack(f"{order}H6x", wrapped(b"\x45", link)[0])),
        block(4, bytes(4)),
        block(1, struct.pack(f"{order}H6xHHB7x", 101, 9, 1, 9)),
    ]
    for number, packet in enumerate(packets):
        data, ticks = (packet, number * 10**6) if number % 2 else (wrapped(packet, link)[1], number * 1000)
        head = struct.pack(f"{order}5I", number % 2, *divmod(ticks, 2**32), len(data), len(data))
        out.append(block(6, head + data))
    return b"".join(out)
