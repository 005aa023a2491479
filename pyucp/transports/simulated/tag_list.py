"""A simulated device's tag list. It matches a frame as it arrives, and tells its host in a later step."""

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
    def __init__(self, interface: "SimulatedInterface", size: int) -> None:
        self._size = size
        self._delay = interface.device.overhead
        self._entries: list[TagEntry] = []
        self._reports: deque[Callable[[], object]] = deque()  # the completion queue
        self._unmatched = 0  # frames among them that took no entry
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
        """Whatever else reaches the interface is behind them in the same queue."""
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
        self._unmatched -= 1
        if connection.receiving:
            connection.hand_up(frame)
