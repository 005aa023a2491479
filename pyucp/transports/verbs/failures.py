"""What a failed completion means to the user. The numbers are `enum ibv_wc_status`."""

from typing import Final

from pyucp.base.errors import ConnectionReset, InvalidParam, ProtocolError, UcpError
from pyucp.base.status import Status
from pyucp.transports.verbs.wire import SEGMENT_SIZE

_LOCAL_LENGTH: Final = 1
_FLUSHED: Final = 5
_REMOTE_INVALID_REQUEST: Final = 9
_REMOTE_ACCESS: Final = 10
_RETRIES_EXCEEDED: Final = 12


def error_for_status(status: int, peer: str, *, sending: bool) -> UcpError:
    same_size = f"a libucp peer must keep UCX_RC_VERBS_SEG_SIZE at {SEGMENT_SIZE}"
    if status == _RETRIES_EXCEEDED:
        return ConnectionReset(f"{peer} does not answer: it has closed, its process has ended, or the network is down")
    if status == _REMOTE_ACCESS:
        problem = "it falls outside the memory that is mapped there, or the access that is allowed"
        return InvalidParam(f"{peer} refused a put or get: {problem}", Status.OUT_OF_RANGE)
    if status == _REMOTE_INVALID_REQUEST:
        return ConnectionReset(f"{peer} refused a request as invalid; {same_size}")
    if status == _LOCAL_LENGTH and not sending:
        return ProtocolError(f"{peer} sent a message that is too long; {same_size}")
    if status == _FLUSHED:
        return ConnectionReset(f"the device has stopped the connection to {peer}, as it does after a refused access")
    return ConnectionReset(f"the connection to {peer} failed with ibv_wc_status {status}")
