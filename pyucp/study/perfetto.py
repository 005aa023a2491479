"""A timeline in Chrome's JSON trace format, which ui.perfetto.dev opens. Each worker is a process there."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, Final

from pyucp.study.fields import row_fields
from pyucp.study.timeline import Lifeline, Row, Timeline

_TICK: Final = 0.002  # microseconds. Simulated events share their times, and slices of one thread must not overlap


def as_perfetto(timeline: Timeline, rows: Sequence[Row]) -> dict[str, Any]:
    return {"traceEvents": list(_events(timeline, rows)), "displayTimeUnit": "ns"}


def _events(timeline: Timeline, rows: Sequence[Row]) -> Iterator[dict[str, Any]]:
    active = {row.worker for row in timeline.rows}  # a direct access has an end even on a peer that left no trace
    pids = {lifeline: pid for pid, lifeline in enumerate(timeline.lifelines, 1) if lifeline in active}
    for lifeline, pid in pids.items():
        yield {"ph": "M", "name": "process_name", "pid": pid, "tid": pid, "args": {"name": lifeline.name}}
        yield {"ph": "M", "name": "thread_name", "pid": pid, "tid": pid, "args": {"name": "events"}}
    shown = set(rows)
    depths: Counter[tuple[Lifeline, str]] = Counter()
    now = -_TICK
    for row in timeline.rows:
        now = round(max(now + _TICK, row.time * 1e6), 3)
        place = {"ts": now, "pid": pids[row.worker], "tid": pids[row.worker]}
        for queue, change in _queue_changes(row):
            depths[row.worker, queue] += change
            yield {"ph": "C", "name": queue, **place, "args": {"depth": depths[row.worker, queue]}}
        if row not in shown:
            continue
        yield {"ph": "X", "name": row.label, "cat": row.kind.value, "dur": _TICK / 2, **place, "args": row_fields(row)}
        arrow, request = row.arrow, row.request
        if arrow is not None and arrow.sent in shown and arrow.received in shown:
            assert arrow.sent is not None
            end = {"ph": "s"} if row is arrow.sent else {"ph": "f", "bp": "e"}
            yield {**end, "name": arrow.name, "cat": "frame", "id": arrow.sent.index, **place}
        if request is not None and request.posted in shown and row in (request.posted, request.ended):
            span = {"name": request.label, "cat": "request", "id2": {"local": hex(request.posted.index)}, **place}
            if row is request.posted:
                yield {"ph": "b", **span, "args": {"request": request.name, "protocol": request.protocol}}
            else:
                yield {"ph": "e", **span, "args": {"status": request.status}}


def _queue_changes(row: Row) -> Iterator[tuple[str, int]]:
    request, message = row.request, row.message
    if request is not None and request.mask is not None:
        if row is request.posted:
            yield "posted receives", 1
        elif row is (request.matched or request.ended):
            yield "posted receives", -1
    if message is not None and row in (message.queued, message.dequeued):
        yield "unexpected messages", 1 if row is message.queued else -1
