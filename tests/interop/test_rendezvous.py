"""tcp's PUT and the mark of a pyucp peer, against real libucp."""

import re

import attrs
import pytest

from pyucp.transports.tcp.channel import TcpChannel
from pyucp.transports.tcp.targets import PutTargets
from pyucp.wireup.address import WorkerAddress
from tests.interop.peers import RENDEZVOUS, Pair

PUT = {"RNDV_THRESH": "64k", "RNDV_SCHEME": "put_zcopy"}


@pytest.fixture
def puts(monkeypatch):
    """The lengths of the PUTs that pyucp has sent and received."""
    seen, put, place = {"sent": [], "received": []}, TcpChannel.put, PutTargets.place
    monkeypatch.setattr(TcpChannel, "put", lambda *given: seen["sent"].append(len(given[1])) or put(*given))
    monkeypatch.setattr(PutTargets, "place", lambda *given: seen["received"].append(given[2]) or place(*given))
    return seen


def both_ways(pair, error_mode=None):
    ours, theirs = pair.connect_ours(error_mode), pair.connect_theirs(error_mode)
    for unexpected in (False, True):
        pair.to_libucp(ours, RENDEZVOUS, unexpected=unexpected)
        pair.to_pyucp(theirs, RENDEZVOUS, unexpected=unexpected)


def test_put_goes_both_ways_once_it_is_stated(start_worker, start_peer, puts):
    both_ways(Pair(start_worker(TCP_PUT_ENABLE="y", **PUT), start_peer(**PUT)))
    assert puts == {"sent": [RENDEZVOUS] * 2, "received": [RENDEZVOUS] * 2}


def test_by_default_we_put_and_libucp_sends_frames(pair, puts):
    both_ways(pair)
    assert puts == {"sent": [RENDEZVOUS] * 2, "received": []}


def test_nothing_is_put_in_error_mode_peer_since_libucp_cannot_take_a_buffer_back(pair, puts):
    both_ways(pair, "peer")
    assert puts == {"sent": [], "received": []}


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_libucp_ignores_the_mark_of_a_pyucp_peer(start_worker, start_peer, version):
    pair = Pair(start_worker(ADDRESS_VERSION=version), start_peer())
    marked = WorkerAddress.parse(pair.worker.address)
    (device,) = marked.devices
    assert device.interfaces[0].pyucp
    plain = attrs.evolve(device, interfaces=(attrs.evolve(device.interfaces[0], pyucp=False),))
    theirs = pair.connect_theirs()
    unmarked = pair.peer.connect(attrs.evolve(marked, devices=(plain,)).pack())
    assert re.findall("lane.*", theirs.explain()) == re.findall("lane.*", unmarked.explain()) != []
    pair.exchange(pair.connect_ours(), theirs)
    pair.to_pyucp(unmarked, RENDEZVOUS)  # its wireup brings the marked address, and libucp sees no change


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_libucp_does_not_bear_the_mark(start_peer, version):
    address = WorkerAddress.parse(start_peer(TLS="all", ADDRESS_VERSION=version).address)
    assert not any(entry.pyucp for device in address.devices for entry in device.interfaces)
