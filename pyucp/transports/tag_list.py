"""The contract of a device that matches tags by itself (`uct_iface_tag_recv_zcopy`).

The layer above posts receives to the device's list. A frame sent by `Channel.tag_send` takes the earliest entry
with its tag, and its payload goes straight to that entry's buffer, with no work by the host. A frame that takes no
entry is handled as any other.

The device runs ahead of its host, which hears of a match only later. Two rules keep the order all the same:

- Matches and frames are reported in the order in which they reached the device.
- While a frame that took no entry waits to be handled, the device matches no later one: the receive that it would
  take may be owed to the earlier.
"""

import abc
from typing import Protocol

from pyucp.transports.base import Origin


class TagEntry(Protocol):
    """One posted receive, as a device sees it. Entries are compared by identity."""

    @property
    def tag(self) -> int:
        """The tag that a frame must have exactly, since a device knows no masks."""

    @property
    def view(self) -> memoryview:
        """The receive's buffer, which the device borrows until the entry is withdrawn or reported."""

    def on_matched(self, am_id: int, header: bytes, length: int, origin: Origin) -> None:
        """Take note that a frame took this entry. If its `length` bytes fit, they are at the start of `view`."""


class TagList(abc.ABC):
    """The receives that are posted to a device with `Capability.TAG_EAGER`. It is `Interface.tag_list`."""

    @abc.abstractmethod
    def post(self, entry: TagEntry) -> bool:
        """Add an entry after all the others, or return False if the list is full."""

    @abc.abstractmethod
    def withdraw(self, entry: TagEntry) -> bool:
        """Take an entry back, or return False if a frame has taken it, in which case `on_matched` will follow."""
