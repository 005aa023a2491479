"""Runs a script as several ranks on this machine, and sees that they all end.

Threads wait for exits, pipes and connections, and write what they learn in the roster; the main thread reads
it and decides. Each rank leads a session of its own, so Ctrl-C reaches the launcher alone, and stopping a rank
stops what it started.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from pyucp.cluster.coordinator import Coordinator
from pyucp.cluster.guardian import stop_tree
from pyucp.cluster.output import Forwarder
from pyucp.cluster.roster import Failure, signal_name

GRACE = 2.0
"""Seconds between asking the ranks to end and killing them."""

TICK = 0.1
"""Seconds between looks at the clock and at signals, which do not end a wait for a lock on every system."""

STDOUT, STDERR = 1, 2


def launch(script: str, arguments: Sequence[str], size: int, python_options: Sequence[str] = ()) -> Failure | None:
    """Run the job to its end, from the main thread. Returns the first cause if it failed."""
    with contextlib.ExitStack() as stack:
        try:
            coordinator = stack.enter_context(contextlib.closing(Coordinator(size)))
            guardian = stack.enter_context(contextlib.closing(Guardian()))
        except OSError as error:
            return Failure(f"the job could not be started: {error}", 1)
        job = Job(coordinator, guardian)
        with job.catching_signals():
            return job.run([*_python("runner.py", python_options), script, *arguments])


def _python(program: str, options: Sequence[str] = ()) -> list[str]:
    # -u: a pipe would make Python hold lines back. -P: this folder's modules must not shadow the script's.
    return [sys.executable, "-u", "-P", *options, str(Path(__file__).with_name(program))]


class Guardian:
    """The launcher's end of `guardian.py`."""

    def __init__(self) -> None:
        self._process = subprocess.Popen(
            _python("guardian.py"), stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, bufsize=0, start_new_session=True
        )

    def watch(self, pid: int) -> None:
        self._tell(f"+{pid}\n")

    def forget(self, pid: int) -> None:
        self._tell(f"-{pid}\n")

    def _tell(self, line: str) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(OSError):  # the job can go on without it
            self._process.stdin.write(line.encode())

    def close(self) -> None:
        self._process.communicate()


class Job:
    def __init__(self, coordinator: Coordinator, guardian: Guardian) -> None:
        self._coordinator = coordinator
        self._roster = coordinator.roster
        self._changed = coordinator.changed
        self._guardian = guardian
        self._running: set[int] = set()  # process ids; guarded by `_changed`
        self._forwarders: list[Forwarder] = []
        self._interruption: Failure | None = None  # a cause outside the ranks
        self._signals = 0

    @contextlib.contextmanager
    def catching_signals(self) -> Iterator[None]:
        numbers = [signal.SIGINT, signal.SIGTERM]
        hangup = getattr(signal, "SIGHUP", None)
        if hangup is not None and signal.getsignal(hangup) != signal.SIG_IGN:  # as under nohup
            numbers.append(hangup)
        previous = {number: signal.signal(number, self._on_signal) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def run(self, command: Sequence[str]) -> Failure | None:
        try:
            for rank in range(self._roster.size):
                if self._interruption is None:
                    self._start(rank, command)
            failure = self._watch()
        finally:
            self._stop()
        self._drain()
        return failure or self._interruption

    def _start(self, rank: int, command: Sequence[str]) -> None:
        label = f"[{rank:>{len(str(self._roster.size - 1))}}] "
        try:
            process = subprocess.Popen(
                command,
                env={**os.environ, **self._coordinator.ticket(rank).to_environment()},
                stdin=None if rank == 0 else subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
        except OSError as error:
            self._interrupt(Failure(f"rank {rank} could not be started: {error}", 1))
            return
        self._guardian.watch(process.pid)
        with self._changed:
            self._running.add(process.pid)
        threading.Thread(target=self._reap, args=(rank, process), name=f"exit {label}", daemon=True).start()
        for pipe, descriptor in ((process.stdout, STDOUT), (process.stderr, STDERR)):
            assert pipe is not None
            self._forwarders.append(Forwarder(pipe, label, descriptor, self._on_output_error))

    def _reap(self, rank: int, process: subprocess.Popen[bytes]) -> None:
        returncode = process.wait()
        with self._changed:
            stop_tree(process.pid, force=True)  # now, before the system gives the id to another process
            self._guardian.forget(process.pid)
            self._running.remove(process.pid)
            self._roster.exit(rank, returncode, time.monotonic())
            self._changed.notify_all()

    def _watch(self) -> Failure | None:
        with self._changed:
            while True:
                failure = self._roster.failure(time.monotonic()) or self._interruption
                if failure is not None or self._roster.all_exited:
                    return failure
                self._changed.wait(TICK)

    def _stop(self) -> None:
        deadline = time.monotonic() + GRACE
        with self._changed:
            for pid in self._running:
                stop_tree(pid, force=False)
            while self._running:
                if time.monotonic() >= deadline or self._signals > 1:
                    for pid in self._running:
                        stop_tree(pid, force=True)
                self._changed.wait(TICK)

    def _drain(self) -> None:
        """Wait for the last lines, however slowly they are read, unless the user has asked to stop."""
        ended = time.monotonic()
        for forwarder in self._forwarders:
            while not forwarder.drained(ended, TICK):
                if self._signals and time.monotonic() >= ended + GRACE:
                    return

    def _interrupt(self, failure: Failure) -> None:
        self._interruption = self._interruption or failure

    def _on_signal(self, number: int, frame: object) -> None:
        self._signals += 1
        self._interrupt(Failure(f"interrupted by {signal_name(number)}", 128 + number))

    def _on_output_error(self, error: OSError) -> None:
        self._interrupt(Failure(f"the ranks' output could not be written: {error}", 1))
