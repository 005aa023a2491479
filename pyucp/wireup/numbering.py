"""The numbers by which the endpoints between two workers are matched, and what a worker remembers of a peer for that.

A number counts up without limit, but `conn_sn` on the wire has only its low 16 bits. A pyucp worker also sends the
whole number once it is larger. libucp's count wraps, so its number is worked out from how far our own user has got.
"""

from collections import OrderedDict
from typing import Final

from pyucp.wireup.wire import CONN_SN_COUNT
from pyucp.wireup.wiring import AddressWiring

MOST_IDLE_PEERS: Final = 65536


class Numbering:
    """A worker's count of its endpoints to one peer, and its links to that peer."""

    __slots__ = ("_dropped", "gone", "made", "wirings")

    def __init__(self) -> None:
        self.made = 0  # Our user has made so many endpoints to the peer, so this is the next number.
        self.wirings: dict[int, AddressWiring] = {}  # These are the links to the peer, by number.
        self.gone = False  # The peer's worker has closed, so nobody will connect to it again.
        self._dropped = 0  # This has one bit for each `conn_sn`; see `was_dropped`.

    def whole_number(self, conn_sn: int) -> int:
        """Give the number that a libucp peer most likely means by `conn_sn`.

        That is the oldest endpoint of ours with those low bits that has yet to be paired, or else the number nearest
        our count.
        """
        for number in range(conn_sn, self.made, CONN_SN_COUNT):
            if number in self.wirings and not self.wirings[number].link.remote_id:
                return number
        wraps = max(0, (self.made - conn_sn + CONN_SN_COUNT // 2) // CONN_SN_COUNT)
        return conn_sn + wraps * CONN_SN_COUNT

    def was_dropped(self, number: int) -> bool:
        """Say whether the user let go of that endpoint without closing it.

        If the peer opens the link again and sends stream data, `stream_poll` must then give the user an endpoint for
        it.
        """
        return number < self.made and bool(self._dropped >> number % CONN_SN_COUNT & 1)

    def set_dropped(self, number: int, dropped: bool) -> None:
        bit = 1 << number % CONN_SN_COUNT
        self._dropped = self._dropped | bit if dropped else self._dropped & ~bit


class Numberings:
    """The `Numbering` of each peer, by its uuid.

    A peer to which no link is left is *idle*. Its count is kept, because the peer keeps its own and the two must agree
    if they connect again. Beyond `MOST_IDLE_PEERS` the oldest is forgotten, so that a server's memory does not grow for
    ever.
    """

    def __init__(self) -> None:
        self._linked: dict[int, Numbering] = {}
        self._idle: OrderedDict[int, Numbering] = OrderedDict()  # The peer that has been idle longest is first.

    def of(self, uuid: int) -> Numbering:
        """Give the peer's numbering, which may be new. Call `put_back` afterwards, unless a wiring has been added."""
        if uuid not in self._linked:
            self._linked[uuid] = self._idle.get(uuid) or Numbering()
            self._idle.pop(uuid, None)
        return self._linked[uuid]

    def put_back(self, uuid: int) -> None:
        """Mark the peer as idle if no link to it is left, or forget it if it has no count worth keeping."""
        numbering = self._linked.get(uuid)
        if numbering is None or numbering.wirings:
            return
        if numbering.made and not numbering.gone:
            self._idle[uuid] = numbering
            if len(self._idle) > MOST_IDLE_PEERS:
                self._idle.popitem(last=False)
        del self._linked[uuid]
