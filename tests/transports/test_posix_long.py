"""Long frames over posix: one claims a run of the FIFO's slots."""

import itertools
import sys

import pytest

import pyucp
from pyucp.proto.am_id import AmId
from pyucp.study import why_protocol
from pyucp.transports.posix import wire
from tests.field.strikes import Struck
from tests.support import TIMEOUT, assert_reaches, connected, pattern, progress_until, run_idle
from tests.transports.shared_memory import RawWriter, needs

pytestmark = needs("posix")

LONGEST = wire.LONG_FRAME - 8


@pytest.mark.parametrize("version", ["v1", "v2"])
@pytest.mark.parametrize("slots", ["auto", "2", "8", "1024"])
def test_long_and_short_messages_go_round_the_fifo_in_order(make_context, slots, version):
    _, b, endpoint = connected(make_context, "posix", RNDV_THRESH="inf", POSIX_FIFO_SIZE=slots, ADDRESS_VERSION=version)
    sizes = [65_527, 65_528, 8, 65_529, 131_064, 131_065, 5000, LONGEST, LONGEST + 1] * 50
    data, buffer = memoryview(pattern(LONGEST + 1000)), bytearray(LONGEST + 1)
    messages = [data[number : number + size] for number, size in enumerate(sizes)]
    sends = [endpoint.tag_send(message, 1) for message in messages]
    for message in messages:
        assert buffer[: b.tag_recv(buffer, 1).wait(TIMEOUT).length] == bytes(message)
    pyucp.wait_all([*sends, endpoint.flush()], TIMEOUT)
    assert why_protocol(endpoint, 131_064).description == "eager long frame"
    assert (why_protocol(endpoint, LONGEST).description == "eager long frame") == (slots != "2")


def test_a_sender_with_room_for_part_of_a_run_is_idle_until_there_is_room_for_all(make_context):
    a, b, endpoint = connected(make_context, "posix")
    endpoint.ready().wait(TIMEOUT)
    run_idle(a, b)
    for _ in range(wire.OLD_DEFAULT_SLOTS - 2):
        endpoint.tag_send(b"", 2).result()
    send = endpoint.tag_send(pattern(200_000), 1)
    run_idle(a)
    assert not send.done
    assert b.tag_recv_alloc(1).wait(TIMEOUT).data == pattern(200_000)


def test_a_length_beyond_the_limit_is_refused(make_context, caplog):
    a, b, endpoint = connected(make_context, "posix")
    writer = RawWriter(b.address)
    writer.publish(writer.claim(), wire.LONG_LENGTH.pack(wire.LONG_FRAME + 1), AmId.EAGER_ONLY, flags=wire.LONG)
    progress_until(lambda: "a long frame in slot" in caplog.text, a, b)
    assert b.unexpected_messages() == []
    assert_reaches(endpoint, b)


def test_an_exception_at_any_line_leaves_no_slot_claimed(make_context):
    a, b, _ = connected(make_context, "posix")
    words, data, tracer = RawWriter(b.address, libucp=False).words, pattern(200_000), sys.gettrace()
    for line in itertools.count():
        endpoint, lines = a.connect(b.address, on_error=lambda *_: None), itertools.count()

        def trace(frame, event, argument, lines=lines, line=line):
            if event == "line" and next(lines) == line:
                raise Struck
            return trace if frame.f_code.co_name == "_send_in_buffers" else None

        try:
            sys.settrace(trace)
            endpoint.tag_send(data, 1)
            break
        except Struck:
            pass
        finally:
            sys.settrace(tracer)
        run_idle(a, b)
        assert words[wire.TAIL_WORD] == words[wire.HEAD_WORD] & wire.COUNT
        while b.tag_probe(1):
            assert b.tag_recv_alloc(1).result().data == data
    assert line > 15
    assert b.tag_recv_alloc(1).wait(TIMEOUT).data == data
