"""The manual lists all its pages, their links lead somewhere, and the frame tables are current."""

import re
from pathlib import Path

import pytest

from tests import state_tables, wire_tables

ROOT = Path(__file__).parents[1]
MANUAL = sorted((ROOT / "docs").rglob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "examples" / "README.md", *MANUAL]


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```$", "", page.read_text(encoding="utf-8"))


def anchors(page):
    """Each heading as GitHub names it."""
    return {
        re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", prose(page))
    }


def links(page):
    """Each link within the repository, as a file and an anchor."""
    for target in re.findall(r"\]\(([^)\s]+)\)", prose(page)):
        if "://" not in target:
            path, _, anchor = target.partition("#")
            yield (page.parent / path).resolve() if path else page.resolve(), anchor


def dead_links(page):
    return [
        f"{file.name}#{anchor}".rstrip("#")
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_no_link_is_dead(page):
    assert dead_links(page) == []


def test_a_missing_page_or_heading_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("## From `ucp.h`\n[a](#from-ucph) [b](gone.md) [c](page.md#gone)\n```sh\n# gone\n```\n")
    assert dead_links(page) == ["gone.md", "page.md#gone"]


def test_the_readme_lists_every_page():
    listed = {file for file, _ in links(ROOT / "README.md")}
    assert [name_of(page) for page in MANUAL if page.resolve() not in listed] == []


def test_the_wire_format_is_that_of_the_headers():
    assert wire_tables.PAGE.read_text(encoding="utf-8") == wire_tables.current_page(), "run python -m tests.wire_tables"


def test_each_transition_table_is_drawn_as_it_is():
    texts = {page: page.read_text(encoding="utf-8") for page in state_tables.PAGES}
    assert [name_of(page) for page in texts if texts[page] != state_tables.current_page(page)] == []
    sources = (path for path in (ROOT / "pyucp").rglob("*.py") if "\nTRANSITIONS" in path.read_text(encoding="utf-8"))
    modules = {".".join(path.relative_to(ROOT).with_suffix("").parts) for path in sources}
    assert modules == {module for text in texts.values() for _, module, _ in state_tables.MARK.findall(text)}
