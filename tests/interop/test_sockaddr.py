"""Client and server against real libucp, in both roles."""

import random

import attrs
import pytest

import pyucp
from pyucp.base.status import Status
from pyucp.wireup.sockaddr import SockaddrWiring
from tests.interop.peers import LARGEST, LOST, RENDEZVOUS, SINGLE, TIMEOUT, Pair, noise, require_ipv6

both_roles = pytest.mark.parametrize("role", ["client", "server"])

# The lower port dials the lane, and libucp's is one that the system picks, between these two ranges.
both_diallers = pytest.mark.parametrize("ports", ["20000-29999", "61000-64999"], ids=["we dial", "it dials"])


def join(pair, role, host="127.0.0.1", error_mode="peer"):
    """pyucp's endpoint and libucp's, with wireup perhaps still under way. `role` is pyucp's."""
    if role == "client":
        listener = pair.peer.listen(host)
        ours = pair.worker.connect((host, listener.port), error_mode=error_mode, on_error=pair._record)
        return ours, pair.until(listener.take).accept(error_mode=error_mode)
    listener = pair.worker.listen(host)
    theirs = pair.peer.connect((host, listener.port), error_mode=error_mode)
    return listener.accept(pair._record).wait(TIMEOUT), theirs


def joined(pair, role, **options):
    ours, theirs = join(pair, role, **options)
    pair.to_libucp(ours, SINGLE, sync=True)
    pair.to_pyucp(theirs, SINGLE, sync=True)
    return ours, theirs


@both_roles
def test_tags_of_every_size_go_both_ways(pair, role):
    ours, theirs = join(pair, role)
    for size in [0, 1, 8184, 8185, 65536, 1 << 20, LARGEST]:
        pair.to_libucp(ours, size)
        pair.to_pyucp(theirs, size)
    assert (pair.errors, theirs.errors) == ([], [])


@both_roles
@both_diallers
@pytest.mark.parametrize("error_mode", ["none", "peer"])
def test_either_side_may_dial_the_lane_in_either_error_mode(start_worker, start_peer, role, ports, error_mode):
    pair = Pair(start_worker(TCP_PORT_RANGE=ports), start_peer())
    ours, theirs = join(pair, role, error_mode=error_mode)
    pair.exchange(ours, theirs)
    assert len(ours._link.am._connections) == 1, "the lane was replaced for nothing"


@both_roles
@pytest.mark.parametrize(
    "settings", [{"SA_DATA_VERSION": "v1"}, {"SA_DATA_VERSION": "v2", "ADDRESS_VERSION": "v2"}, {"TLS": "tcp,sm,self"}]
)
def test_other_settings_of_libucp(start_worker, start_peer, role, settings):
    pair = Pair(start_worker(), start_peer(**settings))
    pair.exchange(*join(pair, role))


@pytest.mark.parametrize(("role", "ours"), [("client", "y"), ("client", "n"), ("server", "n")])
def test_a_libucp_that_leaves_out_wireup(start_worker, start_peer, role, ours):
    pair = Pair(start_worker(CM_USE_ALL_DEVICES=ours), start_peer(CM_USE_ALL_DEVICES="n"))
    pair.exchange(*join(pair, role))


@both_roles
def test_ipv6(install, start_worker, start_peer, role):
    require_ipv6(install)
    pair = Pair(start_worker(), start_peer(TCP_AF_PRIO="inet6"))
    pair.exchange(*join(pair, role, "::1"))


@both_roles
@both_diallers
def test_libucp_may_replace_the_lane_and_no_message_is_lost(start_worker, start_peer, monkeypatch, role, ports):
    # It does so on a host with several devices. On one, it takes a wireup address that differs from the greeting's.
    honest = SockaddrWiring._own_device
    monkeypatch.setattr(
        SockaddrWiring, "_own_device", lambda self, device: attrs.evolve(honest(self, device), md_index=bool(device))
    )
    pair = Pair(start_worker(TCP_PORT_RANGE=ports, RNDV_THRESH="inf"), start_peer())
    ours, theirs = join(pair, role)
    messages, lengths = [], random.Random(0)
    for number in range(50):
        messages.append(noise(lengths.randrange(20_000), number))
        ours.tag_send(messages[-1], 1)
        pair.worker.progress()
    assert [pair.wait(pair.peer.tag_recv(len(message), 1)).data for message in messages] == messages
    pair.exchange(ours, theirs)
    channel = ours._link.am
    assert channel.key.number != next(iter(channel._connections)), "the lane was kept"
    ours.close().wait(TIMEOUT)
    assert pair.errors == []


def test_the_client_id_goes_both_ways(start_worker, start_peer):
    pair, requests = Pair(start_worker(), start_peer(options={"client_id": 2**63 + 7})), []
    listener = pair.peer.listen()
    pair.worker.connect(("127.0.0.1", listener.port), client_id=77)
    request = pair.until(listener.take)
    assert request.client_id == 77
    request.reject()
    theirs = pair.peer.connect(("127.0.0.1", pair.worker.listen(on_request=requests.append).port), send_client_id=True)
    assert pair.until(lambda: requests)[0].client_id == 2**63 + 7
    pair.to_libucp(requests[0].accept(), SINGLE)
    assert theirs.errors == []


