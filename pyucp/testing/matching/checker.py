"""This module runs a program on a backend and on the model, and compares the two.

In the model, each message arrives as it is sent, while the backend's message may still be in flight. The two can be
compared all the same: with one sender, the order of the sends and the order of the receives fix the pairs, however the
two interleave. Only a probe and a cancel can see when a message arrives, so those steps flush first.

What UCP leaves free is not compared: the order of completions, whether a plain send ends before it is received, and the
contents of a buffer that was too short.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from random import Random
from typing import Final, NoReturn

import attrs

from pyucp.base.errors import InvalidParam
from pyucp.tag.match import TAG_MASK_FULL
from pyucp.testing.matching.contract import BackendError, GuardedBackend, MatchingBackend
from pyucp.testing.matching.model import MatchingModel
from pyucp.testing.steps import Cancel, Flush, Probe, Recv, RecvMessage, Send, Step

BackendFactory = Callable[[], MatchingBackend]

# Receive buffers are filled with this byte, so that a write where none belongs shows.
_UNWRITTEN: Final = b"\xa5"


class MatchingError(AssertionError):
    """A backend and the model disagree. `program` has the steps that show it, for `check_program`."""

    def __init__(self, message: str, program: Iterable[Step] = ()) -> None:
        super().__init__(message)
        self.program = list(program)


@attrs.define(eq=False)
class _Message:
    """This is a message that the program has sent, with the backend's request for the send."""

    step: int
    tag: int
    data: bytes
    sync: bool
    request: object
    # This is true once the model has given the message to a receive. Removal by a probe does not count.
    received: bool = False

    def __str__(self) -> str:
        return f"the message of step {self.step} ({_envelope(self.tag, len(self.data))})"


@attrs.define(eq=False)
class _Receive:
    """This is a receive that the program has posted. `message` is the one that the model has given it, if any."""

    name: str
    buffer: bytearray
    capacity: int
    request: object
    message: _Message | None = None


