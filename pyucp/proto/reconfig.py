"""The two protocols that send nothing: one for a link with no lanes, one for a size that nobody serves."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from pyucp.base.errors import Unsupported
from pyucp.proto.protocol import Candidate, Protocol, Query

if TYPE_CHECKING:
    from pyucp.proto.transfer import Transfer


class _Stub(Protocol):
    name = "reconfig"
    operations = ()

    @classmethod
    def probe(cls, query: Query) -> Iterator[Candidate]:
        return iter(())


class Reconfig(_Stub):
    """Holds a transfer until the lanes are known, then selects again. On a dead link it refuses the transfer."""

    description = "stub protocol"

    def progress(self, transfer: Transfer) -> bool:
        link = transfer.link
        if link.error is not None:
            transfer.abort(link.error)
            return True
        if link.config is None:
            return False
        return link.select(transfer).progress(transfer)


class NoProtocol(_Stub):
    description = "no protocol"

    def progress(self, transfer: Transfer) -> bool:
        link = transfer.link
        transfer.abort(
            Unsupported(
                f"no protocol can do a {transfer.operation} of {transfer.length} bytes over {link.route}"
                f" ({link.engine.settings.describe('protos')})"
            )
        )
        return True
