"""What one-sided operations do to memory, with no protocol."""

ATOMIC_OPS = ["add", "and", "or", "xor", "swap", "cswap"]


def atomic_result(op, old, value, compare, size):
    modulus = 256**size
    if op == "cswap":
        return value % modulus if old == compare % modulus else old
    return {"add": old + value, "and": old & value, "or": old | value, "xor": old ^ value, "swap": value}[op] % modulus


class ModelMemory:
    """Applies each operation at once, and says whether a fence is needed for the real one to act the same."""

    def __init__(self, contents):
        self.bytes = bytearray(contents)
        self._unfenced = []

    def needs_fence(self, start, length, writes):
        return any(
            start < other_end and other_start < start + length and (writes or other_writes)
            for other_start, other_end, other_writes in self._unfenced
        )

    def fence(self):
        self._unfenced.clear()

    def put(self, start, data):
        self._unfenced.append((start, start + len(data), True))
        self.bytes[start : start + len(data)] = data

    def get(self, start, length):
        self._unfenced.append((start, start + length, False))
        return self.bytes[start : start + length]

    def peek(self, start, size):
        return int.from_bytes(self.bytes[start : start + size], "little")

    def atomic(self, op, value, start, size, compare):
        old = self.peek(start, size)
        self.put(start, atomic_result(op, old, value, compare, size).to_bytes(size, "little"))
        return old
