"""A device that matches tags by itself (`uct_iface_tag_recv_zcopy`).

The layer above posts receives to the device's list. A frame sent by `Channel.tag_send` takes the earliest entry
with its tag, and its payload goes straight to that entry's buffer, with no work by the host. A frame that takes no
entry is handled as any other.

The device runs ahead of its host, which hears of a match only later. So that order is kept all the same:

- Matches and frames are reported in the order in which they reached the device.
- While a frame that took no entry waits to be handled, the device matches no later one: the receive that it would
  take may be owed to the earlier.
"""

import abc
from typing import Protocol

from pyucp.transports.base import Origin


class TagEntry(Protocol):
    """One receive, as a device sees it. Compared by identity."""

    @property
    def tag(self) -> int: ...

    @property
    def view(self) -> memoryview:
        """Borrowed until the entry is withdrawn or reported."""

    def on_matched(self, am_id: int, header: bytes, length: int, origin: Origin) -> None:
        """A frame took this entry. Its payload of `length` bytes is at the start of `view`, if it fits."""


class TagList(abc.ABC):
    """`Interface.tag_list`, of a device with `Capability.TAG_EAGER`."""

    @abc.abstractmethod
    def post(self, entry: TagEntry) -> bool:
        """Add an entry, after all the others. False if the list is full."""

    @abc.abstractmethod
    def withdraw(self, entry: TagEntry) -> bool:
        """Take an entry back. False if it is too late: a frame has taken it, and `on_matched` will be called."""
