"""The header layouts of every family, by frame id, for the tools that read recorded frames.

The layouts are collected from the families' own `wire` modules, so the tools cannot disagree with the stack.
"""

import enum
from typing import Any, Final

from pyucp.am import wire as am
from pyucp.base.header import Header
from pyucp.base.status import Status
from pyucp.proto import plug_in_header as plug_in
from pyucp.proto.am_id import AmId
from pyucp.proto.flow import wire as flow
from pyucp.rma import wire as rma
from pyucp.rndv import wire as rndv
from pyucp.stream import wire as stream
from pyucp.tag import wire as tag
from pyucp.wireup import wire as wireup

# These active message frames also have fields at their end, behind the user's data.
FOOTERS: Final = {footer.am_id: footer for footer in (am.SINGLE_REPLY_FOOTER, am.FIRST_FOOTER, am.MIDDLE_FOOTER)}

HEADERS: Final[dict[int, Header]] = {
    header.am_id: header
    for header in sorted(
        (
            definition
            for family in (am, flow, plug_in, rma, rndv, stream, tag, wireup)
            for definition in vars(family).values()
            if isinstance(definition, Header) and definition not in FOOTERS.values()
        ),
        # Of several layouts with one id, the longest sorts last and so is the one kept.
        key=lambda header: (header.am_id, header.size),
    )
}

# An ATS or ATP that is too short for its full layout is read with these.
_SHORT_FORMS: Final = {header.am_id: header for header in (rndv.SHORT_ATS, rndv.SHORT_ATP)}

# These fields are shown by name. The key is a frame id, or None for every frame, and the field.
_ENUMS: Final[dict[tuple[int | None, str], type[enum.IntEnum]]] = {
    (None, "status"): Status,
    (AmId.WIREUP, "kind"): wireup.Kind,
    (AmId.WIREUP, "error_mode"): wireup.ErrorMode,
    (AmId.RNDV_RTS, "opcode"): rndv.Opcode,
    (None, "family"): flow.Family,
    (AmId.ATOMIC_REQ, "opcode"): rma.AtomicOp,
}
_ENUM_FIELDS: Final = {
    am_id: [(name, names) for (only, name), names in _ENUMS.items() if only in (None, am_id) and name in header.fields]
    for am_id, header in HEADERS.items()
}
_NAMES: Final = {am_id.value: am_id.name for am_id in AmId} | {am_id: each.name for am_id, each in HEADERS.items()}


def frame_name(am_id: int) -> str:
    return _NAMES.get(am_id) or f"frame {am_id}"


def header_for(am_id: int, available: int) -> Header | None:
    """Return the layout that starts a frame, or None if the id is unknown or `available` bytes cannot hold it."""
    header = HEADERS.get(am_id)
    if header is not None and available < header.size:
        header = _SHORT_FORMS.get(am_id)
    return header if header is not None and available >= header.size else None


def decode_header(am_id: int, frame: bytes | memoryview) -> dict[str, Any]:
    """Return the fields at the start of a frame, with enums by name. The result is empty if they cannot be read.

    The first word of an RTS is shown as what it holds: a tag, or an active message's header.
    """
    header = header_for(am_id, len(frame))
    if header is None:
        return {}
    fields = header.decode(frame)
    if header is rndv.RTS:
        word = fields.pop("word")
        is_am = fields["opcode"] == rndv.Opcode.AM
        fields = (am.SINGLE.decode(word.to_bytes(8, "little")) if is_am else {"tag": word}) | fields
    for name, names in _ENUM_FIELDS[am_id]:
        try:
            fields[name] = names(fields[name]).name
        except ValueError:
            # A value that has no name is shown as a number.
            pass
    return fields
