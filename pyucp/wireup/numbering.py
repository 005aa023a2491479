"""The numbers by which the endpoints between two workers pair up, and what must be remembered of a peer for that.

A number counts up without limit, but `conn_sn` on the wire has only its low 16 bits. A pyucp worker adds the whole
number once it is larger. For libucp, whose count wraps, it is worked out from how far our own user has got.
"""

from collections import OrderedDict
from typing import Final

from pyucp.wireup.wire import CONN_SN_COUNT
from pyucp.wireup.wiring import AddressWiring

MOST_IDLE_PEERS: Final = 65536


class Numbering:
    """What a worker knows of its endpoints to one peer."""

    __slots__ = ("_dropped", "gone", "made", "wirings")

    def __init__(self) -> None:
        self.made = 0  # endpoints, by our user
        self.wirings: dict[int, AddressWiring] = {}  # by number
        self.gone = False  # the peer's worker has said that it closes
        self._dropped = 0  # a bit for each conn_sn

    def whole_number(self, conn_sn: int) -> int:
        """The number that a libucp peer most likely means."""
        for number in range(conn_sn, self.made, CONN_SN_COUNT):
            if number in self.wirings and not self.wirings[number].link.remote_id:
                return number  # an endpoint of ours has yet to be paired
        laps = max(0, (self.made - conn_sn + CONN_SN_COUNT // 2) // CONN_SN_COUNT)
        return conn_sn + laps * CONN_SN_COUNT

    def was_dropped(self, number: int) -> bool:
        """Whether the user let go of that endpoint with no close, so that `stream_poll` must still name it."""
        return number < self.made and bool(self._dropped >> number % CONN_SN_COUNT & 1)

    def set_dropped(self, number: int, dropped: bool) -> None:
        bit = 1 << number % CONN_SN_COUNT
        self._dropped = self._dropped | bit if dropped else self._dropped & ~bit


class Numberings:
    """By the peer's uuid. A peer to which no link is left is kept in case it is connected to again, up to a limit."""

    def __init__(self) -> None:
        self._linked: dict[int, Numbering] = {}
        self._idle: OrderedDict[int, Numbering] = OrderedDict()  # the longest idle first

    def of(self, uuid: int) -> Numbering:
        """Call `put_back` afterwards, unless a wiring has been added."""
        if uuid not in self._linked:
            self._linked[uuid] = self._idle.get(uuid) or Numbering()
            self._idle.pop(uuid, None)
        return self._linked[uuid]

    def put_back(self, uuid: int) -> None:
        numbering = self._linked.get(uuid)
        if numbering is None or numbering.wirings:
            return
        if numbering.made and not numbering.gone:
            self._idle[uuid] = numbering
            if len(self._idle) > MOST_IDLE_PEERS:
                self._idle.popitem(last=False)
        del self._linked[uuid]
