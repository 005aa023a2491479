import math
import struct
import sys
from pathlib import Path

import attrs
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyucp.base.errors import InvalidParam, ProtocolError
from pyucp.transports.base import Capability
from pyucp.wireup.address import (
    ChannelAddress,
    DeviceEntry,
    InterfaceEntry,
    WorkerAddress,
    transport_checksum,
    transport_name,
)
from pyucp.wireup.attributes import BANDWIDTH, LATENCY, OVERHEAD
from tests.base.installs import each_install, output_of, require
from tests.vectors.load import records

TCP = transport_checksum("tcp")
WIREUP_ADDRESS_OFFSET = 5 + 20  # the tcp frame's header, then the wireup message's
V2_GROUPS = {
    "AM_SYNC": Capability.ACTIVE_MESSAGES,
    "PUT": Capability.PUT_SHORT | Capability.PUT_BCOPY | Capability.PUT_ZCOPY,
    "GET": Capability.GET_SHORT | Capability.GET_BCOPY | Capability.GET_ZCOPY,
}


def captures():
    for release, record in records("worker_address"):
        yield pytest.param(bytes.fromhex(record["hex"]), False, record["fields"], id=f"{release} {record['note']}")
    for release, record in records("frame"):
        if record["name"] == "WIREUP":
            fields = record["fields"]["address"]
            data = bytes.fromhex(record["hex"])[WIREUP_ADDRESS_OFFSET:][: fields["length"]]
            yield pytest.param(data, True, fields, id=f"{release} wireup {record['note']}")


CAPTURES = list(captures())


def recorded_interface(fields):
    return InterfaceEntry(
        checksum=fields["name_csum"],
        capabilities=Capability(sum(V2_GROUPS.get(name) or Capability[name] for name in fields["caps"])),
        overhead=pytest.approx(fields["overhead"], rel=1e-12, abs=0),
        bandwidth=fields["bandwidth"],
        latency=pytest.approx(fields["latency"], rel=1e-12, abs=0),
        priority=fields["priority"],
        segment_size=fields.get("seg_size") or None,
        resource_index=fields.get("rsc_index", 0),
        address=bytes.fromhex(fields["address"]),
    )


def with_one_interface(version=1, **fields):
    interface = InterfaceEntry(checksum=TCP, **fields)
    return WorkerAddress(version=version, uuid=7, devices=(DeviceEntry(interfaces=(interface,)),))


@pytest.mark.parametrize(("data", "in_wireup", "fields"), CAPTURES)
def test_a_captured_address_has_the_recorded_fields_and_is_rebuilt_exactly(data, in_wireup, fields):
    address = WorkerAddress.parse(data, in_wireup)
    assert (address.version, address.uuid, address.name) == (fields["version"], fields["uuid"], fields.get("name"))
    assert (address.release or 0) % 16 == (fields["release_nibble"] or 0)
    for device, recorded in zip(address.devices, fields["devices"], strict=True):
        assert (device.md_index, device.md_flags) == (recorded["md"] & 0x1F, recorded["md"] & 0x60)
        assert (device.paths, device.system_device) == (recorded["num_paths"], recorded["sys_dev"])
        assert device.address.hex() == recorded["address"]
        assert list(device.interfaces) == [recorded_interface(interface) for interface in recorded["ifaces"]]
    assert address.pack(in_wireup) == data


def test_the_cut_down_address_of_a_connection_manager_has_a_channel_and_no_uuid():
    # From the reply of a libucp 1.22.0 listener.
    data = bytes.fromhex("000080cf1917b75138539e3e4bd7e037370113230000c2d8e50ad8e5030000000000000081")
    address = WorkerAddress.parse(data, in_wireup=True)
    assert address.uuid is None
    assert address.devices[0].interfaces[0].channels == (ChannelAddress(1, bytes.fromhex("d8e50300000000000000")),)
    assert address.pack(in_wireup=True) == data


def test_checksums_are_those_of_libucp():
    known = {"tcp": 0x19CF, "self": 0x7563, "sysv": 0x538D, "posix": 0xD3A7, "cma": 0x8B47}
    assert {name: transport_checksum(name) for name in known} == known
    assert [transport_name(checksum) for checksum in known.values()] == list(known)
    assert transport_name(0x12) == "0x0012"


