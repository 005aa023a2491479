"""The grammar of settings' values, as libucp reads them (`ucs/config/parser.c`).

libucp reads numbers with `sscanf`, which stops at the first character that does not fit, so it takes `8kbx` for `8kb`.
It also starts with many values that are out of any useful range. Each kind of value therefore has a strict `parse`,
and a `mend` that turns what only libucp takes into the nearest text that `parse` does.
"""

import contextlib
import math
import re
from collections.abc import Callable
from typing import Any, Final, Generic, NamedTuple, TypeVar

T = TypeVar("T")
U = TypeVar("U")

INF: Final = 2**64 - 1
"""What `inf` means for a size or a count."""

_DECIMAL = r"[+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"
_C_DECIMAL = rf"{_DECIMAL}|[+-]?(?ai:infinity|inf|nan)"
_HIGHEST_PORT = 65535
_SCALES = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}
_UNITS_IN_A_SECOND = {"": 1.0, "m": 1 / 60, "s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
_TRUTH = {"y": True, "yes": True, "1": True, "on": True, "n": False, "no": False, "0": False, "off": False}


class Syntax(NamedTuple, Generic[T]):
    """One kind of value. `parse` raises `ValueError`, with a reason only where `forms` would not make it plain.

    `mend` is given a text that `parse` has refused. It raises `ValueError` if libucp refuses that too, and returns None
    if libucp takes it but no value comes near it.
    """

    forms: str  # This completes the sentence "It takes ..." in an error.
    parse: Callable[[str], T]
    mend: Callable[[str], str | None] = lambda text: text

    def or_word(self, word: str, value: U) -> "Syntax[T | U]":
        """Also accept a word such as `inf` or `auto`, in any case."""
        return Syntax(
            f"{self.forms}, or {word}",
            lambda text: value if text.lower() == word else self.parse(text),
            lambda text: text if text.lower() == word else self.mend(text),
        )

    def where(self, condition: str, holds: Callable[[T], bool]) -> "Syntax[T]":
        """Accept only the values for which a condition holds."""

        def parse(text: str) -> T:
            value = self.parse(text)
            if not holds(value):
                raise ValueError("it is out of range")
            return value

        return Syntax(f"{self.forms}, {condition}", parse, self.mend)

    def within(self: "Syntax[Any]", least: str | None, most: str | None) -> "Syntax[T]":
        """Accept only the values in a range, and mend any other to the nearer end of it."""
        low, high = -math.inf if least is None else self.parse(least), math.inf if most is None else self.parse(most)

        def mend(text: str) -> str | None:
            if (mended := self.mend(text)) is None:
                return None
            value = math.inf if mended == "inf" else self.parse(mended)
            return least if value < low else most if value > high else mended

        condition = f"at most {most}" if least is None else f"at least {least}" if most is None else None
        bounded = self.where(condition or f"from {least} to {most}", lambda value: low <= value <= high)
        return bounded._replace(mend=mend)

    def buffer_size(self: "Syntax[Any]", least: str, most: str) -> "Syntax[T]":
        """As `within`, but mend too large a value to the default, since pyucp allocates as much as this one says."""
        bounded: Syntax[T] = self.within(least, most)
        return bounded._replace(mend=lambda text: None if (mended := bounded.mend(text)) == most else mended)

    def or_default(self) -> "Syntax[T]":
        """Mend to the default whatever cannot be mended otherwise, for a setting that libucp does not check."""

        def mend(text: str) -> str | None:
            with contextlib.suppress(ValueError):
                if (mended := self.mend(text)) is not None:
                    self.parse(mended)
                    return mended
            return None

        return self._replace(mend=mend)


class ByLocality(NamedTuple, Generic[T]):
    """One value for peers on this machine, and one for peers on others."""

    intra: T
    inter: T


def _groups(pattern: str, text: str) -> tuple[str, ...]:
    """The groups of a pattern that must match the whole text. Raises `ValueError` if it does not."""
    match = re.fullmatch(pattern, text, re.DOTALL)
    if match is None:
        raise ValueError
    return match.groups("")


def _count(text: str) -> int:
    (digits,) = _groups(r"\+?([0-9]{1,20})", text)
    return min(int(digits), INF)


def _size(text: str) -> int:
    if text == "-1":  # libucp reads this as an unsigned number, and sites' profiles rely on that.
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
    if ports[-1] > _HIGHEST_PORT:
        raise ValueError(f"the highest port is {_HIGHEST_PORT}")
    return ports


def _mend_count(text: str) -> str:
    """Read a count as `sscanf` does. libucp stores it without a sign, so a negative one is as good as infinite."""
    (digits,) = _groups(r"\s*([+-]?[0-9]+).*", "-1" if text.lower() == "inf" else text)
    return "inf" if int(digits) < 0 else str(min(int(digits), INF))


def _mend_size(text: str) -> str:
    if text.lower() in ("inf", "auto"):  # libucp's auto is a number, one less than its inf.
        return "inf"
    digits, scale = _groups(r"\s*([+-]?[0-9]+)(?:([kmgtb])(?:b.*)?)?", text.lower())
    count = _mend_count(digits)
    return count if count == "inf" else count + scale


def _mend_number(text: str) -> str | None:
    (decimal,) = _groups(rf"\s*({_C_DECIMAL}).*", text)
    return decimal if math.isfinite(float(decimal)) else "inf" if float(decimal) > 0 else None


def _mend_time(text: str) -> str | None:
    if re.match("(?i)0x[0-9a-f]", text):  # C reads a hexadecimal number too.
        return None
    decimal, unit, short_unit = _groups(rf"\s*({_C_DECIMAL})(?:(ms|us|ns).*|(m|s))?", text)
    if decimal.startswith("-") or not 0 < float(decimal) < math.inf:
        return "inf" if float(decimal) == math.inf else None
    return decimal + unit + short_unit


def _mend_bandwidth(text: str) -> str | None:
    decimal, unit = _groups(rf"\s*({_C_DECIMAL})\s*([KMGT]?[bB][p/]?s)(?:\s.*)?", text)
    return decimal + unit if 0 < float(decimal) < math.inf else None


def _mend_ports(text: str) -> str | None:
    first, last = _groups(r"\s*\+?([0-9]+)[^-]*(?:-\s*\+?([0-9]+).*)?", text)
    if int(first) > _HIGHEST_PORT:
        return None
    return f"{first}-{min(int(last), _HIGHEST_PORT)}" if last else first


COUNT: Final = Syntax("a whole number", _count, _mend_count)
NUMBER: Final = Syntax("a decimal number", _number, _mend_number)
SIZE: Final = Syntax("a whole number of bytes with an optional k, m, g or t (512, 8k, 2MB)", _size, _mend_size)
TIME: Final = Syntax("a time in m, s, ms, us or ns (1.5s, 100us)", _time, _mend_time)
BANDWIDTH: Final = Syntax("a bandwidth in bytes or bits a second (500MBps, 10Gb/s)", _bandwidth, _mend_bandwidth)
BOOLEAN: Final = Syntax("y, yes, on or 1; n, no, off or 0", _boolean)
PORTS: Final = Syntax("a port, or a range of them (5000-5100)", _ports, _mend_ports)
THRESHOLD: Final = SIZE.or_word("inf", INF).or_word("auto", None)


def one_of(**values: T) -> Syntax[T]:
    """The syntax of one word out of several, in any case. Each keyword is a word, with the value that it means."""

    def parse(text: str) -> T:
        if text.lower() not in values:
            raise ValueError
        return values[text.lower()]

    return Syntax(" or ".join(values), parse)


def list_of(item: Syntax[T]) -> Syntax[tuple[T, ...]]:
    """The syntax of a comma-separated list of one or more items, whose order is kept."""
    return Syntax(
        f"a comma-separated list of {item.forms}",
        lambda text: tuple(map(item.parse, text.split(","))),
        lambda text: _mend_items(item, text),
    )


def _mend_items(item: Syntax[T], text: str) -> str | None:
    """Mend each value of a list whose items may be `KEY:VALUE`. libucp passes over empty items."""
    mended = []
    for key, colon, value in (part.rpartition(":") for part in text.split(",") if part):
        if (new := item.mend(value)) is None:
            return None
        mended.append(key + colon + new)
    return ",".join(mended)


def for_host_memory(item: Syntax[T], default: str) -> Syntax[T]:
    """The syntax `host:A,cuda:B`, of which only A is used. `default` stands for A if the list does not name host."""

    def host_value(text: str) -> str:
        pairs = (_groups("([^:]+):(.+)", part) for part in text.split(",") if part)
        return {kind.lower(): value for kind, value in pairs}.get("host", default)

    def mend(text: str) -> str | None:
        value = item.mend(host_value(text))
        return None if value is None else f"host:{value}"

    forms = f"a comma-separated list of TYPE:VALUE, in which the VALUE of host is {item.forms}"
    return Syntax(forms, lambda text: item.parse(host_value(text)), mend)


def by_locality(item: Syntax[T]) -> Syntax[ByLocality[T]]:
    """The syntax `intra:A,inter:B`, where an item with no key serves the keys that are not named."""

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

    return Syntax(f"{item.forms}; or one of these each as intra:A,inter:B", parse, lambda text: _mend_items(item, text))
