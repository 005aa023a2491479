"""Short programs for two workers, which between them use every protocol. The sweeps break them at every step.

Each side's part stands alone, so the two may be in one process, in two, or in a simulation.
"""

import functools

import attrs
import numpy as np

import pyucp
from pyucp import Status
from pyucp.testing.simulator.device_memory import SimulatedMemory
from tests import support

SHORT, SINGLE, MULTI, RENDEZVOUS = 8, 3000, 70_000, 100_000
LONG = 300_000  # more than one read of a socket takes, and a run of a FIFO's slots
SETTINGS = {
    "RNDV_THRESH": "80000",
    "RNDV_FRAG_SIZE": "host:20000",  # more fragments than a pipeline has in flight
    "TCP_RX_SEG_SIZE": "30000",  # which also rules out long frames there
    "TCP_TX_SEG_SIZE": "30000",
}
NO_LONG_FRAMES = {"PROTOS": "^egr/single/bcopy"}  # for posix

pattern = functools.cache(support.pattern)


class Packed:
    def __init__(self, contents):
        self.contents = contents

    def packed_size(self):
        return len(self.contents)

    def pack(self, offset, view):
        view[:] = self.contents[offset : offset + len(view)]
        return len(view)

    def unpack(self, offset, view):
        self.contents[offset : offset + len(view)] = view

    def __bytes__(self):
        return bytes(self.contents)


LAYOUTS = {
    "plain": bytearray,
    "strided": lambda data: np.frombuffer(bytearray(data[::-1]), np.uint8)[::-1],
    "generic": lambda data: Packed(bytearray(data)),
    "device": lambda data: SimulatedMemory(1 << 40, bytearray(data)),
}


class Side:
    """One worker's part. A send and its receive have the same name in the two sides' `requests`.

    `host` maps memory. `layout` is one of `LAYOUTS`, or "one to another".
    `serial` keeps apart the scenes that are played on one worker.
    """

    def __init__(self, host, worker, layout="plain", serial=0):
        self.host, self.worker, self.serial = host, worker, serial
        self.endpoint = None
        self.requests, self.errors, self.regions = {}, [], []
        self.handled = []  # the active messages, by name
        source, _, destination = layout.partition(" to ")
        self.buffer, self._destination = LAYOUTS[source], LAYOUTS[destination or source]
        self._expected = {}

    def on_error(self, endpoint, error):
        self.errors.append(error)

    def receive(self, name, data, post):
        buffer = self._destination(bytes(len(data)))
        self._expected[name] = buffer, data
        self.requests[name] = post(buffer)

    def receive_tag(self, number):
        data, tag = pattern(MESSAGES[number][0], number), self.serial << 8 | number
        self.receive(("tag", number), data, lambda buffer: self.worker.tag_recv(buffer, tag))

    def take_unexpected(self):
        for message in self.worker.unexpected_messages():
            if message.sender_tag >> 8 == self.serial:
                self.receive_tag(message.sender_tag & 0xFF)

    def unfinished(self):
        return {name: request for name, request in self.requests.items() if not request.done}

    def assert_no_wrong_data(self):
        for name, (buffer, data) in self._expected.items():
            if name in self.requests and self.requests[name].status is Status.OK:
                assert bytes(buffer) == data, f"{name} has wrong data"
        assert len(set(self.handled)) == len(self.handled), "an active message came twice"
        assert len(self.errors) <= 1


_MIXED = [
    (SHORT, False),
    (MULTI, False),
    (SHORT, True),
    (RENDEZVOUS, False),
    (MULTI, True),
    (SINGLE, False),
    (0, False),
]
MESSAGES = _MIXED * 2 + [(LONG, False), (SHORT, True)] * 2  # the size, and whether it is sync


