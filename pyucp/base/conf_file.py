"""Finds and reads `ucx.conf`: `NAME=value` lines, `#` and `;` comments, and `[sections]`."""

import os
import re
import sys
from collections.abc import Iterator
from typing import NamedTuple

from pyucp.base.errors import ConfigError
from pyucp.base.settings import Assignment

_HARDWARE_FILTERS = ("CPU vendor", "CPU model", "Product name")
_COMMENT = re.compile(r"(?:^|\s)[#;]")
_ASSIGNMENT = re.compile(rf"(?:export\s+)?({'|'.join(_HARDWARE_FILTERS)}|\w+)\s*+[=:](.*)")
_QUOTED = re.compile(r"""\s*+(["'])(.*?)\1(?:\s++[#;].*)?""")
_QUOTES = ('"', "'", "\u201c", "\u2018")  # a word processor makes the last two


class ConfFile(NamedTuple):
    assignments: list[Assignment]
    for_some_hardware: list[Assignment]  # from sections that are limited to a CPU or a product


def system_paths() -> list[str]:
    """The files that come with UCX or with the machine, weakest first."""
    return [os.path.join(root, "etc", "ucx", "ucx.conf") for root in (os.sep, sys.prefix)]


def user_paths() -> list[str]:
    """The user's own files, weakest first."""
    folders = (os.environ.get("HOME"), os.environ.get("UCX_CONFIG_DIR"), os.curdir)
    return [os.path.join(folder, "ucx.conf") for folder in folders if folder]


def read_conf_file(path: str) -> ConfFile:
    conf = ConfFile([], [])
    section = conf.assignments
    for source, line in _lines(path):
        if re.fullmatch(r"\[.*\]", _without_comment(line)):
            section = conf.assignments
            continue
        match = _ASSIGNMENT.fullmatch(line)
        if match is None:
            raise _unreadable(source, line, "Each line is NAME=value, a [section], or a comment that starts with #.")
        name, rest = match.groups()
        quoted = _QUOTED.fullmatch(rest)
        text = quoted[2] if quoted else _without_comment(f"={rest}")[1:].strip()
        if not quoted and text.startswith(_QUOTES):
            raise _unreadable(source, line, "A quoted value has the same plain quote, \" or ', at both ends.")
        if "\ufffd" in text or "\0" in text:
            raise _unreadable(source, line, "Its value is not text.")
        if name in _HARDWARE_FILTERS:
            section = conf.for_some_hardware
        else:
            section.append(Assignment(name, text, source))
    return conf


def _unreadable(source: str, line: str, rule: str) -> ConfigError:
    shown = re.sub(r"(?i)(?<=PYUCP_KEY).*", " (hidden)", line.replace("\0", ""))[:80]
    return ConfigError(f"{source} cannot be read: {shown!r}. {rule} The file must be saved as UTF-8.")


def _without_comment(line: str) -> str:
    return _COMMENT.split(line, maxsplit=1)[0].strip()


def _lines(path: str) -> Iterator[tuple[str, str]]:
    """Each line that says something, after the words that point to it."""
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            lines = file.readlines()
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}") from None
    for number, line in enumerate(lines, start=1):
        if _without_comment(line):
            yield f"{path} line {number}", line.strip()
