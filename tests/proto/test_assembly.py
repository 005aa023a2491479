"""A message is whole only when each of its bytes has come."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from pyucp import ProtocolError
from pyucp.proto.assembly import Assembly
from tests.support import pattern

DATA = pattern(12)


@given(st.sets(st.integers(1, 11)), st.data())
def test_any_cut_in_any_order_gives_the_message_once(cuts, data):
    spans = data.draw(st.permutations(list(itertools.pairwise([0, *sorted(cuts), 12]))))
    aimed_at = data.draw(st.integers(0, len(spans) - 1))
    buffer, calls = bytearray(12), []
    assembly = Assembly(12, lambda: calls.append(bytes(buffer)))
    for index, (start, end) in enumerate(spans):
        if index == aimed_at:
            assembly.set_destination(memoryview(buffer))
        assembly.add(start, DATA[start:end])
    assert calls == [DATA]


def test_no_three_fragments_make_a_message_with_a_hole():
    spans, wholes = list(itertools.combinations_with_replacement(range(6), 2)), 0
    for fragments in itertools.product(spans, repeat=3):
        buffer = bytearray(4)
        assembly = Assembly(4, lambda: None)
        assembly.set_destination(memoryview(buffer))
        try:
            for start, end in fragments:
                assembly.add(start, b"x" * (end - start))
                if assembly.whole:
                    wholes += 1
                    assert buffer == b"xxxx", fragments
                    break
        except ProtocolError:
            pass
    assert wholes
