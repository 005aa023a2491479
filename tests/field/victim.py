"""A process that plays one side of a scene, and kills itself at a given step. It imports no pytest."""

import os
import signal
import sys

import pyucp
from tests.field.scenes import Side
from tests.support import TIMEOUT

# An idle round runs none of these, so the steps do not depend on who is faster.
_COUNTED = tuple(f"pyucp.{name}" for name in ("am", "rma", "rndv", "stream", "tag", "wireup.wiring", "wireup.sockaddr"))
_NOT_COUNTED = {"probe", "<genexpr>", "<listcomp>"}


def meet(scene, side, role, error_mode, pipe):
    """Connect the two sides. `b` serves its part; `a` gets the keys that its own needs."""
    worker, options = side.worker, {"error_mode": error_mode, "on_error": side.on_error}

    def hear():
        while not pipe.poll(0 if worker.progress() else 0.001):
            pass
        return pipe.recv()

    if not scene.by_listener:
        pipe.send(worker.address)
        side.endpoint = worker.connect(hear(), **options)
    elif role == "a":
        side.endpoint = worker.connect(hear(), **options)
    else:
        with worker.listen() as listener:
            pipe.send((listener.host, listener.port))
            side.endpoint = listener.accept(on_error=side.on_error).wait(TIMEOUT)
    return hear() if role == "a" else pipe.send(scene.serve(side))


def play(scene, role, error_mode, pipe, fatal_step):
    """With no `fatal_step` it goes on until told to stop, and then says how many there were, and in what protocols."""
    context = pyucp.Context({"TLS": scene.route, "NET_DEVICES": "lo", **scene.config})
    side, steps, protocols = Side(context, context.create_worker(), scene.layout), 0, set()

    def count(frame, event, argument):
        nonlocal steps
        name = frame.f_code.co_name
        if event == "call" and name not in _NOT_COUNTED and frame.f_globals.get("__name__", "").startswith(_COUNTED):
            if name == "progress":
                protocols.add(frame.f_locals["self"].name)
            if steps == fatal_step:
                os.kill(os.getpid(), signal.SIGKILL)
            steps += 1

    keys = meet(scene, side, role, error_mode, pipe)
    sys.setprofile(count)
    if role == "a":
        scene.drive(side, keys)
    while not pipe.poll(0 if side.worker.progress() else 0.001) or side.unfinished():
        side.take_unexpected()
    sys.setprofile(None)
    pipe.send((steps, protocols))
    os.kill(os.getpid(), signal.SIGKILL)