def test_rule_88_either_side_rejects_the_other(pair):
    listener = pair.peer.listen()
    send = pair.worker.connect(("127.0.0.1", listener.port)).tag_send(b"", 1)
    pair.until(listener.take).reject()
    with pytest.raises(pyucp.Rejected):
        send.wait(TIMEOUT)
    theirs = pair.peer.connect(("127.0.0.1", pair.worker.listen(on_request=lambda request: request.reject()).port))
    assert pair.until(lambda: theirs.errors) == [Status.REJECTED]


def test_rule_77_and_field_case_6_a_server_with_another_error_mode_is_named_as_the_cause(start_worker, start_peer):
    pair = Pair(start_worker(), start_peer(tolerate=["error handling", "err_mode", "asymmetric"]))
    listener = pair.peer.listen()
    ours = pair.worker.connect(("127.0.0.1", listener.port), error_mode="none", on_error=pair._record)
    with pytest.raises(pyucp.Unsupported):
        pair.until(listener.take).accept(error_mode="peer")
    assert f"127.0.0.1:{listener.port}" in str(pair.until(lambda: pair.errors)[0])
    with pytest.raises(ConnectionError, match=r"error mode.*'none'"):
        ours.tag_send(b"", 1).wait(TIMEOUT)


@both_roles
@pytest.mark.parametrize("settled", [False, True], ids=["at once", "later"])
def test_rule_83_our_orderly_close_delivers_and_then_is_a_reset(pair, role, settled):
    ours, theirs = (joined if settled else join)(pair, role)
    for number in range(20):
        ours.tag_send(noise(4000, number), 1)
    ours.close().wait(TIMEOUT)
    assert pair.until(lambda: theirs.errors) == [Status.CONNECTION_RESET]
    assert [pair.wait(pair.peer.tag_recv(4000, 1)).data for _ in range(20)] == [noise(4000, n) for n in range(20)]
    assert pair.errors == []


@both_roles
def test_rule_83_its_orderly_close_delivers_and_then_is_a_reset(pair, role):
    _, theirs = joined(pair, role)
    for number in range(20):
        theirs.tag_send(noise(4000, number), 1)
    closing = theirs.close()
    assert isinstance(pair.until(lambda: pair.errors)[0], pyucp.ConnectionReset)
    assert len(pair.worker.unexpected_messages()) == 20
    pair.wait(closing)
    assert all(pair.worker.tag_recv(bytearray(4000), 1).done for _ in range(20))


@both_roles
def test_its_rendezvous_ends_well_though_we_close_as_soon_as_we_have_it(pair, role):
    ours, theirs = joined(pair, role)
    sent = theirs.tag_send(noise(RENDEZVOUS), 1)
    pair.worker.tag_recv(bytearray(RENDEZVOUS), 1).wait(TIMEOUT)
    ours.close().wait(TIMEOUT)
    assert pair.wait(sent).status == Status.OK


@both_roles
def test_both_close_at_once(pair, role):
    ours, theirs = joined(pair, role)
    closing = theirs.close()
    ours.close().wait(TIMEOUT)
    assert pair.wait(closing, check=False).status in (Status.OK, *LOST)
    assert pair.errors == []


@both_roles
def test_rule_82_our_forced_close_reaches_its_handler(pair, role):
    ours, theirs = joined(pair, role)
    ours.close(force=True)
    assert pair.until(lambda: theirs.errors)[0] in LOST


@both_roles
@pytest.mark.parametrize("ending", ["force", "kill"])
def test_rule_78_its_sudden_end_reaches_our_handler(start_worker, start_peer, role, ending):
    pair = Pair(start_worker(), start_peer(tolerate=["was not matched"]))
    ours, theirs = joined(pair, role)
    send = ours.tag_send(noise(RENDEZVOUS), 1, sync=True)
    theirs.close(force=True) if ending == "force" else pair.peer.kill()
    with pytest.raises(pyucp.ConnectionReset):
        send.wait(TIMEOUT)
    assert len(pair.errors) == 1


@both_roles
def test_its_keepalives_do_no_harm(start_worker, start_peer, role):
    pair = Pair(start_worker(), start_peer(KEEPALIVE_INTERVAL="20ms", TCP_KEEPIDLE="inf"))
    ours, theirs = joined(pair, role)
    pair.run_for(0.2)
    pair.exchange(ours, theirs)
    assert (pair.errors, theirs.errors) == ([], [])


def test_our_keepalive_finds_that_libucp_has_dropped_an_endpoint_to_a_worker_address(start_worker, start_peer):
    # libucp dials to answer each keepalive, and the last may still be unanswered when our worker closes.
    pair = Pair(start_worker(KEEPALIVE_INTERVAL="20ms"), start_peer(tolerate=["Connection refused"]))
    ours, theirs = pair.connect_ours("peer"), pair.connect_theirs("peer")
    pair.exchange(ours, theirs)
    pair.run_for(0.1)
    assert pair.errors == []
    theirs.close(force=True)
    assert isinstance(pair.until(lambda: pair.errors)[0], pyucp.ConnectionReset)
