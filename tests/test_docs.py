"""The Python in README.md and under docs/ runs.

A page's `python` blocks are one script, run in an empty folder. A traceback's line numbers are the page's.

- A block that begins with a comment such as `# test_mine.py` is a file of its own, and pytest runs it.
- A block that cannot run has, on the line before it, a comment that says why: `<!-- not run: needs two hosts -->`.
  It must still be Python.
"""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]

BLOCK = re.compile(
    r"^(?P<excuse> *<!-- not run: \S.*-->\n+)?(?P<indent> *)```(?:python|py)\n(?P<code>(?:.*\n)*?)(?P=indent)```$",
    re.MULTILINE,
)
TEST_FILE = re.compile(r"# (test_\w+\.py)\n")


def files_of(page):
    """The code of a page by file name, each line at its place on the page."""
    text, files = page.read_text(encoding="utf-8"), {}
    for block in BLOCK.finditer(text):
        code = re.sub(f"(?m)^{block['indent']}", "", block["code"])
        before = text.count("\n", 0, block.start("code"))
        if block["excuse"]:
            compile("\n" * before + code, str(page), "exec", ast.PyCF_ONLY_AST)
            continue
        name = named[1] if (named := TEST_FILE.match(code)) else "page.py"
        so_far = files.get(name, "")
        files[name] = so_far + "\n" * (before - so_far.count("\n")) + code
    return files


def run(page, folder):
    files = files_of(page)
    for name, code in files.items():
        (folder / name).write_text(code, encoding="utf-8")
    commands = [["page.py"]] if "page.py" in files else []
    if tests := sorted(files.keys() - {"page.py"}):
        commands.append(["-m", "pytest", "-q", "-p", "no:cacheprovider", *tests])
    for command in commands:
        done = subprocess.run([sys.executable, *command], cwd=folder, capture_output=True, text=True, timeout=110)
        if done.returncode and "CI" not in os.environ and (missing := re.search("No module named .*", done.stderr)):
            pytest.skip(f"{page.name} needs an extra: {missing[0]}")
        assert done.returncode == 0, f"{page.name} fails:\n{done.stdout[-3000:]}{done.stderr[-3000:]}"


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text(encoding="utf-8"))], ids=lambda page: page.name
)
def test_the_code_of_a_page_runs(page, tmp_path):
    run(page, tmp_path)


def test_a_failing_block_is_found_at_its_line_and_an_excused_one_is_not_run(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "```python\nx = 0\n```\n<!-- not run: it would end the script -->\n```python\nraise SystemExit\n```\n"
        "- In a list:\n  ```python\n  1 / x\n  ```\n"
    )
    with pytest.raises(AssertionError, match=r"(?s)line 10.*ZeroDivisionError"):
        run(page, tmp_path)
