"""What a protocol of your own is made of. docs/writing-a-protocol.md builds one."""

from pyucp.base.header import Header
from pyucp.base.linear import Linear
from pyucp.proto.engine import Engine, Installs
from pyucp.proto.link import Link
from pyucp.proto.plug_in_header import PlugInHeader
from pyucp.proto.protocol import Candidate, Operation, Protocol, Query, Unfit
from pyucp.proto.senders import Copying, MultiFragment, SingleFragment
from pyucp.proto.transfer import Transfer
from pyucp.tag.receiver import TagReceiver
from pyucp.tag.send import EagerSingle

__all__ = [
    "Candidate",
    "Copying",
    "EagerSingle",
    "Engine",
    "Header",
    "Installs",
    "Linear",
    "Link",
    "MultiFragment",
    "Operation",
    "PlugInHeader",
    "Protocol",
    "Query",
    "SingleFragment",
    "TagReceiver",
    "Transfer",
    "Unfit",
]
