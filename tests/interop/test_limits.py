"""libucp as the peer that sends too much."""

import sys

import pytest

import pyucp
from tests.interop.peers import Pair, noise


@pytest.mark.parametrize("transport", ["tcp", "posix"] if sys.platform == "linux" else ["tcp"])
def test_receives_get_what_was_kept_and_then_fail(start_worker, start_peer, caplog, transport):
    pair = Pair(start_worker(TLS=transport, MAX_UNEXPECTED="100k"), start_peer(TLS=transport, tolerate=[""]))
    theirs, buffer = pair.connect_theirs(), bytearray(4096)
    for tag in range(24):
        pair.wait(theirs.tag_send(noise(4096), tag))
    pair.until(lambda: caplog.messages)
    assert "PYUCP_MAX_UNEXPECTED=100k" in caplog.messages[0]
    for tag in range(23):
        assert (pair.worker.tag_recv(buffer, 0, 0).result().sender_tag, buffer) == (tag, noise(4096))
    with pytest.raises(pyucp.NoMemory, match=r"tag 0x17 .* was not kept"):
        pair.worker.tag_recv(buffer, 0, 0).result()
