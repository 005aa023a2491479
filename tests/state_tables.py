"""Draws each transition table in the manual, and helps tests to cover one: python -m tests.state_tables

A page asks for a diagram with a line `<!-- states of MODULE -->`, and a line `<!-- end -->` after it.
"""

import collections
import contextlib
import importlib
import re
from pathlib import Path

PAGES = sorted((Path(__file__).parents[1] / "docs").rglob("*.md"))
MARK = re.compile(r"(?s)(<!-- states of ([\w.]+) -->\n).*?(<!-- end -->)")


def diagram(transitions):
    events = collections.defaultdict(list)
    for (before, event), after in transitions.table.items():
        events[before, after].append(event.name)
    lines = [f"[*] --> {next(iter(events))[0].name}"]
    lines += [f"{before.name} --> {after.name}: {', '.join(names)}" for (before, after), names in events.items()]
    return "```mermaid\nstateDiagram-v2\n" + "".join(f"    {line}\n" for line in lines) + "```\n"


def current_page(page):
    """The page, with its diagrams drawn afresh."""
    return MARK.sub(
        lambda found: found[1] + diagram(importlib.import_module(found[2]).TRANSITIONS) + found[3],
        page.read_text(encoding="utf-8"),
    )


@contextlib.contextmanager
def covering(transitions):
    """Fails unless the block takes every transition of the table."""
    taken, after = set(), transitions.after
    transitions.after = lambda state, event: (after(state, event), taken.add((state, event)))[0]
    try:
        yield
    finally:
        del transitions.after
    assert [(state.name, event.name) for state, event in transitions.table if (state, event) not in taken] == []


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(current_page(page), encoding="utf-8")
