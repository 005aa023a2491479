"""This module has the child's two programs: `identify` says which libucp this is, and `serve` runs a worker."""

import ctypes
import faulthandler
import os
import resource
import select
import sys
import threading
import time

from . import abi, am, endpoint, rma, sockaddr, stream, tag  # noqa: F401 (each family registers its commands)
from .channel import Channel, Fields
from .worker import COMMANDS, Call, Refused, Worker

SPIN = 0.0002  # An idle worker is polled for this many seconds before the child first sleeps.
SHORTEST_SLEEP, LONGEST_SLEEP = 0.001, 0.01


def identify(library: str) -> None:
    """Print the library's version, and the path of the file that the loader took for it."""
    try:
        ucp = abi.load(library)
    except (OSError, AttributeError) as error:
        sys.exit(str(error))
    symbol_info = (ctypes.c_char_p * 4)()  # This stands for `Dl_info`, whose first field is the file's name.
    ucp.dladdr(abi.function_pointer(ucp.ucp_get_version_string), symbol_info)
    print(ucp.ucp_get_version_string().decode(), os.fsdecode(symbol_info[0] or library), sep="\n")


def serve(library: str, incoming: str, outgoing: str) -> None:
    """Run the parent's commands, and make progress on the worker, until the parent closes its pipe."""
    if sys.platform == "win32":
        raise OSError("libucp does not run on Windows")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Tests crash libucp on purpose, and want no core files.
    # The fault handler names the call that crashed. Newer releases of libucp install no handler of their own.
    faulthandler.enable()
    channel = Channel(int(incoming), int(outgoing))
    threading.Thread(target=exit_with_parent, args=(channel.incoming,), daemon=True).start()
    worker = Worker(abi.load(library), channel)
    last_busy = time.monotonic()
    while not channel.at_end:
        for fields, payload in channel.receive():
            execute(worker, fields, payload)
            last_busy = time.monotonic()
        active = worker.handle and not worker.held
        if active and worker.progress():
            last_busy = time.monotonic()
        worker.free_finished()
        channel.flush()
        if not active:
            channel.wait(None)
        elif (idle := time.monotonic() - last_busy) > SPIN:
            sleep_while_idle(worker, idle)


def sleep_while_idle(worker: Worker, idle: float) -> None:
    """Sleep until a command comes or the worker may have work.

    A worker without the wakeup feature has no descriptor and must be polled, less often the longer it has been idle.
    """
    if worker.event_fd is None:
        worker.channel.wait(min(max(idle / 10, SHORTEST_SLEEP), LONGEST_SLEEP))
    elif worker.ucp.ucp_worker_arm(worker.handle) != abi.BUSY:
        worker.channel.wait(None, also=worker.event_fd)


def execute(worker: Worker, fields: Fields, payload: bytearray) -> None:
    """Run one command, and queue its reply."""
    call = Call(fields["key"], payload)
    try:
        reply, data = COMMANDS[fields["command"]](worker, call, **fields["arguments"]) or ({}, b"")
    except Refused as refusal:
        reply, data = {"refused": str(refusal), "status": refusal.status}, b""
    worker.channel.send({"reply": call.key, **reply}, data)


def exit_with_parent(pipe: int) -> None:
    """End this process when the parent closes its pipe or dies.

    This runs in a thread of its own, so that it works while the main thread is stuck inside libucp.
    """
    if sys.platform == "win32":
        raise OSError("libucp does not run on Windows")
    poller = select.poll()
    poller.register(pipe, select.POLLHUP)
    poller.poll()
    os._exit(1)
