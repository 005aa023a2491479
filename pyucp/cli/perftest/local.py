"""Runs both sides on this machine (--local): the server is a child process, and a socket pair is the control socket."""

import contextlib
import multiprocessing
import signal
import socket
import sys
from collections.abc import Iterator, Sequence

import click
import psutil

from pyucp import UcpError
from pyucp.cli.perftest.control import ControlSocket, PeerSilent, PerftestError
from pyucp.cli.perftest.report import Report
from pyucp.cli.perftest.session import run_server

# The server has this many seconds to exit by itself before it is killed.
GRACE = 5


def pin(cpus: Sequence[int]) -> None:
    """Bind this process to these CPUs. An empty list changes nothing."""
    if not cpus:
        return
    set_affinity = getattr(psutil.Process(), "cpu_affinity", None)
    if set_affinity is None:
        raise PerftestError("-c: this operating system cannot pin a process to a CPU")
    try:
        set_affinity(list(cpus))
    except (ValueError, OverflowError, OSError) as error:
        raise PerftestError(f"-c: {error}") from None


@contextlib.contextmanager
def local_server(timeout: float) -> Iterator[ControlSocket]:
    """Start a server, and yield the control socket to it.

    The server exits when that socket closes, so it cannot outlive this process.
    """
    ours, theirs = socket.socketpair()
    server = multiprocessing.get_context("spawn").Process(target=_serve, args=(theirs, timeout))
    with theirs:
        server.start()
    try:
        with ControlSocket(ours, "the local server", timeout) as control:
            yield control
    except BaseException:
        # The server is killed at once, so that its report of a lost client does not follow the client's own error.
        server.kill()
        raise
    finally:
        server.join(GRACE)
        server.kill()


def _serve(sock: socket.socket, timeout: float) -> None:
    """Run the server, in the child process."""
    # A terminal sends Ctrl-C to both processes. The client handles it, and ends the server.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with ControlSocket(sock, "the local client", timeout) as control:
        try:
            run_server(control, Report(bar=False))
        except PeerSilent:
            sys.exit(1)
        except (PerftestError, UcpError) as error:
            click.echo(f"Error in the local server: {error}", err=True)
            sys.exit(1)
