"""Production, tracing and the simulator run the same protocol code, and a changed protocol is never bypassed."""

import sys
from pathlib import Path

import pytest

import pyucp
from pyucp.proto.protocol import Protocol
from pyucp.rma.offload import PutBcopy
from pyucp.tag.send import EagerShort
from pyucp.testing import Simulation
from tests.am.routes import needs_posix
from tests.support import TIMEOUT, run_idle

PACKAGE = Path(pyucp.__file__).parent
RECEIVERS = ("tag/receiver.py", "tag/receive.py", "tag/arrivals.py", "am/receiver.py", "stream/receiver.py")
SIZES = (0, 8, 5000, 20_000)


def steps_of(host, idle):
    """Runs a message of each family and size. Gives, for each, the frames sent and the protocol functions called."""
    a, b = host.create_worker(), host.create_worker()
    near, far = a.connect(b.address), b.connect(a.address)
    memory = host.mem_map(max(SIZES))
    key, handled, steps = near.unpack_rkey(memory.pack_rkey()), [], []
    b.set_am_handler(1, lambda message: handled.append(message.data))
    operations = [
        lambda size: [b.tag_recv(bytearray(size), 1), near.tag_send(bytes(size), 1)],
        lambda size: [near.am_send(1, b"header", bytes(size))],
        lambda size: [far.stream_recv(bytearray(size), waitall=True), near.stream_send(bytes(size))],
        lambda size: [near.put(bytes(size), memory.address, key), near.get(bytearray(size), memory.address, key)],
        lambda size: [near.atomic("add", 1, memory.address, key)],
    ]

    def note(frame, event, _):
        code, subject = frame.f_code, frame.f_locals.get("self")
        if event != "call":
            return
        if code.co_name in ("am_send", "am_zcopy") and "transports" in code.co_filename:
            steps[-1].append((frame.f_locals["am_id"], len(frame.f_locals["header"]), len(frame.f_locals["payload"])))
        elif isinstance(subject, Protocol) or Path(code.co_filename).as_posix().endswith(RECEIVERS):
            steps[-1].append(code.co_qualname)

    for profile in None, note:  # The first pass wires up, and builds the tables.
        steps.clear()
        for operation in operations:
            for size in SIZES:
                steps.append([])
                sys.setprofile(profile)
                try:
                    pyucp.wait_all(operation(size), TIMEOUT)
                    idle(a, b)
                finally:
                    sys.setprofile(None)
    return steps


@pytest.mark.parametrize("transport", ["tcp", pytest.param("posix", marks=needs_posix)])
def test_a_traced_run_sends_the_same_frames_by_the_same_calls(make_context, tmp_path, transport):
    plain = steps_of(make_context(TLS=transport), run_idle)
    assert steps_of(make_context(TLS=transport, TRACE=str(tmp_path)), run_idle) == plain
    assert plain[1][:1] == ["TagReceive.__init__"]
    assert {"EagerSingle.send_frame", "TagReceiver.on_only", "TagReceive.take"} < set(plain[1])
    assert "SingleFragment.progress" not in plain[1]  # It went inline.


@pytest.mark.parametrize("seed", range(3))
def test_a_simulation_runs_alike_with_and_without_its_trace(seed):
    runs = []
    for keep_events in True, False:
        with Simulation(seed=seed, keep_events=keep_events) as simulation:
            runs.append(steps_of(simulation, lambda *_, simulation=simulation: simulation.run()))
    assert runs[0] == runs[1]


class UpperPayload(EagerShort):
    name = "egr/upper"

    def payload(self, send):
        return bytes(send.data[:]).upper()


class UpperFrame(EagerShort):
    name = "egr/upper"

    def send_frame(self, link, tag, payload, completion):
        return super().send_frame(link, tag, bytes(payload).upper(), completion)


@pytest.mark.parametrize("protocol", [UpperPayload, UpperFrame])
@pytest.mark.parametrize("transport", ["self", "tcp", pytest.param("posix", marks=needs_posix)])
def test_a_changed_protocol_runs_for_every_message(protocol, transport):
    with pyucp.Context({"TLS": transport}, protocols=[protocol]) as context:
        a = context.create_worker()
        b = a if transport == "self" else context.create_worker()
        endpoint = a.connect(b.address)
        for _ in range(3):
            received, _ = pyucp.wait_all([b.tag_recv_alloc(7), endpoint.tag_send(b"hello", 7)], TIMEOUT)
            assert received.data == b"HELLO"
        assert "egr/upper" in endpoint.explain()


@needs_posix
def test_a_changed_put_is_not_bypassed_by_a_direct_access():
    class Counted(PutBcopy):
        name = "put/counted"
        moves = 0

        def move(self, *arguments):
            Counted.moves += 1
            return super().move(*arguments)

    with pyucp.Context({"TLS": "posix"}, protocols=[Counted]) as context:
        endpoint, memory = context.create_worker().connect(context.create_worker().address), context.mem_map(2**20)
        key = endpoint.unpack_rkey(memory.pack_rkey())
        for _ in range(3):
            endpoint.put(b"x" * 2**20, memory.address, key).wait(TIMEOUT)
        assert (Counted.moves, memory.view[-1]) == (3, ord("x"))
