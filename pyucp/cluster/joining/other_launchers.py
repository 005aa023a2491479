"""This module lets ranks join under another launcher, such as mpirun, srun or torchrun.

Those launchers give each process its rank and the size, but no coordinator. So rank 0 runs one while the ranks join,
and each rank registers with it as a node of one rank. On one machine, rank 0 leaves the port and a new key in a contact
file that only this user can read. Across machines, the user names both.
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

# A rank says whom it waits for only after this many seconds, since imports take that long on a busy cluster.
_QUIET: Final = 30.0


@contextlib.contextmanager
def temporary_coordinator(placement: Placement, settings: Settings) -> Iterator[tuple[RankAssignment, dict[str, str]]]:
    """Register with a coordinator that lasts for the `with` block, and which rank 0 starts here.

    The block gets this rank's assignment, and the settings that its worker needs. When the block ends normally, this
    waits until every other rank has finished with the coordinator too.
    """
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
    """Start the coordinator if this is rank 0, and return the function by which this rank finds it."""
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
    """The contact file says where rank 0 listens, and holds the key if rank 0 made one.

    Its name comes from the job's identity, so each rank of the job finds the same file. A file left by a killed job
    names a closed port, and the ranks keep reading until rank 0 replaces it.
    """

    VERSION: Final = 1

    def __init__(self, placement: Placement) -> None:
        name = hashlib.sha256(f"{socket.gethostname()} {placement.launcher} {placement.job}".encode()).hexdigest()
        self._path = _private_folder() / f"pyucp-job-{name[:32]}.v{self.VERSION}.json"

    def write(self, port: int, key: bytes | None) -> None:
        """Replace the file in one step, so that no rank reads half of it."""
        descriptor, draft = tempfile.mkstemp(dir=self._path.parent)
        with open(descriptor, "w", encoding="utf-8") as file:
            json.dump({"port": port, "key": key and key.decode()}, file)
        os.replace(draft, self._path)

    def read(self, settings: Settings) -> tuple[HostPort, bytes | None]:
        """Return the coordinator's address and the key, or raise `Unreachable` if they are not there yet."""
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
    """Return a temporary folder that no other user can read or write, since a key is kept in it."""
    if sys.platform == "win32":
        return Path(tempfile.gettempdir())  # On Windows each user has a temporary folder of their own.
    user = os.getuid()
    folder = Path(tempfile.gettempdir(), f"pyucp-{user}")
    with contextlib.suppress(FileExistsError):
        folder.mkdir(mode=0o700)
    found = folder.lstat()
    if not (stat.S_ISDIR(found.st_mode) and found.st_uid == user and not found.st_mode & 0o077):
        raise ConfigError(f"{folder} is not a folder of this user's alone; remove it, or set TMPDIR")
    return folder
