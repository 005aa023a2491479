"""docs/source-map.md names real modules, and each file of libucp once."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs" / "source-map.md").read_text(encoding="utf-8")
FILES_IN_LIBUCP_1_12 = 120  # `git ls-tree -r v1.12.1 src/ucp` in UCX's repository, less Makefile.am


def paths(text, column):
    """The paths in one column of the tables, with `a/{b,c}.py` spelt out."""
    cells = [line.split("|")[1 + column] for line in text.splitlines() if line.startswith("| ")]
    for before, choices, after in re.findall(r"`([^`{]+)(?:\{(.*?)\})?([^`]*)`", " ".join(cells)):
        yield from (before + choice + after for choice in choices.split(","))


def test_each_module_that_it_names_exists():
    named = list(paths(PAGE, 1))
    assert "tag/match.py" in named
    assert [path for path in named if not (ROOT / "pyucp" / path).exists()] == []


def test_each_file_of_libucp_is_there_once():
    files = list(paths(PAGE, 0))
    assert len(files) == len(set(files))
    assert len(list(paths(PAGE.partition("## Added by")[0], 0))) == FILES_IN_LIBUCP_1_12
