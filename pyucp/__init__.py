"""UCX's UCP protocol stack in pure Python."""

from typing import TYPE_CHECKING

from pyucp.base import exports as _exports
from pyucp.base import launchers as _launchers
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

if TYPE_CHECKING:
    from pyucp import cluster as cluster
    from pyucp import protocols as protocols
    from pyucp import study as study
    from pyucp import testing as testing
    from pyucp.am.message import ActiveMessage
    from pyucp.core.context import Context
    from pyucp.core.endpoint import Endpoint
    from pyucp.core.listener import ConnectionRequest, Listener
    from pyucp.core.memory import Memory
    from pyucp.core.message import Message
    from pyucp.core.promise import Promise
    from pyucp.core.worker import Worker
    from pyucp.dt.generic import GenericBuffer
    from pyucp.proto.as_completed import as_completed
    from pyucp.proto.request import Request
    from pyucp.proto.wait import wait_all, wait_any
    from pyucp.rma.operations import RemoteKey
    from pyucp.tag.allocating import TagData
    from pyucp.tag.match import TAG_MASK_FULL
    from pyucp.tag.receive import TagInfo
else:
    __getattr__, __dir__ = _exports.on_first_use(
        globals(),
        {
            "am.message": "ActiveMessage",
            "core.context": "Context",
            "core.endpoint": "Endpoint",
            "core.listener": "ConnectionRequest Listener",
            "core.memory": "Memory",
            "core.message": "Message",
            "core.promise": "Promise",
            "core.worker": "Worker",
            "dt.generic": "GenericBuffer",
            "proto.as_completed": "as_completed",
            "proto.request": "Request",
            "proto.wait": "wait_all wait_any",
            "rma.operations": "RemoteKey",
            "tag.allocating": "TagData",
            "tag.match": "TAG_MASK_FULL",
            "tag.receive": "TagInfo",
        },
        subpackages=("cluster", "protocols", "study", "testing"),
    )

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
    "as_completed",
    "wait_all",
    "wait_any",
]

_launchers.claim_ranks()  # before the program can start a child that would take itself for the rank
