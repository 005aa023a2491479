"""A transfer that asks the peer for data, and gets it in frames of (request id, offset, payload).

A rendezvous receive over RNDV_DATA frames and an emulated get over GET_REP frames both work this way.
"""

from pyucp.base.errors import ProtocolError, UcpError
from pyucp.base.header import Header
from pyucp.dt.iterator import DataIterator
from pyucp.proto.assembly import Assembly
from pyucp.proto.engine import Engine
from pyucp.proto.link import Link
from pyucp.proto.protocol import Operation
from pyucp.proto.transfer import Transfer
from pyucp.transports.base import Origin, Placement


class Inbound(Transfer):
    """A transfer whose buffer the peer's frames fill. It ends when the last byte has come."""

    __slots__ = ("assembly", "origin")

    def __init__(self, link: Link, operation: Operation, destination: DataIterator) -> None:
        super().__init__(link, operation, destination)
        self.assembly: Assembly | None = None
        self.origin: Origin | None = None  # The data comes on this connection, once the first frame has shown it.

    def expect_frames(self) -> int:
        """Get ready for the data, and give the id that its frames are to name."""
        if self.assembly is None:
            self.assembly = Assembly(self.length, self.release)
            self.assembly.set_destination(self.data)
        return self.expose()

    def end(self, error: UcpError | None) -> None:
        if self.assembly is not None:
            self.assembly.set_destination(None)
            self.assembly = None
        if self.origin is not None:
            self.link.engine.undepend(self, self.origin)
        super().end(error)


def handle_data_frames(engine: Engine, header: Header, kind: type[Inbound]) -> None:
    """Route the frames with this header to the transfers of that class."""

    def find(transfer_id: int, origin: Origin) -> Assembly | None:
        transfer = engine.transfers.find(transfer_id)
        if transfer is None:
            return None
        if not isinstance(transfer, kind) or transfer.assembly is None:
            raise ProtocolError(f"a {header.name} frame names a request that is not waiting for one")
        if transfer.origin is None:
            # The data may come on another connection than the link's own, and that one can be lost alone.
            transfer.origin = origin
            engine.depend(transfer, origin)
        return transfer.assembly

    def on_frame(frame: memoryview, origin: Origin) -> None:
        transfer_id, offset = header.parse(frame)
        if (assembly := find(transfer_id, origin)) is not None:
            assembly.add(offset, frame[header.size :])

    def place(head: memoryview, length: int, origin: Origin) -> Placement | None:
        transfer_id, offset = header.parse(head)
        assembly = find(transfer_id, origin)
        return None if assembly is None else assembly.place(offset, length - header.size, header.size)

    engine.handle(header, on_frame, place)
