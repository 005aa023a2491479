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
from pyucp.cluster.peers import LONGEST_TEXT, distances, printable
from pyucp.cluster.rounds import Collective, Disagreement, Rounds

LEAVE: Final = b"close()"

_HEAD: Final = struct.Struct("<HHIBb")  # the lengths of the call, the layout and the data; the traits; the status
_KINDS: Final = {int(kind.status): kind for kind in (pyucp.InvalidParam, pyucp.NoMemory)}


class Card(NamedTuple):
    """What one rank says at a meeting."""

    call: bytes  # as a program would write it, without the array
    layout: bytes = b""  # empty if the rank gave no array
    data: bytes = b""  # a small array; or, if the rank has failed, why
    traits: int = 0  # flags that `operands.py` defines
    status: int = 0  # below zero if the rank has failed


def failed(exception: BaseException, status: pyucp.Status) -> Card:
    """The card of a rank that `exception` has stopped. `status` chooses the class of the other ranks' error."""
    why = f"{type(exception).__name__}: {exception}".encode(errors="replace")[:LONGEST_TEXT]
    return Card(b"", data=why, status=pyucp.Status.NO_MEMORY if isinstance(exception, MemoryError) else status)


def refuse(collective: Collective, mine: Card) -> Rounds[None]:
    """Tell the others that this rank's call was refused. Its own program has had the exception."""
    yield from _meet(collective, mine)


def confirm(collective: Collective, exception: Exception | None) -> Rounds[None]:
    """Meet again, and fail the collective on every rank if any has had an exception since the first meeting."""
    status = exception.status if isinstance(exception, pyucp.UcpError) else pyucp.Status.IO_ERROR
    cards = yield from _meet(collective, Card(b"") if exception is None else failed(exception, status))
    _raise_if_any_failed(collective, cards, "rank {} was stopped by")


def barrier(collective: Collective) -> Rounds[None]:
    yield from agree(collective, Card(b"barrier()"))


def leave(collective: Collective) -> Rounds[bool]:
    """Says whether every rank came to leave."""
    cards = yield from _meet(collective, Card(LEAVE))
    return all(card.call == LEAVE for card in cards)


def agree(collective: Collective, mine: Card) -> Rounds[list[Card]]:
    """Every rank's card, in order, if they all made the same call with the same dtype and shape."""
    cards = yield from _meet(collective, mine)
    for card in cards:
        if card.call != mine.call or card.layout != mine.layout:
            break
    else:
        return cards
    _raise_if_any_failed(collective, cards, "rank {}'s call was refused with")  # such a card has no call
    if len({card.call for card in cards}) > 1 or len({card.layout for card in cards} - {b""}) > 1:
        raise Disagreement(_verdict(collective, cards))
    return cards


def _raise_if_any_failed(collective: Collective, cards: list[Card], phrase: str) -> None:
    for rank, card in enumerate(cards):
        if card.status:
            text = f"{collective} has failed on every rank, because {phrase.format(rank)} {printable(card.data)}"
            raise Disagreement(_KINDS.get(card.status, pyucp.UcpError)(text))


def _meet(collective: Collective, mine: Card) -> Rounds[list[Card]]:
    rank, size = collective.rank, collective.size
    cards = [mine]  # from this rank on, round the ring
    packed = _HEAD.pack(len(mine.call), len(mine.layout), len(mine.data), mine.traits, mine.status)
    packed += mine.call + mine.layout + mine.data
    ends = [len(packed)]
    collective.stage = "; some rank has not come yet"
    for distance in distances(size):
        count = min(distance, size - distance)
        collective.send(packed[: ends[count - 1]], rank - distance)
        heard = collective.recv_alloc(rank + distance)
        yield
        start, packed = len(packed), packed + heard.result().data
        while start + _HEAD.size <= len(packed):
            call, layout, data, traits, status = _HEAD.unpack_from(packed, start)
            a = start + _HEAD.size
            b, c, start = a + call, a + call + layout, a + call + layout + data
            cards.append(Card(packed[a:b], packed[b:c], packed[c:start], traits, status))
            ends.append(start)
        if start != len(packed) or len(cards) != distance + count:
            raise pyucp.ProtocolError(f"rank {(rank + distance) % size} sent something other than {count} ranks' calls")
    collective.stage = ""
    return cards[size - rank :] + cards[: size - rank]


def _verdict(collective: Collective, cards: list[Card]) -> pyucp.UcpError:
    calls = [card.call for card in cards]
    if LEAVE in calls:
        return pyucp.ConnectionReset(
            f"rank {calls.index(LEAVE)} closed its World without entering {collective}; "
            "every rank must call the same collectives in the same order"
        )
    if len(set(calls)) > 1:
        first, other = 0, next(rank for rank, call in enumerate(calls) if call != calls[0])
        rule = "call the same collectives in the same order, with the same root and op"
    else:
        first = next(rank for rank, card in enumerate(cards) if card.layout)
        other = next(rank for rank, card in enumerate(cards) if card.layout not in (b"", cards[first].layout))
        rule = "give the same shape and dtype"
    return pyucp.InvalidParam(
        f"the ranks disagree on collective {collective.number}: rank {first} called {_describe(cards[first])}, "
        f"but rank {other} called {_describe(cards[other])}; every rank must {rule}"
    )


def _describe(card: Card) -> str:
    call = repr(card.call[:100])[2:-1]  # a peer's bytes, so nothing that a terminal would act on
    if not card.layout:
        return call
    from pyucp.cluster.arrays import parse_layout

    return f"{call} with {parse_layout(card.layout)}"
