"""How pyucp and real libucp find each other: who connects, crossings, address formats, error modes and keepalive."""

import itertools

import pytest

import pyucp
from pyucp.wireup.address import WorkerAddress
from pyucp.wireup.wire import WIREUP, Kind
from tests.interop.peers import RENDEZVOUS, SINGLE, TIMEOUT, Pair, noise, require_ipv6

ERROR_MODES = ["none", "peer"]


def uuid(side):
    return WorkerAddress.parse(side.address).uuid


def port(side):
    return int.from_bytes(WorkerAddress.parse(side.address).devices[0].interfaces[0].address, "big")


@pytest.fixture
def ordered_pair(start_worker, start_peer):
    """Both sides draw their uuid and port at random, so this draws until ours compare with theirs as asked."""

    def draw(**we_are_higher):
        keys = {"uuid": uuid, "port": port}
        for _ in range(30):
            peer = start_peer()
            for worker in (start_worker() for _ in range(12)):
                if all((keys[name](worker) > keys[name](peer)) == higher for name, higher in we_are_higher.items()):
                    return Pair(worker, peer)
        pytest.fail(f"no pair was drawn with {we_are_higher}")

    return draw


@pytest.mark.parametrize("error_mode", ERROR_MODES)
@pytest.mark.parametrize("wired", [False, True], ids=["eager", "wired"])
def test_pyucp_connects_first(pair, wired, error_mode):
    ours = pair.connect_ours(error_mode)
    pair.to_libucp(ours, SINGLE, sync=wired)
    theirs = pair.connect_theirs(error_mode)
    pair.exchange(ours, theirs)
    assert (ours.transports, pair.errors, theirs.errors) == (("tcp",), [], [])


@pytest.mark.parametrize("error_mode", ERROR_MODES)
@pytest.mark.parametrize("wired", [False, True], ids=["eager", "wired"])
def test_libucp_connects_first(pair, wired, error_mode):
    theirs = pair.connect_theirs(error_mode)
    pair.to_pyucp(theirs, SINGLE, sync=wired)
    ours = pair.connect_ours(None if wired else error_mode)  # a wireup request has told us the mode
    pair.exchange(ours, theirs)
    assert (pair.errors, theirs.errors) == ([], [])


def cross_sync_sends(pair, ours, theirs):
    """With libucp held, so that each side has asked before it hears the other ask."""
    buffer = bytearray(SINGLE)
    receives = pair.worker.tag_recv(buffer, 2), pair.peer.tag_recv(SINGLE, 1)
    sends = theirs.tag_send(noise(SINGLE, 2), 2, sync=True), ours.tag_send(noise(SINGLE, 1), 1, sync=True)

    def finish():
        pair.until(lambda: all(each.done for each in (*sends, *receives)))
        assert [each.status for each in (*sends, *receives)] == [pyucp.Status.OK] * 4
        assert (buffer, receives[1].data) == (noise(SINGLE, 2), noise(SINGLE, 1))
        pair.exchange(ours, theirs)
        assert (pair.errors, theirs.errors) == ([], [])

    return finish


@pytest.mark.parametrize("first_to_look", ["pyucp", "libucp"])
@pytest.mark.parametrize("higher_port", [False, True], ids=["lower port", "higher port"])
@pytest.mark.parametrize("higher_uuid", [False, True], ids=["lower uuid", "higher uuid"])
def test_both_sides_dial_at_once(ordered_pair, higher_uuid, higher_port, first_to_look):
    """The socket dialled from the lower port survives."""
    pair = ordered_pair(uuid=higher_uuid, port=higher_port)
    with pair.peer.held():
        ours = pair.connect_ours()
        if first_to_look == "libucp":
            pair.run_for(0.01)  # our request goes out before theirs is here to be seen
        finish = cross_sync_sends(pair, ours, pair.connect_theirs())
        if first_to_look == "libucp":
            pair.peer.progress()
        else:
            pair.run_for(0.02)
    finish()


@pytest.mark.parametrize("error_mode", ERROR_MODES)
@pytest.mark.parametrize("higher_uuid", [False, True], ids=["lower uuid", "higher uuid"])
def test_wireup_requests_cross(ordered_pair, higher_uuid, error_mode):
    """Only the side with the higher uuid replies."""
    pair = ordered_pair(uuid=higher_uuid)
    ours, theirs = pair.connect_ours(error_mode), pair.connect_theirs(error_mode)
    pair.to_libucp(ours, SINGLE)
    pair.to_pyucp(theirs, SINGLE)
    with pair.peer.held():
        finish = cross_sync_sends(pair, ours, theirs)
    finish()


@pytest.mark.parametrize("first", ["pyucp", "libucp"])
def test_several_endpoints_are_used_out_of_order(pair, first):
    """Endpoints and sockets are numbered apart, so an answer may leave on another socket than its question came on."""
    connect, send = (pair.connect_ours, pair.to_libucp) if first == "pyucp" else (pair.connect_theirs, pair.to_pyucp)
    early = [connect() for _ in range(3)]
    for number in (2, 0, 1):
        send(early[number], RENDEZVOUS, tag=number)
    late = [(pair.connect_theirs if first == "pyucp" else pair.connect_ours)() for _ in range(4)]
    ours, theirs = (early, late) if first == "pyucp" else (late, early)
    for our_number, their_number in [(-1, 0), (1, -1), (0, 1), (2, 2)]:
        pair.exchange(ours[our_number], theirs[their_number])


