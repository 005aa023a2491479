"""Runs UCX's stock programs and their peers in a network namespace that has only `lo`.

The stock servers listen on every interface and cannot be told otherwise. In a namespace of its own, each
test also has every port to itself.
"""

import contextlib
import functools
import importlib.util
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from benchmarks.network import NoPrivateNetwork, PrivateNetwork

PORT = 13337  # the default of every stock program
PATIENCE = 60


def unavailable(reason):
    """A user's machine may lack what these tests need; CI may not."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def need_ucxx():
    """Does not import it: that sets UCX_* variables, which every later test of this process would heed."""
    if not importlib.util.find_spec("ucxx"):
        unavailable("ucxx is not installed; the `bench` extra has it")


class Program:
    """A running process. Its output goes to a file, so it never blocks on a pipe."""

    def __init__(self, argv, env, log):
        self.argv = argv
        self.log = log
        self.process = subprocess.Popen(argv, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    @property
    def output(self):
        return Path(self.log.name).read_text(errors="replace")

    def wait(self):
        """Its exit status."""
        try:
            return self.process.wait(PATIENCE)
        except subprocess.TimeoutExpired:
            pytest.fail(f"{self.argv} still runs after {PATIENCE} s:\n{self.output}")

    def succeeds(self):
        """Its output, once it has ended well and libucp has had nothing to warn of."""
        assert self.wait() == 0, self.output
        assert " UCX  " not in self.output, self.output
        return self.output

    def stop(self):
        self.process.kill()
        self.process.wait()


class Sandbox(contextlib.ExitStack):
    """A private network. Every program started in it is gone when the block ends."""

    def __init__(self):
        super().__init__()
        try:
            self.network = self.enter_context(PrivateNetwork())
        except NoPrivateNetwork as error:
            unavailable(str(error))

    def start(self, *argv, **settings):
        env = {name: value for name, value in os.environ.items() if not name.startswith(("UCX_", "PYUCP_"))}
        env |= {"UCX_NET_DEVICES": "lo", **settings}
        log = self.enter_context(tempfile.NamedTemporaryFile("a"))  # noqa: SIM115
        program = Program(self.network.command([str(word) for word in argv]), env, log)
        self.callback(program.stop)
        return program

    def serve(self, *argv, port=PORT, **settings):
        """Start a server, and return once it listens."""
        server = self.start(*argv, **settings)
        deadline = time.monotonic() + PATIENCE
        while not self.network.listens_on(port):
            assert server.process.poll() is None, server.output
            assert time.monotonic() < deadline, f"{argv} does not listen on port {port}:\n{server.output}"
            time.sleep(0.01)
        return server


@functools.cache
def _build_folder():
    return tempfile.TemporaryDirectory(prefix="ucx-examples-")  # removed when Python exits


@functools.cache
def build_example(source, prefix):
    """Compile one of the C examples that came with the libucp under `prefix`; returns the program."""
    if not shutil.which("cc"):
        unavailable("there is no C compiler (cc) to build UCX's examples with")
    source, prefix = Path(source), Path(prefix)
    program = Path(tempfile.mkdtemp(dir=_build_folder().name), source.stem)
    paths = [f"-I{prefix / 'include'}", f"-L{prefix / 'lib'}", f"-Wl,-rpath,{prefix / 'lib'}"]
    command = ["cc", source, "-o", program, *paths, "-lucp", "-luct", "-lucs", "-lpthread"]
    built = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert built.returncode == 0, built.stderr
    return program
