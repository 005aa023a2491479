"""The choice of a lane, from a real worker's interfaces and addresses that describe all sorts of peers."""

import re
import sys

import attrs
import pytest

import pyucp
from pyucp.proto.am_id import AmId
from pyucp.testing import SimulatedDevice, Simulation
from pyucp.transports import Capability
from pyucp.wireup.address import WorkerAddress, transport_checksum, transport_name
from pyucp.wireup.wire import WIREUP, Kind
from tests.support import TIMEOUT, RawPeer, assert_reaches, pattern


def changed(device, address=None, **interface):
    entry = attrs.evolve(device.interfaces[0], **interface)
    return attrs.evolve(device, address=device.address if address is None else address, interfaces=(entry,))


def with_devices(worker, make):
    address = WorkerAddress.parse(worker.address)
    return attrs.evolve(address, devices=tuple(make(address.devices[0]))).pack()


def test_self_is_for_oneself_and_tcp_for_others(make_context):
    context = make_context(TLS="self,tcp")
    a, b = context.create_worker(), context.create_worker()
    assert (a.connect(a.address).transports, a.connect(b.address).transports) == (("self",), ("tcp",))


@pytest.mark.parametrize("worse", [{"latency": 1.0}, {"overhead": 1.0}, {"bandwidth": 1.0}, {"priority": 0}], ids=str)
@pytest.mark.parametrize("step", [1, -1], ids=["listed first", "listed last"])
def test_the_better_of_two_interfaces_is_chosen(make_context, worse, step):
    context = make_context()
    a, b, decoy = (context.create_worker() for _ in range(3))
    other = changed(WorkerAddress.parse(decoy.address).devices[0], **worse)
    a.connect(with_devices(b, lambda device: [device, other][::step])).tag_send(b"x", 1)
    a.flush().wait(TIMEOUT)
    assert (len(b.unexpected_messages()), len(decoy.unexpected_messages())) == (1, 0)


def test_an_unknown_transport_is_passed_over(pair):
    a, b = pair
    address = with_devices(b, lambda device: [changed(device, checksum=0x1234, latency=0.0), device])
    assert_reaches(a.connect(address), b)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda device: [], "that one has none"),
        (lambda device: [changed(device, checksum=transport_checksum("rc_verbs"))], "tcp/lo.*rc_verbs.*UCX_TLS"),
        (lambda device: [changed(device, capabilities=Capability.PUT_ZCOPY)], "does not carry active messages"),
        (lambda device: [changed(device, device.address[:2] + bytes(16))], "another host.*UCX_NET_DEVICES"),
        (lambda device: [changed(device, bytes([0, 2, 127, 0, 0, 1]))], "loopback.*UCX_NET_DEVICES"),
        (lambda device: [changed(device, b"\1\x63")], "address family"),
    ],
)
def test_an_unreachable_peer_is_refused_with_the_reason(pair, make, reason):
    a, b = pair
    with pytest.raises(pyucp.Unreachable, match=f"(?s){reason}"):
        a.connect(with_devices(b, make)).ready().wait(TIMEOUT)
    assert_reaches(a.connect(b.address), b)


def test_no_frame_is_larger_than_the_segment_that_the_peer_states(make_context):
    worker = make_context(RNDV_THRESH="inf").create_worker()
    with RawPeer(worker) as peer:
        device = changed(peer.worker_address().devices[0], segment_size=1024, pyucp=False)  # pyucp takes long frames
        endpoint = worker.connect(peer.worker_address(version=2, devices=(device,)).pack())
        peer.accept_channel()
        endpoint.tag_send(pattern(10_000), 1).wait(TIMEOUT)
        (first_id, first), *middles = peer.flush()
    assert (first_id, len(first)) == (AmId.EAGER_FIRST, 1024)
    assert max(len(body) for _, body in middles) == 1024
    assert first[24:] + b"".join(body[16:] for _, body in middles) == pattern(10_000)


SHARED = "posix,cma,tcp"
needs_shared_memory = pytest.mark.skipif(sys.platform != "linux", reason="posix and cma are for Linux")


