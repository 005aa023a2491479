"""This module implements Dask's `Comm`. Dask's functions turn messages into frames, and a pipe carries those."""

import asyncio
import weakref
from typing import Any, Final

from distributed.comm.core import Comm, CommClosedError, FatalCommClosedError
from distributed.comm.utils import from_frames, to_frames
from distributed.utils import ensure_memoryview

import pyucp
from pyucp.cluster.dask.pipe import Pipe

_SHARD: Final = 2**30  # Dask cuts frames to this size, for its compressors, and joins them again by copying.


def closed_error(cause: pyucp.UcpError | None, text: str) -> CommClosedError:
    """Return Dask's error for a closed comm. A rejection is fatal, so that Dask does not retry with a wrong key."""
    return (FatalCommClosedError if isinstance(cause, pyucp.Rejected) else CommClosedError)(text)


class PyucpComm(Comm):
    """This is one connection between two of Dask's processes. A comm that is garbage-collected is aborted."""

    def __init__(self, pipe: Pipe, local_address: str, peer_address: str, deserialize: bool) -> None:
        super().__init__(deserialize=deserialize)
        self._pipe = pipe
        self._local_addr = local_address  # Dask's `connect` reads these two attributes by name.
        self._peer_addr = peer_address
        # The garbage collector can run in any thread and at any point, so the finalizer leaves the abort to the event
        # loop.
        weakref.finalize(self, pipe.loop_worker.call_soon, pipe.abort).atexit = False

    @property
    def local_address(self) -> str:
        return self._local_addr

    @property
    def peer_address(self) -> str:
        return self._peer_addr

    async def read(self, deserializers: Any = None) -> Any:
        """Wait for the next message, and deserialize it."""
        try:
            frames = await self._pipe.read()
        except BrokenPipeError as error:
            raise closed_error(self._pipe.error, f"in {self!r}: {error}") from None
        except asyncio.CancelledError:
            # The comm is aborted, as over tcp://, or the next reader would get the answer that was meant for this one.
            self.abort()
            raise
        try:
            return await from_frames(frames, self.deserialize, deserializers, self.allow_offload)
        except EOFError:
            self.abort()
            raise CommClosedError(f"in {self!r}: a message was cut short") from None

    async def write(self, msg: Any, serializers: Any = None, on_error: Any = "message") -> int:
        """Serialize a message and post its sends. Return its size in bytes, without waiting for the peer."""
        if self.closed():
            raise CommClosedError(f"in {self!r}: nothing more can be written")
        frames = await to_frames(
            msg,
            allow_offload=self.allow_offload,
            serializers=serializers,
            on_error=on_error,
            context={"sender": self.local_info, "recipient": self.remote_info, **self.handshake_options},
            frame_split_size=_SHARD,
        )
        try:
            return self._pipe.write([each if type(each) is bytes else ensure_memoryview(each) for each in frames])
        except BrokenPipeError as error:
            raise closed_error(self._pipe.error, f"in {self!r}: {error}") from None
        except BaseException:
            self.abort()  # Part of the message may have been sent.
            raise

    async def close(self) -> None:
        await self._pipe.close()

    def abort(self) -> None:
        self._pipe.abort()

    def closed(self) -> bool:
        return self._pipe.closed
