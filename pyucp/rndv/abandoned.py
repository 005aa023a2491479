"""Keeps the buffer of a failed receive alive for as long as another process may still write to it.

A sender that puts by cma checks that the buffer is still offered, and then writes. It may be stopped between the two
for any length of time, and were the buffer freed meanwhile, the write would corrupt the heap. Only
`UCX_RNDV_SCHEME=put_zcopy` offers a receive's buffer in that way.
"""

from collections.abc import Callable
from typing import Final

from pyucp.base.errors import PeerClosed, UcpError
from pyucp.dt.iterator import DataIterator
from pyucp.proto.link import Link
from pyucp.rndv.exposure import is_unchecked

# It belongs to the process, since the writer may outlast the worker. Each buffer has the tests of its writer's end.
_kept: Final[dict[object, tuple[DataIterator, list[Callable[[], bool]]]]] = {}


def keep_while_writable(data: DataIterator, link: Link, error: UcpError) -> None:
    """Keep `data` until the link's peer has ended, and let go of the buffers whose writers have ended since."""
    assert link.config is not None
    if not isinstance(error, PeerClosed):  # a worker that has closed writes nothing more
        channels = [
            lane.transport_channel for number, lane in enumerate(link.lanes) if is_unchecked(link.config, number)
        ]
        _kept[object()] = data, [channel.peer_has_ended for channel in channels]
    for key, (_, tests) in list(_kept.items()):
        if all(has_ended() for has_ended in tests):
            _kept.pop(key, None)
