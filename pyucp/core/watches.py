"""Keeps the promise of `on_error` for endpoints that the program has dropped, without keeping all their links.

A program may connect, drop the endpoint, and still rely on `on_error` to say when the peer is lost. That takes an open
link, but one for each target is enough. So the first such link stays open, and is called the target's *sentinel*. A
later one is released like that of any dropped endpoint, and its handler is called when the sentinel fails.
"""

import functools
import weakref
from collections.abc import Callable, Hashable

import attrs

from pyucp.base.errors import PeerClosed, UcpError
from pyucp.core.endpoint import Endpoint, ErrorHandler
from pyucp.proto.link import Link


@attrs.define(eq=False)
class _Watch:
    """One `on_error` that has yet to be called. `handler` is None once it has been."""

    handler: ErrorHandler | None
    released: bool = False  # The endpoint was dropped, and its link is not the sentinel.


@attrs.define(eq=False)
class _Sentinel:
    """An endpoint that stands in for a dropped one, with the watches of the other endpoints that were dropped."""

    endpoint: Endpoint
    others: list[_Watch] = attrs.field(factory=list)


class Watches:
    """The `on_error` handlers of the endpoints that one worker's `connect` has made."""

    def __init__(self, make_endpoint: Callable[[Link], Endpoint]) -> None:
        self._make_endpoint = make_endpoint
        self._sentinels: dict[Hashable, _Sentinel] = {}

    def add(self, endpoint: Endpoint, target: Hashable, handler: ErrorHandler) -> None:
        """Arrange to call `handler` once if the peer is lost, whether or not the program keeps `endpoint`."""
        link, watch = endpoint._link, _Watch(handler)
        reference = weakref.ref(endpoint, lambda _: self._on_dropped(link, target, watch))
        link.report_failure_to(functools.partial(self._on_failure, link, target, watch, reference))

    def _on_dropped(self, link: Link, target: Hashable, watch: _Watch) -> None:
        """Make a dropped endpoint's link the sentinel, or hand its watch to the sentinel that there is.

        The garbage collector calls this method at any moment, so it must not touch the state of any protocol.
        """
        if link.error is not None or link.handle is None:
            return
        sentinel = self._sentinels.get(target)
        if sentinel is None or sentinel.endpoint.closed or sentinel.endpoint._link.error is not None:
            self._sentinels[target] = _Sentinel(self._make_endpoint(link), sentinel.others if sentinel else [])
            link.handle.attach(self._sentinels[target].endpoint)
            return
        watch.released = True
        # A loop that gives each endpoint the same handler must not make the list grow.
        if not sentinel.others or sentinel.others[-1].handler != watch.handler:
            sentinel.others.append(watch)

    def _on_failure(
        self, link: Link, target: Hashable, watch: _Watch, reference: weakref.ref[Endpoint], error: UcpError
    ) -> None:
        """Call a failed link's handler and, if the link is the sentinel, the handlers that it stood in for."""
        # A server ends a released link by closing it, which does not mean that the server is lost.
        if watch.released and isinstance(error, PeerClosed):
            return
        endpoint, watches = reference(), [watch]
        if (sentinel := self._sentinels.get(target)) is not None and sentinel.endpoint._link is link:
            del self._sentinels[target]
            endpoint, watches = sentinel.endpoint, [watch, *sentinel.others]
        endpoint = endpoint or self._make_endpoint(link)
        for each in watches:
            handler, each.handler = each.handler, None
            if handler is not None:
                link.engine.driver.deferred.append(functools.partial(handler, endpoint, error))
