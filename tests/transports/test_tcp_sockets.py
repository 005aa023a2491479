"""The options that tcp's sockets get."""

import socket
import sys

import pytest

from pyucp.base.config import read_settings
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
