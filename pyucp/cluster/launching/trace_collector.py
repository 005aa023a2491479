"""This module brings the ranks' trace files from every machine to the launchers that were given `--trace`.

The files travel in pieces, as `trace` messages that the supervisor passes on.
"""

import base64
import binascii
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from pyucp import ProtocolError
from pyucp.cluster.control import protocol
from pyucp.cluster.control.node_client import NodeClient
from pyucp.tracing.trace_file import SUFFIX

PIECE = 256 * 1024
_FOREIGN = "from-node-"  # The name of a file that came from another node starts with this.


class TraceCollector:
    """A collector keeps one launcher's folder of trace files.

    With no `folder`, this machine records only if another has asked for a trace, and deletes the files afterwards.
    """

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._temporary: tempfile.TemporaryDirectory[str] | None = None

    def begin(self) -> Path:
        """Return the folder in which this machine's ranks are to record."""
        if self._folder is None:
            self._temporary = tempfile.TemporaryDirectory(prefix="pyucp-trace-", ignore_cleanup_errors=True)
            self._folder = Path(self._temporary.name)
        return self._folder

    def share(self, node: NodeClient, stop_waiting: Callable[[], bool]) -> None:
        """Send the files of this machine's own ranks to the supervisor, no faster than the connection takes them."""
        paths = [] if self._folder is None else sorted(self._folder.glob(f"*{SUFFIX}"))
        for number, path in enumerate(path for path in paths if not path.name.startswith(_FOREIGN)):
            with path.open("rb") as file:
                while (piece := file.read(PIECE)) and not node.finished and not stop_waiting():
                    node.send("trace", file=number, data=base64.b64encode(piece).decode())
                    while node.backlogged and not stop_waiting():
                        time.sleep(0.01)

    def take(self, message: protocol.Message) -> None:
        """Store a piece from another machine. A peer gives only numbers for the file's name, never a path."""
        node, number = (protocol.number(message, name, 0, 2**32) for name in ("node", "file"))
        try:
            piece = base64.b64decode(protocol.field(message, "data", str), validate=True)
        except (binascii.Error, ValueError):
            raise ProtocolError("a piece of a trace is not base64") from None
        if self._folder is not None:
            with (self._folder / f"{_FOREIGN}{node}-{number}{SUFFIX}").open("ab") as file:
                file.write(piece)

    def close(self) -> None:
        if self._temporary is not None:
            self._temporary.cleanup()
