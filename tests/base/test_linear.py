import math

from hypothesis import given
from hypothesis import strategies as st

from pyucp.base.linear import Linear, lower_envelope


def test_lines_add_scale_and_cross():
    steep, flat = Linear(1, 2), Linear(9, 0)
    assert ((steep + flat)(3), (steep * 2)(3)) == (16, 14)
    assert steep.crossing(flat) == flat.crossing(steep) == 4
    assert steep.crossing(Linear(5, 2)) == math.inf


def test_a_crossing_is_rounded_to_the_nearest_size_and_the_first_line_wins_a_tie():
    assert list(lower_envelope([Linear(10.4), Linear(0, 1)], 0, 99)) == [(10, 1), (99, 0)]
    assert list(lower_envelope([Linear(10.6), Linear(0, 1)], 0, 99)) == [(11, 1), (99, 0)]
    assert list(lower_envelope([Linear(1, 1), Linear(1, 1)], 0, 2**64 - 1)) == [(2**64 - 1, 0)]


@given(st.lists(st.builds(Linear, st.integers(0, 200), st.integers(0, 9)), min_size=1, max_size=6), st.integers(0, 60))
def test_the_envelope_covers_every_size_with_a_line_that_is_cheapest_within_half_a_byte(lines, first):
    for last, index in lower_envelope(lines, first, 60):
        for size in range(first, last + 1):
            assert lines[index](size) <= min(line(size) for line in lines) + 9 / 2
        assert last >= first
        first = last + 1
    assert first == 61
