"""The parsers of addresses, keys, greetings and arrays, each of which is a function of its bytes."""

import json
from pathlib import Path

import numpy as np

from pyucp.cluster.messages import arrays
from pyucp.core.targets import parse_target
from pyucp.study.capture.addresses import address_facts, fact_lines, key_facts
from pyucp.transports.posix.wire import FifoAddress, Mark
from pyucp.transports.tcp.wire import ChannelAddress, DeviceAddress, Host, SocketAddress
from pyucp.wireup.address import WorkerAddress
from pyucp.wireup.private_data import PrivateData
from tests.fuzz.target import Target, refusal


def vectors(*kinds):
    """Messages that libucp was seen to send."""
    files = sorted((Path(__file__).parent.parent / "vectors").glob("*.json"))
    records = [record for path in files for record in json.loads(path.read_bytes())["vectors"]]
    return [bytes.fromhex(each["hex"]) for each in records if each.get("kind", each.get("message")) in kinds]


def each_of(*parsers):
    def feed(data):
        for parse in parsers:
            with refusal():
                parse(data)

    return feed


def worker_address(in_wireup):
    return lambda data: list(fact_lines(address_facts(WorkerAddress.parse(data, in_wireup))))


def transport_addresses():
    ip = bytes([127, 0, 0, 1])
    addresses = [
        *(SocketAddress(ip, 1), SocketAddress(bytes(16), 1), ChannelAddress(1, 2)),
        *(DeviceAddress(ip), DeviceAddress(ip, Host(1, 2))),
        *(FifoAddress(2**63, mark=Mark(2**63, 1, 256, 64)), FifoAddress(2**63 + 2**60, 1, mark=Mark(2**63, 1, 2, 2))),
    ]
    return [address.pack() for address in addresses] + [b"localhost:80", b"[::1]:5000"]


def packed_arrays():
    dtypes = "f8", "U3", "M8[ms]", [("a", ">i2", (2,)), ("b", [("c", "?")])]
    return [b"".join(map(bytes, arrays.pack(np.zeros((2, 1), dtype)))) for dtype in dtypes]


TARGETS = {
    "address": Target(each_of(worker_address(False), worker_address(True)), lambda: vectors("worker_address")),
    "transport-address": Target(
        each_of(
            *(kind.parse for kind in (SocketAddress, ChannelAddress, DeviceAddress, FifoAddress)),
            lambda data: parse_target(data.decode(errors="surrogateescape")),
        ),
        transport_addresses,
    ),
    "key": Target(each_of(key_facts), lambda: [*vectors("RKEY"), b"\5" + bytes(8) + b"\2ab\1c"], examples=50),
    "greeting": Target(each_of(PrivateData.parse), lambda: [each[16:] for each in vectors("CM_REQUEST", "CM_REPLY")]),
    "array": Target(each_of(lambda data: arrays.unpack(memoryview(data))), packed_arrays),
}
