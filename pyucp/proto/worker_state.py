"""What the links and transfers of one worker share. `Engine` adds the table of links and the frame handlers."""

import abc
from typing import Protocol

from pyucp.base.errors import UcpError
from pyucp.config.settings import Settings
from pyucp.drivers.driver import Driver
from pyucp.proto.flow.budget import Budget
from pyucp.proto.flow.pausing import Pauses
from pyucp.proto.ids import IdTable
from pyucp.proto.losses import Losses
from pyucp.proto.request import RequestOwner
from pyucp.proto.select import Selector
from pyucp.tracing.trace import Tracer
from pyucp.transports.base import Origin, PausableOrigin


class Abortable(Protocol):
    """Unfinished work that depends on a peer, and must be ended if that peer is lost."""

    def abort(self, error: UcpError) -> None: ...


class WorkerState(RequestOwner, abc.ABC):
    """The part of a worker that lies below its links: settings, selection, the budget, and the ids of transfers."""

    def __init__(
        self, name: str, uuid: int, settings: Settings, driver: Driver, selector: Selector, trace: Tracer | None
    ) -> None:
        super().__init__(name, driver, trace)
        self.uuid = uuid
        self.settings = settings
        self.selector = selector
        self.budget = Budget(name, settings, driver)
        self.pauses = Pauses(self.budget, self._awaits_answer)
        self.losses = Losses()
        # The transfers that a peer's frame may name are here.
        self.transfers: IdTable[Abortable] = IdTable("request", driver.random.getrandbits(62))
        self._dependents: dict[Origin, dict[Abortable, None]] = {}
        # libucp reassembles on the message id alone, across all senders, so ours must not start at a fixed value.
        self._message_id = driver.random.getrandbits(63)

    def new_message_id(self) -> int:
        """Give the id by which the later fragments of an eager message name their first."""
        self._message_id += 1
        return self._message_id

    def depend(self, work: Abortable, origin: Origin) -> None:
        """Abort `work` if `origin` is lost. A half-received eager message needs this, since it names no link."""
        self._dependents.setdefault(origin, {})[work] = None

    def undepend(self, work: Abortable, origin: Origin) -> None:
        """Undo `depend`, because the work has ended."""
        self._dependents.get(origin, {}).pop(work, None)

    @abc.abstractmethod
    def _awaits_answer(self, origin: PausableOrigin) -> bool:
        """Say whether any operation may need a frame that a pause of `origin` would hold up."""
