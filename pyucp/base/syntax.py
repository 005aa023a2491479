"""The grammar of settings' values, as libucp reads them (`ucs/config/parser.c`).

Two things differ: trailing junk such as `8kbx` is refused, and `INF` is infinite in any case.
"""

import math
import re
from collections.abc import Callable
from typing import Final, Generic, NamedTuple, TypeVar

T = TypeVar("T")
U = TypeVar("U")

INF: Final = 2**64 - 1
"""What `inf` means for a size or a count."""

_DECIMAL = r"[+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"
_SCALES = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}
_UNITS_IN_A_SECOND = {"": 1.0, "m": 1 / 60, "s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
_TRUTH = {"y": True, "yes": True, "1": True, "on": True, "n": False, "no": False, "0": False, "off": False}


class Syntax(NamedTuple, Generic[T]):
    """One kind of value. `parse` raises `ValueError`, with a reason only where `forms` would not make it plain."""

    forms: str  # completes the sentence "It takes ..."
    parse: Callable[[str], T]

    def or_word(self, word: str, value: U) -> "Syntax[T | U]":
        """Also accept a word such as `inf` or `auto`, in any case."""
        return Syntax(f"{self.forms}, or {word}", lambda text: value if text.lower() == word else self.parse(text))

    def where(self, condition: str, holds: Callable[[T], bool]) -> "Syntax[T]":
        """Accept only the values for which a condition holds."""

        def parse(text: str) -> T:
            value = self.parse(text)
            if not holds(value):
                raise ValueError("it is out of range")
            return value

        return Syntax(f"{self.forms}, {condition}", parse)


class ByLocality(NamedTuple, Generic[T]):
    """One value for peers on this machine, and one for peers on others."""

    intra: T
    inter: T


def _groups(pattern: str, text: str) -> tuple[str, ...]:
    match = re.fullmatch(pattern, text)
    if match is None:
        raise ValueError
    return match.groups("")


def _count(text: str) -> int:
    (digits,) = _groups(r"\+?([0-9]{1,20})", text)
    return min(int(digits), INF)


def _size(text: str) -> int:
    if text == "-1":  # libucp reads it as an unsigned number, and profiles rely on that
        return INF
    digits, scale = _groups(r"(\+?[0-9]+)([kmgt]?)b?", text.lower())
    return min(_count(digits) * _SCALES[scale], INF)


def _number(text: str) -> float:
    (decimal,) = _groups(f"({_DECIMAL})", text)
    if math.isinf(float(decimal)):
        raise ValueError("it is too large")
    return float(decimal)


def _time(text: str) -> float:
    decimal, unit = _groups(f"({_DECIMAL})(m|s|ms|us|ns)?", text)
    if decimal.startswith("-"):
        raise ValueError("it is negative")
    return _number(decimal) / _UNITS_IN_A_SECOND[unit]


def _bandwidth(text: str) -> float:
    decimal, scale, unit = _groups(f"({_DECIMAL})([KMGT]?)([bB])[p/]?s", text)
    return _number(decimal) * _SCALES[scale.lower()] / (8 if unit == "b" else 1)


def _boolean(text: str) -> bool:
    (word,) = _groups("((?ai:y|yes|n|no)|1|0|on|off)", text)
    return _TRUTH[word.lower()]


def _ports(text: str) -> range:
    first, last = _groups("([0-9]{1,5})(?:-([0-9]{1,5}))?", text)
    ports = range(int(first), int(last or first) + 1)
    if not ports:
        raise ValueError("the lower port goes first")
    if ports[-1] > 65535:
        raise ValueError("the highest port is 65535")
    return ports


COUNT: Final = Syntax("a whole number", _count)
NUMBER: Final = Syntax("a decimal number", _number)
SIZE: Final = Syntax("a whole number of bytes with an optional k, m, g or t (512, 8k, 2MB)", _size)
TIME: Final = Syntax("a time in m, s, ms, us or ns (1.5s, 100us)", _time)
BANDWIDTH: Final = Syntax("a bandwidth in bytes or bits a second (500MBps, 10Gb/s)", _bandwidth)
BOOLEAN: Final = Syntax("y, yes, on or 1; n, no, off or 0", _boolean)
PORTS: Final = Syntax("a port, or a range of them (5000-5100)", _ports)
THRESHOLD: Final = SIZE.or_word("inf", INF).or_word("auto", None)


def one_of(**values: T) -> Syntax[T]:
    """One of some words, in any case."""

    def parse(text: str) -> T:
        if text.lower() not in values:
            raise ValueError
        return values[text.lower()]

    return Syntax(" or ".join(values), parse)


def list_of(item: Syntax[T]) -> Syntax[tuple[T, ...]]:
    """One or more items, in order of preference."""
    return Syntax(f"a comma-separated list of {item.forms}", lambda text: tuple(map(item.parse, text.split(","))))


def for_host_memory(item: Syntax[T]) -> Syntax[T]:
    """`host:A,cuda:B`, of which only A is used."""

    def parse(text: str) -> T:
        values = {kind: item.parse(value) for kind, _, value in (part.rpartition(":") for part in text.split(","))}
        if "host" not in values:
            raise ValueError("it leaves host without a value")
        return values["host"]

    return Syntax(f"a comma-separated list of TYPE:VALUE that names host, each VALUE {item.forms}", parse)


def by_locality(item: Syntax[T]) -> Syntax[ByLocality[T]]:
    """`intra:A,inter:B`, where an item with no key serves the keys that are not named."""

    def parse(text: str) -> ByLocality[T]:
        values: dict[str, T] = {}
        for part in text.split(","):
            key, colon, value = part.rpartition(":")
            if colon and key not in ("intra", "inter"):
                raise ValueError(f"{key!r} is neither intra nor inter")
            values[key] = item.parse(value)
        for key in ("intra", "inter"):
            if key not in values:
                if "" not in values:
                    raise ValueError(f"it leaves {key} without a value")
                values[key] = values[""]
        return ByLocality(values["intra"], values["inter"])

    return Syntax(f"{item.forms}; or one of these each as intra:A,inter:B", parse)
