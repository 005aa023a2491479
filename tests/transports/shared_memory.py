"""What the tests of posix and cma share: a writer played by hand, and the programs of child processes."""

import contextlib
import os
import signal
import sys
import time
import types
from unittest import mock

import pytest

import pyucp
from pyucp.config.reading import read_settings
from pyucp.proto.am_id import AmId
from pyucp.proto.transfer import Transfer
from pyucp.transports.posix import wire
from pyucp.transports.registry import survey
from pyucp.wireup.address import WorkerAddress, transport_checksum
from tests.support import TIMEOUT, hear, pattern, say, u64
from tests.transports.fifos import map_fifo


def needs(transport):
    """Skips on a user's machine that lacks it. CI must have it."""
    absent = next(finding.absent for finding in survey(read_settings({})) if finding.name == transport)
    return pytest.mark.skipif(bool(absent) and not os.environ.get("CI"), reason=f"{transport}: {absent}")


def addresses_of(worker_address, transport):
    """The device address and interface address of one transport."""
    return next(
        (device.address, entry.address)
        for device in WorkerAddress.parse(worker_address).devices
        for entry in device.interfaces
        if entry.checksum == transport_checksum(transport)
    )


@contextlib.contextmanager
def schemes_used():
    """Gathers the names of the protocols that this process selects. Small messages that go inline select none."""
    names, select = set(), Transfer.select

    def note(transfer):
        select(transfer)
        names.add(transfer.protocol.name)

    with mock.patch.object(Transfer, "select", note):
        yield names


class RawWriter:
    """Writes to a FIFO one step at a time: as a libucp that assumes `slots` does, or else to the FIFO for pyucp."""

    def __init__(self, worker_address, slots=256, *, libucp=True):
        self.memory = map_fifo(addresses_of(worker_address, "posix")[1], for_libucp=libucp)
        self.words = memoryview(self.memory)[: wire.SLOTS_AT].cast("Q")
        self.slots = slots

    def has_room(self):
        return (self.words[wire.HEAD_WORD] & wire.COUNT) - self.words[wire.TAIL_WORD] < self.slots

    def claim(self):
        """Not atomic: nobody else is writing at this moment."""
        assert self.has_room()
        index = self.words[wire.HEAD_WORD] & wire.COUNT
        self.words[wire.HEAD_WORD] = index + 1
        return index

    def publish(self, index, frame, am_id=AmId.EAGER_ONLY, length=None, flags=wire.INLINE):
        memory, at = self.memory, wire.slot_offsets(self.slots)[index % self.slots]
        memory[at + wire.INLINE_AT : at + wire.INLINE_AT + len(frame)] = frame
        memory[at + 1 : at + 4] = bytes([am_id]) + (len(frame) if length is None else length).to_bytes(2, "little")
        memory[at] = flags | index // self.slots % 2

    def send(self, tag, data=b""):
        self.publish(self.claim(), u64(tag) + data)


def meet(**options):
    """In a child: a worker, the parent's address, and an endpoint to it."""
    worker = pyucp.Context().create_worker()
    say(worker.address.hex())
    address = bytes.fromhex(hear())
    return worker, address, worker.connect(address, **options)


def sized(rank, number):
    return pattern(number * 37 % 300 if number % 50 else 70_000, rank * 10_000 + number)


def send_many(rank, count):
    worker, _, endpoint = meet()
    hear()
    pyucp.wait_all([endpoint.tag_send(sized(rank, number), rank) for number in range(count)], TIMEOUT)
    worker.close()


def send_and_stop(size, error_mode):
    """As much of one message as goes at once. Then it makes no progress."""
    _, _, endpoint = meet(error_mode=error_mode)
    endpoint.tag_send(b"first", 1, sync=True).wait(TIMEOUT)
    endpoint.tag_send(pattern(size), 2)
    say("sent")
    hear()


def send_and_wait():
    worker, _, endpoint = meet()
    endpoint.tag_send(b"answer me", 1, sync=True).wait(TIMEOUT)
    say("answered")
    hear()
    worker.close()


def send_and_die(count):
    _, _, endpoint = meet()
    for number in range(count):
        endpoint.tag_send(pattern(200, number), 1).result()
    os.kill(os.getpid(), signal.SIGKILL)


def claim_a_slot(libucp=False):
    _, address, endpoint = meet()
    endpoint.tag_send(b"first", 1).result()
    writer = RawWriter(address, libucp=libucp)
    index = writer.claim()
    say("claimed")
    hear()
    writer.publish(index, u64(1) + b"late")
    say("published")
    hear()


def die_in_a_send(size):
    """SIGKILL comes at the first line after the claim."""
    _, address, endpoint = meet()
    words = RawWriter(address, libucp=False).words
    say("sending")

    def trace(frame, event, argument):
        if words[wire.HEAD_WORD] & wire.COUNT:
            os.kill(os.getpid(), signal.SIGKILL)
        return trace

    sys.settrace(trace)
    endpoint.tag_send(bytes(size), 2)


def stand_by(how):
    """Could write to the parent's FIFO, and does not. An `unknown` one has mapped it with no word, as libucp does."""
    worker = pyucp.Context().create_worker()
    say(worker.address.hex())
    _writer = (RawWriter if how == "unknown" else worker.connect)(bytes.fromhex(hear()))
    say("standing by")
    deadline = time.monotonic() + 2 * TIMEOUT
    while how == "busy" and time.monotonic() < deadline:
        pass
    hear()


def idle(how, seconds):
    """Says the share of a core that it used while it waited."""
    worker, _, endpoint = meet()
    if how == "receive":
        request = worker.tag_recv(bytearray(8), 1)
    else:
        request = [endpoint.tag_send(b"12345678", 1) for _ in range(300)][-1]
    started = time.process_time()
    try:
        request.wait(seconds)
    except TimeoutError:
        say((time.process_time() - started) / seconds)
    request.wait(TIMEOUT)
    worker.close()


def tell_route():
    """Says how it reaches the parent, or why it cannot."""
    try:
        worker, _, endpoint = meet()
    except pyucp.Unreachable as error:
        say(str(error))
    else:
        endpoint.tag_send(pattern(1 << 20), 1).wait(TIMEOUT)
        say(endpoint.transports)
        worker.close()


def without(what):
    """Says what a worker has on a system that lacks something, and why."""
    if what == "libatomic":
        pyucp.transports.posix.atomics.LIBRARY = "libatomic-that-is-not-installed.so"
        pyucp.transports.posix.atomics._function.cache_clear()
    elif what == "memfd":
        vars(os).pop("memfd_create", None)
        pyucp.transports.posix.linux.ctypes = types.SimpleNamespace(CDLL=lambda name, use_errno: object())
    elif what == "ctypes":
        for name in [
            name for name in sys.modules if name.startswith(("pyucp.transports.posix", "pyucp.transports.cma"))
        ]:
            del sys.modules[name]
        sys.modules["ctypes"] = None
    else:
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
    with pyucp.Context() as context:
        a, b = context.create_worker(), context.create_worker()
        endpoint = a.connect(b.address)
        pyucp.wait_all([b.tag_recv(bytearray(2), 1), endpoint.tag_send(b"hi", 1)], TIMEOUT)
        say([endpoint.transports, {finding.name: finding.absent for finding in survey(read_settings({}))}])
