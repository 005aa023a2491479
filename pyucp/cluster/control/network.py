"""Where a coordinator listens, how it is reached, and which network devices that says a job should use.

Nobody has to name a device: the one by which a machine reaches the coordinator is known to lead to the others.
A container bridge or a dead tunnel is never that one.
"""

import errno
import ipaddress
import os
import socket
from collections.abc import Collection
from typing import Final

from pyucp import Busy, ConfigError, Unreachable
from pyucp.config.settings import Settings
from pyucp.transports.cm import HostPort
from pyucp.transports.tcp import sockets
from pyucp.transports.tcp.adapters import adapters

LOOPBACK: Final = HostPort("127.0.0.1", 0)

CONNECT_TIMEOUT: Final = 3.0
"""Seconds for each of a name's addresses."""


def resolve(address: HostPort) -> list[HostPort]:
    try:
        found = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)
    except (socket.gaierror, UnicodeError) as error:
        raise ConfigError(f"the name {address.host!r} has no address ({error}); give an IP address") from None
    return sorted({HostPort(str(entry[4][0]), address.port) for entry in found}, key=lambda one: (":" in one.host, one))


def listen(address: HostPort) -> tuple[socket.socket, HostPort]:
    """A listening socket, and where this machine's own processes find it.

    A name stands for every address of the machine, since others may not resolve it as this one does.
    """
    candidates = resolve(address)
    if not any(sockets.is_local(ipaddress.ip_address(each.host).packed) for each in candidates):
        raise ConfigError(f"cannot listen on {address}: that is not an address of this machine")
    host = candidates[0].host
    by_name = address.host != "localhost" and not _is_numeric(address.host)
    dual = by_name and socket.has_dualstack_ipv6()
    if by_name:
        host = "::" if dual or ":" in host else "0.0.0.0"
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server(
            (host, address.port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=dual
        )
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise Busy(f"cannot listen on {address}: the port is in use; choose another") from None
        raise ConfigError(f"cannot listen on {address}: {os.strerror(error.errno or 0)}") from None
    if ipaddress.ip_address(host).is_unspecified:
        host = "::1" if family == socket.AF_INET6 and not dual else LOOPBACK.host
    return listener, HostPort(host, listener.getsockname()[1])


def connect(address: HostPort) -> socket.socket:
    """Raises `Unreachable` where trying again may help, and `ConfigError` where it will not."""
    reasons: dict[str, None] = {}
    for candidate in resolve(address):
        try:
            connection = socket.create_connection(candidate, CONNECT_TIMEOUT)
        except OSError as error:
            reasons[(error.strerror or "no answer").lower()] = None
            continue
        if connection.getsockname() != connection.getpeername():
            return connection
        connection.close()  # nothing listens, and the system gave us the very port that we dialled
        reasons["connection refused"] = None
    raise Unreachable(", ".join(reasons))


def ends(connection: socket.socket) -> tuple[HostPort, HostPort]:
    """This end and the other."""
    ours, theirs = (sockets.address_of(name) for name in (connection.getsockname(), connection.getpeername()))
    return HostPort(ours.host, ours.port), HostPort(theirs.host, theirs.port)


def outward_ip(connection: socket.socket) -> str | None:
    """This machine's address on a connection, if the other end is on another machine."""
    ours, theirs = ends(connection)
    return None if ours.host == theirs.host or ipaddress.ip_address(theirs.host).is_loopback else ours.host


def settings_for(ips: Collection[str], settings: Settings) -> dict[str, str]:
    """The variables that open loopback and the devices with these addresses, unless the user has chosen."""
    if not ips or not settings.is_default("net_devices"):
        return {}
    wanted = {*ips, LOOPBACK.host}
    devices = [adapter.name for adapter in adapters() if wanted & set(map(str, adapter.ips))]
    variables = {"UCX_NET_DEVICES": ",".join(devices)}
    if all(":" in ip for ip in ips) and settings.is_default("tcp_af_prio"):
        variables["UCX_TCP_AF_PRIO"] = "inet6,inet"
    return variables


def _is_numeric(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True