def as_libucp(address):
    return attrs.evolve(address, release=22, devices=tuple(changed(device, pyucp=False) for device in address.devices))


@needs_shared_memory
@pytest.mark.parametrize(
    ("error_mode", "libucp", "transports"),
    [("none", False, ("posix", "cma")), ("peer", False, ("posix", "cma")), ("peer", True, ("tcp",))],
)
def test_shared_memory_serves_libucp_only_in_error_mode_none(make_context, error_mode, libucp, transports):
    context = make_context(TLS=SHARED)
    a, b = context.create_worker(), context.create_worker()
    address = as_libucp(WorkerAddress.parse(b.address)).pack() if libucp else b.address
    endpoint = a.connect(address, error_mode=error_mode)
    assert endpoint.transports == transports
    assert ("libucp does not use it in error mode peer" in endpoint.explain()) == libucp


@needs_shared_memory
@pytest.mark.parametrize(("error_mode", "offered"), [("none", {"posix", "cma", "tcp"}), ("peer", {"tcp"})])
def test_a_request_offers_libucp_all_that_it_may_use(make_context, error_mode, offered):
    worker = make_context(TLS=SHARED).create_worker()
    with RawPeer(worker) as peer:
        worker.connect(as_libucp(peer.worker_address()).pack(), error_mode=error_mode).tag_send(b"", 1, sync=True)
        peer.accept_channel()
        address = WorkerAddress.parse(peer.expect(AmId.WIREUP)[WIREUP.size :], in_wireup=True)
    assert {transport_name(device.interfaces[0].checksum) for device in address.devices} == offered


@needs_shared_memory
def test_a_process_or_segment_that_a_network_peer_names_is_never_touched(make_context, monkeypatch):
    context = make_context(TLS=SHARED)
    worker, bystander = context.create_worker(), context.create_worker()
    for interface in worker._interfaces:
        if interface.device.transport != "tcp":
            monkeypatch.setattr(interface, "why_unreachable", lambda *_: pytest.fail("it looked at the address"))
    tcp = transport_checksum("tcp")
    named = [each for each in WorkerAddress.parse(bystander.address).devices if each.interfaces[0].checksum != tcp]
    with RawPeer(worker) as peer:
        peer.send(AmId.WIREUP, peer.wireup_message(Kind.REQUEST, devices=(*named, *peer.worker_address().devices)))
        peer.accept_channel()
        peer.expect(AmId.WIREUP)
        endpoint = peer.connect()
        assert endpoint.transports == ("tcp",)
        assert "not trusted" in endpoint.explain()


def lanes_over(devices, **config):
    sim = Simulation(0, config, devices=devices)
    a, b = sim.create_worker(), sim.create_worker()
    return dict(re.findall(r"lane \d+: sim/(\w+) \((.*)\)", a.connect(b.address).explain()))


def test_each_job_goes_to_the_lane_that_scores_best_for_it():
    quick = SimulatedDevice("quick", latency=1e-6, bandwidth=5e9, put=True, get=True)
    wide = SimulatedDevice("wide", latency=9e-6, bandwidth=50e9, put=True, get=True)
    assert lanes_over([wide, quick]) == {"quick": "rma am wireup", "wide": "rma_bw"}
    assert lanes_over([wide, quick], MULTI_LANE_MAX_RATIO="20", MAX_EAGER_RAILS="2") == {
        "quick": "rma rma_bw am am_bw wireup",
        "wide": "rma_bw am_bw",
    }


@pytest.mark.parametrize(("scheme", "bulk"), [("auto", {"p", "g"}), ("get_zcopy", {"g"}), ("put_zcopy", {"p"})])
def test_a_forced_scheme_takes_only_lanes_that_can_do_it(scheme, bulk):
    lanes = lanes_over([SimulatedDevice("p", put=True), SimulatedDevice("g", get=True)], RNDV_SCHEME=scheme)
    assert {name for name, types in lanes.items() if "rma_bw" in types} == bulk
