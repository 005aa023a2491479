"""Formats the fields of one event for the viewer and for Perfetto.

Every value becomes text, because JavaScript's numbers would round a 64-bit tag or id.
"""

from typing import Final

from pyucp.study.timeline import Row

_IN_HEX: Final = ("tag", "mask", "link", "uuid", "address", "flags", "key", "code")
# These fields are left out, because the row itself or the decoded header shows them.
_SHOWN_ELSEWHERE: Final = ("event", "time", "worker", "header", "fields", "name")


def row_fields(row: Row) -> dict[str, str]:
    """Return the names and values to show for a row. For a frame, the fields of its decoded header come first."""
    fields = dict(row.arrow.fields) if row.arrow else {}
    if isinstance(further := row.record.get("fields"), dict):
        fields |= further
    for name, value in row.record.items():
        if name not in _SHOWN_ELSEWHERE:
            fields[
                f"frame {'id' if name == 'am_id' else name}" if row.arrow and name in ("am_id", "length") else name
            ] = value
    if row.arrow is not None and not row.arrow.fields:
        fields["header"] = row.record.get("header")
    return {name: field_text(name, value) for name, value in fields.items() if value is not None and value != ""}


def field_text(name: str, value: object) -> str:
    """Return one field's value as it is shown."""
    return hex(value) if type(value) is int and is_shown_in_hex(name) else str(value)


def is_shown_in_hex(name: str) -> bool:
    """Say whether a field is a tag, an address or an id, which are easier to compare in hex."""
    return name in _IN_HEX or (name.endswith("_id") and name != "am_id")
