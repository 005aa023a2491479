"""Closing workers in good order: what was sent is confirmed first, and what is left over is reported."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Final

from pyucp.core.explain import listing
from pyucp.proto.flush import Flush
from pyucp.proto.link import Link
from pyucp.proto.request import check_timeout
from pyucp.proto.wait import AllEnded

if TYPE_CHECKING:
    from pyucp.core.worker import Worker

logger = logging.getLogger("pyucp")

CLOSE_TIMEOUT: Final = 10.0
_GRACE: Final = 0.2  # seconds for a program that is failing, whose peers may never answer


def close_workers(workers: Sequence[Worker], timeout: float | None, *, quiet: bool = False) -> None:
    if timeout is not None:
        check_timeout(timeout)
    workers = [worker for worker in workers if not worker._closed]
    for worker in workers:
        worker._driver.refuse_reentry()
    # What comes once the close has begun is no oversight of this side's.
    unreceived = [dict(worker._tags.unexpected.tags) for worker in workers]
    try:
        unconfirmed = _confirm_sends(workers, timeout) if workers else []
        if not quiet and not unconfirmed:
            for worker, messages in zip(workers, unreceived, strict=True):
                _report_leftovers(worker, [message for message in messages if message in worker._tags.unexpected.tags])
    finally:
        for worker in workers:
            for link in worker._engine.links.values():
                link.on_failure = None
        for worker in workers:
            worker._release()
    if unconfirmed and not quiet:
        raise TimeoutError("\n".join([f"closed after {timeout:g} s, so what was sent may be lost", *unconfirmed]))


def leave_with_block(workers: Sequence[Worker], exception: BaseException | None) -> None:
    """An exception on its way out is neither held up nor hidden behind ours."""
    if exception is None or (isinstance(exception, SystemExit) and not exception.code):
        close_workers(workers, CLOSE_TIMEOUT)
    else:
        close_workers(workers, _GRACE, quiet=True)


def _confirm_sends(workers: Sequence[Worker], timeout: float | None) -> list[str]:
    """Flush until nothing new has been sent: a flush can set off a rendezvous that was waiting for its answer."""
    now = workers[0]._driver.now
    started = now()
    while links := [link for worker in workers for link in worker._engine.links.values() if _owes_peer(link)]:
        flushes = [Flush(link) for link in links]
        for flush in flushes:
            flush.start()
        remaining = None if timeout is None else max(0.0, started + timeout - now())
        if not AllEnded(flushes).run(remaining):
            return listing("unconfirmed", [flush for flush in flushes if not flush.done], _describe_unconfirmed)
    return []


def _owes_peer(link: Link) -> bool:
    return link.confirmed < link.posted or (bool(link.control) and link.am.connected)


def _describe_unconfirmed(flush: Flush) -> str:
    link = flush.link
    count = link.posted - link.confirmed
    return f"{count} sends from {link.engine.name} to {link.peer}: {link.why_blocked()}"


def _report_leftovers(worker: Worker, messages: Sequence[object]) -> None:
    lines = listing("requests canceled", worker.pending_requests(), lambda request: request.explain())
    lines += listing("messages never received", messages)
    if lines:
        logger.warning("%s", "\n".join([f"{worker.name} closed with work left over", *lines]))
