"""This module starts the subprocess that holds libucp, sends it commands, and says why it stopped."""

import itertools
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pyucp.base.errors import error_for
from pyucp.testing.libucp.child.channel import Channel, Fields, Payload

T = TypeVar("T")
Sink = Callable[[Fields, bytearray], None]

# A wait sleeps this many seconds between looks at a condition that no descriptor announces.
POLL_INTERVAL = 0.0005
# An error quotes this many characters from the end of the child's output.
LOG_TAIL = 4000


class LibucpError(RuntimeError):
    """libucp is missing, or its process has crashed, has stopped answering, or was used wrongly."""


def child_command(entry: str, *arguments: str) -> list[str]:
    """Give the command line that calls the function `entry` of `child/main.py` in a new interpreter.

    `child` is imported as a top-level package, so that it starts without loading pyucp and numpy.
    """
    program = f"import sys; sys.path.append(sys.argv[1]); from child.main import {entry}; {entry}(*sys.argv[2:])"
    # -u also unbuffers C's stdout, where libucp logs.
    return [sys.executable, "-I", "-S", "-u", "-c", program, str(Path(__file__).parent), *arguments]


class ChildProcess:
    """This is the parent's end of the pipes to one child.

    Each command has a key and gets one reply. What the command made may report later, in events under the same key.
    `sinks` has the function that takes the events of each key.
    """

    def __init__(self, name: str, library: Path, env: Mapping[str, str], timeout: float) -> None:
        self.name = name
        self.timeout = timeout
        self.sinks: dict[int, Sink] = {}
        self._keys = itertools.count(1)
        self._replies: dict[int, tuple[Fields, bytearray]] = {}
        # Once the child has gone, this says how, in words that follow its name in an error.
        self._ended: str | None = None
        self._final_log = ""
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `end`)
        their_input, our_output = os.pipe()
        our_input, their_output = os.pipe()
        self._channel = Channel(our_input, our_output)
        try:
            self.popen = subprocess.Popen(
                child_command("serve", str(library), str(their_input), str(their_output)),
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=(their_input, their_output),
                env=env,
            )
        finally:
            os.close(their_input)
            os.close(their_output)

    @property
    def running(self) -> bool:
        return self._ended is None

    def log(self) -> str:
        """Give all that the child has printed so far."""
        if self._log.closed:
            return self._final_log
        if sys.platform == "win32":
            raise OSError("libucp does not run on Windows")
        descriptor = self._log.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")

    def new_key(self, sink: Sink | None = None) -> int:
        """Give an unused key, whose events will go to `sink`."""
        key = next(self._keys)
        if sink is not None:
            self.sinks[key] = sink
        return key

    def call(
        self, command: str, payload: Payload = b"", key: int | None = None, **arguments: Any
    ) -> tuple[Fields, bytearray]:
        """Run a command in the child, and give its reply. Events that came before the reply are delivered first."""
        if not self.running:
            raise self._error(f"cannot run {command}: it {self._ended}")
        key = key or self.new_key()
        self._channel.send({"command": command, "key": key, "arguments": arguments}, payload)
        try:
            reply, data = self.wait_until(lambda: self._replies.pop(key, None), None, self.timeout, command)
        except TimeoutError:
            self.end(f"gave no answer to {command} in {self.timeout:g} s, and was killed")
            raise self._error(str(self._ended)) from None
        if "refused" in reply:
            self.sinks.pop(key, None)
            if reply["status"] is None:
                raise self._error(f"refused {command}: {reply['refused']}")
            raise error_for(reply["status"], f"{self.name} failed in {reply['refused']}")
        return reply, data

    def poll(self) -> None:
        """Take in the replies and events that the child has sent, and notice if it has died. This does not wait."""
        if not self.running:
            return
        self._channel.flush()
        for fields, data in self._channel.receive():
            if "reply" in fields:
                self._replies[fields["reply"]] = fields, data
            elif sink := self.sinks.get(fields["event"]):
                sink(fields, data)
        if self._channel.at_end:
            self.end(self._cause_of_death())

    def wait_until(
        self, condition: Callable[[], T | None], progress: Callable[[], object] | None, timeout: float, what: str
    ) -> T:
        """Poll the child, and call `progress`, until `condition()` is true. Raise if it dies or time runs out."""
        deadline = time.monotonic() + timeout
        while True:
            self.poll()
            if result := condition():
                return result
            if not self.running:
                raise self._error(f"{self._ended}, while we waited for {what}")
            if time.monotonic() > deadline:
                raise TimeoutError(f"waited {timeout:g} s for {what} with {self.name}{self._log_tail()}")
            if not (progress and progress()):
                self._channel.wait(POLL_INTERVAL if progress else 20 * POLL_INTERVAL)

    def end(self, reason: str) -> None:
        """Kill the child if it still lives, and free everything but the text of its log."""
        if self.running:
            self._ended = reason
            self.popen.kill()
            self.popen.wait()
            self._channel.close()
            self._final_log = self.log()
            self._log.close()

    def _cause_of_death(self) -> str:
        """Wait for a child that has closed its pipe, and say how it ended."""
        try:
            code = self.popen.wait(self.timeout)
        except subprocess.TimeoutExpired:
            return "closed its pipe and did not exit"
        return f"died of signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"

    def _error(self, what: str) -> LibucpError:
        return LibucpError(f"{self.name} {what}{self._log_tail()}")

    def _log_tail(self) -> str:
        log = self.log().strip()
        return f"; its output ends:\n{log[-LOG_TAIL:]}" if log else "; it printed nothing"
