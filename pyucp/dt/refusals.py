"""Checks that refuse a buffer whose bytes alone do not carry its meaning.

Only bytes reach the peer. A mask, a unit or the target of a pointer would be lost without any sign, so each such buffer
gets an error that names the cause and says what to pass instead. The checks test attributes, and so need not import the
libraries that define such arrays.
"""

import functools
import re
from typing import Any, Final

from pyucp.base.errors import InvalidParam

# This matches a field's name in a PEP 3118 format. Names are removed first, since their letters look like type codes.
_FIELD_NAME: Final = re.compile(r":[^:]*:")
# These are the format codes of pointers. Z is one too, unless a float's code follows and makes it a complex number.
_POINTER_CODE: Final = re.compile(r"[&z]|X\{|Z(?![efdg])")


def check_values_stand_alone(array: Any) -> None:
    """Refuse an array whose values need a mask or a unit to be understood, since only its bytes would travel."""
    check_unmasked(array)
    kind = type(array).__name__
    # A recarray has its fields as attributes, so a field called "unit" must not be taken for a unit.
    fields = getattr(getattr(array, "dtype", None), "names", None) or ()
    for name in ("unit", "units"):
        if name not in fields and (unit := getattr(array, name, None)) is not None:
            raise InvalidParam(
                f"this {kind} has a unit ({unit}), which would not travel with it;"
                " pass its plain values, in a unit that both sides agree on"
            )
    # PyTorch can negate a tensor by setting a flag, and leave its memory as it was.
    if callable(is_negated := getattr(type(array), "is_neg", None)) and is_negated(array):
        raise InvalidParam(f"the memory of this {kind} holds its values with the other sign; pass its resolve_neg()")


def check_unmasked(array: object) -> None:
    """Refuse a masked array, even if its mask hides nothing, so that the refusal does not depend on the data."""
    if (mask := getattr(type(array), "mask", None)) is not None and not callable(mask):
        raise InvalidParam(
            f"a masked array ({type(array).__name__}) would lose its mask; pass its data and its mask as two arrays"
        )


def check_no_pointers(view: memoryview) -> None:
    """Refuse a buffer that holds pointers. A `void *` is let through, since Python takes it for a plain number.

    The exporter is asked as well as the format. A cast view has lost its format, and ctypes leaves unions,
    packed structures and inherited fields out of it.
    """
    exporter = view.obj
    codes = _FIELD_NAME.sub("", view.format)
    inside = _ctypes_codes(type(exporter))
    if "O" in codes or "O" in inside or getattr(getattr(exporter, "dtype", None), "hasobject", False):
        raise objects_refused()
    if _POINTER_CODE.search(codes) or _POINTER_CODE.search(inside):
        raise InvalidParam(
            f"this {type(exporter).__name__} holds pointers, which mean nothing to a peer; pass what they point to"
        )


def objects_refused() -> InvalidParam:
    """Return the error for an array of Python objects."""
    return InvalidParam(
        "an array of Python objects, or of strings of any length (StringDType), holds pointers,"
        " which mean nothing to a peer; serialize it"
    )


@functools.lru_cache(maxsize=256)
def _ctypes_codes(kind: Any) -> str:
    """Return the format codes of all that a ctypes type holds, at any depth. Any other type has none."""
    if not any(base.__module__ == "_ctypes" for base in kind.__mro__):
        return ""
    # The import is here because some builds of Python lack ctypes. In those, no type gets this far.
    import ctypes

    if issubclass(kind, ctypes.Array):
        return _ctypes_codes(kind._type_)
    if issubclass(kind, ctypes.Structure | ctypes.Union):
        fields = (field for base in kind.__mro__ for field in vars(base).get("_fields_", ()))
        return " ".join({_ctypes_codes(field[1]) for field in fields})
    if issubclass(kind, ctypes._Pointer | ctypes._CFuncPtr):  # type: ignore[attr-defined]
        return "&"
    return str(kind._type_) if issubclass(kind, ctypes._SimpleCData) else ""
