"""The shell blocks of the manual run, in a network that has only loopback. test_docs.py runs the Python ones.

In a `console` block the commands follow `$ `, and any other lines are what they must print. A block that cannot run
has, on the line before it, a comment that says why: `<!-- not run: needs two hosts -->`.
"""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.interop.stock import Sandbox
from tests.test_manual import PAGES, ROOT, name_of

BLOCK = re.compile(r"(?ms)^(<!-- not run: [^\n]+-->\n+)?```(sh|bash|shell|console)\n(.*?)^```$")


def blocks():
    for page in PAGES:
        text = page.read_text(encoding="utf-8")
        for block in BLOCK.finditer(text):
            excuse, language, code = block.groups()
            if not excuse:
                line = len(text[: block.start()].splitlines()) + 1
                yield pytest.param(language, code, id=f"{name_of(page)}:{line}")


@pytest.mark.parametrize(("language", "code"), list(blocks()))
def test_a_shell_block_runs(language, code, tmp_path, monkeypatch):
    printed = []
    if language == "console":
        printed = [line for line in code.splitlines() if not line.startswith("$ ")]
        code = "\n".join(line[2:] for line in code.splitlines() if line.startswith("$ "))
    for folder in "docs", "examples":
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "docs" / "tour" / "first.py", tmp_path / "program.py")
    monkeypatch.chdir(tmp_path)

    with Sandbox() as sandbox:
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        output = sandbox.start("bash", "-e", "-o", "pipefail", "-c", code, PATH=path).succeeds()
    if printed:
        assert output.splitlines() == printed
