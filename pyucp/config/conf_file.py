"""Finds and reads `ucx.conf`: `NAME=value` lines, `#` and `;` comments, and `[sections]`.

As in libucp, a line that cannot be read is passed over with a warning, since one file serves every program on a site.
"""

import os
import re
import sys
from collections.abc import Iterator
from typing import NamedTuple

from pyucp.base.errors import ConfigError
from pyucp.config.settings import Assignment

_HARDWARE_FILTERS = ("CPU vendor", "CPU model", "Product name")
_COMMENT = re.compile(r"(?:^|\s)[#;]")
_ASSIGNMENT = re.compile(rf"(?:export\s+)?({'|'.join(_HARDWARE_FILTERS)}|\w+)\s*+[=:](.*)")
_NAMES_A_SETTING = re.compile(rf"(?:export\s+)?(?i:\w*UC[XP]_|{'|'.join(_HARDWARE_FILTERS)})")
_QUOTED = re.compile(r"""\s*+(["'])(.*?)\1(?:\s++[#;].*)?""")
_QUOTES = ('"', "'", "\u201c", "\u2018")  # A word processor makes the last two.


class ConfFile(NamedTuple):
    """What one file says."""

    assignments: list[Assignment]
    for_some_hardware: list[Assignment]  # These are from sections that are limited to a CPU or a product.
    warnings: list[str]  # There is one for each line that does not do what it seems to.


def system_paths() -> list[str]:
    """The files that come with UCX or with the machine, weakest first."""
    return [os.path.join(root, "etc", "ucx", "ucx.conf") for root in (os.sep, sys.prefix)]


def user_paths() -> list[str]:
    """The user's own files, weakest first."""
    folders = (os.environ.get("HOME"), os.environ.get("UCX_CONFIG_DIR"), os.curdir)
    return [os.path.join(folder, "ucx.conf") for folder in folders if folder]


def read_conf_file(path: str) -> ConfFile:
    """Read the assignments in a file, in order. Their names and values are not checked here."""
    conf = ConfFile([], [], [])
    section = conf.assignments
    previous: Assignment | None = None  # An indented line continues this assignment.
    for source, line, indented in _lines(path):
        if re.match(r"\[.*\]", _without_comment(line)):
            section, previous = conf.assignments, None
            continue
        if indented and previous is not None and not _NAMES_A_SETTING.match(line):
            if previous.text:
                conf.warnings.append(f"{source} is indented, so it replaces the value of {previous.variable}.")
            line = f"{previous.variable}={line}"
        try:
            previous = Assignment(*_split(line), source)
        except ValueError as rule:
            conf.warnings.append(_unreadable(source, line, str(rule)))
            previous = None
            continue
        if previous.variable in _HARDWARE_FILTERS:
            section = conf.for_some_hardware
        else:
            section.append(previous)
    return conf


def _split(line: str) -> tuple[str, str]:
    """Split a line into its name and its value. Raises `ValueError` with the rule that the line breaks."""
    match = _ASSIGNMENT.fullmatch(line)
    if match is None:
        raise ValueError("Each line is NAME=value, a [section], or a comment that starts with #.")
    name, rest = match.groups()
    quoted = _QUOTED.fullmatch(rest)
    text = quoted[2] if quoted else _without_comment(f"={rest}")[1:].strip()
    if not quoted and text.startswith(_QUOTES):
        raise ValueError("A quoted value has the same plain quote, \" or ', at both ends.")
    if "\ufffd" in text or "\0" in text:
        raise ValueError("Its value is not text.")
    return name, text


def _unreadable(source: str, line: str, rule: str) -> str:
    """The warning for a line that cannot be read. For `PYUCP_KEY` this raises, lest a worker go on unguarded."""
    shown, keys = re.subn(r"(?i)(?<=PYUCP_KEY).*", " (hidden)", line.replace("\0", ""), count=1)
    flaw = f"{source} cannot be read: {shown[:80]!r}. {rule} The file must be saved as UTF-8."
    if keys:
        raise ConfigError(flaw)
    return f"{flaw} The line has no effect."


def _without_comment(line: str) -> str:
    return _COMMENT.split(line, maxsplit=1)[0].strip()


def _lines(path: str) -> Iterator[tuple[str, str, bool]]:
    """Give each line that is not blank or a comment, as (its file and number, its text, whether it is indented)."""
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            lines = file.readlines()
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}") from None
    for number, line in enumerate(lines, start=1):
        if _without_comment(line.replace("\0", "")):
            yield f"{path} line {number}", line.strip(), line[0].isspace()
