"""A plug-in protocol is used exactly where both sides have it, and a mistake in one is named."""

import ast
import contextlib
import gc
import struct
import tracemalloc
import zlib

import pytest

import pyucp
from pyucp.core.protocols import PROTOCOLS as BUILT_IN
from pyucp.proto import engine
from pyucp.proto.am_id import AmId
from pyucp.proto.plug_in_header import PLUG_IN, PROTOCOLS
from pyucp.protocols import (
    RENDEZVOUS_PRIORITY,
    Candidate,
    Copying,
    Operation,
    PlugInHeader,
    Protocol,
    SingleFragment,
    TagReceiver,
)
from pyucp.study import Trace, why_protocol
from pyucp.testing import SimulatedDevice, Simulation, check_protocol, explore
from pyucp.testing.boundaries import boundary_sizes
from tests.am.routes import needs_posix
from tests.proto.plug_ins import DEFLATED, PAGE, SOURCE, TEXT, CompressedEager, WiderLength, from_the_page
from tests.support import TIMEOUT, pattern, progress_until

HAS = [CompressedEager]
SIDES = {
    "both have it": (HAS, HAS, True),
    "the sender lacks it": ([], HAS, False),
    "the receiver lacks it": (HAS, [], False),
    "the versions differ in a header": (HAS, [WiderLength], False),
}


@pytest.fixture
def make_worker(tmp_path):
    """Makes traced workers, each in a context of its own."""
    with contextlib.ExitStack() as stack:

        def make(name, protocols, transport="tcp"):
            context = pyucp.Context({"TLS": transport, "TRACE": str(tmp_path)}, protocols=protocols)
            stack.callback(close_at_once, context)
            return context.create_worker(name=name)

        yield make


def close_at_once(context):
    with contextlib.suppress(TimeoutError):
        context.close(timeout=0)


def burst(endpoint, receiver, *workers):
    """Sends of several protocols, all posted at once, arrive whole and in order."""
    messages = [TEXT, b"tiny", pattern(300), pattern(200_000), TEXT[::-1], b"", TEXT * 2]
    sends = [endpoint.tag_send(message, 7) for message in messages]
    buffers = [bytearray(200_000) for _ in messages]
    receives = [receiver.tag_recv(buffer, 7) for buffer in buffers]
    progress_until(lambda: all(request.done for request in sends + receives), receiver, *workers)
    assert [send.result() for send in sends] == [None] * len(sends)
    assert [buffer[: each.result().length] for buffer, each in zip(buffers, receives, strict=True)] == messages


def names_sent(trace, worker):
    return [arrow.name for arrow in trace._timeline.arrows if arrow.source.name == worker]


@pytest.mark.parametrize("route", ["tcp", pytest.param("posix", marks=needs_posix), "socket address"])
@pytest.mark.parametrize("sides", SIDES)
def test_a_plug_in_is_used_only_if_both_sides_have_it(make_worker, tmp_path, sides, route):
    ours, theirs, used = SIDES[sides]
    transport = "tcp" if route == "socket address" else route
    a, b = make_worker("a", ours, transport), make_worker("b", theirs, transport)
    if route == "socket address":
        listener = b.listen("127.0.0.1", 0)
        endpoint, accept = a.connect(("127.0.0.1", listener.port)), listener.accept()
        burst(endpoint, b, a)
        way_back = accept.result()
    else:
        endpoint = a.connect(b.address)
        burst(endpoint, b, a)
        way_back = b.connect(a.address)
    burst(way_back, a, b)
    trace = Trace.read(tmp_path)
    for worker in "a", "b":
        assert names_sent(trace, worker).count("DEFLATED") == (4 if used else 0)
    assert ("egr/deflate" in endpoint.explain()) is used


def test_a_worker_uses_its_plug_in_with_itself(make_worker, tmp_path):
    worker = make_worker("a", HAS, "self")
    burst(worker.connect(worker.address), worker)
    assert names_sent(Trace.read(tmp_path), "a").count("DEFLATED") == 4


@pytest.mark.parametrize("by_port", [False, True])
@pytest.mark.parametrize("sides", SIDES)
def test_sends_posted_before_crossing_agreements_keep_their_order(sides, by_port):
    ours, theirs, used = SIDES[sides]
    for seed in range(12):
        with Simulation(seed, protocols=ours) as sim:
            a, b = sim.create_worker(name="a"), sim.create_worker(name="b", protocols=theirs)
            if by_port:
                listener = b.listen("127.0.0.1", 0)
                near = a.connect(("127.0.0.1", listener.port))
                far = listener.accept().wait()
            else:
                near, far = a.connect(b.address), b.connect(a.address)
            early = far.tag_send(TEXT, 8)
            burst(near, b, a)
            pyucp.wait_all([early, a.tag_recv(bytearray(len(TEXT)), 8)])
            assert ("DEFLATED" in names_sent(Trace(sim.events), "b")) is used


