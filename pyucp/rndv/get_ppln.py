"""The `get_ppln` scheme, in which the receiver reads the sender's host memory into a device, a fragment at a time.

    sender  --- RTS(address, rkey) -->  receiver
            <========== get ==========  into a fragment of host memory
            <-- ATS(size) ------------  and a copy from there to the device

The get, the ATS and the copy repeat for each fragment.
"""

from pyucp.rndv.get import GetData
from pyucp.rndv.pipeline import StagedReceive


class GetThroughHost(StagedReceive):
    """The receiver's pipeline whose fragments move by `GetData`."""

    name = "rndv/get/mtype"
    fragment_protocols = (GetData,)

    def schemes(self) -> tuple[str, ...]:
        return "get_ppln", "get_zcopy"
