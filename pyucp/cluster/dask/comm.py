"""A Dask message is a list of frames. Its first buffer has their lengths and the small frames; each large one follows.

| count | length | length | ... | small frame | small frame | ... |     | large frame |     | large frame |
"""

import struct
import weakref
from typing import Any, Final

from distributed.comm.core import Comm, CommClosedError
from distributed.comm.utils import from_frames, to_frames
from distributed.utils import ensure_memoryview

from pyucp.cluster.dask.pipe import Pipe

_LARGE: Final = 32 * 1024
_SHARD: Final = 2**30  # Dask cuts frames to this size, for its compressors, and joins them again by copying

_COUNT: Final = struct.Struct("<Q")


class PyucpComm(Comm):
    def __init__(self, pipe: Pipe, local_address: str, peer_address: str, deserialize: bool) -> None:
        super().__init__(deserialize=deserialize)
        self._pipe = pipe
        self._local_addr = local_address  # Dask's `connect` reads these two by name
        self._peer_addr = peer_address
        # The collector can strike anywhere, so this leaves the work to the loop.
        weakref.finalize(self, pipe.hub.call_soon, pipe.abort).atexit = False

    @property
    def local_address(self) -> str:
        return self._local_addr

    @property
    def peer_address(self) -> str:
        return self._peer_addr

    async def read(self, deserializers: Any = None) -> Any:
        try:
            frames = await self._read_frames()
        except BaseException as exception:
            self.abort()  # part of a message may have been taken
            if isinstance(exception, BrokenPipeError | struct.error):
                raise CommClosedError(f"in {self!r}: {exception}") from None
            raise
        try:
            return await from_frames(frames, self.deserialize, deserializers, self.allow_offload)
        except EOFError:
            self.abort()
            raise CommClosedError(f"in {self!r}: a message was cut short") from None

    async def write(self, msg: Any, serializers: Any = None, on_error: Any = "message") -> int:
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
            return self._write_frames([each if type(each) is bytes else ensure_memoryview(each) for each in frames])
        except BrokenPipeError as error:
            raise CommClosedError(f"in {self!r}: {error}") from None
        except BaseException:
            self.abort()  # part of the message may have gone
            raise

    async def close(self) -> None:
        await self._pipe.close()

    def abort(self) -> None:
        self._pipe.abort()

    def closed(self) -> bool:
        return self._pipe.closed

    def _write_frames(self, frames: list[bytes | memoryview]) -> int:
        lengths = struct.pack(f"<{len(frames) + 1}Q", len(frames), *map(len, frames))
        self._pipe.write(b"".join([lengths, *(frame for frame in frames if len(frame) < _LARGE)]))
        for frame in frames:
            if len(frame) >= _LARGE:
                self._pipe.write(frame)
        return len(lengths) + sum(map(len, frames))

    async def _read_frames(self) -> list[bytearray | memoryview]:
        """Each is writable and has memory of its own, since an array that is made of it may live long."""
        first = await self._pipe.read()
        (count,) = _COUNT.unpack_from(first)
        start = _COUNT.size * (count + 1)
        frames: list[bytearray | memoryview] = []
        for length in struct.unpack_from(f"<{count}Q", first, _COUNT.size):
            if length < _LARGE:
                frame, start = first[start : start + length], start + length
            else:
                frame = await self._pipe.read()
            if len(frame) != length:
                raise BrokenPipeError(f"a frame has {len(frame)} bytes, and was to have {length}")
            frames.append(bytearray(frame) if length < _LARGE or frame.readonly else frame)
        return frames
