"""The `get_ppln` scheme: the receiver reads the sender's host memory into its own device's, a fragment at a time.

RTS(address, key) -->       <== get ==   <-- ATS(size)   copy to the device       ... for each fragment
"""

from pyucp.rndv.get import GetData
from pyucp.rndv.pipeline import StagedReceive


class GetThroughHost(StagedReceive):
    name = "rndv/get/mtype"
    fragment_protocols = (GetData,)

    def schemes(self) -> tuple[str, ...]:
        return "get_ppln", "get_zcopy"
