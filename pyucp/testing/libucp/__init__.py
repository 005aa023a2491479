"""Real libucp as a test peer: one worker in a subprocess, driven through ctypes.

    with LibucpPeer() as peer, pyucp.Context() as context:
        worker = context.create_worker()
        worker.connect(peer.address).tag_send(b"hello", tag=7)
        assert peer.wait(peer.tag_recv(5, tag=7), progress=worker.progress).data == b"hello"

libucp trusts its peers, so one wrong id can crash it. In a subprocess, that fails one test.
"""

from pyucp.testing.libucp.backend import LibucpBackend
from pyucp.testing.libucp.installs import Install, find_installs
from pyucp.testing.libucp.peer import LibucpPeer as LibucpPeer  # for pyucp's own tests, and not promised
from pyucp.testing.libucp.process import LibucpError

__all__ = ["Install", "LibucpBackend", "LibucpError", "find_installs"]
