"""The lists that choose transports, devices and protocols: `all`, `a,b`, or `^a,b` for all but those."""

import fnmatch
import re
from collections.abc import Callable, Iterable
from typing import Final

import attrs

from pyucp.config.syntax import Syntax
from pyucp.config.ucx_names import TRANSPORT_ALIASES

Matcher = Callable[[str, str], bool]
"""Whether an item of a list stands for a name."""


@attrs.frozen
class AllowList:
    """A choice among names: those that `items` stand for, or with `denies` all the others. `all` denies nothing."""

    items: tuple[str, ...]
    denies: bool
    matches: Matcher = attrs.field(repr=False)

    def allows(self, name: str) -> bool:
        return any(self.matches(item, name) for item in self.items) != self.denies

    def unknown(self, available: Iterable[str]) -> list[str]:
        """The items that stand for none of the available names."""
        names = list(available)
        return [item for item in self.items if not any(self.matches(item, name) for name in names)]


def _is_transport(item: str, name: str) -> bool:
    """Whether `item` is the transport's name, or an alias such as `sm` that covers it."""
    if item.startswith("\\"):  # A backslash turns aliases off.
        return item[1:] == name
    return item == name or name in TRANSPORT_ALIASES.get(item, ())


def _is_device(item: str, name: str) -> bool:
    """Whether `item` is the device's name, or a range such as `eth[0-2]` that covers it."""
    # The range is compared and not expanded, so that a wide one costs nothing.
    ranged = re.fullmatch(r"(.*)\[([0-9]{1,9})-([0-9]{1,9})\](.*)", item)
    if ranged is None:
        return item == name
    before, first, last, after = ranged.groups()
    numbered = re.fullmatch(f"{re.escape(before)}(0|[1-9][0-9]*){re.escape(after)}", name)
    return numbered is not None and int(first) <= int(numbered[1]) <= int(last)


def _is_protocol(item: str, name: str) -> bool:
    return fnmatch.fnmatchcase(name, item)


def _allow_list(what: str, matches: Matcher, *, may_be_empty: bool = False) -> Syntax[AllowList]:
    """The syntax of a list of `what`, whose items are compared with names by `matches`."""

    def parse(text: str) -> AllowList:
        items = tuple(dict.fromkeys(item for item in text.removeprefix("^").split(",") if item))
        if items == ("all",):  # libucp reads ^all as all, too.
            return AllowList((), True, matches)
        if items[:1] == ("all",):  # Later in a list, libucp reads all as a name, which matches nothing.
            raise ValueError("all must stand alone")
        denies = text.startswith("^")
        if not (items or denies or may_be_empty):
            raise ValueError("it is empty")
        return AllowList(items, denies, matches)

    return Syntax(f"all, or a comma-separated list of {what}; a leading ^ means all but these", parse)


TRANSPORTS: Final = _allow_list("transports and their aliases", _is_transport)
DEVICES: Final = _allow_list("devices and ranges of them (lo, eth[0-2])", _is_device, may_be_empty=True)._replace(
    mend=lambda text: "all" if text.startswith("all,") else text  # Older releases of libucp read it so.
)
PROTOCOLS: Final = _allow_list("protocols and glob patterns (egr/short, rndv/*)", _is_protocol).or_default()
