"""Maps a worker's FIFOs by hand."""

import mmap

from pyucp.transports.posix import wire
from pyucp.transports.posix.libucp_fifo import LEAST_CAPACITY
from pyucp.transports.posix.segments import path_of


def map_fifo(interface_address, *, for_libucp):
    """Maps the slots without their buffers, as libucp does."""
    address = wire.FifoAddress.parse(interface_address)
    fifo, slots = (address, LEAST_CAPACITY) if for_libucp else (address.mark, address.mark.slots)
    with open(path_of(fifo.segment_id, b""), "r+b") as file:
        return mmap.mmap(file.fileno(), wire.slot_offsets(slots).stop)
