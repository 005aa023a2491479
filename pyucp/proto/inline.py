"""A send so small that it left as one copied frame, before any request was made for it (`ucp_tag_send_inline`).

Selection still decides: a link sends inline only the sizes for which its table names a protocol that would
put the very same frame on the lane.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from pyucp.base.errors import UcpError
from pyucp.base.status import OK, Status
from pyucp.proto.protocol import Operation
from pyucp.proto.request import Request
from pyucp.proto.transfer import describe_send

if TYPE_CHECKING:
    from pyucp.proto.engine import Engine
    from pyucp.proto.link import Link

    Subject = tuple[Link, Operation, int, int | None]  # the last two are the length and the tag


class InlineSend(Request[None]):
    """It is pending only while the transport has no room for its frame, or has yet to connect."""

    __slots__ = ("subject",)

    subject: Subject

    if not TYPE_CHECKING:
        __init__ = object.__init__  # see `inline_send`

    def result(self) -> None:
        if self.status is not OK:
            Request.result(self)

    def wait(self, timeout: float | None = None) -> None:
        if self.status is not OK or timeout is not None:
            Request.wait(self, timeout)

    def abort(self, error: UcpError) -> None:
        if not self.done:
            self._finish(None, error)

    def _describe(self) -> str:
        return describe_send(*self.subject)

    def _stage(self) -> str:
        return self.subject[0].why_blocked()


def inline_send(engine: Engine, status: Status, subject: Subject) -> InlineSend:
    """Costs a third of what `Request.__init__` would. The caller has claimed the worker for its thread."""
    send = InlineSend()  # type: ignore[call-arg]
    send.done = status is OK
    send.status = status
    send.subject = subject
    send._engine = engine
    send._taken = False
    send._value = send._error = send._callbacks = send._on_taken = None
    return send
