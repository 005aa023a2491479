"""`pyucp info`: the release, the devices, the settings and the protocols, laid out as `ucx_info` does."""

import enum
import json
import platform
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path

import attrs
import click

import pyucp
from pyucp.base.version import __version__
from pyucp.cli import why
from pyucp.cli.endpoint_info import FEATURES, PLACEMENTS, describe_endpoint
from pyucp.config.reading import read_settings
from pyucp.config.settings import Entry
from pyucp.core.tables import size_text
from pyucp.transports.base import Device
from pyucp.transports.registry import Finding, survey
from pyucp.transports.simulated.devices import SimulatedDevice

NAME_WIDTH = 16
SOURCE_COLUMN = 36
# UCX's tools count a megabyte as 2**20 bytes.
MEGABYTE = 2**20


@click.command(no_args_is_help=True)
@click.option("-v", "--version", is_flag=True, help="Show the release, and the Python that runs it.")
@click.option("-d", "--devices", is_flag=True, help="Show each transport's devices, whatever UCX_TLS selects.")
@click.option("-c", "--config", is_flag=True, help="Show each setting's value, and where it came from.")
@click.option("-f", "--full", is_flag=True, help="As -c, with each setting's meaning, syntax and default.")
@click.option(
    "-e", "--endpoint", is_flag=True, help="Make an endpoint; show its lanes, and its protocol for each size."
)
@click.option(
    "-u",
    "--features",
    metavar="LETTERS",
    help="With -e, what to show: t tags (the default), m active messages, s streams, r put and get, a atomics. "
    "Add e for error mode peer.",
)
@click.option(
    "-P",
    "--placement",
    type=click.Choice(PLACEMENTS),
    help="With -e, where the peer is: the same worker (the default), this machine, or reached by network alone.",
)
@click.option(
    "-s",
    "--size",
    callback=why.parse_size,
    metavar="BYTES",
    help="With -e, say why that size gets its protocol and lanes.",
)
@click.option("--plot", metavar="FILE", help="With -e, draw each protocol's cost against size (.png, .svg or .pdf).")
@click.option(
    "--device",
    "described",
    multiple=True,
    callback=why.parse_devices,
    metavar="FIGURES",
    help="With -e, use a described device in place of the real ones: latency=1us,bandwidth=25GBps,get=y. May repeat.",
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, with a key for each part.")
def info(
    version: bool,
    devices: bool,
    config: bool,
    full: bool,
    endpoint: bool,
    features: str | None,
    placement: str | None,
    size: int | None,
    plot: str | None,
    described: Sequence[SimulatedDevice],
    as_json: bool,
) -> None:
    """Show the release, the devices, the settings and the protocols."""
    config = config or full
    if not endpoint and (features is not None or placement is not None):
        raise click.UsageError("-u and -P go with -e")
    if not endpoint and (size is not None or plot is not None or described):
        raise click.UsageError("--size, --plot and --device go with -e")
    if plot is not None:
        from pyucp.cli.perftest.plot import check_plot

        check_plot(plot)
    if not (version or devices or config or endpoint):
        raise click.UsageError("choose at least one of -v, -d, -c and -e")
    if unknown := set(features or "") - set(FEATURES):
        raise click.UsageError(f"-u takes letters of {''.join(FEATURES)}, not {''.join(sorted(unknown))!r}")
    document: dict[str, object] = {}
    lines: list[str] = []
    if version:
        document["version"] = facts = _version_facts()
        lines += [f"# Version {facts['pyucp']}", f"# Python {facts['python']} on {facts['system']}"]
        lines += [f"# Installed in {facts['path']}"]
    # The settings are read only here, so that -v alone works even if they are invalid.
    if devices or config:
        settings = read_settings()
        if devices:
            findings = survey(settings)
            document["transports"] = [_transport_facts(finding) for finding in findings]
            lines += _transport_lines(findings)
        if config:
            document["settings"] = [_setting_facts(entry) for entry in settings.entries()]
            lines += _setting_lines(settings.entries(), full=full)
    if endpoint:
        placement = placement or ("inter" if described else "self")
        document["endpoint"], endpoint_lines = describe_endpoint(features or "t", placement, size, plot, described)
        lines += endpoint_lines
    click.echo(json.dumps(document, indent=2) if as_json else "\n".join(lines))


def _version_facts() -> dict[str, str]:
    return {
        "pyucp": __version__,
        "python": f"{platform.python_version()} ({platform.python_implementation()})",
        "system": f"{platform.system()} {platform.machine()}",
        "path": str(Path(pyucp.__file__).parent),
    }


def _transport_facts(finding: Finding) -> dict[str, object]:
    """Return what was found of a transport as data for JSON, which cannot hold the function `libucp_figures`."""
    only_data = attrs.filters.exclude(attrs.fields(Device).libucp_figures)
    devices = [attrs.asdict(device, filter=only_data, value_serializer=_plain) for device in finding.devices]
    return {"name": finding.name, "absent": finding.absent, "remark": finding.remark, "devices": devices}


def _plain(instance: object, field: object, value: object) -> object:
    """Turn an enum or a set of flags into a value that JSON can hold. The signature is that of an attrs serializer."""
    if isinstance(value, enum.Flag):
        return _flag_names(value)
    return value.value if isinstance(value, enum.Enum) else value


def _transport_lines(findings: Sequence[Finding]) -> Iterator[str]:
    for finding in findings:
        if not finding.devices:
            yield from _block({"Transport": finding.name, "Absent": finding.absent or "it has no devices"})
        for device in finding.devices:
            yield from _block(_device_rows(device) | ({"remark": finding.remark} if finding.remark else {}))
    yield "#"


def _device_rows(device: Device) -> dict[str, str]:
    """Return a device's figures under the labels that `ucx_info -d` uses, where it has them."""
    rows = {
        "Transport": device.transport,
        "Device": device.name,
        "Type": device.kind.value,
        "reach": "other hosts; opened only on request" if device.exposed else "this host only",
        "bandwidth": f"{device.bandwidth / MEGABYTE:.2f} MB/sec",
        "latency": f"{device.latency * 1e9:.0f} nsec",
        "overhead": f"{device.overhead * 1e9:.0f} nsec",
    }
    limits = {"am_short": device.max_short, "am_bcopy": device.max_bcopy, "am_zcopy": device.max_zcopy}
    rows |= {name: f"<= {size_text(limit)}" for name, limit in limits.items() if limit}
    return rows | {"device priority": str(device.priority), "capabilities": ", ".join(_flag_names(device.capabilities))}


def _block(rows: dict[str, str]) -> Iterator[str]:
    yield "#"
    for name, value in rows.items():
        yield f"# {name:>{NAME_WIDTH}}: {value}"


def _flag_names(flags: enum.Flag) -> list[str]:
    return [str(flag.name).lower() for flag in flags]


def _setting_facts(entry: Entry) -> dict[str, object]:
    return {("value" if name == "text" else name): value for name, value in attrs.asdict(entry).items()}


def _setting_lines(entries: Sequence[Entry], *, full: bool) -> Iterator[str]:
    """Yield each setting as an assignment with its source, after its documentation if `full` is true."""
    for entry in entries:
        if full:
            yield ""
            for paragraph in (entry.help, f"syntax: {entry.syntax}", f"default: {entry.default}"):
                yield from textwrap.wrap(paragraph, 100, initial_indent="# ", subsequent_indent="# ")
        yield f"{f'{entry.variable}={entry.text}':<{SOURCE_COLUMN}} # from {entry.source}"
