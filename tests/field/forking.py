"""The parents of field case 9. They import no pytest, so that they start quickly."""

import multiprocessing
import os
import subprocess
import sys
import time
import warnings

import pyucp
from tests.support import CONFIG, SIZES, TIMEOUT, hear, pattern, say


def _connect(worker, by_listener):
    warnings.simplefilter("ignore", DeprecationWarning)  # of a fork beside threads
    say(worker.address.hex())
    target = hear()
    endpoint = worker.connect(tuple(target) if by_listener else bytes.fromhex(target))
    endpoint.ready().wait(TIMEOUT)
    return endpoint


def _run(method, function, *arguments):
    child = multiprocessing.get_context(method).Process(target=function, args=arguments)
    child.start()
    child.join(TIMEOUT)
    return child.exitcode


def _touch(calls):
    complaints = []
    for call in calls:
        try:
            complaints.append(repr(call()))
        except pyucp.InvalidParam as error:
            complaints.append(str(error))
    say(complaints)


def _use_a_new_context(parents_address, peers_address):
    with pyucp.Context() as context:
        worker = context.create_worker()
        assert worker.address != parents_address
        worker.connect(peers_address).tag_send(b"", 2)


def have_children(by_listener, thread_mode):
    with (
        pyucp.Context(CONFIG) as context,
        context.create_worker(thread_mode=thread_mode) as worker,
        worker.listen() as listener,
        context.mem_map(64) as memory,
    ):
        endpoint = _connect(worker, by_listener)
        buffers = [bytearray(size) for size in SIZES]
        requests = [worker.tag_recv(buffer, 1) for buffer in buffers]
        requests += [endpoint.tag_send(pattern(size), 1) for size in SIZES]
        peers_address = bytes.fromhex(hear())
        if not (pid := os.fork()):
            sys.exit(0)  # through every `with`, and the interpreter's own ending
        calls = [
            lambda: endpoint.tag_send(b"from a child", 4),
            lambda: endpoint.am_send(1),
            lambda: endpoint.stream_send(b"x"),
            endpoint.close,
            lambda: worker.tag_recv(bytearray(), 1),
            lambda: worker.connect(worker.address),
            worker.progress,
            requests[0].wait,
            listener.accept,
        ]
        statuses = [
            os.waitpid(pid, 0)[1],
            _run("fork", _touch, calls),
            _run("fork", _use_a_new_context, worker.address, peers_address),
            _run("fork", context.close),
            _run("spawn", int),
            subprocess.call([sys.executable, "-c", ""]),
        ]
        say(statuses)
        pyucp.wait_all(requests, TIMEOUT)
        to_itself, word = worker.connect(worker.address), bytearray(8)
        memory.view[:8] = b"not gone"
        to_itself.get(word, memory.address, to_itself.unpack_rkey(memory.pack_rkey())).wait(TIMEOUT)
        endpoint.flush().wait(TIMEOUT)
        say(buffers == [pattern(size) for size in SIZES] and word == b"not gone")
        hear()


def leave_an_orphan(by_listener):
    worker = pyucp.Context().create_worker()
    endpoint = _connect(worker, by_listener)
    endpoint.stream_send(b"")
    endpoint.flush().wait(TIMEOUT)
    listener = worker.listen()
    if not os.fork():
        say([os.getpid(), listener.port])
        time.sleep(TIMEOUT * 2)
        os._exit(0)
    hear()
