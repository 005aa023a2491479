"""Random steps that mean something wherever they stand in a program, so that any of them can be deleted.

In a draft, a `Cancel` or `RecvMessage` does not name a position but "the n-th latest step that would do".
"""

from collections.abc import Sequence
from typing import Final

from pyucp.testing.extras import missing_hypothesis
from pyucp.testing.steps import Cancel, Flush, Probe, Recv, RecvMessage, Send, Step

try:
    from hypothesis import strategies as st
except ModuleNotFoundError as error:
    raise missing_hypothesis(error) from None

Numbers = st.SearchStrategy[int]

# As many receives as sends, so that each queue fills and empties in turn.
_KINDS: Final = st.sampled_from([Send] * 6 + [Recv] * 6 + [Probe] * 3 + [Flush] * 2 + [Cancel, RecvMessage] * 2)
_ORDINALS: Final = st.sampled_from([0, 0, 0, 1, 1, 2, 3, 7])
_FLAGS: Final = st.booleans()


@st.composite
def drafts(draw: st.DrawFn, tags: Numbers, masks: Numbers, sizes: Numbers, capacities: Numbers) -> Step:
    kind = draw(_KINDS)
    if kind is Send:
        return Send(draw(tags), draw(sizes), draw(_FLAGS))
    if kind is Recv:
        return Recv(draw(tags), draw(capacities), draw(masks))
    if kind is Probe:
        return Probe(draw(tags), draw(masks), draw(_FLAGS))
    if kind is RecvMessage:
        return RecvMessage(draw(_ORDINALS), draw(capacities))
    return Cancel(draw(_ORDINALS)) if kind is Cancel else Flush()


def resolve(draft: Step, receives: Sequence[int], handles: Sequence[int]) -> Step:
    """The step itself, given the positions of the receives so far and of the probes that hold a message."""
    match draft:
        case Cancel(ordinal):
            return Cancel(receives[~ordinal % len(receives)]) if receives else Flush()
        case RecvMessage(ordinal, capacity):
            return RecvMessage(handles[~ordinal % len(handles)], capacity) if handles else Flush()
    return draft
