"""Sums up a timeline as counts, bytes and times by protocol and peer, which is the job of `ucx_read_profile`."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import median
from typing import Any

from pyucp.study.timeline import Arrow, Request, Timeline

Table = list[dict[str, Any]]


def profile(timeline: Timeline) -> dict[str, Table]:
    """Return two tables: requests by worker, peer, operation and protocol, and frames by sender, receiver and name."""
    requests: defaultdict[tuple[str, ...], list[Request]] = defaultdict(list)
    for request in timeline.requests:
        protocol = request.protocol or (request.message.protocol if request.message else "")
        requests[request.worker.name, request.peer.name if request.peer else "", request.operation, protocol].append(
            request
        )
    frames: defaultdict[tuple[str, ...], list[Arrow]] = defaultdict(list)
    for arrow in timeline.arrows:
        if arrow.is_frame:
            frames[arrow.source.name, arrow.target.name, arrow.name].append(arrow)
    order = {lifeline.name: place for place, lifeline in enumerate(timeline.lifelines)}

    def by_lifeline(key: tuple[str, ...]) -> tuple[object, ...]:
        return order[key[0]], order.get(key[1], -1), key

    return {
        "requests": [_request_line(key, requests[key]) for key in sorted(requests, key=by_lifeline)],
        "frames": [_frame_line(key, frames[key]) for key in sorted(frames, key=by_lifeline)],
    }


def _request_line(key: tuple[str, ...], requests: Sequence[Request]) -> dict[str, Any]:
    """Sum up one group of requests. The bytes and times count only those that succeeded."""
    good = [request for request in requests if request.status == "OK"]
    unfinished = sum(request.status != "OK" and bool(request.stuck or request.ended is None) for request in requests)
    return {
        **dict(zip(("worker", "peer", "operation", "protocol"), key, strict=True)),
        "count": len(requests),
        "failed": len(requests) - len(good) - unfinished,
        "unfinished": unfinished,
        "bytes": sum(request.length for request in good),
        **_times([request.ended.time - request.posted.time for request in good if request.ended]),
    }


def _frame_line(key: tuple[str, ...], arrows: Sequence[Arrow]) -> dict[str, Any]:
    """Sum up one group of frames. The times count only those whose send and arrival were both traced."""
    return {
        **dict(zip(("worker", "peer", "frame"), key, strict=True)),
        "count": len(arrows),
        "lost": sum(arrow.lost for arrow in arrows),
        "bytes": sum(arrow.length for arrow in arrows),
        **_times([arrow.received.time - arrow.sent.time for arrow in arrows if arrow.sent and arrow.received]),
    }


def _times(spans: Sequence[float]) -> dict[str, float | None]:
    figures = (sum(spans), median(spans), max(spans)) if spans else (None, None, None)
    return dict(zip(("total_time", "median_time", "max_time"), figures, strict=True))
