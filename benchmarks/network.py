"""A network namespace that has only `lo`, for programs that cannot be told to listen on loopback alone.

Run as a script, this file is the process that holds the namespace open. Linux only; root is not needed
where user namespaces are allowed.
"""

import shutil
import socket
import struct
import subprocess
import sys
from pathlib import Path

IFREQ = struct.Struct("16sH22x")
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
TCP_LISTEN = "0A"

# The flags of unshare and of nsenter: for root, then for anyone.
WAYS = (
    (["--net"], ["--net"]),
    (["--map-root-user", "--net"], ["--user", "--preserve-credentials", "--net"]),
)


class NoPrivateNetwork(Exception):
    pass


class PrivateNetwork:
    def __init__(self) -> None:
        if not (shutil.which("unshare") and shutil.which("nsenter")):
            raise NoPrivateNetwork("unshare and nsenter (util-linux) are not installed")
        for create, enter in WAYS:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
            self._holder = subprocess.Popen(["unshare", *create, sys.executable, "-I", __file__], text=True, **pipes)
            said = self._holder.stdout.readline().strip()
            if said == "up":
                self._enter = ["nsenter", "--target", str(self._holder.pid), *enter]
                return
            self.close()
        raise NoPrivateNetwork(f"a network namespace is not allowed here ({said})")

    def __enter__(self) -> "PrivateNetwork":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._holder.communicate()

    def command(self, argv: list[str]) -> list[str]:
        """The command line that runs `argv` in here, under the process id of whoever starts it."""
        return [*self._enter, *argv]

    def listens_on(self, port: int) -> bool:
        """Found without connecting, since a stock server takes one connection only."""
        tables = Path(f"/proc/{self._holder.pid}/net").glob("tcp*")
        rows = (line.split() for table in tables for line in table.read_text().splitlines())
        return any(row[1].endswith(f":{port:04X}") and row[3] == TCP_LISTEN for row in rows)


def hold() -> None:
    import fcntl  # not on Windows, where the rest of this module is still imported

    with socket.socket() as sock:
        fcntl.ioctl(sock, SIOCSIFFLAGS, IFREQ.pack(b"lo", IFF_UP))
    print("up", flush=True)
    sys.stdin.read()  # ends with the parent, however that ends


if __name__ == "__main__":
    hold()