@pytest.mark.parametrize(("our_version", "their_version"), [("v1", "v2"), ("v2", "v1"), ("v2", "v2")])
@pytest.mark.parametrize("first", ["pyucp", "libucp"])
def test_either_side_may_use_version_2_addresses(start_worker, start_peer, first, our_version, their_version):
    pair = Pair(
        start_worker(ADDRESS_VERSION=our_version, ADDRESS_DEBUG_INFO="y"),
        start_peer(ADDRESS_VERSION=their_version, ADDRESS_DEBUG_INFO="y"),
    )
    versions = [f"v{WorkerAddress.parse(side.address).version}" for side in (pair.worker, pair.peer)]
    assert versions == [our_version, their_version]
    one_side_first(pair, first)


def one_side_first(pair, first, error_mode=None):
    """The other side then builds its endpoint from the address in the wireup request."""
    if first == "pyucp":
        pair.to_libucp(ours := pair.connect_ours(error_mode), RENDEZVOUS)
        pair.exchange(ours, pair.connect_theirs(error_mode))
    else:
        pair.to_pyucp(theirs := pair.connect_theirs(error_mode), RENDEZVOUS)
        pair.exchange(pair.connect_ours(error_mode), theirs)


@pytest.mark.parametrize("first", ["pyucp", "libucp"])
def test_ipv6_loopback(install, start_worker, start_peer, first):
    require_ipv6(install)
    one_side_first(Pair(start_worker(TCP_AF_PRIO="inet6"), start_peer(TCP_AF_PRIO="inet6")), first)


@pytest.mark.parametrize(("first", "error_mode"), list(itertools.product(["pyucp", "libucp"], ERROR_MODES)))
def test_a_libucp_with_all_its_transports_settles_on_tcp(start_worker, start_peer, first, error_mode):
    pair = Pair(start_worker(), start_peer(TLS=None))
    assert len(WorkerAddress.parse(pair.peer.address).devices) > 1
    one_side_first(pair, first, error_mode)


def test_one_worker_serves_several_peers_at_once(start_worker, start_peer):
    worker = start_worker()
    pairs = [Pair(worker, start_peer(RNDV_THRESH="inf")) for _ in range(3)]
    sends = [pair.connect_theirs().tag_send(noise(RENDEZVOUS, tag), tag) for tag, pair in enumerate(pairs)]
    buffers = [bytearray(RENDEZVOUS) for _ in pairs]
    pyucp.wait_all([worker.tag_recv(buffer, tag) for tag, buffer in enumerate(buffers)], TIMEOUT)
    for tag, pair in enumerate(pairs):
        assert buffers[tag] == noise(RENDEZVOUS, tag)
        pair.wait(sends[tag])


@pytest.fixture
def checked_pair(start_worker, start_peer):
    """libucp sends keepalives often. `wireup_kinds` records the wireup messages that reach pyucp."""
    pair = Pair(start_worker(), start_peer(KEEPALIVE_INTERVAL="5ms", TCP_KEEPIDLE="inf"))
    pair.wireup_kinds = []
    handlers = pair.worker._engine.handlers
    handle = handlers[WIREUP.am_id]

    def record(frame, origin):
        pair.wireup_kinds.append(WIREUP.parse(frame)[0])
        handle(frame, origin)

    for table in (handlers, *(each.handlers for each in pair.worker._wireup.identity.interfaces)):
        table[WIREUP.am_id] = record
    return pair


def test_the_keepalives_of_libucp_find_a_live_endpoint_well(checked_pair):
    pair, theirs = checked_pair, checked_pair.connect_theirs("peer")
    pair.to_pyucp(theirs, SINGLE)
    pair.run_for(0.1)  # until wireup, they are tcp's own frames
    pair.to_pyucp(theirs, SINGLE, sync=True)
    pair.until(lambda: pair.wireup_kinds.count(Kind.EP_CHECK) >= 3)
    pair.exchange(pair.connect_ours(), theirs)
    assert (pair.errors, theirs.errors) == ([], [])


def test_a_keepalive_for_a_removed_endpoint_tells_libucp_so(checked_pair):
    """We close after our request and before its reply, so libucp has our id and we have none to say farewell to."""
    pair, ours, theirs = checked_pair, checked_pair.connect_ours("peer"), checked_pair.connect_theirs("peer")
    pair.to_libucp(ours, SINGLE)
    pair.to_pyucp(theirs, SINGLE)
    with pair.peer.held():
        ours.tag_send(b"x", 1, sync=True)
        ours.close(force=True)
    assert pair.until(lambda: theirs.errors) == [pyucp.Status.CONNECTION_RESET]
    assert Kind.EP_CHECK in pair.wireup_kinds
    pair.exchange(pair.connect_ours("peer"), pair.connect_theirs("peer"))


def test_the_address_of_a_dead_libucp_is_unreachable(pair):
    pair.peer.kill()
    with pytest.raises(pyucp.Unreachable):
        pair.connect_ours().tag_send(b"x", 1).wait(TIMEOUT)
