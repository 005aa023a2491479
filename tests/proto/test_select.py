"""Given libucp's figures for tcp/lo, the selector makes the tables that `ucx_info -e` 1.22.0 prints."""

import pytest

import pyucp
from pyucp.base.config import read_settings
from pyucp.base.syntax import INF
from pyucp.core.protocols import PROTOCOLS
from pyucp.proto.lane import LaneConfig, LinkConfig
from pyucp.proto.protocol import Operation
from pyucp.proto.select import Selector
from pyucp.transports import Capability, Device, DeviceKind
from tests.support import RENDEZVOUS, TIMEOUT, assert_reaches, connected

LINK_SPEED = 100e6  # bits a second: libucp's stand-in for a device that does not say
TCP_LO = Device(
    transport="tcp",
    name="lo",
    kind=DeviceKind.NETWORK,
    capabilities=Capability.ACTIVE_MESSAGES | Capability.CONNECT_TO_IFACE,
    max_short=8192,
    max_bcopy=8192,
    max_zcopy=65536,
    overhead=50e-6,
    latency=576 / LINK_SPEED + 5.2e-6,
    bandwidth=LINK_SPEED / 8 * (65536 - 40) / 65536,
)

SHORT = "eager short"
ZCOPY = "eager zero-copy copy-out"
MULTI_BCOPY = "multi-frag eager copy-in copy-out"
MULTI_ZCOPY = "multi-frag eager zero-copy copy-out"
RNDV_EMPTY = "(?) rendezvous no data fetch"
RNDV_ZCOPY = "(?) rendezvous zero-copy"
RNDV_BCOPY = "(?) rendezvous fragmented copy-in copy-out"


def table(config, operation=Operation.TAG_SEND):
    selector = Selector(PROTOCOLS, read_settings(config, isolated=True))
    ranges = selector.tables(LinkConfig(LaneConfig(TCP_LO)))[operation, memoryview].ranges()
    return [(last, protocol.description) for _, last, protocol in ranges]


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({}, [(0, SHORT), (16483, ZCOPY), (273826, MULTI_BCOPY), (INF, RNDV_BCOPY)]),
        ({"RNDV_THRESH": "8k"}, [(0, SHORT), (8191, ZCOPY), (16352, RNDV_ZCOPY), (INF, RNDV_BCOPY)]),
        ({"RNDV_THRESH": "0"}, [(0, RNDV_EMPTY), (16352, RNDV_ZCOPY), (INF, RNDV_BCOPY)]),
        ({"RNDV_THRESH": "inf"}, [(0, SHORT), (16483, ZCOPY), (INF, MULTI_BCOPY)]),
        ({"ZCOPY_THRESH": "4k"}, [(4095, SHORT), (65528, ZCOPY), (265457, MULTI_ZCOPY), (INF, RNDV_BCOPY)]),
        ({"ZCOPY_THRESH": "inf"}, [(8184, SHORT), (273826, MULTI_BCOPY), (INF, RNDV_BCOPY)]),
        ({"BCOPY_THRESH": "0"}, [(16483, ZCOPY), (273826, MULTI_BCOPY), (INF, RNDV_BCOPY)]),
        ({"PROTOS": "egr/multi/bcopy"}, [(INF, MULTI_BCOPY)]),
    ],
    ids=str,
)
def test_the_tag_send_table(config, expected):
    assert table(config) == expected


def test_the_sync_send_table():
    assert table({}, Operation.TAG_SEND_SYNC) == [(273831, MULTI_BCOPY), (INF, RNDV_BCOPY)]


def test_the_rendezvous_data_table():
    fragmented = "fragmented copy-in copy-out"
    assert table({}, Operation.RNDV_SEND) == [(0, fragmented), (16352, "zero-copy"), (INF, fragmented)]


def test_the_threshold_for_this_machine_is_the_intra_one():
    assert table({"RNDV_THRESH": "intra:8k,inter:0"}) == table({"RNDV_THRESH": "8k"})


def test_a_size_that_no_allowed_protocol_serves_fails_that_send_alone(make_context):
    _, b, endpoint = connected(make_context, PROTOS="egr/short")
    with pytest.raises(pyucp.Unsupported, match=f"{RENDEZVOUS} bytes.*UCX_PROTOS=egr/short"):
        endpoint.tag_send(bytes(RENDEZVOUS), 1).wait(TIMEOUT)
    assert pyucp.wait_all([endpoint.tag_send(b"x", 1), b.tag_recv(bytearray(1), 1)], TIMEOUT)[1].length == 1


def test_rule_93_a_receiver_takes_any_protocol_whatever_its_own_settings(make_context):
    sender = make_context(RNDV_THRESH="0").create_worker()
    receiver = make_context(RNDV_THRESH="inf", PROTOS="egr/short").create_worker()
    endpoint = sender.connect(receiver.address)
    for size in (0, 1, RENDEZVOUS):
        assert_reaches(endpoint, receiver, size)
