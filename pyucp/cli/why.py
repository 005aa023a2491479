"""The options of `pyucp info -e` that explain a choice: `--size`, `--plot` and `--device`."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Final

import click

import pyucp
from pyucp.config import syntax
from pyucp.config.reading import read_settings
from pyucp.proto.protocol import Operation
from pyucp.study import why_lanes, why_protocol
from pyucp.study.plots import cost_figure
from pyucp.study.selection import ATOMICS, selection_for
from pyucp.transports.simulated.devices import SEGMENT_SIZES, SimulatedDevice

# `--device` takes these fields of `SimulatedDevice`, each in the syntax that UCX's settings use.
_FIGURES: Final[dict[str, syntax.Syntax[Any]]] = {
    "name": syntax.Syntax("a name", str),
    "latency": syntax.TIME,
    "overhead": syntax.TIME,
    "bandwidth": syntax.BANDWIDTH,
    "segment_size": syntax.SIZE,
    "priority": syntax.COUNT,
    "tag_list_size": syntax.COUNT,
    **dict.fromkeys(("zero_copy", "put", "get"), syntax.BOOLEAN),
}
# These settings concern the real devices and network, so a simulation does not inherit them.
_OF_THE_REAL_MACHINE: Final = ("UCX_TLS", "UCX_NET_DEVICES", "UCX_SHM_DEVICES", "UCX_SELF_DEVICES", "PYUCP_KEY")


def parse_size(context: click.Context, option: click.Parameter, text: str | None) -> int | None:
    return None if text is None else int(_parsed(syntax.SIZE, text))


def parse_devices(context: click.Context, option: click.Parameter, texts: Sequence[str]) -> list[SimulatedDevice]:
    """Turn each `--device`, a list of name=value pairs, into a simulated device."""
    devices = []
    for number, text in enumerate(texts):
        figures: dict[str, Any] = {"name": f"sim{number}", "segment_size": SEGMENT_SIZES[0]}
        for name, _, value in (item.strip().partition("=") for item in text.split(",")):
            if name not in _FIGURES:
                raise click.BadParameter(f"{name!r} is not one of {', '.join(_FIGURES)}")
            figures[name] = _parsed(_FIGURES[name], value)
        try:
            devices.append(SimulatedDevice(**figures))
        except pyucp.InvalidParam as error:
            raise click.BadParameter(str(error)) from None
    return devices


def _parsed(kind: syntax.Syntax[Any], text: str) -> Any:
    try:
        return kind.parse(text)
    except ValueError:
        raise click.BadParameter(f"{text!r} is not {kind.forms}") from None


@contextlib.contextmanager
def workers_on(devices: Sequence[SimulatedDevice]) -> Iterator[Callable[..., pyucp.Worker]]:
    """Yield a function that makes workers: real ones, or if `devices` are given, simulated ones that have those.

    Simulated workers take the user's settings too, so the effect of a threshold can be seen on any device.
    """
    if not devices:
        with pyucp.Context() as context:
            yield context.create_worker
        return
    from pyucp.testing import Simulation

    given = (entry for entry in read_settings().entries() if entry.text != entry.default)
    config = {entry.variable: entry.text for entry in given if entry.variable not in _OF_THE_REAL_MACHINE}
    yield Simulation(config=config, schedule={}, devices=devices).create_worker


def reasons(
    endpoint: pyucp.Endpoint, operations: Sequence[Operation], size: int
) -> tuple[dict[str, object], list[str]]:
    """Return the reasons for the lanes and for each operation's protocol, as data for JSON and as lines of text."""
    lanes, atomic = why_lanes(endpoint), 4 if size <= 4 else 8
    protocols = [why_protocol(endpoint, atomic if each in ATOMICS else size, each.value) for each in operations]
    facts = {"lanes": lanes.as_dict(), "protocols": [each.as_dict() for each in protocols]}
    return {"why": facts}, [line for each in (lanes, *protocols) for line in ("", *str(each).splitlines())]


def plot(endpoint: pyucp.Endpoint, operations: Sequence[Operation], size: int | None, path: str) -> None:
    """Draw the costs of each operation's protocols, and save the figure at `path`."""
    if not operations:
        raise click.UsageError("--plot needs an operation: give -u one of t, m, s, r and a")
    figure = cost_figure([selection_for(endpoint, each.value) for each in operations], size)
    try:
        figure.savefig(path, dpi=110)
    except OSError as error:
        raise click.ClickException(f"cannot write the plot: {error}") from None
