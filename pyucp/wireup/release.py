"""The release of a link: ending it, and so freeing its descriptors, once neither side has a use for it.

A side has no use for a link when its endpoint is closed or dropped and all that it sent is confirmed. If the peer
never learnt our id, the link can then end at once. Otherwise the peer may go on sending with that id. libucp never
says when it is done, so its links stay. A pyucp worker says so by EP_UNUSED.

An active message that asks for a reply, or stream bytes, can bring a side back into use after it has said that. So
each EP_UNUSED carries two small numbers, in the field that `conn_sn` has in other wireup messages:

- the sender's *turn*, which changes whenever it has sent anything since its last EP_UNUSED;
- an *echo* of the last turn that it has heard from its peer.

A side that hears its own present turn echoed knows that the peer had seen all its messages and still had no use for
the link, and may end it. A side that hears anything else answers with EP_UNUSED, once it has no use for the link.

Unread stream bytes keep a dropped endpoint's link in use, because `stream_poll` may give the endpoint back for an
answer. But an EP_UNUSED also says whether its sender has closed its endpoint, and so would read no answer. The link
then ends, and the bytes stay readable, as they do when a client of a listener disconnects.
"""

from typing import Final, Protocol

from pyucp.base.errors import Canceled, ConnectionReset
from pyucp.proto.flush import Confirmation
from pyucp.proto.lane import PeerKind
from pyucp.proto.link import Link, State
from pyucp.proto.request import Request

_NO_ECHO: Final = 255  # Turns run from 0 to 254, so this echo matches none.


def close_unused(link: Link) -> None:
    """End a link that neither side has a use for. Stream bytes that `stream_poll` can still lead to are kept."""
    if link.handle is not None and link.has_unread_data():
        # This is no `PeerClosed`, which would tell the numbering that the peer's whole worker has gone.
        link.close(ConnectionReset(f"{link.peer} has closed its endpoint"))
    else:
        link.close(error := Canceled(f"the endpoint to {link.peer} was closed"))
        link.on_endpoint_closed(error)


class Ending(Protocol):
    """What a release needs of the link's wiring, because it depends on how the link was made."""

    @property
    def claimable(self) -> bool:
        """Whether the user's later `connect` would get this link."""

    @property
    def is_known_to_peer(self) -> bool:
        """Whether the peer has our id for the link, or is about to."""

    def say_unused(self, numbers: int) -> None:
        """Send EP_UNUSED. `numbers` has the turn in its high byte, and the echo in its low byte."""

    def end_unused(self) -> None:
        """End the link, since neither side has a use for it."""


class Release:
    """One side's part in the release of one link."""

    __slots__ = ("_due", "_ending", "_heard", "_link", "_peer_closed", "_posted", "_turn")

    def __init__(self, link: Link, ending: Ending) -> None:
        self._link = link
        self._ending = ending
        self._due = False  # It is for this side to take the next step, once it has no use for the link.
        self._turn = 0
        self._heard = 0  # This is the last turn that the peer has sent.
        self._peer_closed = False  # The peer's last EP_UNUSED said that its endpoint is closed, and not just dropped.
        self._posted = 0  # This was the link's count of sends when the present turn began.

    @property
    def in_use(self) -> bool:
        """Whether the user has a use for the link, now or later: stream data may await a `connect` or `stream_poll`."""
        link, handle = self._link, self._link.handle
        unread = link.has_unread_data()
        if handle is None:
            return unread and self._ending.claimable
        return not handle.closed and ((unread and not self._peer_closed) or handle.get() is not None)

    def when_unused(self) -> None:
        """Begin the release as soon as the endpoint is closed or dropped, which may be now."""
        self._watch()
        self.check()

    def on_peer_unused(self, numbers: int, closed: bool) -> None:
        """Handle the peer's EP_UNUSED. `closed` says that the peer's user has closed the endpoint."""
        self._peer_closed = closed
        self._heard, echo = divmod(numbers, 256)
        self._watch()
        self.check(echo)

    def check(self, echo: int = _NO_ECHO) -> None:
        """Take the next step of the release, or arrange to be called again when what prevents it has ended.

        `echo` is that of the peer's EP_UNUSED, if one has just come.
        """
        link, ending = self._link, self._ending
        if not self._due or link.error is not None or self.in_use:
            return
        if link.operations:  # One may be a rendezvous that the peer has yet to match.
            self._check_after(next(reversed(link.operations)))
        elif link.config is not None and link.config.peer is not PeerKind.PYUCP and ending.is_known_to_peer:
            self._due = False  # libucp may send to our id at any time, so the link must stay.
        elif link.sends.unconfirmed or link.state is State.WIRING:
            confirmation = Confirmation(link)
            confirmation.start()
            self._check_after(confirmation)
        elif not ending.is_known_to_peer:
            ending.end_unused()
        elif link.remote_id:  # If the id is unknown, wireup calls this method again when the REPLY comes.
            self._end_or_tell(echo)

    def _end_or_tell(self, echo: int) -> None:
        """End the link if the peer has echoed our present turn, and otherwise send EP_UNUSED."""
        link, ending = self._link, self._ending
        self._due = False
        if link.sends.posted != self._posted:
            self._turn, self._posted = (self._turn + 1) % _NO_ECHO, link.sends.posted
        if echo == self._turn and not link.control:
            ending.end_unused()
        else:
            # While our user may still claim the link we echo nothing, so that the peer cannot end it.
            ending.say_unused(self._turn * 256 + (_NO_ECHO if ending.claimable else self._heard))

    def _watch(self) -> None:
        """Note that a step is due, and ask to be told when the user drops the endpoint."""
        self._due = True
        if self._link.handle is not None:
            self._link.handle.watch(self._on_dropped)

    def _on_dropped(self, reference: object) -> None:
        """Have `check` called later. The garbage collector calls this at any moment, when the stack may be at work."""
        if self._due and self._link.error is None:
            self._link.engine.driver.defer(self.check)

    def _check_after(self, operation: object) -> None:
        """Call `check` again once `operation` has ended, if it is a request."""
        if not isinstance(operation, Request):
            return
        if operation.done:
            self._link.engine.driver.call_soon(self.check)
        elif self.check not in (callbacks := operation._callbacks or []):
            # `add_done_callback` is avoided, because it would count as the user's interest in how the request ends.
            operation._callbacks = [*callbacks, self.check]
