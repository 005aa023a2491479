"""This module defines the steps of a tag-matching program. A program is a list of steps.

Every program has one sender and one receiver. Steps are plain values, so a failing program can be printed, pasted into
a test, and replayed with `check_program`. A step refers to an earlier one by its position in the list.
"""

from typing import Any

import attrs

from pyucp.tag.match import TAG_MASK_FULL


class _Printed:
    """This base class controls how Hypothesis prints a step."""

    __slots__ = ()

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """Print the step on one line, with its tags in hex."""
        printer.text(repr(self))


def _in_hex(value: int) -> str:
    return "TAG_MASK_FULL" if value == TAG_MASK_FULL else str(value) if value < 10 else hex(value)


@attrs.frozen
class Send(_Printed):
    """Send `size` bytes. The message may stay in flight until the next flush."""

    tag: int = attrs.field(repr=_in_hex)
    size: int
    sync: bool = False


@attrs.frozen
class Recv(_Printed):
    """Post a receive with a buffer of `capacity` bytes."""

    tag: int = attrs.field(repr=_in_hex)
    capacity: int
    mask: int = attrs.field(default=TAG_MASK_FULL, repr=_in_hex)


@attrs.frozen
class Probe(_Printed):
    """Flush, then look for an unexpected message."""

    tag: int = attrs.field(repr=_in_hex)
    mask: int = attrs.field(default=TAG_MASK_FULL, repr=_in_hex)
    remove: bool = False


@attrs.frozen
class RecvMessage(_Printed):
    """Receive the message that the `Probe` at position `step` of the program removed."""

    step: int
    capacity: int


@attrs.frozen
class Cancel(_Printed):
    """Flush, then cancel the receive at position `step` of the program, whatever its state."""

    step: int


@attrs.frozen
class Flush(_Printed):
    """Let every message arrive, and compare every request with the model."""


Step = Send | Recv | Probe | RecvMessage | Cancel | Flush
