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

import contextlib
import gc
import importlib
import json
import os
import selectors
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any, Final, cast

from pyucp.cluster.launching import runner
from pyucp.cluster.launching.watchdog import stop_tree

READY: Final = b"ready"
MAX_REQUEST: Final = 1 << 20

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
    runner.main(start_pipe=_become_rank(descriptor))


def _import_what_join_needs() -> None:
    from pyucp.transports.registry import BUILT_IN

    for name in ("pyucp.cluster.joining.bootstrap", *BUILT_IN.values(), *_IMPORTED_LATE):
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
    with socket.socket(fileno=descriptor) as requests:
        request, received, _, _ = socket.recv_fds(requests, MAX_REQUEST, 4)
    if not request:  # the job has ended before it began
        os._exit(0)
    start_pipe, *streams = received
    for standard, stream in zip((2, 1, 0), reversed(streams), strict=False):  # rank 0 keeps the launcher's input
        os.dup2(stream, standard)
        os.close(stream)
    os.environ.update(json.loads(request))
    os.setsid()
    # A shell starts a background job with SIGINT ignored. The launcher catches these two, so no rank inherits that.
    for number, usual in ((signal.SIGINT, signal.default_int_handler), (signal.SIGTERM, signal.SIG_DFL)):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, usual)
    cast(Any, threading.main_thread())._set_native_id()  # as multiprocessing does after a fork
    os.write(1, b"%d\n" % os.getpid())
    return start_pipe


if __name__ == "__main__":
    main()


TICK: Final = 0.1
_PR_SET_CHILD_SUBREAPER: Final = 36


class ForkedRank:
    """A spare that has become a rank, with as much of `subprocess.Popen` as the launcher uses."""

    def __init__(self, pid: int, stdout: IO[bytes], stderr: IO[bytes]) -> None:
        self.pid, self.stdout, self.stderr = pid, stdout, stderr

    def wait(self) -> int:
        return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])


class ForkServer:
    """Raises `OSError` where ranks cannot be forked. Spares are this process's children, as other ranks are."""

    def __init__(self, command: Sequence[str], count: int, program: Sequence[str]) -> None:
        _adopt_orphans(True)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(_adopt_orphans, False)
            self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)  # one spare reads each, whole
            on_failure.enter_context(self._socket)
            with theirs:
                self._process = subprocess.Popen(
                    [*command, str(count), str(theirs.fileno()), *program],
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    bufsize=0,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
            on_failure.pop_all()
        self._closed = False
        self.group = self._process.pid  # of the forker, and of the spares that are not yet ranks

    def wait(self, give_up: Callable[[], object]) -> bool:
        """False if they will not come. Whatever went wrong, each rank's own interpreter will then say."""
        assert self._process.stdout is not None
        # A forker that is killed leaves its output open, in the spares that it had made.
        if not _readable(self._process.stdout, lambda: give_up() or self._process.poll() is not None):
            return False
        if self._process.stdout.read(len(READY) + 1) != READY:
            return False
        self._process.wait()
        _adopt_orphans(False)
        return True

    def take(
        self, variables: Mapping[str, str], start_pipe: int, give_up: Callable[[], object], *, with_input: bool
    ) -> ForkedRank | None:
        """None if no spare answers."""
        if sys.platform != "linux":
            return None
        with contextlib.suppress(OSError), contextlib.ExitStack() as on_failure:
            with contextlib.ExitStack() as theirs:
                streams = [] if with_input else [theirs.enter_context(open(os.devnull, "r+b")).fileno()]
                pipes = []
                for _ in ("stdout", "stderr"):
                    reading, writing = os.pipe()
                    pipes.append(on_failure.enter_context(open(reading, "rb")))
                    theirs.callback(os.close, writing)
                    streams.append(writing)
                socket.send_fds(self._socket, [json.dumps(variables).encode()], [start_pipe, *streams])
            if _readable(pipes[0], give_up) and (pid := pipes[0].readline()):
                os.waitid(os.P_PID, int(pid), os.WEXITED | os.WNOHANG | os.WNOWAIT)  # raises if it was not adopted
                on_failure.pop_all()
                return ForkedRank(int(pid), *pipes)
        return None

    def close(self) -> None:
        """End those that were not taken."""
        if self._closed:  # the group's id may be another's by now
            return
        self._closed = True
        self._socket.close()
        stop_tree(self.group, force=True)
        with self._process:  # waits for it
            pass
        _adopt_orphans(False)
        with contextlib.suppress(ChildProcessError):
            while True:
                os.waitpid(-self.group, 0)


def _readable(pipe: IO[bytes], give_up: Callable[[], object]) -> bool:
    with selectors.DefaultSelector() as selector:
        selector.register(pipe, selectors.EVENT_READ)
        while not selector.select(TICK):
            if give_up():
                return bool(selector.select(0))
    return True


def _adopt_orphans(adopt: bool) -> None:
    """Whether a descendant whose parent exits becomes this process's child."""
    if sys.platform != "linux":
        raise OSError("only Linux can hand a process to another parent")
    try:
        import ctypes
    except ImportError as error:
        raise OSError(str(error)) from None
    if ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (adopt, 0, 0, 0))) and adopt:
        raise OSError("this process may not adopt others")
