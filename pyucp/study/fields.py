"""What there is to say of one event, as text: JavaScript's numbers would round a tag or an id."""

from typing import Final

from pyucp.study.timeline import Row

_IN_HEX: Final = ("tag", "mask", "link", "uuid", "address", "flags", "key")
_SHOWN_ELSEWHERE: Final = ("event", "time", "worker", "header", "fields", "name")


def row_fields(row: Row) -> dict[str, str]:
    """A frame's decoded header comes first."""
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
    return {name: _text(name, value) for name, value in fields.items() if value is not None and value != ""}


def _text(name: str, value: object) -> str:
    return hex(value) if type(value) is int and is_shown_in_hex(name) else str(value)


def is_shown_in_hex(name: str) -> bool:
    return name in _IN_HEX or (name.endswith("_id") and name != "am_id")
