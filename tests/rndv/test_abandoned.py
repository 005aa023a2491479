"""The buffer of a failed receive is kept from the allocator only while its sender could still write to it."""

import gc
import sys
import weakref

import numpy as np
import pytest

import pyucp
from tests.support import TIMEOUT, Child, hear, progress_until, say

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="cma needs Linux")

SIZE = 2**20


def announce_and_stop(config):
    worker = pyucp.Context(config).create_worker()
    say(worker.address.hex())
    endpoint = worker.connect(bytes.fromhex(hear()))
    endpoint.tag_send(bytes(SIZE), 1)
    endpoint.flush().wait(TIMEOUT)
    say(None)
    hear()


@pytest.mark.parametrize("sender_lives", [False, True])
def test_the_buffer_is_kept_only_for_a_sender_that_lives(make_context, sender_lives):
    config = {"TLS": "posix,cma", "RNDV_SCHEME": "put_zcopy", "RNDV_THRESH": "1k", "CMA_ALLOW_PTRACE": "y"}
    worker, buffer = make_context(**config).create_worker(), np.zeros(SIZE, np.uint8)
    with Child(announce_and_stop, config) as child:
        endpoint = worker.connect(child.meet(worker))
        child.hear(worker)
        if "cma" not in endpoint.transports:
            pytest.skip("the system refuses cma")
        receive, alive = worker.tag_recv(buffer, 1), weakref.ref(buffer)
        endpoint.close(force=True) if sender_lives else child.kill()
        progress_until(lambda: receive.done, worker)
        assert receive.status < 0
        del buffer
        gc.collect()
        assert (alive() is not None) == sender_lives
