"""Both sides on this machine: the server in a child process, joined to us by a socket pair."""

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

GRACE = 5  # seconds for the server to end by itself


def pin(cpus: Sequence[int]) -> None:
    """Keep this process on these CPUs; on any, if none is given."""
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
    """Start a server, and yield the control to it. It ends when the control closes, so it cannot outlive us."""
    ours, theirs = socket.socketpair()
    server = multiprocessing.get_context("spawn").Process(target=_serve, args=(theirs, timeout))
    with theirs:
        server.start()
    try:
        with ControlSocket(ours, "the local server", timeout) as control:
            yield control
    except BaseException:
        server.kill()  # before it can add a complaint about us to our own
        raise
    finally:
        server.join(GRACE)
        server.kill()


def _serve(sock: socket.socket, timeout: float) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the client's to handle
    with ControlSocket(sock, "the local client", timeout) as control:
        try:
            run_server(control, Report(bar=False))
        except PeerSilent:
            sys.exit(1)
        except (PerftestError, UcpError) as error:
            click.echo(f"Error in the local server: {error}", err=True)
            sys.exit(1)
