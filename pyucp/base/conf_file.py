"""Finds and reads `ucx.conf`: `NAME=value` lines, `#` and `;` comments, and `[sections]`."""

import os
import re
import sys
from collections.abc import Iterator

import attrs

from pyucp.base.errors import ConfigError
from pyucp.base.settings import Assignment

_HARDWARE_FILTERS = ("CPU vendor", "CPU model", "Product name")


@attrs.frozen
class ConfFile:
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
        if re.fullmatch(r"\[.*\]", line):
            section = conf.assignments
            continue
        match = re.fullmatch(rf"(?:export\s+)?({'|'.join(_HARDWARE_FILTERS)}|\w+)\s*[=:]\s*(.*)", line)
        if match is None:
            raise ConfigError(
                f"{source} cannot be read: {line[:80]!r}. The file is UTF-8 text, "
                "and each line is NAME=value, a [section], or a comment that starts with #."
            )
        name, text = match.groups()
        if name in _HARDWARE_FILTERS:
            section = conf.for_some_hardware
        else:
            section.append(Assignment(name, re.sub(r"""^(["'])(.*)\1$""", r"\2", text), source))
    return conf


def _lines(path: str) -> Iterator[tuple[str, str]]:
    """Each line that says something, without its comment, after the words that point to it."""
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            lines = file.readlines()
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}") from None
    for number, line in enumerate(lines, start=1):
        if content := re.split(r"(?:^|\s)[#;]", line)[0].strip():
            yield f"{path} line {number}", content
