"""Closing workers in good order: what was sent is confirmed first, and what is left over is reported."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import Final

from pyucp.core.explain import listing
from pyucp.core.worker_base import WorkerBase
from pyucp.proto.flow.window import Credit
from pyucp.proto.flush import Confirmation, Flush
from pyucp.proto.link import Link
from pyucp.proto.request import check_timeout
from pyucp.proto.wait import AllEnded
from pyucp.transports.base import SentData

logger = logging.getLogger("pyucp")

CLOSE_TIMEOUT: Final = 10.0
# Seconds for a program that is failing, whose peers may never answer, and for one whose user wants it to stop.
_FAILURE_TIMEOUT: Final = 2.0
_CTRL_C_TIMEOUT: Final = 0.2


def close_workers(workers: Sequence[WorkerBase], timeout: float | None, *, quiet: bool = False) -> None:
    complaint = _close(workers, timeout, list_losses=not quiet, list_leftovers=not quiet)
    if complaint and not quiet:
        raise TimeoutError(complaint)


def leave_with_block(workers: Sequence[WorkerBase], exception: BaseException | None) -> None:
    """An exception on its way out is not held up for long, and is not hidden behind one of ours."""
    if exception is None or (isinstance(exception, SystemExit) and not exception.code):
        close_workers(workers, CLOSE_TIMEOUT)
    elif complaint := _close(
        workers, _CTRL_C_TIMEOUT if isinstance(exception, KeyboardInterrupt) else _FAILURE_TIMEOUT
    ):
        logger.warning("%s", complaint)


def close_at_exit(workers: Sequence[WorkerBase], uncaught: BaseException | None) -> None:
    """The program has ended, so pending requests are no oversight, and their callbacks do not hear of the close."""
    timeout = _CTRL_C_TIMEOUT if isinstance(uncaught, KeyboardInterrupt) else CLOSE_TIMEOUT
    if complaint := _close(workers, timeout, at_exit=True):
        logger.warning("at exit, %s", complaint)


def _close(
    workers: Sequence[WorkerBase],
    timeout: float | None,
    *,
    list_losses: bool = True,
    list_leftovers: bool = False,
    at_exit: bool = False,
) -> str | None:
    """Gives the complaint, if time ran out."""
    if timeout is not None:
        check_timeout(timeout)
    workers = [worker for worker in workers if not worker._closed]
    for worker in workers:
        worker._driver.refuse_reentry()
    # What comes once the close has begun is no oversight of this side's.
    unreceived = [dict(worker._tags.unexpected.tags) for worker in workers]
    try:
        unconfirmed = _confirm_sends(workers, timeout, _needs_sender if at_exit else _owes_peer) if workers else []
        for worker, messages in zip(workers, unreceived, strict=True):
            if list_losses:
                _report_losses(worker)
            if list_leftovers and not unconfirmed:
                _report_leftovers(worker, [message for message in messages if message in worker._tags.unexpected.tags])
    finally:
        for worker in workers:
            worker._driver.in_callback |= at_exit  # which keeps `settle` from running any
            for link in worker._engine.links.values():
                link.report_failure_to(None)
        for worker in workers:
            worker._release()
    if not unconfirmed:
        return None
    return "\n".join([f"closed after {timeout:g} s, so what was sent may be lost", *unconfirmed])


def _confirm_sends(workers: Sequence[WorkerBase], timeout: float | None, wanted: Callable[[Link], bool]) -> list[str]:
    """Flush until nothing new has been sent: a flush can set off a rendezvous that was waiting for its answer."""
    now = workers[0]._driver.now
    started = now()
    while links := [link for worker in workers for link in worker._engine.links.values() if wanted(link)]:
        flushes = [Confirmation(link) for link in links]
        for flush in flushes:
            flush.start()
        grants = _count_grants(links)
        while not AllEnded(flushes).run(None if timeout is None else max(0.0, started + timeout - now())):
            # A peer that holds our sends back while its program takes them is not stuck, so its time starts anew.
            grants, before = _count_grants(links), grants
            if not timeout or grants == before:
                return listing("unconfirmed", [flush for flush in flushes if not flush.done], _describe_unconfirmed)
            started = now()
    return []


def _count_grants(links: Sequence[Link]) -> int:
    return sum(link.part(Credit).grants for link in links)


def _owes_peer(link: Link) -> bool:
    return bool(link.sends.unconfirmed) or (bool(link.control) and link.am.connected)


def _needs_sender(link: Link) -> bool:
    """A process need not stay for what is in shared memory. Its peer may well be waiting for it to end."""
    unfinished = link.operations or link.control
    return _owes_peer(link) and bool(unfinished or undelivered_in(link))


def undelivered_in(link: Link) -> set[SentData]:
    """Return the places, short of the receiver's memory, in which a link's completed sends may still be."""
    return {lane.config.device.sent_data for lane in link.lanes} - {SentData.WITH_RECEIVER}


def _describe_unconfirmed(flush: Flush) -> str:
    link = flush.link
    count = link.sends.unconfirmed
    return f"{count} sends from {link.engine.name} to {link.peer}: {link.why_blocked()}"


def _report_losses(worker: WorkerBase) -> None:
    """Log what a flush would raise for links that have failed. Nothing can be done about it, so this is no error."""
    engine = worker._engine
    if (loss := engine.losses.take()) is not None:
        logger.warning("%s closed, and %s", worker.name, loss)
    elif engine.losses.lost_write is not None and not engine.losses.lost_write._known:
        logger.warning("%s closed with a put or atomic that may be lost: %s", worker.name, engine.losses.lost_write)


def _report_leftovers(worker: WorkerBase, messages: Sequence[object]) -> None:
    lines = listing("requests canceled", worker.pending_requests(), lambda request: request.explain())
    lines += listing("messages never received", messages)
    if lines:
        logger.warning("%s", "\n".join([f"{worker.name} closed with work left over", *lines]))
