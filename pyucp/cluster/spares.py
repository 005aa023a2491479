"""The launcher's end of `forker.py`: processes that have imported pyucp, and wait to be told which rank they are."""

import contextlib
import json
import os
import selectors
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Final

from pyucp.cluster.forker import READY
from pyucp.cluster.guardian import stop_tree

TICK: Final = 0.1
_PR_SET_CHILD_SUBREAPER: Final = 36


class Forked:
    """A spare that has become a rank, with as much of `subprocess.Popen` as the launcher uses."""

    def __init__(self, pid: int, stdout: IO[bytes], stderr: IO[bytes]) -> None:
        self.pid, self.stdout, self.stderr = pid, stdout, stderr

    def wait(self) -> int:
        return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])


class Spares:
    """Raises `OSError` where ranks cannot be forked. Spares are this process's children, as other ranks are."""

    def __init__(self, forker: Sequence[str], count: int, program: Sequence[str]) -> None:
        _adopt_orphans(True)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(_adopt_orphans, False)
            self._orders, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)  # one spare reads each, whole
            on_failure.enter_context(self._orders)
            with theirs:
                self._forker = subprocess.Popen(
                    [*forker, str(count), str(theirs.fileno()), *program],
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    bufsize=0,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
            on_failure.pop_all()
        self._closed = False
        self.group = self._forker.pid  # of the forker, and of the spares that are not yet ranks

    def wait(self, give_up: Callable[[], object]) -> bool:
        """False if they will not come. Whatever went wrong, each rank's own interpreter will then say."""
        assert self._forker.stdout is not None
        # A forker that is killed leaves its output open, in the spares that it had made.
        if not _readable(self._forker.stdout, lambda: give_up() or self._forker.poll() is not None):
            return False
        if self._forker.stdout.read(len(READY) + 1) != READY:
            return False
        self._forker.wait()
        _adopt_orphans(False)
        return True

    def take(
        self, variables: Mapping[str, str], gate: int, give_up: Callable[[], object], *, with_input: bool
    ) -> Forked | None:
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
                socket.send_fds(self._orders, [json.dumps(variables).encode()], [gate, *streams])
            if _readable(pipes[0], give_up) and (pid := pipes[0].readline()):
                os.waitid(os.P_PID, int(pid), os.WEXITED | os.WNOHANG | os.WNOWAIT)  # raises if it was not adopted
                on_failure.pop_all()
                return Forked(int(pid), *pipes)
        return None

    def close(self) -> None:
        """End those that were not taken."""
        if self._closed:  # the group's id may be another's by now
            return
        self._closed = True
        self._orders.close()
        stop_tree(self.group, force=True)
        with self._forker:  # waits for it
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
