"""This module has a stand-in for a GPU's memory, with which staging can be tested on any machine."""

from pyucp.base.linear import Linear
from pyucp.dt.memory_types import DeviceMemory, MemoryType


class SimulatedMemory(DeviceMemory):
    """This is a buffer that no lane can reach, so the stack must copy its data through host memory.

    `Simulation.device_memory` makes one. `bytes(memory)` reads it, and `copies` lists the size of each copy that the
    stack has made.
    """

    memory_type = MemoryType.CUDA
    copy_cost = Linear(10e-6, 1 / 10e9)

    def __init__(self, address: int, contents: bytearray) -> None:
        super().__init__(address, len(contents))
        self.copies: list[int] = []
        self._base = address
        self._contents = contents

    def copy_to_host(self, address: int, view: memoryview) -> None:
        self.copies.append(len(view))
        view[:] = self._range(address, len(view))

    def copy_from_host(self, address: int, payload: bytes | memoryview) -> None:
        self.copies.append(len(payload))
        self._range(address, len(payload))[:] = payload

    def __bytes__(self) -> bytes:
        return bytes(self._range(self.address, len(self)))

    def __repr__(self) -> str:
        return f"<SimulatedMemory of {len(self)} bytes at {self.address:#x}>"

    def _range(self, address: int, length: int) -> memoryview:
        """Give the bytes at an address on the simulated device."""
        start = address - self._base
        return memoryview(self._contents)[start : start + length]
