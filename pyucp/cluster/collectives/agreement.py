"""The start of every collective: each rank learns what every other has called, in ceil(log2(size)) rounds.

    round k:    rank + 2**k  --the cards it has-->  rank  --the cards it has-->  rank - 2**k      (modulo the size)

The pattern is the same whatever was called, so ranks that disagree still meet, and all reach one verdict. A barrier
is nothing more than this, and small arrays ride on the cards, so they need nothing more either.

A rank whose call was refused comes to the meeting all the same, with the reason on its card. Otherwise the others
would take its next collective for this one. Where a rank may fail after the meeting, a second one follows, in which
each says how it fared.

Leaving the World is a meeting too, in the same count. So a collective that some rank will never enter ends, and
can name that rank.
"""

import struct
from typing import Final, NamedTuple

import pyucp
from pyucp.cluster.collectives.schedule import Collective, Disagreement, Rounds
from pyucp.cluster.messages.peers import LONGEST_TEXT, distances, printable

LEAVE: Final = b"close()"

_HEAD: Final = struct.Struct("<HHIBb")  # the lengths of the call, the layout and the data; the traits; the status
_KINDS: Final = {int(kind.status): kind for kind in (pyucp.InvalidParam, pyucp.NoMemory)}


class CallRecord(NamedTuple):
    """What one rank says at a meeting."""

    call: bytes  # as a program would write it, without the array
    layout: bytes = b""  # empty if the rank gave no array
    data: bytes = b""  # a small array; or, if the rank has failed, why
    flags: int = 0  # flags that `operands.py` defines
    status: int = 0  # below zero if the rank has failed


def failed(exception: BaseException, status: pyucp.Status) -> CallRecord:
    """The card of a rank that `exception` has stopped. `status` chooses the class of the other ranks' error."""
    why = f"{type(exception).__name__}: {exception}".encode(errors="replace")[:LONGEST_TEXT]
    return CallRecord(b"", data=why, status=pyucp.Status.NO_MEMORY if isinstance(exception, MemoryError) else status)


def refuse(collective: Collective, mine: CallRecord) -> Rounds[None]:
    """Tell the others that this rank's call was refused. Its own program has had the exception."""
    yield from _allgather_records(collective, mine)


def confirm(collective: Collective, exception: Exception | None) -> Rounds[None]:
    """Meet again, and fail the collective on every rank if any has had an exception since the first meeting."""
    status = exception.status if isinstance(exception, pyucp.UcpError) else pyucp.Status.IO_ERROR
    records = yield from _allgather_records(
        collective, CallRecord(b"") if exception is None else failed(exception, status)
    )
    _raise_if_any_failed(collective, records, "rank {} was stopped by")


def barrier(collective: Collective) -> Rounds[None]:
    yield from agree(collective, CallRecord(b"barrier()"))


def leave(collective: Collective) -> Rounds[bool]:
    """Says whether every rank came to leave."""
    records = yield from _allgather_records(collective, CallRecord(LEAVE))
    return all(record.call == LEAVE for record in records)


def agree(collective: Collective, mine: CallRecord) -> Rounds[list[CallRecord]]:
    """Every rank's card, in order, if they all made the same call with the same dtype and shape."""
    records = yield from _allgather_records(collective, mine)
    for record in records:
        if record.call != mine.call or record.layout != mine.layout:
            break
    else:
        return records
    _raise_if_any_failed(collective, records, "rank {}'s call was refused with")  # such a card has no call
    if len({record.call for record in records}) > 1 or len({record.layout for record in records} - {b""}) > 1:
        raise Disagreement(_describe_mismatch(collective, records))
    return records


def _raise_if_any_failed(collective: Collective, records: list[CallRecord], phrase: str) -> None:
    for rank, record in enumerate(records):
        if record.status:
            text = f"{collective} has failed on every rank, because {phrase.format(rank)} {printable(record.data)}"
            raise Disagreement(_KINDS.get(record.status, pyucp.UcpError)(text))


def _allgather_records(collective: Collective, mine: CallRecord) -> Rounds[list[CallRecord]]:
    rank, size = collective.rank, collective.size
    records = [mine]  # from this rank on, round the ring
    packed = _HEAD.pack(len(mine.call), len(mine.layout), len(mine.data), mine.flags, mine.status)
    packed += mine.call + mine.layout + mine.data
    ends = [len(packed)]
    collective.stage = "; some rank has not come yet"
    for distance in distances(size):
        count = min(distance, size - distance)
        collective.send(packed[: ends[count - 1]], rank - distance)
        received = collective.recv_alloc(rank + distance)
        yield
        start, packed = len(packed), packed + received.result().data
        while start + _HEAD.size <= len(packed):
            call, layout, data, flags, status = _HEAD.unpack_from(packed, start)
            a = start + _HEAD.size
            b, c, start = a + call, a + call + layout, a + call + layout + data
            records.append(CallRecord(packed[a:b], packed[b:c], packed[c:start], flags, status))
            ends.append(start)
        if start != len(packed) or len(records) != distance + count:
            raise pyucp.ProtocolError(f"rank {(rank + distance) % size} sent something other than {count} ranks' calls")
    collective.stage = ""
    return records[size - rank :] + records[: size - rank]


def _describe_mismatch(collective: Collective, records: list[CallRecord]) -> pyucp.UcpError:
    calls = [record.call for record in records]
    if LEAVE in calls:
        return pyucp.ConnectionReset(
            f"rank {calls.index(LEAVE)} closed its World without entering {collective}; "
            "every rank must call the same collectives in the same order"
        )
    if len(set(calls)) > 1:
        first, other = 0, next(rank for rank, call in enumerate(calls) if call != calls[0])
        rule = "call the same collectives in the same order, with the same root and op"
    else:
        first = next(rank for rank, record in enumerate(records) if record.layout)
        other = next(rank for rank, record in enumerate(records) if record.layout not in (b"", records[first].layout))
        rule = "give the same shape and dtype"
    return pyucp.InvalidParam(
        f"the ranks disagree on collective {collective.number}: rank {first} called {_describe(records[first])}, "
        f"but rank {other} called {_describe(records[other])}; every rank must {rule}"
    )


def _describe(record: CallRecord) -> str:
    call = repr(record.call[:100])[2:-1]  # a peer's bytes, so nothing that a terminal would act on
    if not record.layout:
        return call
    from pyucp.cluster.messages.arrays import parse_layout

    return f"{call} with {parse_layout(record.layout)}"
