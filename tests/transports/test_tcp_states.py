"""A tcp connection takes every transition of its table, against a peer that is played frame by frame."""

import contextlib
import struct

from pyucp.base.status import OK
from pyucp.transports.tcp import interface as tcp_interface
from pyucp.transports.tcp.states import TRANSITIONS, State
from pyucp.transports.tcp.wire import PAIRED, ChannelAddress
from tests.state_tables import covering
from tests.support import (
    CM,
    CONN_ACK,
    CONN_ACK_AND_REQ,
    CONN_FIN,
    MAGIC,
    RawPeer,
    assert_reaches,
    frame,
    progress_until,
    run_idle,
)

LOW_PORTS, HIGH_PORTS = "19400-19419", "65400-65500"


class Scene:
    """One worker's tcp interface, the owner of its channels, and a raw peer that has opened a socket to it."""

    def __init__(self, worker, stack):
        self.worker, self.stack = worker, stack
        (self.interface,) = worker._interfaces
        self.peer = stack.enter_context(RawPeer(worker, handshake=False))
        self.peer.listener.listen()
        progress_until(lambda: self.interface._connections, worker)
        (self.connection,) = self.interface._connections
        self.socket = self.peer.socket
        self.socket.sendall(MAGIC)

    def on_room(self):
        pass

    def fail(self, error):
        pass

    def connect(self):
        self.channel = self.interface.connect(self.interface.device_address, self.peer.port.to_bytes(2), self)

    def dial(self):
        """Let the worker dial first. The scene goes on with that socket."""
        self.connect()
        self.socket, self.connection = self.stack.enter_context(self.peer.listener.accept()[0]), self.channel.connection

    def cross(self):
        """Let both sides dial. The scene goes on with the peer's socket."""
        self.connect()
        self.request()

    def fill(self):
        """Leave bytes in the worker's writer, which the peer does not read."""
        while self.channel.am_send(2, b"", bytes(8000), None) is OK:
            pass
        for _ in range(100):
            self.connection.writer.send(frame(2, bytes(2**16)))

    def release(self):
        self.channel.close()

    def request(self):
        self.socket.sendall(frame(CM, self.peer.connection_request()))

    def pair(self):
        key = ChannelAddress.parse(self.interface.create_channel(self).address).key
        request = self.peer.connection_request(PAIRED)
        self.socket.sendall(frame(CM, request[:5] + struct.pack("<Q", key) + request[13:]))

    def ack(self, event=CONN_ACK):
        self.socket.sendall(frame(CM, struct.pack("<I", event)))

    def ack_and_request(self):
        self.ack(CONN_ACK_AND_REQ)

    def fin(self):
        self.ack(CONN_FIN)

    def play(self, script):
        """Take each step, which is a method's name and the state that must follow."""
        for step in script.split():
            action, state = step.split(":")
            getattr(self, action)()
            run_idle(self.worker)
            progress_until(lambda state=state: self.connection.state is State[state], self.worker)


@contextlib.contextmanager
def scene(make_context, ports=LOW_PORTS):
    with make_context(TCP_PORT_RANGE=ports).create_worker() as worker, contextlib.ExitStack() as stack:
        yield Scene(worker, stack)


SCRIPTS = [
    "",
    "dial:WAITING_ACK",
    "dial:WAITING_ACK ack:TX fin:TX",
    "dial:WAITING_ACK ack:TX release:CLOSED",
    "dial:WAITING_ACK release:WAITING_ACK ack_and_request:RX",
    "dial:WAITING_ACK request:WAITING_ACK_RX",
    "dial:WAITING_ACK ack:TX request:TX_RX request:TX_RX",
    "dial:WAITING_ACK ack:TX fill:TX release:DRAINING request:RX",
    "request:RX fin:CLOSED",
    "request:RX ack:CLOSED",
    "request:RX connect:WAITING_ACK_RX fin:WAITING_ACK",
    "request:RX connect:WAITING_ACK_RX ack:TX_RX fin:TX",
    "request:RX connect:WAITING_ACK_RX ack:TX_RX release:RX",
    "pair:PAIRED",
    "pair:PAIRED fin:CLOSED",
    "cross:DUPLICATE",
]


def test_every_transition_is_taken(make_context):
    with covering(TRANSITIONS):
        for ports, script in [*((LOW_PORTS, script) for script in SCRIPTS), (HIGH_PORTS, "cross:TX_RX")]:
            with scene(make_context, ports) as played:
                played.play(script)
            assert played.connection.closed, script


def test_a_new_channel_does_not_take_a_socket_that_is_about_to_close(make_context):
    with scene(make_context) as played:
        played.play("request:RX")
        for _ in range(200):  # These stand for answers that the peer has not read.
            played.connection.writer.send(frame(2, bytes(2**16)))
        played.play("fin:DRAINING connect:DRAINING")
        assert played.channel.connection.state is State.WAITING_ACK


def test_the_channel_counts_of_departed_peers_are_forgotten(make_context, monkeypatch):
    monkeypatch.setattr(tcp_interface, "_REMEMBERED_PEERS", 2)
    context = make_context()
    worker, staying = context.create_worker(), context.create_worker()
    assert_reaches(endpoint := worker.connect(staying.address), staying)
    for _ in range(20):
        with context.create_worker() as peer:
            assert_reaches(worker.connect(peer.address), peer)
        run_idle(worker)
    counts = worker._interfaces[0]._channels_made
    assert len(counts) < 8
    assert counts[staying._interfaces[0].listening] == 1
    assert_reaches(endpoint, staying)
