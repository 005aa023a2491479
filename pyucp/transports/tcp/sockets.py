"""Opens sockets as the settings ask."""

import errno
import math
import socket
from typing import Final

from pyucp.base.errors import Busy, UcpError
from pyucp.base.settings import Settings
from pyucp.base.syntax import INF
from pyucp.transports.tcp.wire import SocketAddress

_BACKLOG: Final = 4096
_MOST_KEEPALIVE_SECONDS, _MOST_KEEPALIVE_PROBES = 32767, 127  # Linux refuses more


def family_of(ip: bytes) -> socket.AddressFamily:
    return socket.AF_INET if len(ip) == 4 else socket.AF_INET6


def listen(ip: bytes, settings: Settings) -> tuple[socket.socket, SocketAddress]:
    """Listen on the first free port of `UCX_TCP_PORT_RANGE`."""
    host = SocketAddress(ip, 0).host
    for port in settings.tcp_port_range:
        try:
            listener = socket.create_server((host, port), family=family_of(ip), backlog=_BACKLOG)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                continue
            raise UcpError(f"cannot listen on {SocketAddress(ip, port)}: {error.strerror}") from error
        listener.setblocking(False)
        return listener, SocketAddress(ip, listener.getsockname()[1])
    raise Busy(f"no port is free on {host} ({settings.describe('tcp_port_range')}); each worker needs one")


def configure(sock: socket.socket, settings: Settings) -> None:
    """The buffer sizes are left alone: setting one turns the kernel's tuning off, and costs bandwidth."""
    sock.setblocking(False)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    idle, interval, count = settings.tcp_keepidle, settings.tcp_keepintvl, settings.tcp_keepcnt
    if math.inf in (idle, interval) or count == INF:
        return
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for names, value, most in (
        (("TCP_KEEPIDLE", "TCP_KEEPALIVE"), idle, _MOST_KEEPALIVE_SECONDS),  # the second is macOS's name
        (("TCP_KEEPINTVL",), interval, _MOST_KEEPALIVE_SECONDS),
        (("TCP_KEEPCNT",), count, _MOST_KEEPALIVE_PROBES),
    ):
        option = next((getattr(socket, name) for name in names if hasattr(socket, name)), None)
        if option is not None and value is not None:
            sock.setsockopt(socket.IPPROTO_TCP, option, min(max(1, round(value)), most))


def is_from_system(error: BaseException) -> bool:
    """A signal handler may raise an `OSError` too, such as `TimeoutError`. That one is the user's to see."""
    return isinstance(error, OSError) and error.errno is not None
