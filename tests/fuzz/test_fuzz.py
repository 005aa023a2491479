"""Whatever bytes a parser gets, it gives a valid result or pyucp's own error, in bounded time and memory."""

import logging

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.fuzz.everything import TARGETS

NUMBERS = [0, 1, 2**7, 2**8 - 1, 2**16 - 1, 2**31, 2**32 - 1, 2**63, 2**64 - 1]
WORDS = [b"\n", b"-", b'"', b"[" * 50, b"9" * 30, b"1e999", b"NaN", b"null", b"true", b"{}", b"\\ud800", b"\\u0000"]
pieces = st.binary(min_size=1, max_size=8) | st.sampled_from(
    WORDS + [number.to_bytes(max(1, (number.bit_length() + 7) // 8), "little") for number in NUMBERS]
)


@st.composite
def damaged(draw, samples):
    """Random bytes seldom get past a first check, so these are valid ones with a few changes."""
    data = bytearray(draw(st.sampled_from(samples)))
    for _ in range(draw(st.integers(1, 4))):
        start = draw(st.integers(0, 2**16)) * 40503 % (len(data) + 1)  # spread out: Hypothesis favours small numbers
        match draw(st.sampled_from(["overwrite", "overwrite", "overwrite", "insert", "cut", "repeat"])):
            case "overwrite":
                piece = draw(pieces)
                data[start : start + len(piece)] = piece
            case "insert":
                data[start:start] = draw(pieces)
            case "cut":
                del data[start : start + draw(st.integers(1, 300))]
            case "repeat":
                data[start:start] = data[start : start + draw(st.integers(1, 300))]
    return bytes(data)


@pytest.mark.parametrize("times", [1, pytest.param(30, marks=[pytest.mark.slow, pytest.mark.timeout(900)])])
@pytest.mark.parametrize("name", TARGETS)
def test_damaged_input_is_read_or_refused(name, times, caplog):
    target = TARGETS[name]
    caplog.set_level(logging.ERROR, "pyucp")

    @settings(max_examples=target.examples * times)
    @given(damaged(target.samples()))
    def check(data):
        target.check(data)

    target.feed(target.samples()[0])  # imports are no part of an input's cost
    check()
