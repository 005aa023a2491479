"""Finds the installed transports, and the devices that the settings allow."""

import warnings
from collections.abc import Sequence
from importlib.metadata import EntryPoint, entry_points
from typing import Final

import attrs

from pyucp.base.config import warn_unknown
from pyucp.base.errors import ConfigError, ConfigWarning, UcpError
from pyucp.base.settings import Settings
from pyucp.base.ucx_names import TRANSPORT_NAMES
from pyucp.transports.base import Device, DeviceKind, Transport

GROUP: Final = "pyucp.transports"

# As pyproject.toml declares them. Repeated here for a source tree that was never installed, and for their order.
BUILT_IN: Final = {
    "self": "pyucp.transports.loopback:SelfTransport",
    "tcp": "pyucp.transports.tcp:TcpTransport",
    "posix": "pyucp.transports.posix:PosixTransport",
    "cma": "pyucp.transports.cma:CmaTransport",
}

_DEVICE_SETTINGS: Final = {
    DeviceKind.NETWORK: "net_devices",
    DeviceKind.SHARED_MEMORY: "shm_devices",
    DeviceKind.SELF: "self_devices",
}


@attrs.frozen
class Finding:
    """A transport's devices on this machine, or why it has none."""

    name: str
    devices: tuple[Device, ...] = ()
    absent: str | None = None
    remark: str | None = None


def _entry_points() -> dict[str, EntryPoint]:
    found = {name: EntryPoint(name, value, GROUP) for name, value in BUILT_IN.items()}
    return found | {entry.name: entry for entry in sorted(entry_points(group=GROUP))}


def _load(entry: EntryPoint, settings: Settings) -> Transport:
    transport = entry.load()(settings)
    if not isinstance(transport, Transport) or transport.name != entry.name:
        raise TypeError(f"{entry.value} is not a Transport with the name {entry.name!r}")
    return transport


def survey(settings: Settings) -> list[Finding]:
    """Every installed transport, whatever the settings allow. Opens nothing."""
    findings = []
    for name, entry in _entry_points().items():
        try:
            transport = _load(entry, settings)
            findings.append(Finding(name, tuple(transport.devices()), remark=transport.remark()))
        except Exception as error:  # a plug-in can raise anything
            findings.append(Finding(name, absent=_reason(error)))
    return findings


def load_transports(settings: Settings) -> list[Transport]:
    """The transports that `UCX_TLS` allows. The others are not even imported."""
    entries, transports = _entry_points(), []
    warn_unknown(settings, "tls", entries)
    for name, entry in entries.items():
        if settings.tls.allows(name):
            try:
                transports.append(_load(entry, settings))
            except Exception as error:
                warnings.warn(f"the transport {name!r} failed to load: {_reason(error)}", ConfigWarning, stacklevel=3)
    if not transports:
        raise ConfigError(f"{settings.describe('tls')}, leaves no transport. Installed: {', '.join(entries)}")
    return transports


def choose_devices(settings: Settings, transports: Sequence[Transport]) -> list[tuple[Transport, Device]]:
    """The devices that a worker opens. One that other hosts can reach is opened only if the user has asked."""
    found: list[tuple[Transport, Device]] = []
    absent: list[str] = []
    for transport in transports:
        if settings.tls.allows(transport.name):
            try:
                found += ((transport, device) for device in transport.devices())
            except UcpError as error:
                absent.append(f"{transport.name} is absent: {error}")
    for kind, field in _DEVICE_SETTINGS.items():
        names = [device.name for _, device in found if device.kind is kind]
        # Where UCX_TLS has left a whole kind out, naming a device of that kind is no slip. Naming a transport is.
        if names or settings.is_default("tls") or TRANSPORT_NAMES.intersection(getattr(settings, field).items):
            warn_unknown(settings, field, names)
    chosen = [(transport, device) for transport, device in found if _is_allowed(device, settings)]
    if not chosen:
        limits = [settings.describe(f) for f in ("tls", *_DEVICE_SETTINGS.values()) if not settings.is_default(f)]
        there = f"there are {', '.join(str(device) for _, device in found) or 'none'}"
        raise ConfigError(f"no device is left to use: {'; '.join([*limits, there, *absent])}")
    return chosen


def _is_allowed(device: Device, settings: Settings) -> bool:
    field = _DEVICE_SETTINGS[device.kind]
    return not device.exposed if settings.is_default(field) else bool(getattr(settings, field).allows(device.name))


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, UcpError) else f"{type(error).__name__}: {error}"
