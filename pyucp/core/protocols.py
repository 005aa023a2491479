"""Every protocol. The order is libucp's, and breaks ties in selection."""

from typing import Final

from pyucp.am import send as am
from pyucp.proto.protocol import Protocol
from pyucp.rma import emulation, offload, target
from pyucp.rndv import am as rndv_am
from pyucp.rndv import ats, get, get_ppln, put, put_ppln, rkey_ptr, rtr
from pyucp.stream import send as stream
from pyucp.tag import offload_send
from pyucp.tag import send as tag

PROTOCOLS: Final[tuple[type[Protocol], ...]] = (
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
