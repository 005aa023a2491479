"""The `tcp` transport, on the wire as libucp's (`src/uct/tcp`)."""

from pyucp.transports.tcp.transport import TcpTransport

__all__ = ["TcpTransport"]
