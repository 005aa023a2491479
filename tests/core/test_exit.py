"""What was sent is delivered though the program never closes its worker: at exit, and when it is collected."""

import asyncio
import gc
import multiprocessing
import os
import subprocess
import sys
import threading

import pytest

import pyucp
from pyucp.core import collection, forks, shutdown
from tests.am.routes import needs_posix
from tests.support import TIMEOUT, Child, awaiting, descriptors, pattern, progress_until, say

COUNT, SIZE = 90, 8000  # more than a TCP receiver's window, so that the rest is still with the sender's system
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
kept = []


def count_for(transport):
    return COUNT if transport == "tcp" else 12  # what fits a FIFO


def send_all(transport, address, thread_mode="single"):
    """Every send ends OK while the receiver reads nothing, and the receiver's own message is left unread."""
    worker = pyucp.Context({"TLS": transport}).create_worker(thread_mode=thread_mode)
    endpoint = worker.connect(bytes.fromhex(address))
    endpoint.tag_send(worker.address, 0, sync=True).wait(TIMEOUT)
    say("connected")
    os.read(kept[0], 100)
    for index in range(0, count_for(transport), 3):
        endpoint.tag_send(pattern(SIZE, index), 1).wait(TIMEOUT)
        endpoint.am_send(1, data=pattern(SIZE, index + 1)).wait(TIMEOUT)
        endpoint.stream_send(pattern(SIZE, index + 2)).wait(TIMEOUT)
    worker.tag_recv(bytearray(1), 9).add_done_callback(lambda request: request.result())
    say("sent")
    os.read(kept[0], 100)
    return worker


def sender(transport, address, ending):
    kept.append(os.dup(0))  # multiprocessing closes stdin

    def send(**options):
        kept.append(send_all(transport, address, **options))

    def send_and_wait(wait, **options):
        def run():
            send(**options)
            sent.set()
            wait(kept[-1].tag_recv(bytearray(1), 8))

        sent = threading.Event()
        threading.Thread(target=run, daemon=True).start()
        sent.wait(TIMEOUT)

    async def send_in_a_loop():
        send()
        async with kept[-1].running():
            pass

    def send_after_the_main_thread():
        threading.Thread(target=lambda: (threading.main_thread().join(), send())).start()

    match ending:
        case "collected":
            send_all(transport, address)
            gc.collect()
        case "asyncio":
            asyncio.run(send_in_a_loop())
        case "thread":
            send_after_the_main_thread()
        case "daemon":
            send_and_wait(pyucp.Request.wait)
        case "shared daemon":
            send_and_wait(lambda request: request.wait(), thread_mode="multi")
        case "daemon loop":
            send_and_wait(lambda request: asyncio.run(awaiting(request)))
        case "fork child" | "fork child's thread":
            target = send if ending == "fork child" else send_after_the_main_thread
            (process := multiprocessing.get_context("fork").Process(target=target)).start()
            process.join()
        case _:
            send()
    if ending == "exit":
        sys.exit(3)
    if ending == "exception":
        raise ZeroDivisionError


ENDINGS = ["return", "exit", "exception", "collected", "asyncio", "thread", "daemon", "shared daemon", "daemon loop"]
FORKED = ["fork child", "fork child's thread"]


