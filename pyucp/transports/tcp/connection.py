"""One socket between two workers. It carries at most one channel each way.

    dialler:   MAGIC  hello  CONN_REQ -->     <-- hello  CONN_ACK     the dialler's channel is open
    acceptor:                <-- CONN_REQ     CONN_ACK -->            later, if the acceptor makes a channel too

A hello is a keepalive with a body, which libucp ignores and does not send. It names the sender's worker and the one
that it wants, since a port may have passed to another worker. The wrong worker answers with its hello, and hangs up.

A connection is named by the peer's listening address and a number: both sides' n-th channels to each other
share the n-th connection. The socket is closed when neither side has a channel on it.

A connection between paired channels (`paired.py`) is shared with no other, and ends with its channel.
"""

from __future__ import annotations

import logging
import socket
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Final, NamedTuple, cast

from pyucp.base.errors import ConnectionReset, NoMemory, PeerClosed, ProtocolError, UcpError, Unreachable, interruption
from pyucp.drivers.driver import Timer
from pyucp.transports.base import AM_ID_COUNT, Channel, Handler, Origin
from pyucp.transports.tcp import wire
from pyucp.transports.tcp.closing import close_gently
from pyucp.transports.tcp.reader import FrameReader, RawBytesFollow
from pyucp.transports.tcp.silence import seconds_since_data
from pyucp.transports.tcp.sockets import acknowledge_now, has_hung_up, has_unread, is_from_system
from pyucp.transports.tcp.unwatched import unwatched
from pyucp.transports.tcp.wire import Event, Hello, SocketAddress
from pyucp.transports.tcp.writer import FrameWriter

if TYPE_CHECKING:
    from pyucp.transports.tcp.channel import TcpChannel
    from pyucp.transports.tcp.interface import TcpInterface

logger = logging.getLogger("pyucp")

_ID_COUNT: Final = 256
_MOST_UNREAD: Final = 2**20  # acknowledgements, which are queued whether the writer is full or not
_PAUSED_LOOK: Final = 1.0  # seconds between two looks at whether the peer of a paused connection has gone


class Name(NamedTuple):
    peer: SocketAddress
    number: int


