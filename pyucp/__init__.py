"""UCX's UCP protocol stack in pure Python."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from pyucp.am.message import ActiveMessage
from pyucp.base.errors import (
    Busy,
    Canceled,
    ConfigError,
    ConfigWarning,
    ConnectionReset,
    InvalidParam,
    MessageTruncated,
    NoMemory,
    ProtocolError,
    Rejected,
    UcpError,
    Unreachable,
    Unsupported,
)
from pyucp.base.status import Status
from pyucp.base.version import __version__
from pyucp.core.context import Context
from pyucp.core.endpoint import Endpoint
from pyucp.core.listener import ConnectionRequest, Listener
from pyucp.core.memory import Memory
from pyucp.core.message import Message
from pyucp.core.promise import Promise
from pyucp.core.worker import Worker
from pyucp.dt.generic import GenericBuffer
from pyucp.proto.request import Request
from pyucp.proto.wait import wait_all, wait_any
from pyucp.rma.operations import RemoteKey
from pyucp.tag.allocating import TagData
from pyucp.tag.match import TAG_MASK_FULL
from pyucp.tag.receive import TagInfo

if TYPE_CHECKING:
    from pyucp import cluster as cluster
    from pyucp import study as study
    from pyucp import testing as testing

__all__ = [
    "TAG_MASK_FULL",
    "ActiveMessage",
    "Busy",
    "Canceled",
    "ConfigError",
    "ConfigWarning",
    "ConnectionRequest",
    "ConnectionReset",
    "Context",
    "Endpoint",
    "GenericBuffer",
    "InvalidParam",
    "Listener",
    "Memory",
    "Message",
    "MessageTruncated",
    "NoMemory",
    "Promise",
    "ProtocolError",
    "Rejected",
    "RemoteKey",
    "Request",
    "Status",
    "TagData",
    "TagInfo",
    "UcpError",
    "Unreachable",
    "Unsupported",
    "Worker",
    "__version__",
    "wait_all",
    "wait_any",
]


def _import_subpackage(name: str) -> ModuleType:
    """So that `import pyucp` is enough for `pyucp.cluster.join()`, and yet does not pay for it."""
    if name in ("cluster", "study", "testing"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


if not TYPE_CHECKING:  # a type checker would take every misspelt name for a module
    __getattr__ = _import_subpackage
