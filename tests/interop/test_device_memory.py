"""pyucp's staging of a device's memory, against a libucp that has only host memory."""

import pytest

from pyucp.testing import Simulation
from tests.interop.peers import Pair, noise

SIZE, FRAGMENT = 2_000_001, 300_000


@pytest.mark.parametrize("tls", ["tcp", "posix,cma"])
def test_a_rendezvous_goes_into_and_out_of_a_device(install, start_worker, start_peer, tls):
    settings = {"TLS": tls, "RNDV_THRESH": "64k"}
    pair = Pair(start_worker(**settings, RNDV_FRAG_SIZE=f"host:{FRAGMENT}"), start_peer(**settings))
    ours, theirs, memory = pair.connect_ours(), pair.connect_theirs(), Simulation().device_memory(SIZE)

    received = pair.worker.tag_recv(memory, 1)
    pair.wait(theirs.tag_send(noise(SIZE), 1))
    pair.until(lambda: received.done)
    assert (received.result().length, bytes(memory) == noise(SIZE)) == (SIZE, True)
    assert (max(memory.copies) == FRAGMENT) == (install.release >= (1, 19))  # older ones get one RTR

    sent = ours.tag_send(memory, 2)
    assert pair.wait(pair.peer.tag_recv(SIZE, 2)).data == noise(SIZE)
    pair.until(lambda: sent.done)
    sent.result()
