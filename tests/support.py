"""What the tests share: sizes, patterns, waits, child processes, and a scripted tcp peer."""

import contextlib
import gc
import json
import os
import queue
import random
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import attrs
import psutil

import pyucp
from pyucp.proto.am_id import AmId
from pyucp.wireup.address import WorkerAddress, transport_checksum
from pyucp.wireup.wire import WIREUP, Kind

ROOT = Path(__file__).parent.parent

TIMEOUT = 30
"""Seconds. Only a failing test waits this long."""

# With this threshold, the three sizes take the three kinds of protocol. But over tcp and posix a plain tagged message
# of the second goes as one long frame; over tcp, FRAGMENTS prevents that.
CONFIG = {"RNDV_THRESH": "256k"}
FRAGMENTS = {"TCP_RX_SEG_SIZE": "64k"}
SINGLE, MULTI, RENDEZVOUS = 64, 150_000, 2**20
SIZES = [SINGLE, MULTI, RENDEZVOUS]
TRANSPORTS = ["tcp", "self"]


def pattern(size, seed=0):
    """Bytes that differ for each seed, and in which a misplaced fragment shows."""
    block = random.Random(seed).randbytes(min(size, 65521))
    return (block * (size // 65521 + 1))[:size]


def connected(make_context, transport="tcp", **config):
    """A sender, a receiver and a new endpoint between them. Over self the two are one worker."""
    context = make_context(**{**CONFIG, "TLS": transport, **config})
    sender = context.create_worker(name="a")
    receiver = sender if transport == "self" else context.create_worker(name="b")
    return sender, receiver, sender.connect(receiver.address)


async def awaiting(request):
    return await request


def progress_until(condition, *workers):
    """Gives the first true value of `condition()`."""
    deadline = time.monotonic() + TIMEOUT
    while not (value := condition()):
        assert time.monotonic() < deadline, "\n".join(["timed out", *(worker.explain() for worker in workers)])
        if not sum(worker.progress() for worker in workers):
            time.sleep(0.0005)
    return value


def run_idle(*workers):
    """Progress until nothing has moved for a few rounds, to show that something does not happen."""
    quiet, deadline = 0, time.monotonic() + TIMEOUT
    while quiet < 5:
        assert time.monotonic() < deadline, "the workers never fall idle"
        quiet = 0 if sum(worker.progress() for worker in workers) else quiet + 1
        if quiet:
            time.sleep(0.001)


def assert_reaches(endpoint, receiver, size=RENDEZVOUS, tag=0xA11FE):
    """A sync message gets through whole, which takes frames both ways."""
    buffer = bytearray(size)
    received = receiver.tag_recv(buffer, tag)
    pyucp.wait_all([endpoint.tag_send(pattern(size), tag, sync=True), received], TIMEOUT)
    assert buffer == pattern(size)


def tcp_port(address):
    """The port in a worker address."""
    entries = (entry for device in WorkerAddress.parse(address).devices for entry in device.interfaces)
    return int.from_bytes(next(entry.address for entry in entries if entry.checksum == transport_checksum("tcp")))


def descriptors():
    """How many this process has open, not counting those of an earlier test's garbage, which may go at any moment."""
    gc.collect()
    return psutil.Process().num_fds()


@contextlib.contextmanager
def reserved_port(port=0):
    """A loopback port that refuses connections, and that Linux gives only to a server that asks for it by number."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", port))
        port = holder.getsockname()[1]
        if sys.platform != "linux":  # elsewhere the server could not share it
            holder.close()
        yield port


def wait_for_carrier(*devices, prefix=()):
    """A device that was just set up is listed as down, and drops what it is given, for up to a second."""
    for device in devices:
        show = [*prefix, "ip", "link", "show", device]
        progress_until(lambda show=show: b"state UP" in subprocess.check_output(show))


def say(value):
    """In a child: pass a value to `Child.hear`."""
    print(json.dumps(value), flush=True)


def hear():
    """In a child: block, with no progress, until `Child.say`."""
    return json.loads(input())


class Child:
    """Runs `function(*args)` in a process of its own, which leaving the `with` block ends. Values pass as JSON.

    `env` adds variables, or with None removes them. `prefix` is a command to run Python under.
    """

    def __init__(self, function, *args, env=None, cwd=ROOT, prefix=()):
        code = (
            "import json, signal, sys; signal.signal(signal.SIGINT, signal.default_int_handler); "
            f"from {function.__module__} import {function.__name__} as main; main(*json.loads(sys.argv[1]))"
        )
        self._stderr = tempfile.TemporaryFile("w+")  # noqa: SIM115 (closed by __exit__)
        env = {**os.environ, "PYTHONPATH": str(ROOT), "UCX_TLS": "tcp", **(env or {})}
        self.process = subprocess.Popen(
            [*prefix, sys.executable, "-c", code, json.dumps(args)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stderr,
            text=True,
            cwd=cwd,
            env={name: value for name, value in env.items() if value is not None},
        )
        self._lines = queue.SimpleQueue()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        for line in self.process.stdout:
            self._lines.put(line)
        self._lines.put(None)

    def hear(self, *workers):
        """The child's next value. `workers` make progress meanwhile."""
        progress_until(lambda: not self._lines.empty(), *workers)
        line = self._lines.get()
        assert line is not None, f"the child ended with {self.process.wait(TIMEOUT)}:\n{self.stderr}"
        return json.loads(line)

    def say(self, value=None):
        print(json.dumps(value), file=self.process.stdin, flush=True)

    def meet(self, worker):
        """Swap worker addresses with a child that says its own and then hears ours."""
        address = bytes.fromhex(self.hear())
        self.say(worker.address.hex())
        return address

    def wait_until_asleep(self):
        """So that a signal finds the child in its wait, and not on the way there."""
        process, naps = psutil.Process(self.process.pid), 0
        deadline = time.monotonic() + TIMEOUT
        while naps < 3:
            assert time.monotonic() < deadline, "the child never sleeps"
            naps = naps + 1 if process.status() == psutil.STATUS_SLEEPING else 0
            time.sleep(0.005)

    def stop(self):
        process = psutil.Process(self.process.pid)
        process.suspend()
        progress_until(lambda: process.status() == psutil.STATUS_STOPPED)

    def kill(self):
        self.process.kill()
        self.process.wait(TIMEOUT)

    def finish(self, *workers):
        """Wait for the child to exit, and require that it did so cleanly and silently."""
        progress_until(lambda: self.process.poll() is not None, *workers)
        assert (self.process.returncode, self.stderr) == (0, "")

    @property
    def stderr(self):
        self._stderr.seek(0)
        return self._stderr.read()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()
        self._reader.join(TIMEOUT)
        for file in (self.process.stdin, self.process.stdout, self._stderr):
            file.close()


MAGIC = bytes.fromhex("78563412bebafeca")
CM, PUT_REQ, PUT_ACK, KEEPALIVE = 32, 33, 34, 35
CONN_REQ, CONN_ACK, CONN_ACK_AND_REQ, CONN_FIN = 1, 2, 3, 4


def u64(*numbers):
    return struct.pack(f"<{len(numbers)}Q", *numbers)


def frame(am_id, body=b""):
    return struct.pack("<BI", am_id, len(body)) + body


class RawPeer:
    """A tcp peer of one worker, played frame by frame. The worker progresses whenever this waits.

    It dials the worker, which answers on the same socket. `listener` holds its port, and listens only if told to.
    """

    LINK_ID = 0x1D

    def __init__(self, worker, *, uuid=1, handshake=True):
        self.worker = worker
        self.uuid = uuid
        self.worker_link_id = 0
        self._unread = bytearray()
        self.listener = socket.socket()
        self.listener.bind(("127.0.0.1", 0))
        self.port = self.listener.getsockname()[1]
        self.socket = socket.create_connection(("127.0.0.1", tcp_port(worker.address)), TIMEOUT)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket.setblocking(False)
        if handshake:
            self.write(MAGIC + frame(CM, self.connection_request()))
            assert self.expect(CM) == struct.pack("<I", CONN_ACK)

    def connection_request(self, flags=0):
        return struct.pack("<IBQH2s4s8x", CONN_REQ, flags, 0, 2, self.port.to_bytes(2), bytes([127, 0, 0, 1]))

    def worker_address(self, **changes):
        """The worker's own tcp entry, with our uuid and port."""
        device = next(
            device
            for device in WorkerAddress.parse(self.worker.address).devices
            if device.interfaces[0].checksum == transport_checksum("tcp")
        )
        entry = attrs.evolve(device.interfaces[0], address=self.port.to_bytes(2))
        return WorkerAddress(**{"uuid": self.uuid, "devices": (attrs.evolve(device, interfaces=(entry,)),), **changes})

    def wireup_message(self, kind, *, error_mode=0, source_id=LINK_ID, destination_id=None, **address):
        destination_id = self.worker_link_id if destination_id is None else destination_id
        header = WIREUP.pack(kind, error_mode, 0, source_id, destination_id)
        return header + self.worker_address(**address).pack(in_wireup=True)

    def accept_channel(self):
        """Let the worker send on this socket too."""
        assert self.expect(CM)[:4] == struct.pack("<I", CONN_REQ)
        self.send(CM, struct.pack("<I", CONN_ACK))

    def wire_up(self):
        """Exchange link ids. The worker's user gets that link from `connect`."""
        self.send(AmId.WIREUP, self.wireup_message(Kind.REQUEST))
        self.accept_channel()
        kind, _, _, self.worker_link_id, destination_id = WIREUP.parse(self.expect(AmId.WIREUP))
        assert (kind, destination_id) == (Kind.REPLY, self.LINK_ID)
        return self

    def connect(self, **options):
        """The worker's endpoint to this peer."""
        return self.worker.connect(self.worker_address().pack(), **options)

    def send(self, am_id, body=b""):
        self.write(frame(am_id, body))

    def write(self, data):
        rest = memoryview(data)

        def write_some():
            nonlocal rest
            try:
                rest = rest[self.socket.send(rest) :]
            except BlockingIOError:
                pass
            except ConnectionError:
                return True
            return not rest

        progress_until(write_some, self.worker)

    def receive(self):
        """The next (id, body), or None once the worker has closed the socket."""
        progress_until(lambda: self._has_frame() or self._read(), self.worker)
        if not self._has_frame():
            return None
        am_id, length = struct.unpack_from("<BI", self._unread)
        body = bytes(self._unread[5 : 5 + length])
        del self._unread[: 5 + length]
        return am_id, body

    def expect(self, am_id):
        received = self.receive()
        assert received is not None, "the worker has dropped the connection"
        assert received[0] == am_id, received
        return received[1]

    def flush(self):
        """The frames that the worker sends until it has handled all of ours; None if it drops the connection."""
        self.send(PUT_REQ, struct.pack("<QQI", 0, 0, 0))
        frames = []
        while (received := self.receive()) is not None:
            if received[0] == PUT_ACK:
                return frames
            frames.append(received)
        return None

    def wait_until_dropped(self):
        while self.receive() is not None:
            pass

    def close(self):
        self.socket.close()
        self.listener.close()

    def _has_frame(self):
        return len(self._unread) >= 5 and len(self._unread) >= 5 + struct.unpack_from("<BI", self._unread)[1]

    def _read(self):
        try:
            data = self.socket.recv(2**20)
        except BlockingIOError:
            return False
        except ConnectionError:
            data = b""
        self._unread += data
        return not data or self._has_frame()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()