def test_every_order_of_two_crossing_agreements_ends_in_the_plug_in():
    def program(sim):
        a, b = sim.create_worker(), sim.create_worker()
        endpoints = a.connect(b.address), b.connect(a.address)
        pyucp.wait_all([endpoint.ready() for endpoint in endpoints])
        return [why_protocol(endpoint, len(TEXT)).protocol for endpoint in endpoints]

    assert [outcome.value for outcome in explore(program, protocols=HAS, max_runs=100)] == [["egr/deflate"] * 2]


def test_workers_without_plug_ins_exchange_no_agreement():
    with Simulation() as sim:
        a, b = sim.create_worker(name="a"), sim.create_worker()
        burst(a.connect(b.address), b, a)
        assert "PROTOCOLS" not in Trace(sim.events).text(details=True)


def test_a_send_says_that_it_waits_for_the_agreement_and_fails_if_the_peer_dies():
    with Simulation(schedule={}, protocols=HAS) as sim:
        a, b = sim.create_worker(), sim.create_worker()
        sim.before("PROTOCOLS", lambda: sim.partition(a, b))
        send = a.connect(b.address).tag_send(TEXT, 1)
        sim.run()
        assert "which plug-in protocols it has" in send.explain()
        assert a.pending_requests() == [send]
        sim.crash(b)
        sim.heal()
        with pytest.raises(pyucp.ConnectionReset):
            send.wait()


def test_an_unused_endpoint_closes_while_its_peer_makes_no_progress(make_worker):
    a, b = make_worker("a", HAS), make_worker("b", HAS)
    closing = a.connect(b.address).close()
    progress_until(lambda: closing.done, a)
    closing.result()
    burst(a.connect(b.address), b, a)


def test_a_close_waits_for_the_sends_behind_the_agreement():
    with Simulation(protocols=HAS) as sim:
        a, b = sim.create_worker(), sim.create_worker()
        endpoint, buffer = a.connect(b.address), bytearray(len(TEXT))
        pyucp.wait_all([endpoint.tag_send(TEXT, 1), endpoint.close(), b.tag_recv(buffer, 1)])
        assert buffer == TEXT


def test_an_endpoint_dropped_during_the_agreement_is_released(make_worker):
    a, b = make_worker("a", HAS), make_worker("b", HAS)
    a.connect(b.address)
    gc.collect()
    progress_until(lambda: not list(a._engine.links.values()), a, b)


def test_selection_says_why_a_plug_in_is_unused_and_which_setting_brings_it_back():
    with Simulation(schedule={}, config={"RNDV_THRESH": "100"}, protocols=HAS) as sim:
        a, b, c = sim.create_worker(), sim.create_worker(), sim.create_worker(protocols=[WiderLength])
        to_b, to_c = a.connect(b.address), a.connect(c.address)
        pyucp.wait_all([to_b.ready(), to_c.ready()])
        (ours,) = [each for each in why_protocol(to_b, 400).candidates if each.protocol == "egr/deflate"]
        assert (ours.chosen, ours.wins_with) == (False, {"UCX_RNDV_THRESH": "auto"})
        assert "other headers" in why_protocol(to_c, 400).unfit["egr/deflate"]


def test_the_boundary_sizes_include_those_of_a_plug_in():
    edge = {PAGE.SMALLEST - 1, PAGE.SMALLEST}
    assert edge <= set(boundary_sizes({"TLS": "tcp"}, protocols=HAS)) - set(boundary_sizes({"TLS": "tcp"}))
    with Simulation(schedule={}, protocols=HAS) as sim:
        endpoint = sim.create_worker().connect(sim.create_worker().address)
        with pytest.raises(pyucp.InvalidParam, match=r"must be ready\(\)"):
            boundary_sizes(endpoint)
        endpoint.ready().wait()
        assert edge <= set(boundary_sizes(endpoint))


def test_the_codes_are_those_of_the_wire_format_page():
    assert DEFLATED.pack(7, 9) == struct.pack("<IQI", zlib.crc32(b"DEFLATED tag:Q length:I"), 7, 9)
    with Simulation(config={"TRACE_PAYLOAD": "inf"}, protocols=HAS) as sim:
        sim.create_worker().connect(sim.create_worker().address).ready().wait()
        listed = {each.payload for each in sim.events if getattr(each, "am_id", 0) == PROTOCOLS.am_id}
    assert listed == {struct.pack("<I", zlib.crc32(b"egr/deflate" + PLUG_IN.pack(DEFLATED.code)))}


