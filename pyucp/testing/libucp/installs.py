"""This module finds the installs of libucp. It asks a subprocess for each version, and loads none into this process."""

import functools
import os
import subprocess
from pathlib import Path

import attrs

from pyucp.base.errors import ConfigError
from pyucp.testing.libucp.process import child_command

SONAME = "libucp.so.0"
LIBRARY_FOLDERS = ("lib", "lib64", "lib/*-linux-*")
EXAMPLE_FOLDERS = ("share/ucx/examples", "share/doc/libucx-dev/examples")


@attrs.frozen
class Install:
    """An install is one copy of UCX: the folder that holds its bin and lib, its version, and its libucp."""

    prefix: Path
    version: str  # An example is "1.22.0".
    library: Path

    @property
    def release(self) -> tuple[int, ...]:
        """This is the version as numbers, for comparisons such as `install.release >= (1, 16)`."""
        return tuple(int(part) for part in self.version.split("."))

    def program(self, name: str) -> Path:
        """Give the path of one of UCX's own programs, such as `ucx_perftest`."""
        return self._find(name, ("bin",), debian_package="ucx-utils")

    def example(self, name: str) -> Path:
        """Give the path of the source of one of UCX's own examples, such as `ucp_hello_world.c`."""
        return self._find(name, EXAMPLE_FOLDERS, debian_package="libucx-dev")

    def _find(self, name: str, folders: tuple[str, ...], debian_package: str) -> Path:
        for folder in folders:
            if (path := self.prefix / folder / name).is_file():
                return path
        raise FileNotFoundError(
            f"UCX {self.version} under {self.prefix} has no {name} in {' or '.join(folders)}; "
            f"Debian ships such files in {debian_package}"
        )


def find_installs() -> list[Install]:
    """List the installs under the folders in `UCX_PREFIX`, which colons separate.

    Without that variable, list the one on the system's library path, if there is one.
    """
    prefixes = [Path(prefix).absolute() for prefix in os.environ.get("UCX_PREFIX", "").split(":") if prefix]
    if prefixes:
        return [_install_under(prefix) for prefix in dict.fromkeys(prefixes)]
    try:
        version, library = _identify(SONAME)
    except OSError:
        return []
    folder = next((parent for parent in library.parents if parent.name in LIBRARY_FOLDERS), library.parent)
    return [Install(folder.parent, version, library)]


def _install_under(prefix: Path) -> Install:
    """Give the install under a folder that the user has named, or raise `ConfigError` with what is wrong."""
    found = [path for folder in LIBRARY_FOLDERS for path in sorted(prefix.glob(f"{folder}/{SONAME}"))]
    if not found:
        raise ConfigError(
            f"UCX_PREFIX names {prefix}, which has no lib/{SONAME}; give the folder that holds UCX's bin and lib"
        )
    try:
        return Install(prefix, *_identify(str(found[0])))
    except OSError as error:
        raise ConfigError(f"UCX_PREFIX names {prefix}, whose libucp does not load: {error}") from None


@functools.cache
def _identify(library: str) -> tuple[str, Path]:
    """Load a library in a subprocess, and give its version and the file that the loader took for it."""
    quiet = {name: value for name, value in os.environ.items() if not name.startswith("UCX_")}
    run = subprocess.run(child_command("identify", library), capture_output=True, text=True, env=quiet, timeout=60)
    if run.returncode:
        raise OSError(run.stderr.strip() or f"loading {library} ended with status {run.returncode}")
    version, path = run.stdout.splitlines()[-2:]
    return version, Path(path).resolve()
