"""This module has the parts of which a protocol of your own is made. docs/writing-a-protocol.md builds one.

A protocol is one class. It declares its frames as `PlugInHeader` objects, makes selection an offer in `probe`, sends in
`progress`, and gives the `Engine` its handlers in `install`. `SingleFragment` and `MultiFragment` supply `probe` and
`progress` for the two usual shapes, and the built-in protocols are made of the same classes.
"""

from pyucp.base.linear import Linear
from pyucp.proto.engine import Engine, Installs
from pyucp.proto.link import Link
from pyucp.proto.plug_in_header import PlugInHeader
from pyucp.proto.protocol import RENDEZVOUS_PRIORITY, ZCOPY_PRIORITY, Candidate, Operation, Protocol, Query, Unfit
from pyucp.proto.senders import Copying, MultiFragment, SingleFragment
from pyucp.proto.transfer import Transfer
from pyucp.tag.receiver import TagReceiver

__all__ = [
    "RENDEZVOUS_PRIORITY",
    "ZCOPY_PRIORITY",
    "Candidate",
    "Copying",
    "Engine",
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
