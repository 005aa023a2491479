"""The budget: how much a worker holds that its program has yet to take, and whose data that is.

A sender's share is not fixed. Its account may hold as much data as the budget has free, so one sender alone gets half
of the budget, two get a third each, and there is always room for a newcomer. RTS frames, and senders that know no
credit, may go on to three times what is free.
"""

import functools
import gc
from collections import OrderedDict
from collections.abc import Callable
from typing import Final

from pyucp.base import capacity
from pyucp.base.errors import NoMemory, ProtocolError
from pyucp.base.status import Status
from pyucp.config.settings import Settings
from pyucp.drivers.driver import Driver, logger
from pyucp.proto.flow.wire import Family
from pyucp.transports.base import Origin

ENTRY_SIZE: Final = 320
"""About what Python takes to keep one message or fragment in a queue, however short that is."""

RTS_SIZE: Final = 3 * ENTRY_SIZE
"""The same for a rendezvous that waits to be fetched, with its remote key."""

CREDIT_MARGIN: Final = 4
"""A message may take this many times the credit that it cost, since its sender does not count each of its fragments."""

DEFAULT_LIMIT: Final = 256 * 2**20

_STEPS: Final = 64  # A sender starts with this fraction of the budget, and waiting senders are reviewed as often.
_SMALL_MESSAGE: Final = 2**20  # A message up to this size is allowed without a look at the machine's memory.
_LOOK: Final = 0.5  # While senders are held back, the worker looks at them this many seconds apart.
_SHORT_LOOK: Final = 0.02  # It looks this often for active messages that other threads have taken.
_PATIENCE: Final = 10.0  # Senders are held back for this many seconds, with nothing taken, before a warning.

_CONTENTS: Final = {
    Family.TAG: "unexpected messages",
    Family.AM: "unread active messages",
    Family.STREAM: "unread streams",
}


class OverLimit(NoMemory, ProtocolError):
    """A peer has sent what can neither be kept nor held back. A frame's handler raises it to drop the connection."""

    status = Status.NO_MEMORY


class Account:
    """The bytes that one connection's data of one family takes in this worker."""

    __slots__ = (
        "allowed",
        "budget",
        "family",
        "fetches",
        "held",
        "origin",
        "reassure",
        "reassured_at",
        "request",
        "window",
    )

    def __init__(self, budget: "Budget", family: Family, origin: Origin) -> None:
        self.budget = budget
        self.family = family
        self.origin = origin
        self.held = 0
        self.window = budget.step  # This is the credit that the sender was last given, or that it started with.
        self.allowed = CREDIT_MARGIN * self.window  # A sender that keeps to its credit cannot take `held` past this.
        # Each of these waits for room. It is called when there may be some, and says whether it has been served.
        self.fetches: OrderedDict[Callable[[], bool], None] = OrderedDict()
        self.request: Callable[[], bool] | None = None
        self.reassure: Callable[[], object] | None = None  # This tells the sender that its data is being taken.
        self.reassured_at = 0.0

    @property
    def room_for_data(self) -> int:
        """How much more the account may take, given that each byte which it takes also leaves one less free."""
        return (self.budget.free - self.held) // 2

    @property
    def room_for_rts(self) -> int:
        """How much more the account may take in RTS frames, which may go on to three times what is free."""
        return (3 * self.budget.free - self.held) // 4

    def charge(self, size: int, *, pausing: bool = True) -> None:
        """Count `size` bytes that have come from the peer, and pause the peer if it is over its share.

        Pass `pausing=False` for bytes that the program cannot take until more of them have come. This raises
        `OverLimit`, and counts nothing, if the process is about to run out of memory.
        """
        budget = self.budget
        if self.held + size > self.allowed and budget.held + size > budget.ceiling:
            raise OverLimit(f"{budget.summary()}, and has no memory for more")
        self.add(size, pausing=pausing)

    def add(self, size: int, *, pausing: bool = False) -> None:
        """Count bytes that are kept whatever the budget says."""
        budget = self.budget
        self.held += size
        budget.held += size
        if self.held > self.allowed or budget.held > budget.mark:
            budget.check(self, pausing)

    def release(self, size: int) -> None:
        """Stop counting `size` bytes, which the program has taken or dropped."""
        budget = self.budget
        self.held -= size
        budget.held -= size
        if budget.waiting:
            budget.note_release(self, size)


class Accounts(dict[Origin, Account]):
    """The accounts of one family, each opened when it is first needed."""

    def __init__(self, budget: "Budget", family: Family) -> None:
        self._budget = budget
        self._family = family

    def __missing__(self, origin: Origin) -> Account:
        account = self[origin] = Account(self._budget, self._family, origin)
        return account


