"""The options that tcp's sockets get."""

import errno
import socket
import sys

import pytest

import pyucp
from pyucp.config.reading import read_settings
from pyucp.transports.tcp import sockets
from pyucp.transports.tcp.wire import SocketAddress
from tests.support import TIMEOUT


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a socket choose")
def test_loopback_sockets_are_not_paced():
    address = SocketAddress(bytes([127, 0, 0, 1]), 0)
    with sockets.bind(address) as listener:
        listener.settimeout(TIMEOUT)
        address = sockets.address_of(listener.getsockname())
        with sockets.dial(address, read_settings()) as dialled, listener.accept()[0] as accepted:
            for sock in dialled, accepted:
                assert sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16).rstrip(b"\0") == b"reno"


def test_a_port_that_the_system_forbids_is_passed_over(monkeypatch):
    """Windows refuses the ports that it keeps for Hyper-V in this way."""
    bind = sockets.bind

    def refuse_the_first(address):
        if address.port == 19360:
            raise PermissionError(errno.EACCES, "forbidden")
        return bind(address)

    monkeypatch.setattr(sockets, "bind", refuse_the_first)
    loopback = bytes([127, 0, 0, 1])
    listener, address = sockets.listen(loopback, read_settings({"TCP_PORT_RANGE": "19360-19369"}))
    listener.close()
    assert address.port > 19360
    with pytest.raises(pyucp.Busy, match="forbids port 19360"):
        sockets.listen(loopback, read_settings({"TCP_PORT_RANGE": "19360"}))
