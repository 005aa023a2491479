"""Buffers of every kind, each with a way to see its bytes that owes nothing to pyucp."""

import numpy as np


class Packer:
    """A `GenericBuffer` over a bytearray. It packs at most `stride` bytes at a time, and records its calls."""

    def __init__(self, data, stride=None, fail_in=None, fail_from=0):
        self.data = bytearray(data)
        self.calls = []
        self._stride, self._fail_in, self._fail_from = stride, fail_in, fail_from

    def packed_size(self):
        self.calls.append("start")
        return len(self.data)

    def pack(self, offset, view):
        self._note("pack", offset)
        count = min(len(view), self._stride or len(view))
        view[:count] = self.data[offset : offset + count]
        return count

    def unpack(self, offset, view):
        self._note("unpack", offset)
        self.data[offset : offset + len(view)] = view

    def finish(self):
        self._note("finish", 0)

    def _note(self, call, offset):
        self.calls.append(call)
        if call == self._fail_in and offset >= self._fail_from:
            raise ZeroDivisionError(call)


class Tensor:
    """Speaks DLPack and nothing else."""

    def __init__(self, array, device=1):
        self.array, self._device = array, device

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._device, 0


def contents(buffer):
    if isinstance(buffer, list | tuple):
        return b"".join(map(contents, buffer))
    if isinstance(buffer, Packer):
        return bytes(buffer.data)
    if isinstance(buffer, Tensor):
        return buffer.array.tobytes()
    return buffer.tobytes() if isinstance(buffer, np.ndarray) else bytes(buffer)
