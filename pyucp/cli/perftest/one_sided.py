"""The puts, gets and atomics that a test can measure.

The target posts no receive. Where it must know that something has arrived, it watches the last byte of its memory.
"""

from typing import TYPE_CHECKING, Any, ClassVar, Final

from pyucp import Endpoint, Request
from pyucp.cli.perftest.traffic import Regions, Traffic
from pyucp.cli.perftest.waiter import Waiter

if TYPE_CHECKING:
    from pyucp.cli.perftest.catalog import Plan

# This value in the target's last byte tells a stock server that the stream has ended.
LAST: Final = 1
# The last byte holds this value before the first put of a ping-pong.
UNSEEN: Final = 255


class OneSided(Traffic):
    """An operation on the memory that the peer has mapped."""

    sizes = range(1, 1 << 62)
    sizes_in_words = "1 or more"

    def __init__(self, plan: "Plan", endpoint: Endpoint, waiter: Waiter, regions: Regions | None) -> None:
        super().__init__(plan, endpoint, waiter, regions)
        assert regions is not None
        self.incoming = regions.ours.view
        self.address, self.key = regions.their_address, regions.their_key

    def send_last(self) -> None:
        """Write `LAST` to the peer's last byte, behind a fence so that it lands after all earlier operations."""
        self.worker.fence()
        self._sends.append(self.start_last())

    def start_last(self) -> Request[Any]:
        return self.endpoint.put(bytes([LAST]), self.address + self.plan.size - 1, self.key)


class Puts(OneSided):
    command = 1

    def start_send(self, buffer: memoryview) -> Request[Any]:
        return self.endpoint.put(buffer, self.address, self.key)


class NumberedPuts(Puts):
    """The puts of a ping-pong. The last byte of each is its number modulo 256, for which the target polls."""

    def reset(self) -> None:
        self.incoming[-1] = UNSEEN
        self._sent = self._seen = 0

    def start_send(self, buffer: memoryview) -> Request[Any]:
        buffer[-1] = self._sent % 256
        self._sent += 1
        return super().start_send(buffer)

    def receive(self, buffer: memoryview) -> None:
        number = self._seen % 256
        self._seen += 1
        self.waiter.spin_until(lambda: buffer[-1] == number)


class Gets(OneSided):
    command = 2

    def start_send(self, buffer: memoryview) -> Request[Any]:
        return self.endpoint.get(buffer, self.address, self.key)


class Atomics(OneSided):
    """Atomic operations that leave the target's integer at zero, until the last one sets its top byte to `LAST`."""

    sizes = range(4, 9, 4)
    sizes_in_words = "4 or 8"
    op: ClassVar[str]
    fetch: ClassVar[bool] = True
    compare: ClassVar[int | None] = None

    def start_send(self, buffer: memoryview) -> Request[Any]:
        return self._start(0)

    def start_last(self) -> Request[Any]:
        return self._start(LAST << 8 * (self.plan.size - 1))

    def _start(self, value: int) -> Request[Any]:
        return self.endpoint.atomic(
            self.op, value, self.address, self.key, size=self.plan.size, compare=self.compare, fetch=self.fetch
        )


class Adds(Atomics):
    command, op, fetch = 3, "add", False


class FetchingAdds(Atomics):
    command, op = 4, "add"


class Swaps(Atomics):
    command, op = 5, "swap"


class CompareAndSwaps(Atomics):
    command, op, compare = 6, "cswap", 0
