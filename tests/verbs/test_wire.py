"""The formats and the credit window of rc_verbs, which need no device."""

from collections import deque

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyucp import InvalidParam, ProtocolError
from pyucp.transports.verbs import wire
from pyucp.transports.verbs.credits import WINDOW, Credits
from pyucp.transports.verbs.wire import ChannelAddress, DeviceAddress, Roce

IPV4 = "00000000000000000000ffffc0000201"
IPV6 = "20010db8000000000000000000000001"
GUID = "0002c90300a1b2c3"


def address(gid, **fields):
    return DeviceAddress(gid=bytes.fromhex(gid).ljust(16, b"\0"), **fields)


@pytest.mark.parametrize(
    ("value", "packed"),
    [
        (address(IPV4, roce=Roce.V2), f"48 {IPV4}"),  # as libucp sends it on Soft-RoCE; the rest follow its source
        (address(IPV6, roce=Roce.V1, mtu=3), f"1a {IPV6} 03"),
        (address("fe80", lid=0x1234), "00 3412"),
        (address("fe80", lid=7, mtu=4, partition=0x8001), "06 0700 04 0180"),
        (address("fec000000000abcd" + GUID, lid=7), f"50 0700 {GUID} abcd"),
        (address("20010db800000001" + GUID, lid=7), f"60 0700 {GUID} 20010db800000001"),
    ],
)
def test_device_addresses_have_libucps_layout(value, packed):
    packed = bytes.fromhex(packed)
    assert (value.pack(), DeviceAddress.parse(packed)) == (packed, value)
    for length in range(len(packed)):
        with pytest.raises(ProtocolError, match="cut short"):
            DeviceAddress.parse(packed[:length])


def test_what_only_libucp_uses_is_passed_over():
    assert DeviceAddress.parse(bytes.fromhex("05 0700 09 0180")) == address("fe80", lid=7, partition=0x8001)
    assert ChannelAddress.parse(bytes.fromhex("01 563412 aabbcc")) == ChannelAddress(0x123456, pyucp=False)


@given(st.binary(max_size=31))
def test_any_bytes_are_an_address_or_a_protocol_error(data):
    try:
        parsed = DeviceAddress.parse(data)
    except ProtocolError:
        return
    assert DeviceAddress.parse(parsed.pack()) == parsed


@pytest.mark.parametrize(
    ("one", "other", "reason"),
    [
        (address(IPV4, roce=Roce.V2), address("fe80", lid=1), "link layers"),
        (address(IPV4, roce=Roce.V2), address(IPV6, roce=Roce.V2), "UCX_IB_GID_INDEX"),
        (address(IPV4, roce=Roce.V2), address(IPV4, roce=Roce.V1), "RoCE version"),
        (address(IPV4, roce=Roce.V2), address(IPV6, roce=Roce.ANY), None),
        (address("fe80", lid=1), address("fec0", lid=2), "subnets"),
        (address("fe80", lid=1), address("fe80", lid=2, partition=0x8001), "partition"),
        (address("fe80", lid=1, partition=1), address("fe80", lid=2, partition=1), "partition"),
        (address("fe80", lid=1, partition=1), address("fe80", lid=2, partition=0x8001), None),
    ],
)
def test_reach(one, other, reason):
    for found in one.why_apart(other), other.why_apart(one):
        assert found is None if reason is None else reason in found


def test_keys():
    assert wire.pack_key(0x1234) == bytes.fromhex("34120000 ffffffff")
    assert wire.parse_key(bytes.fromhex("34120000 34120000")) == 0x1234
    with pytest.raises(InvalidParam, match="8 bytes, not 3"):
        wire.parse_key(b"key")


@given(st.lists(st.tuples(st.booleans(), st.booleans(), st.integers(1, 600)), max_size=12))
def test_however_two_sides_send_and_read_each_has_credit_once_all_is_read(steps):
    sides, inboxes = (Credits(), Credits()), (deque(), deque())

    def read(side, count):
        for _ in range(min(count, len(inboxes[side]))):
            if sides[side].note(inboxes[side].popleft()):
                inboxes[not side].append(wire.BARE_GRANT)

    for side, sends, count in steps:
        if sends:
            headers = [sides[side].spend() for _ in range(min(count, sides[side].left))]
            assert wire.BARE_GRANT not in headers
            inboxes[not side].extend(headers)
        else:
            read(side, count)
    while any(inboxes):
        read(0, WINDOW)
        read(1, WINDOW)
    assert min(side.left for side in sides) >= WINDOW // 4


@given(before=st.integers(0, 3 * WINDOW), answers=st.booleans())
def test_withheld_credit_stops_a_sender_within_a_window_and_releasing_it_starts_it_again(before, answers):
    sender, receiver = Credits(), Credits()

    def send(most):
        for count in range(most):
            if not sender.left:
                return count
            if receiver.note(sender.spend()):
                sender.note(wire.BARE_GRANT)
            if answers and count % 50 == 0:
                sender.note(receiver.spend() & wire.GRANT)
        return most

    send(before)
    receiver.withhold()
    assert send(3 * WINDOW) <= WINDOW
    assert (receiver.release(), receiver.release()) == (True, False)
    sender.note(wire.BARE_GRANT)
    assert send(3 * WINDOW) == 3 * WINDOW
