"""Lets a package export names without importing them until they are used.

Python runs a package's `__init__.py` before any module in it. So without this, `pyucp run` would have to load the
whole stack before it could start the ranks.
"""

import importlib
from collections.abc import Callable, Collection, Mapping
from typing import Any


def on_first_use(
    package: dict[str, Any], modules: Mapping[str, str], subpackages: Collection[str] = ()
) -> tuple[Callable[[str], object], Callable[[], list[str]]]:
    """Make the `__getattr__` and `__dir__` of the package whose globals are `package`.

    `modules` maps each module, relative to the package, to the names that it supplies, with spaces between them.
    """
    homes = {name: module for module, names in modules.items() for name in names.split()}

    def find(name: str) -> object:
        if name in subpackages:
            return importlib.import_module(f"{package['__name__']}.{name}")
        if name not in homes:
            raise AttributeError(f"module {package['__name__']!r} has no attribute {name!r}")
        package[name] = getattr(importlib.import_module(f"{package['__name__']}.{homes[name]}"), name)
        return package[name]

    return find, lambda: sorted({*package, *homes})