class Budget:
    """The accounts of one worker, their limit, and the senders that wait for room under it."""

    def __init__(self, name: str, settings: Settings, driver: Driver) -> None:
        self.name = name
        self.held = 0
        self.accounts = {family: Accounts(self, family) for family in Family}
        self.waiting: dict[Account, None] = {}  # These accounts have a sender that is held back.
        self.longest_allowed = _SMALL_MESSAGE if settings.max_message_size is None else settings.max_message_size
        self.index_size: Callable[[], int] = lambda: 0  # The matcher's indexes belong to no one sender.
        self.has_posted_receives: Callable[[], bool] = lambda: False
        self.pause: Callable[[Account], object] = lambda account: None
        self.resume: Callable[[Account], bool] = lambda account: True
        self._settings = settings
        self._driver = driver
        self._warn_at: int | None = settings.warn_unexpected
        self._released = 0  # This counts the bytes taken while any sender was held back.
        self._reviewed_at = 0  # This is `_released` at the last review.
        self._review_due = False
        self._watching = self._warned = False

    # The limits are looked up when first needed, since `ulimit -v` leaves less once a program has done its imports.

    @functools.cached_property
    def limit(self) -> int:
        """The budget in bytes: the setting, or else 256 MiB or a quarter of this rank's memory, whichever is less."""
        limit = self._settings.max_unexpected
        return min(DEFAULT_LIMIT, capacity.memory_of_rank() // 4) if limit is None else limit

    @functools.cached_property
    def step(self) -> int:
        """The credit that a sender starts with."""
        return self.limit // _STEPS

    @functools.cached_property
    def ceiling(self) -> int:
        """Data that cannot be held back is kept up to this many bytes, and then its sender is dropped."""
        return max(capacity.memory_of_rank() // 2, 2 * self.limit)

    @functools.cached_property
    def mark(self) -> int:
        """Below this total, a charge to an account that is within its credit needs no check."""
        return min(self.limit, self._settings.warn_unexpected)

    @property
    def free(self) -> int:
        return self.limit - self.held - self.index_size()

    def check_length(self, length: int) -> None:
        """Raise `OverLimit` if the worker may not make a buffer for a message of that length."""
        if length > self.longest_allowed and self._settings.max_message_size is None:
            self.longest_allowed = max(self.longest_allowed, capacity.memory())
        if length > self.longest_allowed:
            setting = self._settings.describe("max_message_size")
            raise OverLimit(f"a message of {length} bytes is over the limit of {self.longest_allowed} ({setting})")

    def check(self, account: Account, pausing: bool) -> None:
        """Warn once if the total is past the warning mark, and pause the account's sender if it is over its share."""
        if self._warn_at is not None and self.held > self._warn_at:
            self._warn_at, self.mark = None, self.limit
            logger.warning("%s (%s)", self.summary(), self._settings.describe("warn_unexpected"))
        if pausing:
            self.pause(account)

    def forget(self, origin: Origin) -> None:
        """Close the accounts of a connection that has ended. What it sent still counts until it is taken."""
        for accounts in self.accounts.values():
            if (account := accounts.pop(origin, None)) is not None:
                account.request = None

    def close(self) -> None:
        """Drop all that waits for room, because the worker is closing."""
        for account in self.waiting:
            account.fetches.clear()
            account.request = None
        self.waiting.clear()

    # These methods serve the senders that wait for room.

    def wait_for_room(self, account: Account) -> None:
        """Note that an account has something new that waits: a fetch, a request for credit, or a paused connection."""
        self.waiting[account] = None
        self._driver.deferred.append(functools.partial(self._serve, account))

    def note_release(self, account: Account, size: int) -> None:
        """Note that the program has taken some bytes while senders wait.

        A review visits every waiting account, so one is made for each `step` bytes and not for each message.
        """
        self._released += size
        if self._released - self._reviewed_at >= self.step:
            self.review_soon()
        elif not account.held and account in self.waiting:
            self.wait_for_room(account)
        now = self._driver.now()
        if account.reassure is not None and account in self.waiting and now >= account.reassured_at + _LOOK:
            account.reassured_at = now
            self._driver.deferred.append(account.reassure)

    def review_soon(self) -> None:
        """Serve the waiting accounts, but only once the stack is at rest, since that sends frames."""
        if not self._review_due:
            self._driver.deferred.append(self._review)
            self._review_due = True

    def _review(self) -> None:
        self._review_due, self._reviewed_at = False, self._released
        for account in sorted(self.waiting, key=lambda each: each.held):
            self._serve(account)

    def _serve(self, account: Account) -> None:
        """Give an account's fetches, its request for credit and its paused connection whatever room there is."""
        fetches = account.fetches
        while fetches and (fetch := next(iter(fetches)))():
            fetches.pop(fetch, None)
        if account.request is not None and account.request():
            account.request = None
        if self.resume(account) and not fetches and account.request is None:
            self.waiting.pop(account, None)
        elif not self._watching:
            self._watching = True
            self._watch()

    def _watch(self) -> None:
        """Start a timer that warns if the program takes nothing for long while senders wait, as in a deadlock."""
        released, since, collected = self._released, self._driver.now(), False

        def look() -> None:
            nonlocal collected
            idle = self._driver.now() - since
            if self.waiting and self._released != released:
                return self._watch()
            # A kept active message is let go by the program's other threads or by the collector. Neither wakes a
            # sleeping worker, and an idle process never collects.
            kept = self._driver.follows_collector and any(account.family is Family.AM for account in self.waiting)
            if kept and idle >= _LOOK and not collected:
                collected = True
                gc.collect()
            if self.waiting and idle >= _PATIENCE:
                self._warn_of_deadlock()
            self._watching = kept or (bool(self.waiting) and idle < _PATIENCE)
            if self._watching:
                self._driver.call_at(self._driver.now() + (_SHORT_LOOK if kept else _LOOK), look)

        self._driver.call_at(since + _SHORT_LOOK, look)

    def _warn_of_deadlock(self) -> None:
        if not self._warned:
            self._warned = True
            logger.warning("%s, and has taken none of it for %g s. %s", self.summary(), _PATIENCE, self.holding())

    # These methods put the budget's state into words.

    def summary(self) -> str:
        return f"{self.name} holds {self.held} bytes that its program has yet to take"

    def holding(self) -> str:
        """Name the sender that is held back with the most data here. There must be one."""
        account = max(self.waiting, key=lambda each: each.held)
        others = f" and {len(self.waiting) - 1} more" if len(self.waiting) > 1 else ""
        return (
            f"It holds back {account.origin.peer}{others} until some of that sender's {account.held} bytes of"
            f" {_CONTENTS[account.family]} are taken; its budget is {self.limit} bytes"
            f" ({self._settings.describe('max_unexpected')})"
        )
