"""The frames that a channel takes before its CONN_ACK has come.

The CONN_ACK needs the progress of both workers. A program that connects, sends and then computes would keep its first
messages back for all that time. So to a pyucp peer they go right behind the CONN_REQ.

A peer handles them only after it has written CONN_ACK. If the socket ends or is replaced with no CONN_ACK, none of
them has been handled, and they are written again on the next socket. Their sends complete only after the CONN_ACK.
"""

from typing import Final

from pyucp.transports.base import Completion, Payload
from pyucp.transports.tcp import wire
from pyucp.transports.tcp.writer import FrameWriter

_MOST_BYTES: Final = 2**18  # they are copied, and a peer's ring must hold each of them whole


class EarlyFrames:
    def __init__(self) -> None:
        self.frames = bytearray()
        self._completions: list[Completion] = []
        self._writer: FrameWriter | None = None  # the one that has been given all of `frames`

    def take(self, am_id: int, header: bytes, payload: Payload, completion: Completion) -> bool:
        """False if there is no room for the frame."""
        if len(self.frames) + wire.FRAME.size + len(header) + len(payload) > _MOST_BYTES:
            return False
        frame = wire.frame(am_id, header + payload)
        self.frames += frame
        self._completions.append(completion)
        if self._writer is not None:
            self._writer.send(frame)
        return True

    def write_to(self, writer: FrameWriter) -> None:
        """Write the frames, and those that are taken later, unless that writer has them already."""
        if writer is not self._writer:
            self._writer = writer
            if self.frames:
                writer.send(bytes(self.frames))

    def stop_writing(self) -> None:
        self._writer = None

    def complete(self, writer: FrameWriter) -> None:
        """The peer has acknowledged the socket of this writer."""
        self.write_to(writer)
        for completion in self._completions:
            writer.when_written(completion)
