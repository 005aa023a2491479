"""Runs the checks on every device of a transport, each with fresh interfaces and a bound on its time."""

import contextlib
import math
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from typing import Final

from pyucp.base.errors import InvalidParam
from pyucp.config.reading import read_settings
from pyucp.config.settings import Settings
from pyucp.drivers.driver import Driver
from pyucp.drivers.selector_driver import SelectorDriver
from pyucp.testing.conformance import frames, lifecycle, memory, tags
from pyucp.testing.conformance.rig import ConformanceError, NotApplicable, Rig
from pyucp.transports.base import Transport
from pyucp.transports.registry import choose_devices

Check = Callable[[Rig], None]

CHECKS: Final[tuple[Check, ...]] = (
    *lifecycle.FIRST_CHECKS,
    *frames.CHECKS,
    *memory.CHECKS,
    *tags.CHECKS,
    *lifecycle.LAST_CHECKS,
)
_NEED_NO_FRAMES: Final = (lifecycle.description, lifecycle.addresses, lifecycle.connecting, *memory.CHECKS)


def _real_driver() -> Driver:
    return SelectorDriver([], spin_time=0.0)  # with no siblings, so that a check can leave one side idle


def check_transport(
    factory: Callable[[Settings], Transport],
    config: Mapping[str, str] | None = None,
    *,
    timeout: float = 10.0,
    make_driver: Callable[[], Driver] = _real_driver,
) -> dict[str, str]:
    """Hold a transport to its contract, and raise `ConformanceError` at the first breach.

    `factory(settings)` makes it, so a `Transport` subclass will do. `config` is as for `Context`, but files and the
    environment are not read: a device that other hosts can reach is opened only if `config` names it. `timeout`
    bounds each wait. Gives, for each "device: check", either "passed" or why it does not apply.
    """
    if not callable(factory):
        raise TypeError(f"pass a Transport subclass, or a function of the settings that makes one; got {factory!r}")
    if not 0 < timeout < math.inf:
        raise InvalidParam(f"timeout is a finite number of seconds above 0, not {timeout}")
    settings = read_settings(config, isolated=True)
    transport = factory(settings)
    if not isinstance(transport, Transport):
        raise TypeError(f"the factory gave {transport!r}, which is not a pyucp.transports.Transport")
    if not isinstance(getattr(transport, "name", None), str):
        raise ConformanceError(f"{type(transport).__name__}.name must be a str, by which UCX_TLS selects it")
    if transport.on_request and settings.is_default("tls"):  # to check it is to ask for it
        return check_transport(
            factory, {**(config or {}), "TLS": transport.name}, timeout=timeout, make_driver=make_driver
        )
    report = {}
    for _, device in choose_devices(settings, [transport]):
        for check in CHECKS:
            report[f"{device}: {check.__name__}"] = _judge(check, Rig(transport, device, make_driver, timeout))
    return report


def _judge(check: Check, rig: Rig) -> str:
    heading = f"{rig.device} fails the check {check.__name__!r}"
    rule = f"The rule: {check.__doc__}"
    if rig.is_one_sided and check not in _NEED_NO_FRAMES:
        return "not applicable: it carries no frames"
    try:
        _run_watched(check, rig)
    except NotApplicable as reason:
        return f"not applicable: {reason}"
    except ConformanceError as error:
        raise ConformanceError(f"{heading}: {error}\n{rule}") from None
    except Exception as error:
        raise ConformanceError(f"{heading}: it raised {type(error).__name__}: {error}\n{rule}") from error
    return "passed"


def _run_watched(check: Check, rig: Rig) -> None:
    """In a thread of its own, since nothing else can bound a call that blocks. Such a thread is left behind."""
    raised: list[BaseException] = []

    def run() -> None:
        try:
            _run(check, rig)
        except BaseException as error:
            raised.append(error)

    thread = threading.Thread(target=run, name=f"check_transport {check.__name__}", daemon=True)
    thread.start()
    patience = 2 * rig.timeout + 1
    while thread.is_alive():
        if time.monotonic() - rig.last_wait > patience and (frame := sys._current_frames().get(thread.ident or 0)):
            where = "".join(traceback.format_stack(frame, limit=4)).rstrip()
            raise ConformanceError(f"a call has not returned in {patience:g} s, and none may block. It is at\n{where}")
        thread.join(0.1)
    if raised:
        raise raised[0]


def _run(check: Check, rig: Rig) -> None:
    try:
        check(rig)
    except BaseException:
        with contextlib.suppress(Exception):  # it would hide the failure that came first
            rig.close()
        raise
    rig.close()
    rig.raise_faults()