def test_version_2_rounds_the_figures_of_tcp_as_libucp_does():
    capabilities = Capability(0x231300)
    address = with_one_interface(
        2, capabilities=capabilities, overhead=50e-6, bandwidth=12492371, latency=10.96e-6, priority=1
    )
    assert bytes.fromhex("cf19 0c015a 01 8000 8b00") in address.pack()


def steps(scale):
    """Every byte on a scale, in order of value."""
    return [mantissa << 4 | exponent for exponent in range(1, scale.high - scale.low + 1) for mantissa in range(16)]


@pytest.mark.parametrize("scale", [OVERHEAD, BANDWIDTH, LATENCY])
def test_one_byte_numbers_keep_every_step_and_round_down_between_steps(scale):
    for byte in [0, *steps(scale)]:
        assert scale.pack(scale.unpack(byte)) == scale.pack(scale.unpack(byte) * 1.03) == byte


@st.composite
def addresses(draw):
    """An address that its version can hold exactly, and whether it is in a wireup message."""
    version, in_wireup, byte = draw(st.sampled_from([1, 2])), draw(st.booleans()), st.integers(0, 255)

    def some(elements, least=0):
        return st.lists(elements, min_size=least, max_size=3).map(tuple)

    def blob(v1_limit):
        lengths = [0, 2, v1_limit - 1, v1_limit] + ([v1_limit + 1, 255] if version == 2 else [])
        return st.sampled_from(lengths).flatmap(lambda length: st.binary(min_size=length, max_size=length))

    if version == 1:
        seconds = st.floats(0, 1, width=32)
        figures = {"overhead": seconds, "latency": seconds, "bandwidth": st.floats(1, 2**40, width=32)}
        figures["capabilities"] = st.integers(0, 2**24 - 1).map(lambda bits: Capability(bits << 8 & ~(1 << 29)))
    else:
        scales = {"overhead": OVERHEAD, "bandwidth": BANDWIDTH, "latency": LATENCY}
        figures = {name: st.sampled_from(steps(scale)).map(scale.unpack) for name, scale in scales.items()}
        groups = st.sets(st.sampled_from([*V2_GROUPS.values(), Capability.CB_ASYNC, Capability.ATOMIC64]))
        figures["capabilities"] = groups.map(lambda chosen: Capability(sum(chosen)))
        figures["segment_size"] = st.integers(1, 0xFFFF).map(lambda units: units * 64)
    interface = st.builds(
        InterfaceEntry,
        checksum=st.integers(0, 0xFFFF),
        priority=byte,
        address=blob(63),
        resource_index=byte if in_wireup else st.just(0),
        channels=some(st.builds(ChannelAddress, st.integers(0, 127), st.binary(max_size=12))),
        **figures,
    )
    release = draw(st.none() | st.integers(17, 31))
    has_md_flags = version == 1 and (release or 0) <= 18
    device = st.builds(
        DeviceEntry,
        md_index=st.integers(0, 31 if has_md_flags else 127 if version == 1 else 255),
        md_flags=st.sampled_from([0, 0x20, 0x60] if has_md_flags else [0]),
        address=blob(31),
        interfaces=some(interface),
        paths=st.integers(1, 255),
        system_device=st.none() | byte,
    )
    # Bare devices stand for other things: "no devices" at the start, and version 1's release at the end.
    devices = some(device, least=release is not None).filter(
        lambda devices: not devices or (devices[0].interfaces and (devices[-1].interfaces or devices[-1].address))
    )
    number = st.none() | st.integers(0, 2**64 - 1)
    address = WorkerAddress(
        version=version,
        uuid=draw(number),
        client_id=draw(number),
        name=draw(st.none() | st.text(max_size=20)),
        release=release,
        am_lane_only=draw(st.booleans()),
        devices=draw(devices),
    )
    return address, in_wireup


@given(addresses())
def test_what_is_packed_is_parsed_back(case):
    address, in_wireup = case
    assert WorkerAddress.parse(memoryview(address.pack(in_wireup)), in_wireup) == address


