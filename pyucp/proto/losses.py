"""Remembers the links that failed with sends which no flush had confirmed, until the program has been told.

A send ends as soon as its buffer is free. If its link fails later, no request is left to carry the error, and the
link is no longer among those that a flush of the worker goes through.
"""

from typing import Final

from pyucp.base.errors import UcpError

_MOST_KEPT: Final = 1024  # A server that never flushes may lose any number of clients.


class Losses:
    """The losses of one worker that its next flush, or else its close, must report."""

    def __init__(self) -> None:
        self.lost_write: UcpError | None = None  # This is the error of the first link that lost a put or an atomic.
        self._by_link: dict[int, tuple[str, UcpError]] = {}
        self._earlier: UcpError | None = None  # This error stands for all those that there was no room to keep.

    def note_lost_write(self, error: UcpError) -> None:
        """Note that a put or an atomic was lost. The next flush fails, even if the program has had the error."""
        self.lost_write = self.lost_write or error

    def add(self, link_id: int, peer: str, error: UcpError) -> None:
        """Note that a link has failed with unconfirmed sends."""
        self._by_link[link_id] = peer, error
        if len(self._by_link) > _MOST_KEPT:
            _, oldest = self._by_link.pop(next(iter(self._by_link)))
            if not oldest._known:
                self._earlier = oldest

    def forget(self, link_id: int) -> None:
        """Drop a link's loss, because the program has heard of the failure through a copy of its error."""
        self._by_link.pop(link_id, None)

    def take(self) -> UcpError | None:
        """Give one error for all the losses that the program has not heard of, if there are any, and forget them."""
        unheard = [(peer, error) for peer, error in self._by_link.values() if not error._known]
        others = f" and to {len(unheard) - 1} more peers" if len(unheard) > 1 else ""
        if self._earlier is not None:
            unheard.append(("a peer", self._earlier))
            others = " and to others"
        self._by_link, self._earlier = {}, None
        if not unheard:
            return None
        peer, cause = unheard[0]
        return type(cause)(
            f"what was sent to {peer}{others} was never confirmed, and may be lost: {cause}", cause.status
        )
