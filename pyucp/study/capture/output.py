"""Decoded messages as text, as JSON Lines, or as a trace for the viewer."""

import functools
import json
from collections import deque
from collections.abc import Iterator
from typing import Any, Final

import attrs

from pyucp.study.capture.decoder import Decoder, Summary
from pyucp.study.capture.messages import Message
from pyucp.study.fields import is_shown_in_hex
from pyucp.tracing.trace_file import as_line, first_line, last_line

FORMAT: Final = "pyucp-decode"
VERSION: Final = 1

_LOOK_AHEAD: Final = 1000  # messages; a server's worker is named in its reply, after the request has been drawn to it
_encode: Final = json.JSONEncoder(separators=(",", ":")).encode


def text_lines(decoder: Decoder) -> Iterator[str]:
    time, source, start = None, None, ""
    for message in decoder:
        fields = message.fields
        if message.time is not time or message.source is not source:  # else it is in the same packet as the last
            time, source = message.time, message.source
            start = (
                f"{time - (decoder.start or 0):11.6f} #{message.connection:<2} {source.name} > {message.target.name}"
            )
        if "worker_address" in fields or "rkey" in fields:
            fields = _flat(fields)
        yield _template(*fields) % (start, message.name, *fields.values())


@functools.cache
def _template(*names: str) -> str:
    return "%s  %s" + "".join(f" {name}={'%#x' if is_shown_in_hex(name) else '%s'}" for name in names) + "\n"


def _flat(fields: dict[str, Any]) -> dict[str, Any]:
    """With the little of an address or a key that fits on a line."""
    flat = dict(fields)
    if address := flat.pop("worker_address", None):
        flat |= {name: address[name] for name in ("uuid", "client_id", "release") if name in address}
        interfaces = (f"{each['transport']}:{each.get('port', '')}".rstrip(":") for each in address["interfaces"])
        flat["interfaces"] = ",".join(interfaces) or "none"
    if key := flat.get("rkey"):
        flat["rkey"] = ",".join([str(key["memory_type"]), *(f"md{each['md_index']}" for each in key["domains"])])
    return flat


def summary_lines(summary: Summary) -> Iterator[str]:
    yield (
        f"# {summary.packets} packets; {summary.connections} connections of UCX, {summary.other_connections} other;"
        f" {summary.bytes} bytes of UCX, {summary.unknown_bytes} unknown, {summary.missing_bytes} more not captured\n"
    )
    yield from (f"# {count:>9} {name}\n" for name, count in summary.messages.most_common())


def json_lines(decoder: Decoder) -> Iterator[str]:
    for message in decoder:
        record = {
            "time": message.time,
            "connection": message.connection,
            "source": message.source.name,
            "target": message.target.name,
            "message": message.name,
            "id": message.am_id,
            "length": message.length,
            "fields": message.fields,
        }
        yield _encode(record) + "\n"


def json_summary(summary: Summary) -> str:
    return _encode({"format": FORMAT, "version": VERSION, "summary": attrs.asdict(summary, recurse=False)}) + "\n"


def trace_lines(decoder: Decoder) -> Iterator[bytes]:
    """A capture sees each message once, so it leaves and arrives at the same time."""
    yield first_line("capture")
    time = 0.0
    for message in _delayed(decoder):
        time = max(time, message.time - (decoder.start or 0))
        yield from map(as_line, _events(message, time))
    yield last_line()


def _delayed(decoder: Decoder) -> Iterator[Message]:
    waiting: deque[Message] = deque()
    for message in decoder:
        waiting.append(message)
        if len(waiting) > _LOOK_AHEAD:
            yield waiting.popleft()
    yield from waiting


def _events(message: Message, time: float) -> Iterator[dict[str, Any]]:
    source, target, fields = message.source.worker, message.target.worker, _flat(message.fields)
    if message.am_id is not None:
        frame = {
            "channel": f"#{message.connection} {source} > {target}",
            "am_id": message.am_id,
            "name": message.name,
            "header": message.header.hex(),
            "length": message.length,
            "fields": fields,
        }
        yield {"event": "FrameSent", "time": time, "worker": source} | frame
        yield {"event": "FrameReceived", "time": time, "worker": target} | frame
    elif message.name.startswith("CM "):
        step = {"link": 0, "step": message.name.removeprefix("CM "), "fields": fields}
        yield {"event": "Handshake", "time": time, "worker": source, "peer": target, "sent": True} | step
        yield {"event": "Handshake", "time": time, "worker": target, "peer": source, "sent": False} | step
