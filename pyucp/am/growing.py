"""Where the fragments of an eager message gather, since its receiver has given no buffer."""


class GrowingBuffer:
    """A destination that grows as bytes really come, so that the length which a peer claims allocates nothing."""

    __slots__ = ("_ahead", "data")

    def __init__(self) -> None:
        self.data = bytearray()
        self._ahead: dict[int, bytes] = {}  # fragments that another lane brought early, by offset

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, span: slice) -> memoryview:
        return memoryview(self.data[span])

    def __setitem__(self, span: slice, payload: bytes | memoryview) -> None:
        data = self.data
        if span.start == len(data):
            data += payload
            while len(data) in self._ahead:
                data += self._ahead.pop(len(data))
        elif len(payload):
            self._ahead[span.start] = bytes(payload)