BOMB = zlib.compress(bytes(4 << 20), 9)
BAD_FRAMES = {
    "belongs to no protocol": (PLUG_IN.am_id, PLUG_IN.pack(1)),
    "PLUG_IN has 2 bytes": (PLUG_IN.am_id, b"ab"),
    "DEFLATED has 5 bytes": (PLUG_IN.am_id, DEFLATED.pack(1, 300)[:5]),
    "no whole number of codes": (PROTOCOLS.am_id, PROTOCOLS.pack(1, 0) + b"abc"),
    "claims 4194304 bytes": (PLUG_IN.am_id, DEFLATED.pack(1, 4 << 20) + BOMB),
    "does not hold the 300 bytes": (PLUG_IN.am_id, DEFLATED.pack(1, 300) + BOMB),
}


@pytest.mark.parametrize("cause", BAD_FRAMES)
def test_a_bad_frame_drops_its_connection_and_expands_to_nothing(cause):
    with Simulation(schedule={}, protocols=HAS) as sim:
        a, b = sim.create_worker(), sim.create_worker()
        endpoint = a.connect(b.address)
        endpoint.ready().wait()
        endpoint._link.send_control(*BAD_FRAMES[cause])
        tracemalloc.start()
        try:
            sim.run()
            assert tracemalloc.get_traced_memory()[1] < 1 << 20
        finally:
            tracemalloc.stop()
        with pytest.raises(pyucp.ConnectionReset, match=cause):
            endpoint.flush().wait()
        assert not b.unexpected_messages()


def test_a_fault_in_a_handler_comes_out_of_the_wait():
    faulty = from_the_page(("tag, length = DEFLATED.parse(frame)", "1 / 0")).CompressedEager
    context = pyucp.Context({"TLS": "tcp"}, protocols=[faulty])
    a, b = context.create_worker(), context.create_worker()
    a.connect(b.address).tag_send(TEXT, 1)
    with pytest.raises(ZeroDivisionError):
        b.tag_recv(bytearray(len(TEXT)), 1).wait(TIMEOUT)
    close_at_once(context)


def variant(**members):
    return type("Variant", (CompressedEager,), {"name": "variant", **members})


BAD_LISTS = {
    "a list of classes": CompressedEager,
    "must be a subclass of pyucp.protocols.Protocol, not <class 'int'>": [int],
    "must be a subclass of pyucp.protocols.Protocol, not <": [CompressedEager(64)],
    "does not define name, operations, probe, progress": [type("Empty", (Protocol,), {})],
    "'egr/deflate' is taken": [CompressedEager, WiderLength],
    "'egr/short' is taken": [variant(name="egr/short")],
    "DEFLATED of variant collides with DEFLATED of egr/deflate": [*HAS, variant(headers=WiderLength.headers)],
    "the name of Variant must be a str": [variant(name=5)],
    "operations of variant must be a tuple": [variant(operations=CompressedEager.operations[0])],
    "headers of variant must be a tuple": [variant(headers=DEFLATED)],
    "DEFLATED is given a handler, but no protocol has it among its headers": [variant(headers=())],
}


@pytest.mark.parametrize("host", [pyucp.Context, Simulation])
@pytest.mark.parametrize("cause", BAD_LISTS)
def test_a_bad_list_of_protocols_is_refused_with_its_cause(host, cause):
    with pytest.raises((TypeError, pyucp.InvalidParam), match=cause), host(protocols=BAD_LISTS[cause]) as made:
        made.create_worker()


def test_two_protocols_may_share_a_header():
    with Simulation(protocols=[variant(), *HAS]) as sim:
        a, b = sim.create_worker(), sim.create_worker(protocols=HAS)
        burst(a.connect(b.address), b, a)
        assert "(egr/deflate)" in Trace(sim.events).text()


@pytest.mark.parametrize(
    ("name", "fields", "cause"),
    [
        ("deflated", {}, "capitals"),
        (31, {}, "capitals"),
        ("RTS", {}, "RTS is pyucp's"),
        ("MINE", {"tag": "QQ"}, "tag of MINE needs the struct code of one value"),
        ("MINE", {"tag": int}, "tag of MINE needs the struct code of one value"),
        ("MINE", {"digest": "45s"}, "49 bytes with its code, and a header may have 48"),
    ],
)
def test_a_bad_header_is_refused_with_its_cause(name, fields, cause):
    with pytest.raises(pyucp.InvalidParam, match=cause):
        PlugInHeader(name, **fields)


