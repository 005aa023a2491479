"""Field cases 7 and 8 under asyncio: Ctrl-C ends any await, and an idle one burns no core."""

import asyncio
import contextlib
import signal
import time

import psutil
import pytest

import pyucp
from tests.support import CONFIG, RENDEZVOUS, TIMEOUT, Child, hear, pattern, progress_until, say


def interrupted(address, during):
    async def announce_and_await(request):
        asyncio.get_running_loop().call_later(0.05, say, "waiting")
        await request

    async def finish():
        await (worker.tag_recv(buffer, 1) if during == "receive" else request)
        if during == "receive":
            assert buffer == b"late"

    with pyucp.Context(CONFIG) as context:
        worker, buffer = context.create_worker(), bytearray(4)
        endpoint = worker.connect(bytes.fromhex(address))
        if during in ("flush", "close"):
            endpoint.tag_send(b"x", 3)
        request = {
            "connect": endpoint.ready,
            "receive": lambda: worker.tag_recv(buffer, 1),
            "send": lambda: endpoint.tag_send(pattern(RENDEZVOUS), 2),
            "flush": endpoint.flush,
            "close": endpoint.close,
        }[during]()
        try:
            asyncio.run(announce_and_await(request))
        except KeyboardInterrupt:
            say(worker.address.hex())
        asyncio.run(finish())
        say("finished")


@pytest.mark.parametrize("during", ["connect", "receive", "send", "flush", "close"])
def test_field_case_7_ctrl_c_ends_an_await_and_the_program_can_await_again(make_context, during):
    worker, buffer = make_context().create_worker(), bytearray(RENDEZVOUS)
    with Child(interrupted, worker.address.hex(), during) as child:
        assert child.hear() == "waiting"  # this worker makes no progress, so nothing there can end
        child.process.send_signal(signal.SIGINT)
        address = bytes.fromhex(child.hear())
        received = worker.tag_recv(buffer, 2)
        if during == "receive":
            worker.connect(address).tag_send(b"late", 1)
        assert child.hear(worker) == "finished"
        child.finish(worker)
        if during == "send":
            progress_until(lambda: received.done, worker)
            assert buffer == pattern(RENDEZVOUS)


def idle(transports, thread_mode):
    async def main():
        for _ in range(2):
            await worker.tag_recv(bytearray(1), 1)
            say("received")

    with pyucp.Context({"TLS": transports}) as context:
        worker = context.create_worker(thread_mode=thread_mode)
        say(worker.address.hex())
        asyncio.run(main())
        hear()


def test_field_case_8_idle_awaits_use_no_cpu_and_still_see_a_message(make_context):
    worker, seconds = make_context(TLS="all").create_worker(), 2.0
    with contextlib.ExitStack() as stack:
        kinds = [(transports, mode) for transports in ("tcp", "all") for mode in ("single", "multi")]
        children = [stack.enter_context(Child(idle, *kind)) for kind in kinds]
        endpoints = [worker.connect(bytes.fromhex(child.hear())) for child in children]

        def message_each():
            for child, endpoint in zip(children, endpoints, strict=True):
                endpoint.tag_send(b"x", 1).wait(TIMEOUT)
                assert child.hear(worker) == "received"

        def cpu_times():
            return [sum(psutil.Process(child.process.pid).cpu_times()[:2]) for child in children]

        message_each()
        before = cpu_times()
        time.sleep(seconds)
        assert max(end - start for start, end in zip(before, cpu_times(), strict=True)) < 0.02 * seconds
        message_each()
        for child in children:
            child.say()
            child.finish(worker)
