"""The list of the built-in protocols, and the check of those that a program adds.

For each operation and size, selection takes the cheapest protocol that fits (`proto/select.py`). The order here is
libucp's, and decides between protocols that cost the same.
"""

from collections.abc import Iterable
from typing import Final

from pyucp.am import send as am
from pyucp.base.errors import InvalidParam
from pyucp.proto.plug_in_header import headers_by_code
from pyucp.proto.protocol import Operation, Protocol, SomeProtocol
from pyucp.rma import emulation, offload, target
from pyucp.rndv import am as rndv_am
from pyucp.rndv import ats, get, get_ppln, put, put_ppln, rkey_ptr, rtr
from pyucp.stream import send as stream
from pyucp.tag import offload_send
from pyucp.tag import send as tag

PROTOCOLS: Final[tuple[type[SomeProtocol], ...]] = (
    offload_send.OffloadedShort,
    offload_send.OffloadedBcopy,
    offload_send.OffloadedZcopy,
    offload_send.OffloadedSync,
    offload_send.OffloadedRendezvous,
    tag.EagerMultiBcopy,
    tag.EagerSync,
    tag.EagerMultiZcopy,
    tag.EagerShort,
    tag.EagerSingleBcopy,
    tag.EagerSingleZcopy,
    tag.TagRendezvous,
    am.Short,
    am.SingleBcopy,
    am.SingleZcopy,
    am.MultiBcopy,
    am.MultiZcopy,
    am.ShortReply,
    am.SingleBcopyReply,
    am.SingleZcopyReply,
    am.AmRendezvous,
    stream.StreamBcopy,
    stream.StreamZcopy,
    emulation.PutByFrames,
    emulation.GetByFrames,
    emulation.PostAtomicByFrame,
    emulation.FetchAtomicByFrame,
    offload.PutBcopy,
    offload.PutZcopy,
    offload.GetBcopy,
    offload.GetZcopy,
    offload.PostAtomic32,
    offload.PostAtomic64,
    offload.FetchAtomic32,
    offload.FetchAtomic64,
    target.ReplyToGetBcopy,
    target.ReplyToGetZcopy,
    rndv_am.SendDataBcopy,
    rndv_am.SendDataZcopy,
    get.GetData,
    ats.SendAts,
    rtr.SendRtr,
    put.PutData,
    rkey_ptr.CopyFromMapping,
    get_ppln.GetThroughHost,
    put_ppln.SendRtrThroughHost,
    put_ppln.PutThroughHost,
    put_ppln.SendDataThroughHost,
)


def checked_plug_ins(protocols: Iterable[type[SomeProtocol]]) -> tuple[type[SomeProtocol], ...]:
    """Check the protocols that a user adds, so that a mistake is named before any worker is made."""
    if isinstance(protocols, type):
        raise TypeError(f"protocols must be a list of classes, as in protocols=[{protocols.__name__}]")
    plug_ins, names = tuple(protocols), {protocol.name for protocol in PROTOCOLS}
    for protocol in plug_ins:
        if not isinstance(protocol, type) or not issubclass(protocol, Protocol):
            raise TypeError(f"each of protocols must be a subclass of pyucp.protocols.Protocol, not {protocol!r}")
        missing = [name for name in ("name", "operations") if not hasattr(protocol, name)]
        if missing := [*missing, *sorted(protocol.__abstractmethods__)]:
            raise TypeError(f"the protocol {protocol.__name__} does not define {', '.join(missing)}")
        if not isinstance(protocol.name, str) or not protocol.name:
            raise TypeError(f"the name of {protocol.__name__} must be a str such as 'egr/mine', not {protocol.name!r}")
        served = protocol.operations
        if not isinstance(served, tuple) or not served or not all(isinstance(each, Operation) for each in served):
            raise TypeError(f"operations of {protocol.name} must be a tuple of one Operation or more, not {served!r}")
        if protocol.name in names:
            raise InvalidParam(f"the protocol {protocol.__name__} needs a name of its own; {protocol.name!r} is taken")
        names.add(protocol.name)
    headers_by_code(plug_ins)  # This refuses headers that collide.
    return plug_ins
