"""Writes decoded messages as text, as JSON Lines, or as a trace for the viewer."""

import functools
import json
from collections import deque
from collections.abc import Iterator
from typing import Any, Final

import attrs

from pyucp.proto.am_id import AmId
from pyucp.study.capture.decoder import Decoder, Summary
from pyucp.study.capture.messages import Message
from pyucp.study.fields import field_text, is_shown_in_hex
from pyucp.tracing.trace_file import as_line, first_line, last_line

FORMAT: Final = "pyucp-decode"
VERSION: Final = 1

# A trace is written this many messages behind the decoder. A server's worker is named only in its reply, and the
# earlier request must be drawn to that same worker.
_LOOK_AHEAD: Final = 1000
_encode: Final = json.JSONEncoder(separators=(",", ":")).encode


def text_lines(decoder: Decoder) -> Iterator[str]:
    """Yield a line for each message: its time, connection, ends, name and fields."""
    time, source, start = None, None, ""
    for message in decoder:
        fields = message.fields
        # The messages of one packet share the start of their lines, which is formatted once.
        if message.time is not time or message.source is not source:
            time, source = message.time, message.source
            start = (
                f"{time - (decoder.start or 0):11.6f} #{message.connection:<2} {source.name} > {message.target.name}"
            )
        if "worker_address" in fields or "rkey" in fields:
            fields = _flat(message)
        if message.am_id == AmId.PLUG_IN:  # A plug-in's "key" or "address" need not be an integer.
            shown = "".join(f" {name}={field_text(name, value)}" for name, value in message.fields.items())
            yield f"{start}  {message.name}{shown}\n"
        else:
            yield _template(*fields) % (start, message.name, *fields.values())


@functools.cache
def _template(*names: str) -> str:
    """Return the format of a line with these fields. It is cached, since a capture has few kinds of message."""
    return "%s  %s" + "".join(f" {name}={'%#x' if is_shown_in_hex(name) else '%s'}" for name in names) + "\n"


def _flat(message: Message) -> dict[str, Any]:
    """Return a message's fields with a worker address or remote key cut down to what fits on a line."""
    flat = dict(message.fields)
    if message.am_id == AmId.PLUG_IN:
        return flat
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
    """Yield the lines of a trace file. A capture sees each message once, so it is sent and received at one time."""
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
    """Yield the send and the arrival of a message as trace events. The key challenge has none."""
    source, target, fields = message.source.worker, message.target.worker, _flat(message)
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
