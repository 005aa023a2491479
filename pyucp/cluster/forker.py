"""Imports pyucp once for all the ranks of a machine: `python forker.py COUNT SOCKET SCRIPT ARGS`. Linux only.

    launcher (spares.py)         forker                       each spare
    starts the forker   ------>  imports pyucp
                                 forks COUNT spares  ------>  waits on the socket
    adopts the spares   <------  says READY, and exits
    orders a rank: its variables and pipes  --------------->  becomes that rank
                        <-----------------------------------  says its process id
    tells the guardian, and opens the gate  --------------->  runs the script, in `runner.py`

A spare has made no context and read no setting, and numpy is left for its script to import. So a script can still
set variables first, and has random numbers of its own. If the forker says anything but READY, the launcher starts
an interpreter for each rank.
"""

import gc
import importlib
import json
import os
import signal
import socket
import sys
import threading
from typing import Any, Final, cast

from pyucp.cluster import runner

READY: Final = b"ready"
MAX_ORDER: Final = 1 << 20

# These are imported in the course of `join`, and not by the module that defines it.
_IMPORTED_LATE: Final = ("pyucp.core.context", "pyucp.core.promise", "hmac", "encodings.idna", "encodings.latin_1")


def main() -> None:
    if sys.platform != "linux":
        sys.exit("only Linux forks its ranks")
    count, descriptor = int(sys.argv.pop(1)), int(sys.argv.pop(1))
    gc.disable()  # imports leave next to no garbage
    _import_what_join_needs()
    if reason := _why_not_fork(script=sys.argv[1]):
        sys.exit(reason)
    gc.freeze()  # or each rank's collector would write to, and so copy, every page that they share
    gc.enable()
    for _ in range(count):
        if os.fork() == 0:
            break
    else:
        os.write(sys.stdout.fileno(), READY)
        os._exit(0)
    runner.main(gate=_become_rank(descriptor))


def _import_what_join_needs() -> None:
    from pyucp.transports.registry import BUILT_IN

    for name in ("pyucp.cluster.bootstrap", *BUILT_IN.values(), *_IMPORTED_LATE):
        importlib.import_module(name.partition(":")[0])


def _why_not_fork(script: str) -> str | None:
    """Start-up hooks, such as `sitecustomize`, may have done anything."""
    if len(os.listdir("/proc/self/task")) > 1:
        return "a thread is running, which a fork would lack"
    if "numpy" in sys.modules:
        return "numpy is loaded, and the ranks would draw the same random numbers"
    neighbours = {name.partition(".")[0] for name in os.listdir(os.path.dirname(os.path.realpath(script)))}
    if neighbours & (sys.modules.keys() - {"__main__"}):
        return "the script's folder may have its own version of a module that is loaded"
    return None


def _become_rank(descriptor: int) -> int:
    """Do what `Processes` has the system do for a new interpreter. Gives the rank's gate."""
    if sys.platform != "linux":
        raise NotImplementedError
    with socket.socket(fileno=descriptor) as orders:
        order, received, _, _ = socket.recv_fds(orders, MAX_ORDER, 4)
    if not order:  # the job has ended before it began
        os._exit(0)
    gate, *streams = received
    for standard, stream in zip((2, 1, 0), reversed(streams), strict=False):  # rank 0 keeps the launcher's input
        os.dup2(stream, standard)
        os.close(stream)
    os.environ.update(json.loads(order))
    os.setsid()
    # A shell starts a background job with SIGINT ignored. The launcher catches these two, so no rank inherits that.
    for number, usual in ((signal.SIGINT, signal.default_int_handler), (signal.SIGTERM, signal.SIG_DFL)):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, usual)
    cast(Any, threading.main_thread())._set_native_id()  # as multiprocessing does after a fork
    os.write(1, b"%d\n" % os.getpid())
    return gate


if __name__ == "__main__":
    main()
