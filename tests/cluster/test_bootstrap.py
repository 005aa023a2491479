"""`join` and the coordinator, in one process."""

import contextlib
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import attrs
import pytest

import pyucp
from pyucp.cluster import RecvInfo, join
from pyucp.cluster.bootstrap import Membership, Ticket
from pyucp.cluster.coordinator import Coordinator
from pyucp.cluster.messages import MAX_MESSAGE

GOOD = Ticket(0, 2, "127.0.0.1", 1, "token").to_environment()


@pytest.fixture
def coordinator():
    with contextlib.closing(Coordinator(2)) as coordinator:
        yield coordinator


def gather(coordinator):
    with ThreadPoolExecutor() as pool:
        members = list(pool.map(lambda rank: Membership(coordinator.ticket(rank), bytes([rank, 255])), (0, 1)))
    for member in members:
        member.leave(orderly=True)
    return [member.addresses for member in members]


def test_started_alone_a_script_is_a_world_of_one():
    with join(config={"RNDV_THRESH": "64"}) as world:
        assert (world.rank, world.size) == (0, 1)
        buffer = bytearray(100)
        sent = world.send(b"x" * 100, 0, tag=4)
        world.barrier().wait(10)
        assert not sent.done  # the threshold reached the worker
        assert world.recv(buffer).wait(10) == RecvInfo(0, 4, 100)
    assert buffer == b"x" * 100
    with pytest.raises(pyucp.InvalidParam, match="closed"):
        world.send(b"", 0)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"PYUCP_RANK": "0"}, "but not PYUCP_SIZE, PYUCP_COORDINATOR, PYUCP_JOB"),
        (GOOD | {"PYUCP_RANK": "2"}, "PYUCP_RANK is '2', not a number from 0 to 1"),
        (GOOD | {"PYUCP_SIZE": "many"}, "PYUCP_SIZE is 'many'"),
        (GOOD | {"PYUCP_COORDINATOR": "127.0.0.1"}, "not HOST:PORT"),
        (GOOD | {"PYUCP_COORDINATOR": "127.0.0.1:70000"}, "port in PYUCP_COORDINATOR is '70000'"),
    ],
)
def test_a_bad_environment_is_named(variables, message):
    with pytest.raises(pyucp.ConfigError, match=message):
        Ticket.from_environment(variables)


def test_a_coordinator_that_has_gone_is_named(coordinator):
    coordinator.close()
    with pytest.raises(pyucp.Unreachable, match=r"rank 1 could not join the job at 127\.0\.0\.1:"):
        Membership(coordinator.ticket(1), b"address")


def test_a_wrong_token_is_refused_and_takes_no_ranks_place(coordinator):
    with pytest.raises(pyucp.Rejected, match="not this job's token"):
        Membership(attrs.evolve(coordinator.ticket(0), job="anoth\xe9r"), b"address")
    assert gather(coordinator) == [[b"\0\xff", b"\1\xff"]] * 2


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        (b"GET / HTTP/1.0\n", "not JSON"),
        (b"\xff\xfe\xfd\n", "not JSON"),
        pytest.param(b"[" * 50_000 + b"\n", "not JSON", id="nested"),
        pytest.param(b"x" * MAX_MESSAGE, "longer than", id="endless"),
        (b"[]\n", "no kind"),
        ({"kind": "leave"}, "expected a join"),
        ({"rank": 2}, "ranks are 0 to 1"),
        ({"rank": -1}, "ranks are 0 to 1"),
        ({"rank": True}, "no rank of type int"),
        ({"address": "xyz"}, "not hexadecimal"),
        ({"address": None}, "not hexadecimal"),
    ],
)
def test_a_malformed_message_is_refused_and_the_job_goes_on(coordinator, message, reason):
    ticket = coordinator.ticket(0)
    if isinstance(message, dict):
        message = json.dumps({"kind": "join", "job": ticket.job, "rank": 0, "address": "00"} | message).encode() + b"\n"
    where = (ticket.host, ticket.port)
    with socket.create_connection(where, 10), socket.create_connection(where, 10) as stray:  # the first says nothing
        stray.sendall(message)
        with stray.makefile("rb") as replies:
            assert reason in json.loads(replies.readline())["reason"]
        assert gather(coordinator) == [[b"\0\xff", b"\1\xff"]] * 2