class Tags:
    """Half of the messages find their receive posted, and half are unexpected."""

    def __init__(self, numbers):
        self.numbers = numbers

    def serve(self, b):
        for number in self.numbers[: len(self.numbers) // 2]:
            b.receive_tag(number)

    def drive(self, a, keys):
        for number in self.numbers:
            size, sync = MESSAGES[number]
            data = a.buffer(pattern(size, number))
            a.requests["tag", number] = a.endpoint.tag_send(data, a.serial << 8 | number, sync=sync)


class ActiveMessages:
    def serve(self, b):
        def handler(message):
            b.handled.append(name := ("am", message.header[0]))
            if name == ("am", 7):
                message.decline()
            else:
                b.receive(name, pattern(message.length), message.recv)

        b.worker.set_am_handler(b.serial, handler)

    def drive(self, a, keys):
        for number, size in enumerate([SHORT, SINGLE, MULTI, RENDEZVOUS] * 2):
            data = a.buffer(pattern(size))
            a.requests["am", number] = a.endpoint.am_send(a.serial, bytes([number]), data, reply=number > 3)


class Streams:
    DATA = pattern(MULTI + 2 * SHORT)

    def serve(self, b):
        for start, stop in (0, SHORT), (SHORT, SINGLE), (SINGLE, len(self.DATA)):
            b.receive(("stream", stop), self.DATA[start:stop], functools.partial(b.endpoint.stream_recv, waitall=True))

    def drive(self, a, keys):
        for start, stop in (0, SHORT), (SHORT, MULTI), (MULTI, len(self.DATA)):
            a.requests["stream", stop] = a.endpoint.stream_send(a.buffer(self.DATA[start:stop]))


class RemoteMemory:
    """On the user's own memory, and on allocated memory, which shared memory can reach directly."""

    def serve(self, b):
        b.regions += [b.host.mem_map(bytearray(MULTI + 8)), b.host.mem_map(MULTI + 8)]
        return [(region.address, region.pack_rkey()) for region in b.regions]

    def drive(self, a, keys):
        endpoint, requests = a.endpoint, a.requests
        for number, (address, packed) in enumerate(keys):
            key = endpoint.unpack_rkey(packed)
            requests["put", number] = endpoint.put(a.buffer(pattern(MULTI)), address + 8, key)
            for size, fetch in (4, False), (4, True), (8, False), (8, True):
                requests["add", number, size, fetch] = endpoint.atomic("add", 1, address, key, size=size, fetch=fetch)
            a.worker.fence()
            get = functools.partial(endpoint.get, remote_address=address + 8, rkey=key)
            a.receive(("get", number), pattern(MULTI), get)
            a.worker.fence()
            requests["put again", number] = endpoint.put(b"later", address + 8, key)


FAMILIES = {"tags": Tags(range(14)), "am": ActiveMessages(), "streams": Streams(), "rma": RemoteMemory()}
_PARTS = {**FAMILIES, "long frames": Tags(range(14, 18))}


@attrs.frozen
class Scene:
    """`route` is a list of real transports, or one of `simulated.NETWORKS`."""

    family: str
    route: str
    layout: str = "plain"
    by_listener: bool = False
    settings: dict = attrs.field(factory=dict)

    @property
    def config(self):
        return ({} if self.family == "long frames" else SETTINGS) | self.settings

    def serve(self, b):
        return _PARTS[self.family].serve(b)

    def drive(self, a, keys):
        _PARTS[self.family].drive(a, keys)
        a.requests["flush"] = a.endpoint.flush()
        a.requests["flush of the worker"] = a.worker.flush()

    def __str__(self):
        words = [self.family, self.route, self.layout, *(f"{name}={value}" for name, value in self.settings.items())]
        return "-".join(words + ["listener"] * self.by_listener)


def scene(family, route, layout="plain", *, by_listener=False, **settings):
    return Scene(family, route, layout, by_listener, settings)


def long_frames(route, layout="plain", **options):
    return scene("long frames", route, layout, RNDV_THRESH="inf", **options)


def assert_survived(side):
    """The peer is dead and the news is in. Only a receive that matched nothing is left, and it can be canceled."""
    for name, request in side.unfinished().items():
        assert name[0] == "tag", f"{name} hangs: {request.explain()}"
        assert request.cancel(), f"{name} hangs: {request.explain()}"
    side.assert_no_wrong_data()
    for name, request in side.requests.items():
        try:
            request.result()
        except (ConnectionError, pyucp.Canceled):
            pass
        except pyucp.UcpError as error:
            raise AssertionError(f"{name} does not say that the peer is lost") from error
    assert side.worker.pending_requests() == []
    assert list(side.worker._engine.transfers.values()) == []
