"""Puts, gets and atomics. The target takes no part, and learns what it must from the last byte of its memory."""

from typing import TYPE_CHECKING, Any, ClassVar, Final

from pyucp import Endpoint, Request
from pyucp.cli.perftest.traffic import Regions, Traffic
from pyucp.cli.perftest.waiter import Waiter

if TYPE_CHECKING:
    from pyucp.cli.perftest.catalog import Plan

LAST: Final = 1  # in that byte, it tells a stock server that the stream has ended
UNSEEN: Final = 255  # what it holds before the first put of a ping-pong


class OneSided(Traffic):
    sizes = range(1, 1 << 62)
    sizes_in_words = "1 or more"

    def __init__(self, plan: "Plan", endpoint: Endpoint, waiter: Waiter, regions: Regions | None) -> None:
        super().__init__(plan, endpoint, waiter, regions)
        assert regions is not None
        self.incoming = regions.ours.view
        self.address, self.key = regions.their_address, regions.their_key

    def send_last(self) -> None:
        self.worker.fence()
        self._sends.append(self.start_last())

    def start_last(self) -> Request[Any]:
        return self.endpoint.put(bytes([LAST]), self.address + self.plan.size - 1, self.key)


class Puts(OneSided):
    command = 1

    def start_send(self, buffer: memoryview) -> Request[Any]:
        return self.endpoint.put(buffer, self.address, self.key)


class NumberedPuts(Puts):
    """Each ends in its number, modulo 256, and the target watches for that."""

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
    """All leave the integer at zero, until the last."""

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
