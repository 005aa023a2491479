"""The `put_ppln` scheme, in which the sender moves the data, and a side whose buffer is on a device stages it.

    into a device     <-- RTR(offset, size, a fragment's rkey)   == put ==>   ATP -->   copy to the device
    out of a device   <-- RTR(address, rkey)      copy to the host   == put ==>   ATP(size) -->

Into a device, the whole line repeats for each fragment. Out of a device, one RTR is answered by a copy, a put and an
ATP for each fragment. Between two devices the receiver's RTRs set the pace, and the sender copies out what each asks
for. Where no lane can put, DATA frames take the place of the put and the ATP.
"""

from pyucp.base.errors import UcpError
from pyucp.proto.protocol import Operation
from pyucp.proto.request import OnEnd
from pyucp.proto.transfer import Transfer
from pyucp.rndv.am import SendDataBcopy, SendDataZcopy
from pyucp.rndv.pipeline import Staged, StagedReceive
from pyucp.rndv.put import PutData
from pyucp.rndv.rtr import SendRtr
from pyucp.rndv.sender import RndvSend

_BY_PUT = ("put_ppln", "put_zcopy")


class SendRtrThroughHost(StagedReceive):
    """The receiver's pipeline that asks for each fragment with an RTR of its own."""

    name = "rndv/rtr/mtype"
    fragment_protocols = (SendRtr,)

    def schemes(self) -> tuple[str, ...]:
        assert isinstance(self.inner, SendRtr)
        return _BY_PUT if isinstance(self.inner.expected_answer, PutData) else ("am",)


class _SendFragment(RndvSend):
    """The request that sends one staged fragment, and tells its pipeline when it has ended."""

    __slots__ = ("on_end",)

    on_end: OnEnd

    def end(self, error: UcpError | None) -> None:
        if not self.done:
            super().end(error)
            self.on_end(error)


class _StagedSend(Staged[RndvSend]):
    """The base of the sender's pipelines. Slicing the device's buffer is what copies a fragment to the host."""

    operations = (Operation.RNDV_SEND,)

    def part(self, whole: RndvSend, start: int, stop: int, on_end: OnEnd) -> Transfer:
        if not start:
            whole.ticket = whole.link.sends.unfinished.add()  # A flush must wait for the later fragments too.
        part = _SendFragment(whole.parent, whole.data[start:stop], whole.receive_id, whole.address + start, whole.key)
        part.start, part.on_end = start, on_end
        return part

    def conclude(self, whole: RndvSend) -> None:
        whole.link.sends.count()  # An earlier flush of the link has not covered the later fragments.
        whole.release()
        whole.retire()


class PutThroughHost(_StagedSend):
    """The sender's pipeline whose fragments move by `PutData`."""

    name = "rndv/put/mtype"
    fragment_protocols = (PutData,)

    def schemes(self) -> tuple[str, ...]:
        return _BY_PUT


class SendDataThroughHost(_StagedSend):
    """The sender's pipeline whose fragments move in DATA frames.

    libucp has no such protocol, and copies from the device once for each frame.
    """

    name = "rndv/am/mtype"
    fragment_protocols = (SendDataBcopy, SendDataZcopy)

    def schemes(self) -> tuple[str, ...]:
        return ("am",)
