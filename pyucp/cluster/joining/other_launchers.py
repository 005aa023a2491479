"""Joining under another launcher: mpirun, srun or torchrun.

Those give each process its rank and the size, but no place to meet. So rank 0 runs a coordinator while the ranks
join, and each rank applies to it as a node of one rank. On one machine rank 0 leaves the port and a new key in a file
that only this user can read. Across machines the user names both.
"""

import contextlib
import hashlib
import json
import logging
import os
import secrets
import socket
import stat
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Final

from pyucp import ConfigError, Unreachable
from pyucp.cluster.control import network, rank_assignment
from pyucp.cluster.control.coordinator import Coordinator
from pyucp.cluster.control.node_client import Locate, NodeClient
from pyucp.cluster.control.rank_assignment import RankAssignment
from pyucp.cluster.control.supervisor import NodeInfo, NodeTable, Supervisor
from pyucp.cluster.joining.placement import Placement
from pyucp.config.settings import Settings
from pyucp.transports.cm import HostPort

logger = logging.getLogger("pyucp")

_QUIET: Final = 30.0  # seconds: on a busy cluster, ranks take that long to import their libraries


@contextlib.contextmanager
def temporary_coordinator(placement: Placement, settings: Settings) -> Iterator[tuple[RankAssignment, dict[str, str]]]:
    """A ticket that is good inside the block, and the settings that this rank's worker needs."""
    with contextlib.ExitStack() as stack:
        locate = _prepare(placement, settings, stack)
        info = NodeInfo(node=placement.rank, nodes=placement.size, ranks=1, host=socket.gethostname())
        node = stack.enter_context(contextlib.closing(NodeClient(info, locate, settings, lambda news: None)))
        start = node.wait_for_start(lambda line: logger.warning("rank %d is %s", placement.rank, line), quiet=_QUIET)
        if start is None:
            node.leave()
            cause = node.outcome()
            raise Unreachable(
                f"rank {placement.rank} could not join under {placement.launcher}: {cause and cause.reason}"
            )
        config = {rank_assignment.KEY: rank_assignment.key_text(start.key), **network.settings_for(start.ips, settings)}
        yield RankAssignment(start.first, start.size, start.coordinator, start.job, start.key), config
        node.leave()


def _prepare(placement: Placement, settings: Settings, stack: contextlib.ExitStack) -> Locate:
    """Start the coordinator, if this is rank 0, and say how to find it."""
    address, key = placement.coordinator, settings.key
    contact = None
    if address is None and placement.one_machine:
        contact = _ContactFile(placement)
        if placement.rank != 0:
            return lambda: contact.read(settings)
        address = network.LOOPBACK
        if settings.is_default("key"):
            key = secrets.token_hex(32).encode()
    elif address is None or settings.is_default("key"):
        ranks = "ranks on several machines" if placement.one_machine is False else f"the {placement.size} ranks"
        raise ConfigError(
            f"under {placement.launcher}, {ranks} need two variables, the same for all:"
            " PYUCP_COORDINATOR=HOST:PORT, a free port on rank 0's machine; and PYUCP_KEY, a secret, or none if"
            " everyone on the network is trusted"
        )
    if placement.rank == 0:
        listener = network.listen(address)
        supervisor = Supervisor(NodeTable(placement.size, "rank"), settings.node_timeout, stops_ranks=False)
        coordinator = Coordinator(
            listener, key, supervisor, lambda line: logger.warning("rank 0 %s", line), settings.max_half_open
        )
        address = stack.enter_context(contextlib.closing(coordinator)).address
        if contact is not None:
            contact.write(address.port, key if settings.is_default("key") else None)
            stack.callback(contact.remove)
    found = address, key
    return lambda: found


class _ContactFile:
    """Where rank 0 listens, and the key if it made one. One left by a job that was killed leads nowhere."""

    VERSION: Final = 1

    def __init__(self, placement: Placement) -> None:
        name = hashlib.sha256(f"{socket.gethostname()} {placement.launcher} {placement.job}".encode()).hexdigest()
        self._path = _private_folder() / f"pyucp-job-{name[:32]}.v{self.VERSION}.json"

    def write(self, port: int, key: bytes | None) -> None:
        descriptor, draft = tempfile.mkstemp(dir=self._path.parent)
        with open(descriptor, "w", encoding="utf-8") as file:
            json.dump({"port": port, "key": key and key.decode()}, file)
        os.replace(draft, self._path)

    def read(self, settings: Settings) -> tuple[HostPort, bytes | None]:
        try:
            contact = json.loads(self._path.read_bytes())
            return HostPort(network.LOOPBACK.host, contact["port"]), contact["key"].encode() if contact[
                "key"
            ] else settings.key
        except (OSError, ValueError, KeyError):
            raise Unreachable(f"rank 0 has not written {self._path}") from None

    def remove(self) -> None:
        with contextlib.suppress(OSError):
            self._path.unlink()


def _private_folder() -> Path:
    if sys.platform == "win32":
        return Path(tempfile.gettempdir())  # each user has their own
    user = os.getuid()
    folder = Path(tempfile.gettempdir(), f"pyucp-{user}")
    with contextlib.suppress(FileExistsError):
        folder.mkdir(mode=0o700)
    found = folder.lstat()
    if not (stat.S_ISDIR(found.st_mode) and found.st_uid == user and not found.st_mode & 0o077):
        raise ConfigError(f"{folder} is not a folder of this user's alone; remove it, or set TMPDIR")
    return folder
