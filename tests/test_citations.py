"""Every numbered rule and field case that the tests, the source or the manual cite is defined."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FOLDERS = ("benchmarks", "docs", "examples", "plugins", "pytest_pyucp", "pyucp", "tests")
FILES = [
    *ROOT.glob("*.md"),
    *(path for folder in FOLDERS for ending in ("py", "md") for path in (ROOT / folder).rglob(f"*.{ending}")),
]

# For each kind of citation: the page that defines its numbers, and the start of a definition there.
DEFINITIONS = {
    "rule": ("docs/semantics.md", r"(?m)^(\d+)\. "),
    "field case": ("tests/field/README.md", r"(?m)^\| (\d+) \|"),
}


def defined(kind):
    page, start = DEFINITIONS[kind]
    return [int(number) for number in re.findall(start, (ROOT / page).read_text(encoding="utf-8"))]


def cited(kind, text):
    """The numbers that follow `kind` in prose or in an identifier, with each range written out."""
    words = re.sub(r"[\s_#]+", " ", text.lower())  # A citation may run on to the next line of a comment.
    numbers = set()
    for citation in re.findall(rf"\b{kind}s? (\d+\b(?:(?:,? (?:(?:and|or|to) )?|[-\u2013])\d+\b)*)", words):
        for first, last in re.findall(r"(\d+)(?:(?: to |[-\u2013])(\d+))?", citation):
            numbers |= {int(first), *range(int(first), int(last or first) + 1), int(last or first)}
    return numbers


@pytest.mark.parametrize("kind", DEFINITIONS)
def test_the_numbers_run_from_one_with_no_gap(kind):
    """Markdown renumbers a list, so after a gap a reader would see other numbers than the tests cite."""
    numbers = defined(kind)
    assert numbers == list(range(1, max(numbers) + 1))


@pytest.mark.parametrize("kind", DEFINITIONS)
def test_every_citation_is_defined(kind):
    citations = {path: cited(kind, path.read_text(encoding="utf-8")) for path in FILES}
    assert any(numbers for path, numbers in citations.items() if path != Path(__file__)), "no citation was found"
    known = set(defined(kind))
    unknown = {str(path.relative_to(ROOT)): numbers - known for path, numbers in citations.items() if numbers - known}
    assert unknown == {}, f"{DEFINITIONS[kind][0]} defines no such {kind}"


@pytest.mark.parametrize(
    ("kind", "text", "numbers"),
    [
        ("rule", "def test_rule_86_port_0_picks_a_port():", {86}),
        ("rule", "def test_rules_78_to_81_and_84_the_peer_dies():", {78, 79, 80, 81, 84}),
        ("rule", "def test_rules_18_26_field_case_13_one_tag():", {18, 26}),
        ("field case", "def test_rules_18_26_field_case_13_one_tag():", {13}),
        ("rule", "Rule 65: a flush waits. Rules 14-16, 21, and 25 do not.", {65, 14, 15, 16, 21, 25}),
        ("rule", "# This follows rule\n# 9.", {9}),
        ("field case", "Field cases 3 and 11 to 13, on every transport", {3, 11, 12, 13}),
        ("rule", "The rule: 5 frames may overrule 7 others.", set()),
    ],
)
def test_each_spelling_of_a_citation_is_read(kind, text, numbers):
    assert cited(kind, text) == numbers
