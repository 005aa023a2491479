"""Renders a timeline as one HTML page that needs no network. The script that draws it is in `viewer/`."""

import base64
import gzip
import hashlib
import html
import json
import re
from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import Any

from pyucp.study.fields import row_fields
from pyucp.study.timeline import Row, Timeline


def as_page(timeline: Timeline, notes: Sequence[str], title: str) -> str:
    """Return the page, with the style, the script and the timeline inside it.

    A trace holds text that peers chose. It is embedded as base64, so none of it can be taken for markup, and the page's
    security policy allows only the script with this digest.
    """
    packed = gzip.compress(json.dumps(_data(timeline, notes), separators=(",", ":")).encode(), 3, mtime=0)
    script = "".join(_asset(name) for name in ("model.js", "diagram.js", "panel.js", "main.js"))
    parts = {
        "TITLE": html.escape(title),
        "STYLE": _asset("page.css"),
        "DATA": base64.b64encode(packed).decode(),
        "SCRIPT": script,
        "DIGEST": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    }
    return re.sub(r"@([A-Z]+)@", lambda found: parts[found[1]], _asset("page.html"))


def as_frame(page: str, height: int) -> str:
    """Wrap the page in a sandboxed iframe, so that it and a notebook cannot affect each other's styles and scripts."""
    style = f"width:100%;height:{height}px;border:1px solid #8884;border-radius:6px"
    return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(page)}"></iframe>'


def _asset(name: str) -> str:
    return (files(__package__) / "viewer" / name).read_text(encoding="utf-8")


def _data(timeline: Timeline, notes: Sequence[str]) -> dict[str, Any]:
    """Return the timeline as the tables that `viewer/model.js` reads.

    One object refers to another by its index in that object's table, and -1 stands for None.
    """
    place: dict[object, int] = {None: -1}
    for things in (timeline.lifelines, timeline.rows, timeline.arrows, timeline.requests, timeline.messages):
        place.update((thing, index) for index, thing in enumerate(things))

    def table(things: Sequence[object], plain: str, linked: str) -> dict[str, list[object]]:
        """Return the named attributes by column, which compresses well. Those in `linked` become indexes."""
        columns = {name: [getattr(thing, name) for thing in things] for name in plain.split()}
        for name in columns.keys() & {"tag", "mask"}:
            columns[name] = [None if value is None else hex(value) for value in columns[name]]
        return columns | {name: [place[getattr(thing, name)] for thing in things] for name in linked.split()}

    rows = table(timeline.rows, "time kind label detail", "worker peer request arrow message")
    return {
        "notes": list(notes),
        "lifelines": table(timeline.lifelines, "name traced", ""),
        "rows": rows | {"fields": [_fields(row) for row in timeline.rows]},
        "arrows": table(timeline.arrows, "name family lost", "source target sent received"),
        "requests": table(
            timeline.requests,
            "name label tag mask protocol site internal status stuck",
            "worker message posted matched ended",
        ),
        "messages": table(timeline.messages, "tag length", "source target queued dequeued"),
    }


def _fields(row: Row) -> Mapping[str, str]:
    return {"event": row.record["event"], **row_fields(row)}
