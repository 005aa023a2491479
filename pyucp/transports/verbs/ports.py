"""Reads the RDMA ports of this machine and their addresses from sysfs, which opens no device."""

import functools
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Final

import attrs

from pyucp.base.errors import ConfigError, Unsupported
from pyucp.config.settings import Settings
from pyucp.transports.verbs import wire

_CHANNEL_ADAPTER: Final = "1:"  # iWARP and EFA have other node types, and cannot connect by queue pair number.
_UNKNOWN_RATE: Final = 10.0  # A port that states no rate is taken to have so many Gbit/s.
_ROCE_V2_TRAFFIC_CLASS: Final = 106  # libucp uses this too. It is DSCP 26, which is commonly lossless, with ECN.


@attrs.frozen
class Gid:
    """One row of a port's table of global identifiers. On RoCE v2 a GID is an IP address."""

    index: int
    raw: bytes
    roce: wire.Roce | None

    def __str__(self) -> str:
        return f"{self.index} ({wire.gid_text(self.raw)}, {'InfiniBand' if self.roce is None else self.roce!s})"


@attrs.frozen
class Attachment:
    """The address that a port is known by, and the rows of its tables that make it so."""

    address: wire.DeviceAddress
    gid_index: int
    partition_index: int
    traffic_class: int
    network_device: str  # RoCE's packets leave by this device. It is empty on InfiniBand.


@attrs.frozen(slots=False)
class Port:
    """One port of an RDMA device, and its folder in sysfs."""

    device: str
    number: int
    folder: Path

    @property
    def name(self) -> str:
        return f"{self.device}:{self.number}"

    @property
    def bandwidth(self) -> float:
        """The port's rate, in bytes a second."""
        try:
            gigabits = float(self._read("rate").partition(" ")[0])
        except ValueError:
            gigabits = 0.0
        return (gigabits or _UNKNOWN_RATE) * 1e9 / 8

    def why_unusable(self) -> str | None:
        """Say why the port cannot carry RC queue pairs, in words that follow its name."""
        if not self._read("../../node_type").startswith(_CHANNEL_ADAPTER):
            return "is neither InfiniBand nor RoCE"
        if (state := self._read("state").rpartition(" ")[2]) != "ACTIVE":
            return f"is {state.lower() or 'unreadable'}"
        return None if next(self.gids(), None) else "has no GID"

    def gids(self) -> Iterator[Gid]:
        """Yield the rows of the GID table that are in use."""
        ethernet = self._read("link_layer") == "Ethernet"
        for index in self._rows("gids"):
            raw = bytes.fromhex(self._read(f"gids/{index}").replace(":", ""))
            if any(raw[8:]):
                roce = wire.Roce.V2 if self._read(f"gid_attrs/types/{index}") == "RoCE v2" else wire.Roce.V1
                yield Gid(index, raw, roce if ethernet else None)

    def attach(
        self, settings: Settings, mtu: int, needs_global_route: bool, works: Callable[[Gid], bool]
    ) -> Attachment:
        """Choose the port's GID, partition and traffic class. `works` says whether the device can send from a GID."""
        gid, (partition_index, partition) = self._choose_gid(settings, works), self._choose_partition()
        lid = int(self._read("lid") or "0", 16) if gid.roce is None else 0
        routed = gid.roce is not None or needs_global_route or gid.raw[:8] != wire.LINK_LOCAL
        raw = gid.raw if routed else gid.raw[:8] + bytes(8)
        address = wire.DeviceAddress(gid=raw, roce=gid.roce, lid=lid, mtu=mtu, partition=partition)
        network_device = self._read(f"gid_attrs/ndevs/{gid.index}")
        return Attachment(
            address, gid.index, partition_index, self._choose_traffic_class(settings, gid), network_device
        )

    @functools.cached_property
    def _all_gids(self) -> list[Gid]:
        """The GID table, which is read once for a context because it may have a thousand rows."""
        return list(self.gids())

    def _choose_gid(self, settings: Settings, works: Callable[[Gid], bool]) -> Gid:
        """Choose the GID that `UCX_IB_GID_INDEX` names, or else the best one that works."""
        gids = self._all_gids
        allowed = [gid for gid in gids if settings.ib_gid_index in (None, gid.index)]
        if not allowed:
            valid = ", ".join(map(str, gids)) or "none"
            raise ConfigError(f"{settings.describe('ib_gid_index')}, names no GID of {self.name}. It has {valid}.")
        allowed.sort(key=_rank)
        if len(allowed) == 1 or allowed[0].roce is None:
            return allowed[0]
        return next(filter(works, allowed), allowed[0])  # If none works, connecting will say why.

    def _choose_traffic_class(self, settings: Settings, gid: Gid) -> int:
        """Choose as libucp does, so that both use the same queue of the network.

        The user's setting comes first, and on RoCE v2 then the administrator's for the port.
        """
        if settings.ib_traffic_class is not None:
            return settings.ib_traffic_class
        if gid.roce is not wire.Roce.V2:
            return 0
        configured = re.match(r"Global tclass=(\d+)", self._read(f"../../tc/{self.number}/traffic_class"))
        return int(configured[1]) if configured else _ROCE_V2_TRAFFIC_CLASS

    def _choose_partition(self) -> tuple[int, int]:
        """Give the index and key of the first partition of which the port is a full member, or else any member."""
        limited = None
        for index in self._rows("pkeys"):
            key = int(self._read(f"pkeys/{index}") or "0", 16)
            if key > wire.FULL_MEMBER:
                return index, key
            if key & ~wire.FULL_MEMBER:
                limited = limited or (index, key)
        return limited or (0, wire.DEFAULT_PARTITION)

    def _rows(self, table: str) -> list[int]:
        """List the indexes in one of the port's tables, such as `gids` or `pkeys`."""
        try:
            return sorted(map(int, os.listdir(self.folder / table)))
        except OSError:
            return []

    def _read(self, name: str) -> str:
        """Read one of the port's sysfs files. The result is empty if that fails."""
        try:
            with open(f"{self.folder}/{name}", "rb", buffering=0) as file:
                return file.read(256).decode().strip()
        except OSError:  # Reading an empty row of a table fails.
            return ""


def _rank(gid: Gid) -> tuple[bool, ...]:
    """Sort GIDs as libucp does, so that both choose alike: RoCE v2, then IPv4, then not link-local.

    On InfiniBand all rank the same, so the first is taken.
    """
    if gid.roce is None:
        return ()
    return gid.roce is not wire.Roce.V2, not wire.is_ipv4(gid.raw), gid.raw[:8] == wire.LINK_LOCAL


def usable_ports(sysfs: str) -> list[Port]:
    """List the ports that can be used. If there is none, raise `Unsupported` with each port's reason."""
    ports = [Port(path.parts[-3], int(path.name), path) for path in sorted(Path(sysfs).glob("*/ports/[0-9]*"))]
    reasons = {port: port.why_unusable() for port in ports}
    if usable := [port for port, reason in reasons.items() if reason is None]:
        return usable
    raise Unsupported("; ".join(f"{port.name} {reason}" for port, reason in reasons.items()) or "no device has a port")
