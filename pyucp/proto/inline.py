"""A send so small that it left as one copied frame, before any request was made for it (`ucp_tag_send_inline`).

Selection still decides: a link sends inline only the sizes for which its table names a protocol that would
put the very same frame on the lane.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from pyucp.base.errors import UcpError
from pyucp.proto.protocol import Operation
from pyucp.proto.request import Request
from pyucp.proto.transfer import describe_send

if TYPE_CHECKING:
    from pyucp.proto.link import Link


class InlineSend(Request[None]):
    """It is pending only while the transport holds its frame back, to send it together with the next ones."""

    __slots__ = ("length", "link", "operation", "tag")

    link: Link
    operation: Operation
    length: int
    tag: int | None

    def abort(self, error: UcpError) -> None:
        if not self.done:
            self._finish(None, error)

    def _describe(self) -> str:
        return describe_send(self.link, self.operation, self.length, self.tag)

    def _stage(self) -> str:
        return "waiting for the transport to send it"
