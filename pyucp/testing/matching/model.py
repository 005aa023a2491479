"""This module is tag matching at its plainest: two lists, each searched from the front."""

from typing import Generic, TypeVar

from pyucp.tag.match import TAG_MASK_FULL

Receive = TypeVar("Receive")
Message = TypeVar("Message")


class MatchingModel(Generic[Receive, Message]):
    """This is the reference for how one worker pairs messages with receives.

    Receives and messages may be any objects but None, since the model only pairs them. It shares no code with pyucp's
    matcher, which is built for speed and is tested against this.
    """

    def __init__(self) -> None:
        # Both queues have the oldest entry first. A receive is kept with its tag and mask, and a message with its tag.
        self.posted: list[tuple[Receive, int, int]] = []
        self.unexpected: list[tuple[Message, int]] = []

    @staticmethod
    def matches(sender_tag: int, tag: int, mask: int) -> bool:
        """Say whether the two tags agree in every bit that is set in the mask."""
        return sender_tag & mask == tag & mask

    def arrive(self, message: Message, sender_tag: int) -> Receive | None:
        """Give the earliest posted receive that matches a message. If none does, queue the message and give None."""
        for index, (receive, tag, mask) in enumerate(self.posted):
            if self.matches(sender_tag, tag, mask):
                del self.posted[index]
                return receive
        self.unexpected.append((message, sender_tag))
        return None

    def post(self, receive: Receive, tag: int, mask: int = TAG_MASK_FULL) -> Message | None:
        """Give the earliest queued message that matches a receive. If none does, queue the receive and give None."""
        message = self.probe(tag, mask, remove=True)
        if message is None:
            self.posted.append((receive, tag, mask))
        return message

    def probe(self, tag: int, mask: int = TAG_MASK_FULL, *, remove: bool = False) -> Message | None:
        """Give the message that a receive would take, or None. With `remove`, take it out of the queue."""
        for index, (message, sender_tag) in enumerate(self.unexpected):
            if self.matches(sender_tag, tag, mask):
                if remove:
                    del self.unexpected[index]
                return message
        return None

    def cancel(self, receive: Receive) -> bool:
        """Withdraw a receive, and say whether it was waiting."""
        for index, (waiting, _, _) in enumerate(self.posted):
            if waiting is receive or waiting == receive:
                del self.posted[index]
                return True
        return False
