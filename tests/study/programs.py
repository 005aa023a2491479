"""Runs to trace, shared by the tests of the readers and of the viewer."""

import json
import os
import signal

import pyucp
from pyucp.study import Trace
from pyucp.testing import Simulation
from tests.support import TIMEOUT, say

SECRET = b"SECRET!!"
MARKUP = '</script><img src=x onerror="document.title=1">;\n%%{init}%% #35; @DATA@ \x1b[2J'


def calm(*names, **config):
    sim = Simulation(schedule={}, config={"RNDV_THRESH": "1k", **config})
    return sim, *(sim.create_worker(name=name) for name in names)


def deadlock(*names):
    """Each waits for its send before it receives."""
    sim, a, b = calm(*names or "ab")
    a.connect(b.address).tag_send(bytes(2000), 1)
    b.connect(a.address).tag_send(bytes(2000), 2)
    sim.run()
    return Trace(sim.events)


def every_family(a, b, memory):
    """All the data, user headers and operands are `SECRET`. It needs a rendezvous threshold between the sizes."""
    endpoint, word = a.connect(b.address), int.from_bytes(SECRET, "little")
    key, handled = endpoint.unpack_rkey(memory.pack_rkey()), []
    b.set_am_handler(3, lambda message: handled.append(message.recv(bytearray(message.length))))
    for tag, data in enumerate([SECRET, SECRET * 10_000, SECRET * 40_000]):
        for sync in False, True:
            pyucp.wait_all([endpoint.tag_send(data, tag, sync=sync), b.tag_recv(bytearray(len(data)), tag)], TIMEOUT)
            endpoint.am_send(3, SECRET, data, reply=sync).wait(TIMEOUT)
    endpoint.stream_send(SECRET * 10_000)
    endpoint.put(SECRET * (memory.length // 8), memory.address, key)
    endpoint.flush().wait(TIMEOUT)
    endpoint.get(bytearray(memory.length), memory.address, key).wait(TIMEOUT)
    assert endpoint.atomic("swap", word, memory.address, key).wait(TIMEOUT) == word
    (endpoint if a is b else b.connect(a.address)).stream_recv(bytearray(80_000), waitall=True).wait(TIMEOUT)
    assert len(pyucp.wait_all(handled, TIMEOUT)) == 6


def write_trace(path, *records, **facts):
    lines = [{"format": "pyucp-trace", "version": 1, **facts}, *records, {"end": True}]
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def frame(event, time, worker, channel, tag=7):
    header = tag.to_bytes(8, "little").hex()
    return {
        "event": event,
        "time": time,
        "worker": worker,
        "channel": channel,
        "am_id": 2,
        "header": header,
        "length": 9,
    }


def hang_and_be_killed():
    context = pyucp.Context()
    a, b = context.create_worker(name="a"), context.create_worker(name="b")
    received = b.tag_recv(bytearray(1), 1)
    a.connect(b.address).tag_send(b"x", 1)
    received.wait(TIMEOUT)
    b.tag_recv(bytearray(1), 2)
    say("stuck")
    os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))


def fill_the_disk():
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))
    with pyucp.Context({"TLS": "self"}) as context:
        worker = context.create_worker()
        endpoint = worker.connect(worker.address)
        for _ in range(100):
            pyucp.wait_all([worker.tag_recv(bytearray(1), 1), endpoint.tag_send(b"x", 1)], TIMEOUT)
    say("done")