@pytest.mark.parametrize(
    ("transport", "ending"),
    [
        *(("tcp", ending) for ending in ENDINGS),
        *(pytest.param("tcp", ending, marks=needs_fork) for ending in FORKED),
        *(pytest.param("posix", ending, marks=needs_posix) for ending in ("return", "collected")),
    ],
)
def test_sends_that_ended_ok_arrive(make_context, transport, ending):
    worker, messages = make_context(TLS=transport).create_worker(), []
    worker.set_am_handler(1, lambda message: messages.append(bytes(message.data)))
    with Child(sender, transport, worker.address.hex(), ending, env={"UCX_TLS": transport}) as child:
        back = worker.connect(bytes(worker.tag_recv_alloc(0).wait(TIMEOUT).data))
        assert child.hear(worker) == "connected"
        child.say()
        assert child.hear() == "sent"
        back.tag_send(b"left unread", 2).wait(TIMEOUT)
        child.say()
        if transport == "posix":  # nothing holds the sender back
            child.process.wait(TIMEOUT)
        else:
            child.wait_until_asleep()
        for index in range(0, count_for(transport), 3):
            tagged, streamed = bytearray(SIZE), bytearray(SIZE)
            pyucp.wait_all([worker.tag_recv(tagged, 1), back.stream_recv(streamed, waitall=True)], TIMEOUT)
            assert [tagged, messages[index // 3], streamed] == [pattern(SIZE, index + each) for each in range(3)]
        progress_until(lambda: child.process.poll() is not None, worker)
        assert child.process.returncode == {"exit": 3, "exception": 1}.get(ending, 0)
        assert child.stderr.endswith("ZeroDivisionError\n") if ending == "exception" else child.stderr == ""


def send_once(address):
    pyucp.Context().create_worker().connect(bytes.fromhex(address)).tag_send(b"x", 1).wait(TIMEOUT)


@needs_posix
def test_a_sender_over_shared_memory_does_not_wait_for_a_receiver_that_waits_for_its_end(make_context):
    worker = make_context(TLS="posix").create_worker()
    with Child(send_once, worker.address.hex(), env={"UCX_TLS": "posix"}) as child:
        child.finish()
    assert worker.tag_recv_alloc(1).wait(TIMEOUT).data == b"x"


def send_to_a_peer_that_stops_reading(address, ending):
    shutdown.CLOSE_TIMEOUT = collection.CLOSE_TIMEOUT = 0.2
    kept.append(os.dup(0))
    kept.append(send_all("tcp", address))
    if ending == "collected":
        kept.pop()
        gc.collect()


@pytest.mark.parametrize("ending", ["return", "collected"])
def test_what_cannot_be_delivered_in_time_is_said(make_context, ending):
    worker = make_context().create_worker()
    with Child(send_to_a_peer_that_stops_reading, worker.address.hex(), ending) as child:
        worker.tag_recv_alloc(0).wait(TIMEOUT)
        child.hear(worker)
        child.say()
        child.hear()
        child.say()
        assert child.process.wait(TIMEOUT) == 0
        assert "may be lost" in child.stderr


def test_leaving_a_with_block_by_an_exception_says_what_may_be_lost(make_context, caplog, monkeypatch):
    monkeypatch.setattr(shutdown, "_FAILURE_TIMEOUT", 0.05)
    worker, silent = make_context().create_worker(), make_context().create_worker()
    worker.connect(silent.address).tag_send(b"x", 1)
    with pytest.raises(ZeroDivisionError), worker:
        raise ZeroDivisionError
    assert "may be lost" in caplog.text


def test_an_exit_handler_that_is_older_than_the_import_can_still_send(make_context):
    worker = make_context().create_worker()
    code = f"""
import atexit
atexit.register(lambda: endpoint.tag_send(b"last", 1))
import pyucp
endpoint = pyucp.Context({{"TLS": "tcp"}}).create_worker().connect({worker.address!r})
"""
    with Child(run_code, code) as child:
        assert worker.tag_recv_alloc(1).wait(TIMEOUT).data == b"last"
        child.finish(worker)


def run_code(code):
    os.execv(sys.executable, [sys.executable, "-c", code])


def fork_and_exit(address):
    worker = pyucp.Context().create_worker()
    endpoint = worker.connect(bytes.fromhex(address))
    endpoint.tag_send(b"before", 1).wait(TIMEOUT)
    if not (pid := os.fork()):
        del worker, endpoint
        gc.collect()
        sys.exit()
    os.waitpid(pid, 0)
    endpoint.tag_send(b"after", 1, sync=True).wait(TIMEOUT)


@needs_fork
def test_a_forked_child_leaves_its_parents_connections_alone(make_context):
    worker = make_context().create_worker()
    with Child(fork_and_exit, worker.address.hex()) as child:
        assert [worker.tag_recv_alloc(1).wait(TIMEOUT).data for _ in range(2)] == [b"before", b"after"]
        child.finish(worker)


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_collection_inside_the_receivers_own_progress_loses_nothing(make_context, caplog):
    receiver, before, messages = make_context().create_worker(), descriptors(), []
    workers = [pyucp.Context({"TLS": "tcp"}).create_worker()]
    endpoint = workers[0].connect(receiver.address)
    progress_until(lambda: endpoint.ready().done, receiver, *workers)  # noqa: F821
    for _ in range(COUNT):
        endpoint.am_send(1, data=bytes(SIZE)).wait(TIMEOUT)
    back = receiver.connect(workers[0].address)
    del endpoint

    def collect_the_sender(message):
        messages.append(message.length)
        if workers:
            workers.clear()
            gc.collect()
            back.tag_send(b"to a closed socket", 1).add_done_callback(lambda _: None)

    receiver.set_am_handler(1, collect_the_sender)
    progress_until(lambda: len(messages) == COUNT, receiver)
    progress_until(lambda: descriptors() <= before, receiver)
    assert caplog.records == []


@pytest.mark.parametrize("transport", ["tcp", pytest.param("posix", marks=needs_posix)])
@pytest.mark.parametrize("queued", [False, True])
def test_a_worker_that_is_collected_with_sends_still_queued_says_so(make_context, caplog, transport, queued):
    receiver = make_context(TLS=transport).create_worker(name="receiver")
    sender = pyucp.Context({"TLS": transport}).create_worker(name="sender")
    endpoint = sender.connect(receiver.address)
    pyucp.wait_all([endpoint.tag_send(b"x", 0, sync=True), receiver.tag_recv_alloc(0)], TIMEOUT)
    endpoint.tag_send(bytes(SIZE), 1).wait(TIMEOUT)
    while queued and not endpoint._link.pending:  # The receiver makes no progress, so the lane fills.
        endpoint.tag_send(bytes(SIZE), 1)
    del sender, endpoint
    gc.collect()
    warnings = [record.getMessage() for record in caplog.records]
    assert len(warnings) == queued
    assert all("sender was dropped without a close" in text and "may be lost" in text for text in warnings)
    assert receiver.tag_recv_alloc(1).wait(TIMEOUT).length == SIZE
    receiver.close()
    collection.wait_for_collected_workers()


def fork_without_the_poller():
    """As on macOS, where a child does not inherit a kqueue."""
    worker = pyucp.Context().create_worker()
    os.close(worker._driver.poller_fd)
    forks._disown_all()
    with open(os.devnull) as file:
        say(file.fileno() == worker._driver.poller_fd)


@needs_fork
def test_a_child_keeps_the_number_of_a_poller_that_it_did_not_inherit():
    """Or the poller's object would one day close a descriptor of someone else's."""
    with Child(fork_without_the_poller) as child:
        assert child.hear() is False


TWO_CONTEXTS = """
import pyucp
a, b = (pyucp.Context({"TLS": "tcp"}).create_worker() for _ in range(2))
endpoint = a.connect(b.address)
pyucp.wait_all([endpoint.tag_send(b"x", 1), b.tag_recv(bytearray(1), 1)])
endpoint.tag_send(b"y", 1).wait()
"""


def test_a_receiver_in_another_context_of_the_process_confirms_at_exit():
    ended = subprocess.run([sys.executable, "-c", TWO_CONTEXTS], capture_output=True, text=True, timeout=30)
    assert (ended.returncode, ended.stderr) == (0, "")
