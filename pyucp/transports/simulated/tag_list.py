"""Simulates tag matching in a device, as InfiniBand adapters offer it."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from pyucp.transports.simulated.scheduler import Track
from pyucp.transports.tag_list import TagEntry, TagList

if TYPE_CHECKING:
    from pyucp.transports.simulated.connection import Connection, Transfer
    from pyucp.transports.simulated.interface import SimulatedInterface


class SimulatedTagList(TagList):
    """Matches a frame as it arrives, and tells its host in a later step, as hardware does.

    The gap between the two is where the races of tag offload lie: the host may post or cancel a receive meanwhile.
    """

    def __init__(self, interface: "SimulatedInterface", size: int) -> None:
        self._size = size
        self._delay = interface.device.overhead
        self._entries: list[TagEntry] = []
        self._reports: deque[Callable[[], object]] = deque()  # This is the device's completion queue.
        self._unmatched = 0  # This counts the reports of frames that took no entry.
        self._host = Track(interface.network.scheduler, f"tag list {interface.number}", interface.host.driver)

    def post(self, entry: TagEntry) -> bool:
        if len(self._entries) == self._size:
            return False
        self._entries.append(entry)
        return True

    def withdraw(self, entry: TagEntry) -> bool:
        if entry not in self._entries:
            return False
        self._entries.remove(entry)
        return True

    def arrive(self, connection: "Connection", frame: "Transfer") -> None:
        """Match a frame to the oldest entry with its tag, and queue the report.

        Nothing is matched while an unmatched frame is unreported, since the host may owe that frame an earlier receive.
        """
        entry = None if self._unmatched else next((each for each in self._entries if each.tag == frame.tag), None)
        if entry is None:
            self._unmatched += 1
            self._reports.append(partial(self._hand_up, connection, frame))
        else:
            self._entries.remove(entry)
            length = len(frame.payload)
            if length <= len(entry.view):
                entry.view[:length] = frame.payload
            self._reports.append(partial(connection.report_match, frame, entry, length))
        self._host.add(self._host.scheduler.now + self._delay, "the tag list's report", self._report_one)

    def after_reports(self, function: Callable[[Any], object], argument: Any) -> None:
        """Deliver the queued reports, and then call `function`, which shares the completion queue with them."""
        while self._reports:
            self._report_one(None)
        function(argument)

    def clear(self) -> None:
        self._entries.clear()
        self._reports.clear()
        self._host.truncate()

    def _report_one(self, _: None) -> None:
        if self._reports:
            self._reports.popleft()()

    def _hand_up(self, connection: "Connection", frame: "Transfer") -> None:
        """Report a frame that matched no entry, so that the host matches it in software."""
        self._unmatched -= 1
        if connection.receiving:
            connection.hand_up(frame)