class Checker:
    """A checker makes one backend, and runs one program on it and on the model, a step at a time."""

    def __init__(self, factory: BackendFactory, seed: int) -> None:
        self.program: list[Step] = []
        self._model: MatchingModel[_Receive, _Message] = MatchingModel()
        self._messages: list[_Message] = []
        # Receives are kept under the position of their step, and removed messages under that of their probe.
        self._receives: dict[int, _Receive] = {}
        self._handles: dict[int, tuple[object, _Message]] = {}
        # The open sends and receives are those whose end has yet to be checked.
        self._open_sends: list[_Message] = []
        self._open_receives: list[_Receive] = []
        self._canceled: list[_Receive] = []
        # This says where in the program the checker is, for the text of an error.
        self._when = ""
        self._backend = GuardedBackend(factory())
        try:
            self._backend.call_if_present("start", seed)
            self.sizes = self._backend.sizes()
            self.seeded = self._backend.has("start")
        except BaseException:
            self.abandon()
            raise

    def run(self, step: Step) -> None:
        """Add a step to the program, and run it."""
        with self._naming_the_program():
            self._run(step)

    def _run(self, step: Step) -> None:
        """Do one step on both sides. Raise `InvalidParam` if it names an earlier step that does not allow it."""
        position = len(self.program)
        self.program.append(step)
        self._when = f"At step {position}"
        match step:
            case Send():
                self._send(position, step)
            case Recv():
                self._recv(position, step)
            case Probe():
                self._flush()
                if (found := self._probe(step)) is not None and step.remove:
                    self._handles[position] = found
            case RecvMessage():
                if step.step not in self._handles:
                    raise InvalidParam(f"step {position} is {step}, but step {step.step} holds no removed message")
                name = f"the receive of step {position}"
                self._receives[position] = self._recv_message(name, *self._handles.pop(step.step), step.capacity)
            case Cancel():
                if step.step not in self._receives:
                    raise InvalidParam(f"step {position} is {step}, but step {step.step} is no earlier receive")
                self._flush()
                self._cancel(self._receives[step.step])
            case Flush():
                self._flush()
            case _:
                raise TypeError(
                    f"step {position} is {step!r}; a step is a Send, Recv, Probe, RecvMessage, Cancel or Flush"
                )

    @property
    def receives(self) -> list[int]:
        """These are the positions that a `Cancel` may name."""
        return list(self._receives)

    @property
    def handles(self) -> list[int]:
        """These are the positions that a `RecvMessage` may name."""
        return list(self._handles)

    def finish(self) -> None:
        """Empty both queues, which shows what is really in them, and close the backend."""
        with self._naming_the_program():
            try:
                self._when = "After the last step"
                self._flush()
                self._when = "After the last step, while the queues were being emptied"
                self._drain()
            except BaseException:
                self.abandon()
                raise
            self._backend.call_if_present("close")

    def abandon(self) -> None:
        """Close the backend after a failure."""
        # An error from `close` would hide the failure that came first.
        with contextlib.suppress(BackendError):
            self._backend.call_if_present("close")

    def _drain(self) -> None:
        """Cancel every waiting receive and receive every queued message, comparing each with the model."""
        for receive, _, _ in list(self._model.posted):
            self._cancel(receive)
        leftovers = list(self._handles.values())
        for tag in dict.fromkeys(message.tag for message in self._messages):
            while (found := self._probe(Probe(tag, TAG_MASK_FULL, remove=True))) is not None:
                leftovers.append(found)
        for handle, message in leftovers:
            self._recv_message("a receive by handle", handle, message, len(message.data))
        self._flush()
        for receive in self._canceled:
            if receive.buffer != _UNWRITTEN * receive.capacity:
                self._fail(f"{receive.name} was canceled, and yet its buffer was written")

    # Each kind of step is done on both the backend and the model.

    def _send(self, position: int, step: Send) -> None:
        """Start a send on the backend, and let its message arrive in the model at once."""
        data = _contents(position, step.size)
        message = _Message(
            position, step.tag, data, step.sync, self._backend.request("send", data, step.tag, step.sync)
        )
        self._messages.append(message)
        self._open_sends.append(message)
        if (receive := self._model.arrive(message, step.tag)) is not None:
            receive.message, message.received = message, True

    def _recv(self, position: int, step: Recv) -> None:
        """Post a receive on both sides. What the backend's receive takes is compared at the next flush."""
        buffer = bytearray(_UNWRITTEN * step.capacity)
        request = self._backend.request("recv", buffer, step.tag, step.mask)
        receive = self._receives[position] = _Receive(f"the receive of step {position}", buffer, step.capacity, request)
        self._open_receives.append(receive)
        if (message := self._model.post(receive, step.tag, step.mask)) is not None:
            receive.message, message.received = message, True

    def _probe(self, step: Probe) -> tuple[object, _Message] | None:
        """Probe both sides, and give the backend's handle with the model's message if they found one."""
        message = self._model.probe(step.tag, step.mask, remove=step.remove)
        found = self._backend.probe(step.tag, step.mask, step.remove)
        if (found and found[:2]) != (message and (message.tag, len(message.data))):
            seen = "nothing" if found is None else _envelope(*found[:2])
            self._fail(f"a probe for tag {step.tag:#x} should find {message or 'nothing'}, but found {seen}")
        return None if found is None or message is None else (found[2], message)

    def _recv_message(self, name: str, handle: object, message: _Message, capacity: int) -> _Receive:
        """Receive a message that a probe has removed. The model has already let go of it."""
        buffer = bytearray(_UNWRITTEN * capacity)
        receive = _Receive(name, buffer, capacity, self._backend.request("recv_message", handle, buffer), message)
        message.received = True
        self._open_receives.append(receive)
        return receive

    def _cancel(self, receive: _Receive) -> None:
        """Cancel a receive on both sides. That must take effect exactly if the model still has it posted."""
        waiting = self._model.cancel(receive)
        if self._backend.ask("cancel", receive.request) != waiting:
            state = "was waiting" if waiting else f"had taken {receive.message}" if receive.message else "had ended"
            self._fail(f"{receive.name} {state}, so cancel should return {waiting}")
        if waiting:
            self._open_receives.remove(receive)
            self._canceled.append(receive)
            if not self._backend.ask("done", receive.request, False):
                self._fail(f"{receive.name} was canceled, but is not done")

    # The backend's requests are compared with the model at each flush.

    def _flush(self) -> None:
        """Let every message arrive, and check that each open request has ended or not as the model says."""
        self._backend.call("flush")
        # The requests that should end are checked first, since waiting for them gives the others time to end wrongly.
        for receive in self._open_receives:
            if receive.message is not None:
                self._check_received(receive, receive.message)
        for message in self._open_sends:
            if message.received and not self._backend.ask("done", message.request, True):
                self._fail(f"{message} was received, but its send did not end")
        self._open_receives = [receive for receive in self._open_receives if receive.message is None]
        self._open_sends = [message for message in self._open_sends if not message.received]
        for receive in self._open_receives:
            if self._backend.ask("done", receive.request, False):
                self._fail(f"{receive.name} should still be waiting, but it is done")
        for message in self._open_sends:
            if message.sync and self._backend.ask("done", message.request, False):
                self._fail(f"no receive has taken {message}, but its sync send is done")

    def _check_received(self, receive: _Receive, message: _Message) -> None:
        """Check that a receive has ended with this message's tag, length and bytes, and wrote nothing else."""
        should = f"{receive.name} should take {message}"
        if not self._backend.ask("done", receive.request, True):
            self._fail(f"{should}, but it is still waiting")
        sender_tag, length, truncated = self._backend.result(receive.request)
        if (sender_tag, length) != (message.tag, len(message.data)):
            self._fail(f"{should}, but it reports {_envelope(sender_tag, length)}")
        if truncated != (length > receive.capacity):
            self._fail(f"{should} into {receive.capacity} bytes, but it reports truncated={truncated}")
        if len(receive.buffer) != receive.capacity:
            self._fail(f"{should}, but its buffer was resized from {receive.capacity} to {len(receive.buffer)} bytes")
        if truncated:
            return
        if (data := receive.buffer[:length]) != message.data:
            other = next((other for other in self._messages if other.data == data), None)
            self._fail(f"{should}, but it holds {'other bytes' if other is None else f'that of step {other.step}'}")
        if receive.buffer[length:] != _UNWRITTEN * (receive.capacity - length):
            self._fail(f"{should}, but its buffer was written beyond the end of the message")

    def _fail(self, complaint: str) -> NoReturn:
        message = f"{self._backend.name} disagrees with the model.{self._listing()}\n{self._when}: {complaint}."
        raise MatchingError(message, self.program)

    @contextlib.contextmanager
    def _naming_the_program(self) -> Iterator[None]:
        """Attach the program so far to a `BackendError` that leaves the block."""
        try:
            yield
        except BackendError as error:
            error.program = list(self.program)
            error.add_note(f"{self._when} of this program:{self._listing()}")
            raise

    def _listing(self) -> str:
        return "".join(f"\n  {position:2}  {step}" for position, step in enumerate(self.program))


def check_program(program: Iterable[Step], backend: BackendFactory, *, seed: int = 0) -> None:
    """Run one program on a fresh `backend()`. Raises `MatchingError` where it departs from the model."""
    checker = Checker(backend, seed)
    try:
        for step in program:
            checker.run(step)
    except BaseException:
        checker.abandon()
        raise
    checker.finish()


def _contents(step: int, size: int) -> bytes:
    """Make the bytes of the message that is sent at this step.

    The messages of nearby steps differ from the first byte on. The bytes repeat at a prime length, 1009, so that a
    fragment in the wrong place shows.
    """
    block = bytes([step % 128]) + Random(step).randbytes(min(size, 1008))
    return (block * (size // len(block) + 1))[:size]


def _envelope(tag: int, length: int) -> str:
    return f"tag {tag:#x}, length {length}"
