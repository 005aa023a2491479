"""The `posix` transport sends frames through libucp's FIFO in shared memory (`src/uct/sm/mm`).

A FIFO is a ring of slots with one reader, the worker that made it, and many writers. A writer claims the next slot by a
compare-and-swap on the head, fills the slot, and publishes it by storing its flags. The reader polls the head, hands
each frame up in order, and frees slots by moving the tail. Neither makes a system call while frames flow. Before the
reader sleeps it sets the ARMED bit in the head, and the next writer wakes it with a datagram to its signal socket.

libucp's FIFO does not say who wrote a frame, that a peer has died, or that there is room again. Between two pyucp
workers, each channel therefore puts a random number, its stamp, in every frame, and keeps a Unix socket open to the
reader. A worker has two FIFOs, one for pyucp writers and one for libucp writers, so that neither kind can hold up the
other. Its address leads libucp to the second, and ends in a mark that leads pyucp to the first.

The reader cannot pass a slot that is claimed and unwritten, so a writer that stops there blocks all the others. After
an exception, the writer fills the slot anyway. If the writer is killed, the reader skips the slot once it knows that no
living writer holds it.

Put, get and atomics use no FIFO. A peer maps memory that this transport has allocated, and accesses it directly.

Read the modules in this order:

    wire             the layout of a FIFO, an address and a key
    channel          writing frames; `remote_fifo` maps the peer's FIFO for it
    receive_fifo     reading frames; `libucp_fifo` adds what libucp's writers need
    interface        one worker's FIFOs and channels, and waiting for room
    channel_socket   the socket of a channel between two pyucp workers
    writers          origins, and what a fault costs; then `pyucp_writers`, `libucp_writers` and `processes`
    regions          memory for put, get and atomics
    transport        the device and its costs
    segments, atomics, linux   the system's shared memory, atomic operations and other calls
"""

from pyucp.transports.posix.transport import PosixTransport

__all__ = ["PosixTransport"]
