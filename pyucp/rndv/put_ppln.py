"""The `put_ppln` scheme: the sender moves the data, and whichever side has it on a device stages it.

    into a device     <-- RTR(offset, size, a fragment's key)   == put ==>   ATP -->   copy to the device
    out of a device   <-- RTR(address, key)      copy to the host   == put ==>   ATP(size) -->

Both repeat for each fragment. Between two devices the receiver's RTRs set the pace, and the sender copies out what each
asks for. Where no lane can put, data frames take the put's place.
"""

from pyucp.base.errors import UcpError
from pyucp.proto.protocol import Operation
from pyucp.proto.transfer import Transfer
from pyucp.rndv.am import SendDataBcopy, SendDataZcopy
from pyucp.rndv.pipeline import OnEnd, Staged, StagedReceive
from pyucp.rndv.put import PutData
from pyucp.rndv.rtr import SendRtr
from pyucp.rndv.sender import RndvSend

_BY_PUT = ("put_ppln", "put_zcopy")


class SendRtrThroughHost(StagedReceive):
    name = "rndv/rtr/mtype"
    fragment_protocols = (SendRtr,)

    def schemes(self) -> tuple[str, ...]:
        assert isinstance(self.inner, SendRtr)
        return _BY_PUT if isinstance(self.inner.expected_answer, PutData) else ("am",)


class _SendFragment(RndvSend):
    __slots__ = ("on_end",)

    on_end: OnEnd

    def end(self, error: UcpError | None) -> None:
        if not self.done:
            super().end(error)
            self.on_end(error)


class _StagedSend(Staged[RndvSend]):
    operations = (Operation.RNDV_SEND,)

    def part(self, whole: RndvSend, start: int, stop: int, on_end: OnEnd) -> Transfer:
        if not start:
            whole.ticket = whole.link.sends.unfinished.add()  # a flush waits for the fragments yet to start, too
        part = _SendFragment(whole.parent, whole.data[start:stop], whole.receive_id, whole.address + start, whole.key)
        part.start, part.on_end = start, on_end
        return part

    def conclude(self, whole: RndvSend) -> None:
        whole.link.sends.count()  # a flush that has passed already did not cover the later fragments
        whole.release()
        whole.retire()


class PutThroughHost(_StagedSend):
    name = "rndv/put/mtype"
    fragment_protocols = (PutData,)

    def schemes(self) -> tuple[str, ...]:
        return _BY_PUT


class SendDataThroughHost(_StagedSend):
    """libucp has no such protocol, and copies from the device once for each frame."""

    name = "rndv/am/mtype"
    fragment_protocols = (SendDataBcopy, SendDataZcopy)

    def schemes(self) -> tuple[str, ...]:
        return ("am",)
