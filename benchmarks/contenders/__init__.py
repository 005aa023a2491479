"""Who is measured. A new contender is one small class, or a variant of one, and a line here."""

from benchmarks.contenders import ours
from benchmarks.contenders.bare_socket import BareSocket, RenoSocket
from benchmarks.contenders.base import OVER_SHM, OVER_TCP
from benchmarks.contenders.coroutines import AsyncioStreams
from benchmarks.contenders.footprint import IdleRanks, Startup
from benchmarks.contenders.open_mpi import Mpi4py
from benchmarks.contenders.rapids_ucxx import UcxxAsyncio, UcxxPolling, UcxxRequests
from benchmarks.contenders.stock_perftest import RAISED_SEGMENTS, StockPerftest
from benchmarks.contenders.zeromq import Pyzmq
from benchmarks.workloads import BANDWIDTHS, DEEP_QUEUES, LATENCY, MIB, RATE, SWEEP, AddedMemory, IdleEndpoints

SMALL = (LATENCY, RATE)
FORCED_SWEEP = tuple(step for step in SWEEP if 256 <= step.size <= 4 * MIB)  # where there is a choice to get wrong
FORCED = {
    "eager": {"UCX_RNDV_THRESH": "inf"},
    "rndv": {"UCX_RNDV_THRESH": "0"},
    "rndv-am": {"UCX_RNDV_THRESH": "0", "UCX_RNDV_SCHEME": "am"},
}


def sweeps(name: str, settings: dict[str, str]) -> list[type]:
    """The size sweep with default settings, and with each protocol forced."""
    return [ours.Tags.variant(name, settings=settings, workloads=SWEEP)] + [
        ours.Tags.variant(f"{name}-{protocol}", settings=settings | forcing, workloads=FORCED_SWEEP)
        for protocol, forcing in FORCED.items()
    ]


# Those that are compared stand close together, and so run close in time.
_ALL = (
    BareSocket,
    RenoSocket.variant("socket-reno", workloads=BANDWIDTHS),
    Mpi4py,
    ours.Tags,
    ours.ActiveMessages,
    ours.Streams,
    UcxxRequests,
    StockPerftest,
    StockPerftest.variant("pyucp-to-libucp", pyucp_role="client", workloads=(LATENCY, *BANDWIDTHS)),
    StockPerftest.variant("libucp-to-pyucp", pyucp_role="server", workloads=BANDWIDTHS),
    StockPerftest.variant("ucx_perftest-raised", settings=OVER_TCP | RAISED_SEGMENTS),
    Pyzmq,
    ours.TracedTags.variant("pyucp-traced", workloads=SMALL),
    AsyncioStreams,
    ours.AsyncTags,
    UcxxPolling.variant("ucxx-polling", workloads=SMALL),
    UcxxAsyncio.variant("ucxx-asyncio", workloads=SMALL),
    Mpi4py.variant("mpi4py-shm", btl="sm"),
    ours.Tags.variant("pyucp-shm", settings=OVER_SHM),
    UcxxRequests.variant("ucxx-shm", settings=OVER_SHM),
    StockPerftest.variant("ucx_perftest-shm", settings=OVER_SHM),
    ours.AsyncTags.variant("pyucp-asyncio-shm", settings=OVER_SHM, workloads=SMALL),
    UcxxPolling.variant("ucxx-polling-shm", settings=OVER_SHM, workloads=SMALL),
    UcxxAsyncio.variant("ucxx-asyncio-shm", settings=OVER_SHM, workloads=SMALL),
    ours.Tags.variant("deep-pyucp", workloads=DEEP_QUEUES),
    UcxxRequests.variant("deep-ucxx", workloads=DEEP_QUEUES),
    ours.Tags.variant("idle-endpoints", workloads=(IdleEndpoints(),)),
    *sweeps("sweep-tcp", OVER_TCP)[:3],
    *sweeps("sweep-shm", OVER_SHM),
    Startup,
    ours.Tags.variant("memory-tcp", workloads=(AddedMemory(),), warm_allocator=False),
    ours.Tags.variant("memory-shm", workloads=(AddedMemory(),), warm_allocator=False, settings=OVER_SHM),
    IdleRanks,
)
CONTENDERS = {contender.name: contender for contender in _ALL}
