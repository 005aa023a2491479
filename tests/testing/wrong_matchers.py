"""Matchers that each break one rule. All are the example's matcher, with one method changed."""

from examples.own_matcher import Matcher, Receive
from pyucp import TAG_MASK_FULL


class NewestReceiveFirst(Matcher):
    def find_receive(self, tag):
        return next((each for each in reversed(self.posted) if not (each.tag ^ tag) & each.mask), None)


class NewestMessageFirst(Matcher):
    def find_message(self, tag, mask):
        return next((each for each in reversed(self.unexpected) if not (each.tag ^ tag) & mask), None)


class ExactBeforeWildcard(Matcher):
    def find_receive(self, tag):
        exact = (each for each in self.posted if each.mask == TAG_MASK_FULL and each.tag == tag)
        return next(exact, None) or super().find_receive(tag)


class MaskIgnoredWhenUnexpected(Matcher):
    def find_message(self, tag, mask):
        return super().find_message(tag, TAG_MASK_FULL)


class TagsOf32Bits(Matcher):
    def find_message(self, tag, mask):
        return super().find_message(tag, mask & 0xFFFFFFFF)


class ProbeConsumes(Matcher):
    def probe(self, tag, mask, remove):
        return super().probe(tag, mask, True)


class ProbeNeverRemoves(Matcher):
    def probe(self, tag, mask, remove):
        return super().probe(tag, mask, False)


class CancelLeavesTheEntry(Matcher):
    def cancel(self, request):
        was_waiting, request.done = not request.done, True
        return was_waiting


class EagerOvertakesRendezvous(Matcher):
    def flush(self):
        self.in_flight.sort(key=lambda message: len(message.data) > self.eager_limit)
        super().flush()


class SyncEndsOnProbe(Matcher):
    def probe(self, tag, mask, remove):
        found = super().probe(tag, mask, remove)
        if found and remove:
            found[2].done = True
        return found


class TruncationReportsTheBuffer(Matcher):
    def deliver(self, message, receive):
        super().deliver(message, receive)
        receive.result = message.tag, min(len(message.data), len(receive.buffer)), receive.result[2]


class LastByteOfRendezvousLost(Matcher):
    def deliver(self, message, receive):
        super().deliver(message, receive)
        if self.eager_limit < len(message.data) <= len(receive.buffer):
            receive.buffer[len(message.data) - 1] ^= 1


class HandleMatchesAgain(Matcher):
    """Receives a handle as a naive MPI_Mrecv would: puts the message back, and receives by its tag."""

    def recv_message(self, handle, buffer) -> Receive:
        self.unexpected.append(handle)
        return self.recv(buffer, handle.tag, TAG_MASK_FULL)


WRONG_MATCHERS = [each for each in Matcher.__subclasses__() if each.__module__ == __name__]
