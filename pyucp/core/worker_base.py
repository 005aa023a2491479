"""The part of a worker that its endpoints, listeners and messages depend on.

`Worker` makes those objects, so its module imports theirs. Each of them holds its worker in turn, which keeps the
worker alive and gives it the queues. They know the worker as a `WorkerBase`, so that the imports point one way.
"""

import abc
import contextlib
import weakref
from collections.abc import Sequence
from typing import Any

from pyucp.am.receiver import AmReceiver
from pyucp.am.wire import HEADER_MARGIN
from pyucp.base.errors import InvalidParam
from pyucp.proto.agreement import handle_agreement
from pyucp.proto.engine import Engine, Installs
from pyucp.proto.flow.grants import handle_credit_frames
from pyucp.proto.request import Request
from pyucp.rma.operations import RemoteKey
from pyucp.stream.receiver import Streams
from pyucp.tag.offload import offload_matching
from pyucp.tag.receiver import TagReceiver
from pyucp.transports.base import Device, Interface, Transport
from pyucp.wireup.dispatch import Wireup

Devices = Sequence[tuple[Transport, Device]]


class WorkerBase(abc.ABC):
    """An engine with its frame handlers installed, the receive queues of each family, and an interface per device."""

    def __init__(self, engine: Engine, devices: Devices) -> None:
        self._engine = engine
        self._driver = engine.driver
        self._closed = False
        self._interfaces: list[Interface] = []
        # An endpoint stays in use while the program holds a key that it unpacked, so this maps the one to the other.
        self._key_owners: weakref.WeakKeyDictionary[RemoteKey, object] = weakref.WeakKeyDictionary()
        self._max_am_header = max(0, min(device.max_bcopy or 2**32 for _, device in devices) - HEADER_MARGIN)

        self._wireup = Wireup(engine, self._interfaces)
        handle_credit_frames(engine)
        handle_agreement(engine)
        # A later handler for a frame replaces an earlier one, so the protocol that is listed first is installed last.
        for protocol in reversed(engine.selector.protocols):
            if issubclass(protocol, Installs):
                protocol.install(engine)
        self._tags = engine.part(TagReceiver)
        self._am = engine.part(AmReceiver)
        self._streams = engine.part(Streams)

        # An interface may copy the table of handlers as it opens, so the table must be complete by now.
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self._close_interfaces)
            for transport, device in devices:
                self._interfaces.append(transport.open(device, self._driver, engine))
                engine.regions.attach(self._interfaces[-1])
            offload_matching(self._tags, self._interfaces)
            self._address = self._wireup.identity.address(self._interfaces).pack()
            on_failure.pop_all()

    @property
    def name(self) -> str:
        """What errors, logs and traces call this worker."""
        return self._engine.name

    def pending_requests(self) -> list[Request[Any]]:
        """List the program's requests that have not finished."""
        on_links = [
            operation
            for link in self._engine.links.values()
            for operation in link.operations
            if isinstance(operation, Request) and not operation._internal
        ]
        return [*self._tags.posted, *self._tags.receiving, *on_links, *self._engine.unattached]

    def _check_open(self) -> None:
        """Begin a public call: take the worker over for the calling thread, and raise if it cannot be used.

        In a forked child the driver raises, with the reason that the worker is the parent's.
        """
        self._driver.claim()
        if self._closed:
            raise InvalidParam(f"{self.name} is closed")

    def _close_interfaces(self) -> None:
        for interface in self._interfaces:
            self._engine.regions.detach(interface)
            interface.close()

    @abc.abstractmethod
    def _release(self) -> None:
        """Close at once, and end whatever is unfinished with `Canceled`. `shutdown.py` does the waiting beforehand."""

    @abc.abstractmethod
    def _mark_closed(self) -> None:
        """Count as closed from now on, but release nothing. A forked child does only this to its parent's workers."""
