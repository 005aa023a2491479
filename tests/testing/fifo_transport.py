"""A transport with no connections, as one over shared memory is: each interface has one FIFO, and one origin.

Nobody learns that a peer has gone. The FIFOs are in this process, and a socket pair is each one's doorbell.
"""

import contextlib
import itertools
import socket
from collections import deque

from pyucp import ProtocolError, Status
from pyucp.transports import Capability, Channel, Device, DeviceKind, Interface, Transport

SLOTS = 32


class FifoChannel(Channel):
    connected = True

    def __init__(self, interface, target, owner):
        self.name = f"fifo {next(interface.transport.numbers)}"
        self.interface, self.target, self.owner = interface, target, owner
        self.refusing = False

    def am_send(self, am_id, header, payload, completion):
        if not self.has_room():
            return Status.NO_RESOURCE
        self.write(am_id, header + payload)
        return Status.OK

    def flush(self, completion):
        if not self.has_room():
            return Status.NO_RESOURCE
        self.when_read(completion)
        return Status.INPROGRESS

    def close(self, farewell=None):
        if self.owner is not None and farewell is not None:
            self.write(*farewell)
        self.owner = None

    def write(self, am_id, frame):
        self.target.post(lambda: self.target.deliver(am_id, frame))

    def has_room(self):
        if not self.refusing and len(self.target.fifo) >= SLOTS:
            self.refusing = True
            self.when_read(self.on_room)
        return not self.refusing

    def on_room(self):
        self.refusing = False
        self.owner.on_room()

    def when_read(self, callback):
        """Call back, on this side, once the target has read what its FIFO holds now."""
        self.target.post(lambda: self.interface.post(lambda: self.owner is not None and callback()))


class FifoInterface(Interface):
    name = peer = "the FIFO"  # it is its own origin

    def __init__(self, transport, device, driver, receiver):
        self.transport, self.device, self.driver, self.receiver = transport, device, driver, receiver
        self.device_address = b""
        self.address = next(transport.numbers).to_bytes(4)
        self.fifo = deque()
        self.bell, self.rope = socket.socketpair()
        self.rope.setblocking(False)
        transport.interfaces[self.address] = self
        driver.watch(self.bell.fileno(), self.read)

    def why_unreachable(self, device_address, interface_address):
        return None if interface_address in self.transport.interfaces else "there is no such FIFO"

    def connect(self, device_address, interface_address, owner):
        return self.transport.channel_class(self, self.transport.interfaces[interface_address], owner)

    def post(self, work):
        self.fifo.append(work)
        with contextlib.suppress(OSError):  # it is ringing already, or its reader has gone
            self.rope.send(b"!")

    def read(self):
        self.bell.recv(4096)
        while self.fifo:
            self.fifo.popleft()()

    def deliver(self, am_id, frame):
        with contextlib.suppress(ProtocolError):
            self.receiver.handlers[am_id](memoryview(frame), self)

    def close(self):
        del self.transport.interfaces[self.address]
        self.driver.watch(self.bell.fileno(), None)
        self.bell.close()
        self.rope.close()


class FifoTransport(Transport):
    name = "fifo"
    channel_class = FifoChannel
    interface_class = FifoInterface

    def __init__(self, settings):
        super().__init__(settings)
        self.interfaces = {}
        self.numbers = itertools.count()

    def devices(self):
        capabilities = Capability.ACTIVE_MESSAGES | Capability.CONNECT_TO_IFACE | Capability.EVENT_RECV
        limits = {"max_short": 100, "max_bcopy": 30_000, "overhead": 1e-6, "latency": 1e-7, "bandwidth": 1e10}
        return [
            Device(transport="fifo", name="memory", kind=DeviceKind.SHARED_MEMORY, capabilities=capabilities, **limits)
        ]

    def open(self, device, driver, receiver):
        return self.interface_class(self, device, driver, receiver)
