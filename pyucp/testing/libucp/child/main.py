"""The child's two programs: one tells which libucp this is, the other serves a worker."""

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

SPIN = 0.0002  # how long an idle worker is polled before the first nap
SHORTEST_NAP, LONGEST_NAP = 0.001, 0.01


def identify(library: str) -> None:
    try:
        ucp = abi.load(library)
    except (OSError, AttributeError) as error:
        sys.exit(str(error))
    symbol_info = (ctypes.c_char_p * 4)()  # Dl_info, which opens with the file's name
    ucp.dladdr(abi.function_pointer(ucp.ucp_get_version_string), symbol_info)
    print(ucp.ucp_get_version_string().decode(), os.fsdecode(symbol_info[0] or library), sep="\n")


def serve(library: str, incoming: str, outgoing: str) -> None:
    if sys.platform == "win32":
        raise OSError("libucp does not run on Windows")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # tests crash libucp on purpose
    faulthandler.enable()  # names the call that crashed; newer releases install no handler of their own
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
            nap(worker, idle)


def nap(worker: Worker, idle: float) -> None:
    if worker.event_fd is None:
        worker.channel.wait(min(max(idle / 10, SHORTEST_NAP), LONGEST_NAP))
    elif worker.ucp.ucp_worker_arm(worker.handle) != abi.BUSY:
        worker.channel.wait(None, also=worker.event_fd)


def execute(worker: Worker, fields: Fields, payload: bytearray) -> None:
    call = Call(fields["key"], payload)
    try:
        reply, data = COMMANDS[fields["command"]](worker, call, **fields["arguments"]) or ({}, b"")
    except Refused as refusal:
        reply, data = {"refused": str(refusal), "status": refusal.status}, b""
    worker.channel.send({"reply": call.key, **reply}, data)


def exit_with_parent(pipe: int) -> None:
    """Runs in a thread, so that it works while the main one is stuck inside libucp."""
    if sys.platform == "win32":
        raise OSError("libucp does not run on Windows")
    poller = select.poll()
    poller.register(pipe, select.POLLHUP)
    poller.poll()
    os._exit(1)
