"""Tag matching at its plainest: two lists, each searched from the front."""

from typing import Generic, TypeVar

from pyucp.tag.match import TAG_MASK_FULL

Receive = TypeVar("Receive")
Message = TypeVar("Message")


class MatchingModel(Generic[Receive, Message]):
    """The reference for one worker. Receives and messages are any objects but None; it only pairs them.

    It shares no code with pyucp's matcher, which is built for speed and tested against this.
    """

    def __init__(self) -> None:
        self.posted: list[tuple[Receive, int, int]] = []  # with tag and mask, oldest first
        self.unexpected: list[tuple[Message, int]] = []  # with tag, oldest first

    @staticmethod
    def matches(sender_tag: int, tag: int, mask: int) -> bool:
        """Whether the two tags agree in every bit that is set in the mask."""
        return sender_tag & mask == tag & mask

    def arrive(self, message: Message, sender_tag: int) -> Receive | None:
        """A message takes the earliest posted receive that matches, or else is queued."""
        for index, (receive, tag, mask) in enumerate(self.posted):
            if self.matches(sender_tag, tag, mask):
                del self.posted[index]
                return receive
        self.unexpected.append((message, sender_tag))
        return None

    def post(self, receive: Receive, tag: int, mask: int = TAG_MASK_FULL) -> Message | None:
        """A receive takes the earliest queued message that matches, or else waits."""
        message = self.probe(tag, mask, remove=True)
        if message is None:
            self.posted.append((receive, tag, mask))
        return message

    def probe(self, tag: int, mask: int = TAG_MASK_FULL, *, remove: bool = False) -> Message | None:
        """The message that a receive would take."""
        for index, (message, sender_tag) in enumerate(self.unexpected):
            if self.matches(sender_tag, tag, mask):
                if remove:
                    del self.unexpected[index]
                return message
        return None

    def cancel(self, receive: Receive) -> bool:
        """Withdraw a receive. False if it is not waiting."""
        for index, (waiting, _, _) in enumerate(self.posted):
            if waiting is receive or waiting == receive:
                del self.posted[index]
                return True
        return False