class Connection:
    """It is the origin of the frames that it receives."""

    def __init__(self, interface: TcpInterface, sock: socket.socket, dialled: Name | None) -> None:
        self.interface = interface
        self.key = dialled  # an accepted socket learns it from CONN_REQ
        self.name = self.peer = "a tcp client"
        self.channel: TcpChannel | None = None
        self.awaiting_ack = False
        self.peer_sends = False
        self.peer_uuid = 0  # of the worker that we dialled, or that has said hello; 0 if it is not known
        self._said_hello = False
        self.rival: Connection | None = None  # the loser of a simultaneous connect, held until the peer knows
        self.closed = False
        self.writer = FrameWriter(sock, interface.driver, self)
        self._reader = FrameReader(
            sock, interface.ring, interface.receiver, self, _HANDSHAKE_HANDLERS, self._on_read_exception
        )
        self._socket = sock
        self._missing_magic = b"" if dialled else wire.MAGIC
        self._read = self._reader.read if dialled else self._read_magic
        self._broken_by: BaseException | None = None
        self._retiring = False  # to be closed once the writer has drained
        self._on_writable: Callable[[], object] | None = None
        self._next_look: Timer | None = None  # only while paused
        if dialled:
            self.identify(dialled)

    # The handshake.

    def identify(self, key: Name) -> None:
        self.key = key
        self.name = f"tcp {key.peer}>{self.interface.listening}#{key.number}"
        self.peer = f"the worker at {key.peer}"

    def request(self, channel: TcpChannel, dialling: bool) -> None:
        """Ask to send on this socket."""
        self.channel, self.awaiting_ack = channel, True
        if dialling:
            self.peer_uuid = channel.peer_uuid
        self._send_request(wire.MAGIC + self._hello() if dialling else b"", flags=0)
        channel.on_requested(self)

    def leads_to(self, uuid: int) -> bool:
        """Whether the other end can be the worker with that uuid. 0 stands for any worker."""
        return not uuid or self.peer_uuid in (0, uuid)

    def ignore_frames(self) -> None:
        """For the loser of a simultaneous connect, whose dialler will send its frames again on the winner."""
        self._reader.handlers = _IGNORING_HANDLERS

    def pair(self, dialling: bool) -> None:
        """Open both directions at once."""
        self.peer_sends = True
        self._trust()
        if dialling:
            self._send_request(wire.MAGIC + self._hello(), wire.PAIRED)

    def acknowledge(self, event: Event = Event.ACK) -> None:
        """Let the peer send on this socket."""
        self.peer_sends = True
        self._retiring = False
        self._trust()
        self._send_event(event)

    def on_acknowledged(self) -> None:
        self.awaiting_ack = False
        self._trust()
        if self.rival is not None:
            self.rival.close()
            self.rival = None
        if self.channel is None:
            self.release_channel()
        else:
            self.channel.on_connected(self)

    def release_channel(self) -> None:
        """We send no more. With no answer yet we must wait for one: it may say that the peer sends here too."""
        self.channel = None
        if self.awaiting_ack:
            return
        if self.peer_sends:
            self._send_event(Event.FIN)
        else:
            self._retire()

    def _trust(self) -> None:
        self._reader.handlers = self.interface.handlers
        self._reader.may_place = True

    def _hello(self) -> bytes:
        self._said_hello = True
        hello = Hello(self.interface.uuid, self.peer_uuid, follows_bursts=sys.platform == "linux")
        return wire.frame(wire.KEEPALIVE.am_id, hello.pack())

    def _send_request(self, prefix: bytes, flags: int) -> None:
        assert self.key is not None
        body = wire.CONNECTION_REQUEST.pack(Event.REQUEST, flags, self.key.number) + self.interface.listening.pack()
        self.writer.send(prefix + wire.frame(wire.CONNECTION_REQUEST.am_id, body))

    def _send_event(self, event: Event) -> None:
        self.writer.send(wire.frame(wire.CONNECTION_EVENT.am_id, wire.CONNECTION_EVENT.pack(event)))

    # The transport's own frames.

    def on_event(self, frame: memoryview) -> None:
        self._refuse_if_deaf()
        (event,) = wire.CONNECTION_EVENT.parse(frame)
        if event == Event.REQUEST:
            _, flags, number = wire.CONNECTION_REQUEST.parse(frame)
            peer = SocketAddress.parse(frame[wire.CONNECTION_REQUEST.size :])
            if flags == wire.PAIRED and self.key is None:
                self.interface.on_paired_request(self, Name(peer, number))
            elif flags:
                raise ProtocolError(f"a CONN_REQ has flags {flags:#x}, which this worker does not serve")
            elif self.key is None:
                self.interface.on_request(self, Name(peer, number))
            else:
                self.acknowledge()
        elif event in (Event.ACK, Event.ACK_AND_REQUEST) and self.awaiting_ack:
            self.peer_sends |= event == Event.ACK_AND_REQUEST
            self.on_acknowledged()
        elif event == Event.FIN and self.key is not None:
            self._on_fin()
        else:
            raise ProtocolError(f"connection event {event} came out of turn")

    def on_put_request(self, frame: memoryview) -> None:
        if self.writer.full:
            self._refuse_if_deaf()
        address, length, sn = wire.PUT_REQUEST.parse(frame)
        ack = wire.frame(wire.PUT_ACK.am_id, wire.PUT_ACK.pack(sn))
        if not length:
            self.writer.send(ack)
            return
        # Only pyucp peers know of a PUT that we have not stated, and the one ack that they wait for is a flush's.
        on_landed = (lambda: None) if self.interface.device.unstated else (lambda: self.writer.send(ack))
        raise RawBytesFollow(length, self.interface.targets.place(address, length, on_landed))

    def on_put_ack(self, frame: memoryview) -> None:
        (sn,) = wire.PUT_ACK.parse(frame)
        if self.channel is not None:
            self.channel.on_put_ack(sn)

    def on_keepalive(self, frame: memoryview) -> None:
        body = bytes(frame)
        if body == wire.BURST_BEGINS:
            self._reader.in_burst = True
            acknowledge_now(self._socket)
        elif body == wire.BURST_ENDS:
            self._reader.in_burst = False
        elif body == wire.GOODBYE:
            self.fail(PeerClosed(f"{self.peer} has closed"))
        elif body.startswith(wire.HELLO):
            self._on_hello(Hello.parse(body))

    def _on_hello(self, hello: Hello) -> None:
        self.writer.may_join = hello.follows_bursts
        if self.peer_uuid not in (0, hello.uuid):
            stale = "that port now belongs to another worker, so the one with this address has closed"
            self.fail(Unreachable(f"cannot connect to {self.peer}: {stale}"))
        elif not self._said_hello:
            self.peer_uuid = hello.uuid
            self.writer.send(self._hello())
            if hello.wanted_uuid not in (0, self.interface.uuid):
                self._close_gently()

    def _refuse_if_deaf(self) -> None:
        if len(self.writer.queue) > _MOST_UNREAD:
            raise ProtocolError(f"it goes on asking, with {_MOST_UNREAD} answers unread")

    def _on_fin(self) -> None:
        if self.peer_sends:
            self.peer_sends = False
            self.interface.receiver.on_origin_lost(self, ConnectionReset(f"{self.peer} closed its endpoint"))
        if self.channel is None and not self.awaiting_ack:
            self._retire()

    # Reading and writing.

    def watch_writable(self, on_writable: Callable[[], object] | None) -> None:
        self._on_writable = on_writable
        self.interface.driver.watch(self._socket.fileno(), None if self.paused else self._read, on_writable)

    @property
    def paused(self) -> bool:
        return self._reader.paused

    def pause(self) -> None:
        """Stop reading, so that TCP's own window holds the peer back. The frames of the last read still come."""
        if self.closed or self.paused:
            return
        self._reader.paused = True
        unwatched.add(self._socket)
        self.watch_writable(self._on_writable)
        self._next_look = self.interface.driver.call_at(self.interface.driver.now(), self._look_while_paused)

    def resume(self) -> None:
        if self.closed or not self.paused:
            return
        self._reader.paused = False
        self.watch_writable(self._on_writable)
        unwatched.discard(self._socket)
        self._stop_looking()

    def holds_up(self, channel: Channel) -> bool:
        """The peer answers a channel of ours on the channel that pairs with it, and any of its own may be this one."""
        connection = getattr(channel, "connection", None)
        return isinstance(connection, Connection) and self.key is not None and connection.peer == self.peer

    def _look_while_paused(self) -> None:
        """Attend to the two things that must not wait for `resume`: a peer's end, and a new channel's handshake."""
        driver = self.interface.driver
        self._next_look = driver.call_at(driver.now() + _PAUSED_LOOK, self._look_while_paused)
        if has_hung_up(self._socket):
            self._wind_up()
        elif self.awaiting_ack and self.channel is not None and not self.channel.has_early_frames:
            # The CONN_ACK lies behind the frames that we do not read, so the channel takes a socket of its own.
            channel, self.channel = self.channel, None
            channel.leave_connection()
            self.interface.attach(channel)

    def _stop_looking(self) -> None:
        if self._next_look is not None:
            self._next_look.cancel()
            self._next_look = None

    def is_receiving(self, seconds: float) -> bool:
        return not self.closed and (has_unread(self._socket) or seconds_since_data(self._socket) < seconds)

    def on_drained(self) -> None:
        if self._retiring:
            self._close_gently()
        elif self.channel is not None:
            self.channel.on_drained()

    def on_broken(self, cause: BaseException) -> None:
        self._broken_by = cause
        try:
            self._socket.shutdown(socket.SHUT_RDWR)
        except OSError:
            pass
        self.interface.driver.call_soon(self._wind_up)

    def _wind_up(self) -> None:
        self._read_the_rest()
        self._lose(EOFError())

    def _read_the_rest(self) -> None:
        """What the peer sent before it went is still ours to deliver, even if the connection is paused."""
        while not self.closed and self._read():
            pass

    def _read_magic(self) -> bool:
        try:
            start = self._socket.recv(len(self._missing_magic))
            if not start or not self._missing_magic.startswith(start):
                raise EOFError  # a stranger, who is owed no answer
            self._missing_magic = self._missing_magic[len(start) :]
            if not self._missing_magic:
                self._read = self._reader.read
                self.watch_writable(None)
        except BlockingIOError:
            return False
        except BaseException as exception:
            self._on_read_exception(exception)
        return True

    def _on_read_exception(self, exception: BaseException) -> None:
        if isinstance(exception, ProtocolError):
            self._reject(exception)
        elif isinstance(exception, EOFError) or is_from_system(exception):
            self._lose(exception)
        else:
            self._interrupt(exception)
            raise exception

    # The end.

    def _reject(self, error: ProtocolError) -> None:
        fault = "sent too much" if isinstance(error, NoMemory) else "broke the protocol"
        error = type(error)(f"dropped the connection with {self.peer}, which {fault}: {error}")
        logger.log(logging.DEBUG if self.key is None else logging.WARNING, "%s", error)
        self.fail(error)

    def _interrupt(self, cause: BaseException) -> None:
        """A receiver that has no endpoint would otherwise lose messages with no word."""
        error = interruption(cause)
        self.fail(error)
        logger.warning("dropped the connection with %s: %s", self.peer, error)

    def _lose(self, cause: BaseException) -> None:
        if self.closed:
            return
        cause = self._broken_by or cause
        if not isinstance(cause, EOFError) and not is_from_system(cause):
            self._interrupt(cause)
        elif self.awaiting_ack and self.channel is not None:
            channel, self.channel = self.channel, None
            try:
                self.fail(self._reset(cause))
                channel.on_no_answer(cause)
            except BaseException as exception:
                channel.fail(interruption(exception))
                raise
        else:
            self.fail(self._reset(cause))

    def on_silence(self, seconds: float) -> None:
        self._read_the_rest()
        self.fail(ConnectionReset(f"lost the connection to {self.peer}: its host has not answered for {seconds:.0f} s"))

    def _reset(self, cause: BaseException) -> UcpError:
        how = cause.strerror if isinstance(cause, OSError) else "it closed the socket"
        return ConnectionReset(f"lost the connection to {self.peer} ({how}); its process may have ended")

    def fail(self, error: UcpError) -> None:
        if self.closed:
            return
        channel = self.channel
        try:
            self._close_and_tell(channel, error)
        except BaseException:  # Ctrl-C. Nothing else would tell them
            self._close_and_tell(channel, error)
            raise

    def _close_and_tell(self, channel: TcpChannel | None, error: UcpError) -> None:
        self.close()
        if self.peer_sends:
            self.interface.receiver.on_origin_lost(self, error)
        if channel is not None:
            channel.fail(error)

    def abandon(self, error: UcpError) -> None:
        """Close at the wish of the layer above. It hears of what that costs later, so as not to be re-entered."""
        if self.closed:
            return
        channel = self.channel  # which may be another link's

        def report() -> None:
            if not self.interface.closed:
                self._close_and_tell(channel, error)

        self.interface.driver.call_soon(report)
        self._close_gently()

    def say_goodbye(self) -> None:
        self.writer.send(wire.frame(wire.KEEPALIVE.am_id, wire.GOODBYE))

    def _retire(self) -> None:
        self._retiring = True
        if not self.writer.queue:
            self._close_gently()

    def _close_gently(self) -> None:
        self.close(lambda sock: close_gently([sock]))

    def close(self, dispose: Callable[[socket.socket], object] = socket.socket.close) -> None:
        """Give the socket to `dispose`, and tell nobody."""
        if self.closed:
            return
        try:
            self._release(dispose)
        except BaseException:  # Ctrl-C. A socket that is closed by half would make every wait spin
            self._release(socket.socket.close)
            raise

    def _release(self, dispose: Callable[[socket.socket], object]) -> None:
        self.closed = True
        self.channel = None
        self._stop_looking()
        self.writer.stop()
        self._reader.stop(_IGNORING_HANDLERS)
        if self.rival is not None:
            self.rival.close()
        self.interface.forget(self)
        self.interface.driver.watch(self._socket.fileno(), None)
        dispose(self._socket)


def _own(method: Callable[[Connection, memoryview], None]) -> Handler:
    return lambda frame, origin: method(cast(Connection, origin), frame)


def _refuse(frame: memoryview, origin: Origin) -> None:
    raise ProtocolError("a frame has an unknown id, or came before the handshake")


def handler_table(upper: Sequence[Handler]) -> list[Handler]:
    """For an established connection: the handlers of the layer above, then tcp's own."""
    table = [*upper, *_HANDSHAKE_HANDLERS[AM_ID_COUNT:]]
    table[wire.PUT_REQUEST.am_id] = _own(Connection.on_put_request)
    table[wire.PUT_ACK.am_id] = _own(Connection.on_put_ack)
    return table


_IGNORING_HANDLERS: Final[list[Handler]] = [lambda frame, origin: None] * _ID_COUNT
_HANDSHAKE_HANDLERS: Final[list[Handler]] = [_refuse] * _ID_COUNT
_HANDSHAKE_HANDLERS[wire.CONNECTION_EVENT.am_id] = _own(Connection.on_event)
_HANDSHAKE_HANDLERS[wire.KEEPALIVE.am_id] = _own(Connection.on_keepalive)
