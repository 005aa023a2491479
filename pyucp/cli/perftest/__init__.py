"""`pyucp perftest`: a counterpart of UCX's `ucx_perftest`, which can also be that program's client or server.

The two sides first meet on a plain TCP socket, the control socket. The client sends its test parameters, and both
exchange worker addresses. They then connect over UCP, warm up and run the test, and keep in step by barriers on the
control socket. All of this follows the stock program byte for byte, so either side may be libucp. The measured
operations use only pyucp's public API.

A test is an operation combined with a pattern. A `Traffic` posts one kind of operation, such as a tagged send or a put,
and limits how many are unfinished. A `Pattern` is the loop that each side runs: ping-pong for latency, or a one-way
stream for bandwidth.

    command                  the flags
    catalog                  the tests, and the `Plan` for one run
    session                  one side of a test, from set-up to close
    patterns                 the loops
    traffic, one_sided       the operations
    waiter                   waiting for a request while watching for a dead peer
    control, block           the control socket, and the parameter block that is sent on it
    local                    the child process of --local
    meter, report            measuring and printing the figures
    sweep, plot              one test at many sizes, and its picture

Read them in that order.
"""

from pyucp.cli.perftest.command import perftest

__all__ = ["perftest"]
