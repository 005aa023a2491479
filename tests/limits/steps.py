"""Measures work in lines of Python run, which unlike time is the same on every run."""

import sys


def count_steps(function, opcodes=False):
    steps = 0

    def trace(frame, event, argument):
        nonlocal steps
        frame.f_trace_opcodes = opcodes
        steps += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(before)
    return steps


def assert_linear(cost, small=100):
    """`cost(n)` gives the steps for a job of size n. A quadratic one grows 64 times for the 8 times that we try."""
    assert cost(8 * small) < 12 * cost(small)