@st.composite
def damaged_captures(draw):
    data = bytearray(draw(st.sampled_from([capture.values[0] for capture in CAPTURES])))
    for _ in range(draw(st.integers(1, 3))):
        data[draw(st.integers(0, len(data) - 1))] = draw(st.integers(0, 255))
    return bytes(data)


@given(st.binary(max_size=80) | damaged_captures(), st.booleans())
def test_garbage_gives_a_protocol_error_or_an_address_that_can_be_scored(data, in_wireup):
    try:
        address = WorkerAddress.parse(data, in_wireup)
    except ProtocolError:
        return
    for device in address.devices:
        for interface in device.interfaces:
            assert 0 < interface.overhead + interface.latency + 1 / interface.bandwidth < math.inf


def test_every_truncation_and_every_extra_byte_is_refused():
    for data, in_wireup, _ in (capture.values for capture in CAPTURES):
        for length in range(len(data)):
            with pytest.raises(ProtocolError, match=r"cut short in the .*, which starts at byte \d+"):
                WorkerAddress.parse(data[:length], in_wireup)
        with pytest.raises(ProtocolError, match=f"it ends at byte {len(data)}, and 1 more"):
            WorkerAddress.parse(data + b"\0", in_wireup)


@pytest.mark.parametrize(
    ("version", "offset", "damage", "problem"),
    [
        (1, 0, b"\x22", "byte 0 says version 3"),
        (1, 13, struct.pack("<f", math.nan), r"interface 0 of device 0 \(tcp\) states an overhead of nan.* byte 13"),
        (1, 17, struct.pack("<f", 0), "a bandwidth of 0"),
        (1, 17, struct.pack("<f", -5), "a bandwidth of -5"),
        (1, 17, struct.pack("<f", math.inf), "a bandwidth of inf"),
        (1, 21, struct.pack("<f", -1), "a latency of -1"),
        (1, 10, b"\xc0\x00", "device 0 states 0 paths"),
        (2, 15, b"\x00", "a bandwidth of 0"),
        (2, 16, b"\x0f", "a latency of nan"),
        (2, 18, b"\x00\x00", "a segment size of 0"),
    ],
)
def test_an_unusable_field_is_named(version, offset, damage, problem):
    data = bytearray(with_one_interface(version).pack())
    data[offset : offset + len(damage)] = damage
    with pytest.raises(ProtocolError, match=problem):
        WorkerAddress.parse(data)


@pytest.mark.parametrize(
    ("address", "problem"),
    [
        (WorkerAddress(version=3), "version 1 or 2"),
        (WorkerAddress(devices=(DeviceEntry(address=bytes(32)),)), "device address is 32"),
        (WorkerAddress(devices=(DeviceEntry(md_index=32),)), "md index is 32"),
        (WorkerAddress(version=2, devices=(DeviceEntry(md_index=200),)), "reads as no devices"),
        (with_one_interface(address=bytes(64)), "interface address is 64"),
        (with_one_interface(2, address=bytes(256)), "interface address is 256"),
        (with_one_interface(channels=(ChannelAddress(128, b""),)), "lane is 128"),
        (with_one_interface(bandwidth=0), "tcp states a bandwidth of 0"),
        (with_one_interface(priority=256), "a priority of 256"),
    ],
)
def test_what_the_format_cannot_hold_is_not_packed(address, problem):
    with pytest.raises(InvalidParam, match=problem):
        address.pack()


def test_a_long_name_is_cut_to_fit():
    address = attrs.evolve(with_one_interface(), name="n" * 300)
    assert WorkerAddress.parse(address.pack()) == attrs.evolve(address, name="n" * 255)


@each_install
@pytest.mark.parametrize("version", [1, 2])
def test_the_full_address_of_an_installed_libucp_is_rebuilt_exactly(prefix, version):
    require(prefix)
    library, *_ = *prefix.glob("lib*/libucp.so.0"), *prefix.glob("lib/*/libucp.so.0")
    script = Path(__file__).with_name("print_libucp_address.py")
    data = bytes.fromhex(output_of(sys.executable, script, library, UCX_ADDRESS_VERSION=f"v{version}"))
    address = WorkerAddress.parse(data)
    names = {transport_name(interface.checksum) for device in address.devices for interface in device.interfaces}
    assert address.version == version
    assert names >= {"self", "tcp", "posix"}
    assert address.pack() == data
