"""The choice of a lane, from a real worker's interfaces and addresses that describe all sorts of peers."""

import attrs
import pytest

import pyucp
from pyucp.proto.am_id import AmId
from pyucp.transports import Capability
from pyucp.wireup.address import WorkerAddress, transport_checksum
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
        device = changed(peer.worker_address().devices[0], segment_size=1024)
        endpoint = worker.connect(peer.worker_address(version=2, devices=(device,)).pack())
        peer.accept_channel()
        endpoint.tag_send(pattern(10_000), 1).wait(TIMEOUT)
        (first_id, first), *middles = peer.flush()
    assert (first_id, len(first)) == (AmId.EAGER_FIRST, 1024)
    assert max(len(body) for _, body in middles) == 1024
    assert first[24:] + b"".join(body[16:] for _, body in middles) == pattern(10_000)
