"""`pyucp info`: the release, the devices and the settings, laid out as `ucx_info` does."""

import enum
import json
import platform
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path

import attrs
import click

import pyucp
from pyucp.base.config import read_settings
from pyucp.base.settings import Entry
from pyucp.base.version import __version__
from pyucp.transports.base import Device
from pyucp.transports.registry import Finding, survey

NAME_WIDTH = 16
SOURCE_COLUMN = 36
MEGABYTE = 2**20  # as in UCX


@click.command(no_args_is_help=True)
@click.option("-v", "--version", is_flag=True, help="Show the release, and the Python that runs it.")
@click.option("-d", "--devices", is_flag=True, help="Show each transport's devices, whatever UCX_TLS selects.")
@click.option("-c", "--config", is_flag=True, help="Show each setting's value, and where it came from.")
@click.option("-f", "--full", is_flag=True, help="As -c, with each setting's meaning, syntax and default.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, with a key for each part.")
def info(version: bool, devices: bool, config: bool, full: bool, as_json: bool) -> None:
    """Show the release, the devices and the settings."""
    config = config or full
    if not (version or devices or config):
        raise click.UsageError("choose at least one of -v, -d and -c")
    document: dict[str, object] = {}
    lines: list[str] = []
    if version:
        document["version"] = facts = _version_facts()
        lines += [f"# Version {facts['pyucp']}", f"# Python {facts['python']} on {facts['system']}"]
        lines += [f"# Installed in {facts['path']}"]
    if devices or config:  # -v alone works whatever the settings are
        settings = read_settings()
        if devices:
            findings = survey(settings)
            document["transports"] = [_transport_facts(finding) for finding in findings]
            lines += _transport_lines(findings)
        if config:
            document["settings"] = [_setting_facts(entry) for entry in settings.entries()]
            lines += _setting_lines(settings.entries(), full=full)
    click.echo(json.dumps(document, indent=2) if as_json else "\n".join(lines))


def _version_facts() -> dict[str, str]:
    return {
        "pyucp": __version__,
        "python": f"{platform.python_version()} ({platform.python_implementation()})",
        "system": f"{platform.system()} {platform.machine()}",
        "path": str(Path(pyucp.__file__).parent),
    }


def _transport_facts(finding: Finding) -> dict[str, object]:
    devices = [attrs.asdict(device, value_serializer=_plain) for device in finding.devices]
    return {"name": finding.name, "absent": finding.absent, "devices": devices}


def _plain(instance: object, field: object, value: object) -> object:
    if isinstance(value, enum.Flag):
        return _flag_names(value)
    return value.value if isinstance(value, enum.Enum) else value


def _transport_lines(findings: Sequence[Finding]) -> Iterator[str]:
    for finding in findings:
        if not finding.devices:
            yield from _block({"Transport": finding.name, "Absent": finding.absent or "it has no devices"})
        for device in finding.devices:
            yield from _block(_device_rows(device))
    yield "#"


def _device_rows(device: Device) -> dict[str, str]:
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
    rows |= {name: f"<= {_size(limit)}" for name, limit in limits.items() if limit}
    return rows | {"device priority": str(device.priority), "capabilities": ", ".join(_flag_names(device.capabilities))}


def _block(rows: dict[str, str]) -> Iterator[str]:
    yield "#"
    for name, value in rows.items():
        yield f"# {name:>{NAME_WIDTH}}: {value}"


def _flag_names(flags: enum.Flag) -> list[str]:
    return [str(flag.name).lower() for flag in flags]


def _size(count: int) -> str:
    """Exact multiples of 1024 take a suffix, so that no figure is rounded."""
    for suffix, unit in (("G", 2**30), ("M", 2**20), ("K", 2**10)):
        if count % unit == 0:
            return f"{count // unit}{suffix}"
    return str(count)


def _setting_facts(entry: Entry) -> dict[str, object]:
    return {("value" if name == "text" else name): value for name, value in attrs.asdict(entry).items()}


def _setting_lines(entries: Sequence[Entry], *, full: bool) -> Iterator[str]:
    for entry in entries:
        if full:
            yield ""
            for paragraph in (entry.help, f"syntax: {entry.syntax}", f"default: {entry.default}"):
                yield from textwrap.wrap(paragraph, 100, initial_indent="# ", subsequent_indent="# ")
        yield f"{f'{entry.variable}={entry.text}':<{SOURCE_COLUMN}} # from {entry.source}"
