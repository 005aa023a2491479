"""This package runs real libucp as a test peer: one worker in a subprocess, driven through ctypes.

    with LibucpPeer() as peer, pyucp.Context() as context:
        worker = context.create_worker()
        worker.connect(peer.address).tag_send(b"hello", tag=7)
        assert peer.wait(peer.tag_recv(5, tag=7), progress=worker.progress).data == b"hello"

libucp trusts its peers, so one wrong id can crash it. In a subprocess, a crash fails only one test, and one test run
can use several releases.

The subprocess is the *child*, and the test's process is the *parent*. The parent sends the child a *command* for each
call, over a pipe, and gets one reply. Each command has a number, its *key*, which from then on names whatever the
command made: an endpoint, a request or a region. What happens later, such as the end of a request, comes back as an
*event* under that key. The child makes progress by itself, as a separate C program would.

Read the modules in this order:

    peer        `LibucpPeer`, which has the methods of a pyucp worker
    endpoint    the parent's handle on an endpoint
    operation   the parent's handle on a request
    handles     its handles on messages, listeners and mapped memory
    process     starting the child, and exchanging commands and events with it
    child/      the program that runs in the subprocess
    installs    finding the copies of libucp on this machine
    backend     libucp as a backend of `TagMatchingMachine`
"""

from pyucp.testing.libucp.backend import LibucpBackend
from pyucp.testing.libucp.installs import Install, find_installs
from pyucp.testing.libucp.peer import LibucpPeer as LibucpPeer  # It serves pyucp's own tests, and may change.
from pyucp.testing.libucp.process import LibucpError

__all__ = ["Install", "LibucpBackend", "LibucpError", "find_installs"]
