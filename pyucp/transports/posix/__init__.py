"""The `posix` transport: libucp's FIFO in shared memory, and regions that peers map (`src/uct/sm/mm`)."""

from pyucp.transports.posix.transport import PosixTransport

__all__ = ["PosixTransport"]
