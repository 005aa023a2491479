"""Where the fragments of an eager message gather, since its receiver has given no buffer."""

from pyucp.proto.flow.budget import Account


class GrowingBuffer:
    """A destination that grows as bytes really come, so that the length which a peer claims allocates nothing."""

    __slots__ = ("_account", "_ahead", "_charged", "data")

    def __init__(self, account: Account) -> None:
        self._account = account
        self._charged = 0
        self.data = bytearray()
        self._ahead: dict[int, bytes] = {}  # fragments that another lane brought early, by offset

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, span: slice) -> memoryview:
        return memoryview(self.data[span])

    def __setitem__(self, span: slice, payload: bytes | memoryview) -> None:
        self._account.charge(len(payload), pausing=False)  # The handler cannot take the message before it is whole.
        self._charged += len(payload)
        data = self.data
        if span.start == len(data):
            data += payload
            while len(data) in self._ahead:
                data += self._ahead.pop(len(data))
        elif len(payload):
            self._ahead[span.start] = bytes(payload)

    def stop_charging(self) -> None:
        """The message is whole, or has been lost."""
        charged, self._charged = self._charged, 0
        self._account.release(charged)
