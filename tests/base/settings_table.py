"""Keeps the table in docs/settings.md in step with the definitions: python -m tests.base.settings_table"""

from pathlib import Path

from pyucp.config.settings import Settings

PAGE = Path(__file__).parents[2] / "docs" / "settings.md"
HEAD = "| Variable | Default | Meaning | Takes |\n|---|---|---|---|\n"


def current_page():
    """The page, with its table made afresh."""
    before, _, rest = PAGE.read_text(encoding="utf-8").partition(HEAD)
    after = rest[rest.index("\n## ") :]
    rows = [
        f"| `{entry.variable}` | `{entry.default}` | {entry.help} | {entry.syntax} |\n".replace("*", r"\*")
        for entry in Settings().entries()
    ]
    return before + HEAD + "".join(rows) + after


if __name__ == "__main__":
    PAGE.write_text(current_page(), encoding="utf-8")
