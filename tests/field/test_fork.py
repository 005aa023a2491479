"""Field case 9: a process with live endpoints has children."""

import os
import signal

import psutil
import pytest

import pyucp
from tests.field import forking
from tests.support import CONFIG, SIZES, TIMEOUT, Child, pattern

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

each_route = pytest.mark.parametrize("route", ["tcp", "all", "listener"])


def meet(child, worker, route, on_error=None):
    if route != "listener":
        return worker.connect(child.meet(worker), on_error=on_error)
    with worker.listen() as listener:
        child.hear()
        child.say([listener.host, listener.port])
        return listener.accept(on_error).wait(TIMEOUT)


def start(program, route, *arguments):
    return Child(program, route == "listener", *arguments, env={"UCX_TLS": "tcp" if route == "tcp" else "all"})


@pytest.mark.parametrize(
    ("route", "thread_mode"), [("tcp", "single"), ("all", "single"), ("listener", "single"), ("all", "multi")]
)
def test_field_case_9_no_child_harms_its_parents_traffic(make_context, route, thread_mode):
    worker, errors = make_context(TLS="all", **CONFIG).create_worker(), []
    with start(forking.have_children, route, thread_mode) as parent:
        endpoint = meet(parent, worker, route, lambda _, error: errors.append(error))
        parent.say(worker.address.hex())
        complaints = parent.hear(worker)
        assert len(complaints) == 9
        assert [each for each in complaints if f"belongs to another process, {parent.process.pid}" not in each] == []
        assert parent.hear(worker) == [0] * 6  # how the children ended

        worker.tag_recv(bytearray(), 2).result()  # from the child that made a context of its own
        for size in SIZES:  # sent before the children, and echoed to receives that were posted before them too
            worker.tag_recv(buffer := bytearray(size), 1).wait(TIMEOUT)
            assert buffer == pattern(size)
            endpoint.tag_send(buffer, 1).wait(TIMEOUT)
        assert parent.hear(worker) is True
        assert (errors, worker.unexpected_messages()) == ([], [])
        parent.say()
        parent.finish(worker)


@each_route
def test_field_case_9_a_child_that_outlives_its_parent_keeps_no_connection_open(make_context, route):
    worker = make_context(TLS="all").create_worker()
    with start(forking.leave_an_orphan, route) as parent:
        receive = meet(parent, worker, route).stream_recv(bytearray(1))
        orphan, port = parent.hear(worker)
        try:
            parent.kill()
            with pytest.raises(pyucp.ConnectionReset):
                receive.wait(TIMEOUT)
            worker.listen(port=port).close()
            assert psutil.Process(orphan).status() != psutil.STATUS_ZOMBIE
        finally:
            os.kill(orphan, signal.SIGKILL)
