"""Field case 7: no loop lets Ctrl-C slip past the `try` or the lock around it.

A signal's exception can strike as a loop jumps back, and CPython's table of handlers does not cover every such jump:

- 3.13 misses a conditional one: that of `while condition`, or of a body that ends in an `if` with no `else`.
- Earlier releases miss a `continue` to a `while` with which the `try` begins.

So such a loop is a `for` or `while True`, and ends in `continue` where it would end in an `if`. This test reads the
source, and so speaks for the releases that it does not run on.
"""

import ast

import pytest

from tests.support import ROOT

_SPARED = {"cli", "cluster", "study", "testing", "adapters.py", "paths.py"}  # tools, and what runs only in setting up
_STACK = [path for path in ROOT.glob("pyucp/*/**/*.py") if _SPARED.isdisjoint(path.relative_to(ROOT).parts)]


def cleans_up(node):
    if isinstance(node, ast.With):
        return any(ast.unparse(item).endswith("lock") for item in node.items)
    return isinstance(node, ast.Try) and (
        node.finalbody or any(each.type and ast.unparse(each.type) == "BaseException" for each in node.handlers)
    )


def ends_in_a_test(body):
    match body[-1]:
        case ast.If(body=then, orelse=otherwise):
            return not otherwise or ends_in_a_test(then) or ends_in_a_test(otherwise)
        case ast.Try(body=inner):
            return ends_in_a_test(inner)
    return False


def is_unsafe(node):
    if isinstance(node, ast.While) and ast.unparse(node.test) != "True":
        return True
    return isinstance(node, ast.For | ast.While) and ends_in_a_test(node.body)


def unsafe_loops(source):
    bodies = [node.body for node in ast.walk(ast.parse(source)) if cleans_up(node)]
    loops = [node for body in bodies for statement in body for node in ast.walk(statement) if is_unsafe(node)]
    for first, *_ in bodies:
        if isinstance(first, ast.While) and any(isinstance(node, ast.Continue) for node in ast.walk(first)):
            loops.append(first)
    return sorted({loop.lineno for loop in loops})


def test_no_loop_of_the_stack_can_skip_its_cleanup():
    found = {path: unsafe_loops(path.read_text(encoding="utf-8")) for path in [*_STACK, *ROOT.glob("plugins/*/*/*.py")]}
    unsafe = [f"{path.relative_to(ROOT)}:{line}" for path, lines in found.items() for line in lines]
    assert not unsafe, " ".join(unsafe)


@pytest.mark.parametrize(
    ("loop", "unsafe"),
    [
        ("for x in y:\n   if x:\n    break", True),
        ("while y:\n   f()", True),
        ("while True:\n   f()\n   continue", True),
        ("for x in y:\n   if x:\n    break\n   continue", False),
        ("while True:\n   if y:\n    break\n   f()", False),
    ],
)
def test_the_check_tells_the_forms_apart(loop, unsafe):
    assert bool(unsafe_loops(f"def g():\n try:\n  {loop}\n finally:\n  h()")) == unsafe
