"""The protocol that docs/writing-a-protocol.md builds, taken from the page itself, and variants of it."""

import types

from tests.support import ROOT
from tests.test_docs import BLOCK

SOURCE = BLOCK.search((ROOT / "docs" / "writing-a-protocol.md").read_text(encoding="utf-8"))["code"]
TEXT = b"all work and no play " * 20


def from_the_page(*edits):
    """Run the page's first block as a new module, with each (old, new) pair replaced in its text."""
    source, module = SOURCE, types.ModuleType("deflate")
    for old, new in edits:
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    exec(source, vars(module))
    return module


PAGE = from_the_page()
CompressedEager, DEFLATED = PAGE.CompressedEager, PAGE.DEFLATED
WiderLength = from_the_page(('length="I"', 'length="Q"')).CompressedEager
