"""Test a tag matcher of your own against UCP's rules.

    python examples/own_matcher.py      or      pytest examples/own_matcher.py

`Matcher` is what an MPI library might hold. It imports nothing from pyucp: its methods are the backend protocol.
Break one, and the search prints the shortest program that it can find to show it.
"""

from dataclasses import dataclass

from pyucp.testing import TagMatchingMachine


@dataclass(eq=False)
class Message:
    data: bytes
    tag: int
    done: bool  # whether its send has ended


@dataclass(eq=False)
class Receive:
    buffer: bytearray
    tag: int = 0
    mask: int = 0
    done: bool = False
    result: tuple[int, int, bool] | None = None


class Matcher:
    eager_limit = 64  # a longer message stays with its sender until a receive takes it
    sizes = (0, 1, eager_limit, eager_limit + 1, 1000)

    def __init__(self):
        self.in_flight = []
        self.posted = []
        self.unexpected = []

    def send(self, data, tag, sync):
        message = Message(data, tag, done=not sync and len(data) <= self.eager_limit)
        self.in_flight.append(message)
        return message

    def flush(self):
        while self.in_flight:
            message = self.in_flight.pop(0)
            if receive := self.find_receive(message.tag):
                self.posted.remove(receive)
                self.deliver(message, receive)
            else:
                self.unexpected.append(message)

    def recv(self, buffer, tag, mask):
        receive = Receive(buffer, tag, mask)
        if message := self.find_message(tag, mask):
            self.unexpected.remove(message)
            self.deliver(message, receive)
        else:
            self.posted.append(receive)
        return receive

    def probe(self, tag, mask, remove):
        message = self.find_message(tag, mask)
        if message is None:
            return None
        if remove:
            self.unexpected.remove(message)
        return message.tag, len(message.data), message

    def recv_message(self, handle, buffer):
        receive = Receive(buffer)
        self.deliver(handle, receive)
        return receive

    def cancel(self, request):
        if request.done:
            return False
        self.posted.remove(request)
        request.done = True
        return True

    def done(self, request, wait):
        return request.done  # nothing here happens later, so there is nothing to wait for

    def result(self, request):
        return request.result

    # The rest is not part of the protocol.

    def find_receive(self, tag):
        return next((receive for receive in self.posted if not (receive.tag ^ tag) & receive.mask), None)

    def find_message(self, tag, mask):
        return next((message for message in self.unexpected if not (message.tag ^ tag) & mask), None)

    def deliver(self, message, receive):
        length = len(message.data)
        truncated = length > len(receive.buffer)
        if not truncated:
            receive.buffer[:length] = message.data
        receive.result = message.tag, length, truncated
        receive.done = message.done = True


TestMatcher = TagMatchingMachine.against(Matcher).TestCase  # pytest and unittest both collect this

if __name__ == "__main__":
    TagMatchingMachine.against(Matcher).check()
    print("Matcher agrees with the model")