def test_the_page_imports_only_public_names():
    for node in ast.walk(ast.parse(SOURCE)):
        if isinstance(node, ast.ImportFrom):
            assert node.module == "pyucp.protocols"
            assert {alias.name for alias in node.names} <= set(pyucp.protocols.__all__)


def test_every_frame_of_a_built_in_protocol_gets_its_handler_from_an_install(monkeypatch):
    """With no built-in protocols, a worker handles only the frames that belong to none."""

    def handled():
        with Simulation() as sim:
            handlers = sim.create_worker()._engine.handlers
            return {AmId(n).name for n, handler in enumerate(handlers) if handler.func is not engine._refuse}

    assert all(issubclass(protocol, Protocol) for protocol in BUILT_IN)
    assert {"EAGER_ONLY", "RNDV_RTS", "AM_SINGLE", "STREAM_DATA", "PUT"} < handled()
    monkeypatch.setattr("pyucp.core.worker.PROTOCOLS", ())
    assert handled() == {"WIREUP", "PROTOCOLS", "PLUG_IN", "CREDIT_REQUEST", "CREDIT_GRANT"}


ASKING = PlugInHeader("ASKING", tag="Q", link_id="Q", send_id="Q")
RECEIPT = PlugInHeader("RECEIPT", send_id="Q")


class Receipted(SingleFragment):
    """An eager send that ends only once the peer's worker has the message, so that it has frames in both directions."""

    name, description, operations = "egr/receipt", "eager, with a receipt", (Operation.TAG_SEND,)
    headers, header_size, copying, needs_remote_id = (ASKING, RECEIPT), ASKING.size, Copying.BCOPY, True

    @classmethod
    def probe(cls, query):
        return (Candidate(offer.protocol, offer.cost, 0, RENDEZVOUS_PRIORITY) for offer in super().probe(query))

    def envelope(self, transfer):
        return transfer

    def send_frame(self, link, send, payload, completion):
        status = link.am.am_send(
            ASKING.am_id, ASKING.pack(send.tag, link.remote_id, send.expose()), payload, completion
        )
        send.holds += status != pyucp.Status.NO_RESOURCE
        return status

    @classmethod
    def install(cls, engine):
        def on_asking(frame, origin):
            tag, link_id, send_id = ASKING.parse(frame)
            engine.part(TagReceiver).on_message(tag, bytes(frame[ASKING.size :]), origin)
            if (link := engine.links.find(link_id)) is not None:
                link.send_control(RECEIPT.am_id, RECEIPT.pack(send_id))

        def on_receipt(frame, origin):
            if (send := engine.transfers.find(*RECEIPT.parse(frame))) is not None:
                send.release()

        engine.handle(ASKING, on_asking)
        engine.handle(RECEIPT, on_receipt)


def test_a_protocol_with_an_answer_passes_the_checks_and_is_traced_as_one_message():
    check_protocol(Receipted, devices=[SimulatedDevice(segment_size=1024)], seeds=1)
    with Simulation(schedule={}, protocols=[Receipted]) as sim:
        a, b = sim.create_worker(), sim.create_worker()
        a.connect(b.address).tag_send(TEXT, 7).wait()
        assert b.tag_recv(bytearray(len(TEXT)), 7).done
        (message,) = (timeline := Trace(sim.events)._timeline).messages
        labels = [arrow.label for arrow in timeline.arrows if arrow.message is message]
    assert labels == ["ASKING tag 0x7, 420 B", "RECEIPT 0 B"]


def test_triggers_and_steps_tell_the_frames_of_plug_ins_apart():
    with Simulation(schedule={}, protocols=HAS) as sim:
        assert not sim.after("deflated", lambda: None).fired
        with pytest.raises(pyucp.InvalidParam, match=r"no frame is called 'RECEIPT'; there are .*DEFLATED"):
            sim.before("RECEIPT", lambda: None)
        a, b = sim.create_worker(protocols=[Receipted]), sim.create_worker(protocols=[Receipted])
        crash = sim.before("RECEIPT", lambda: sim.crash(b), nth=2)
        endpoint = a.connect(b.address)
        sends = [endpoint.tag_send(TEXT, 7) for _ in range(2)]
        steps = [step.what for step in iter(sim.step, None)]
        assert crash.fired
        assert steps.count("ASKING") == 2
        assert [send.status for send in sends] == [pyucp.Status.OK, pyucp.Status.CONNECTION_RESET]
