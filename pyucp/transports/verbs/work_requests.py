"""Keeps the work requests for sending, which are made once and then lent to one worker after another.

pyverbs takes twenty times as long to make a request as to change one. A request can be changed only if its `sg_list`
is set to an SGE of ours, and then the two objects hold the same block of C memory. From release 65 each of them frees
it when it is collected, and before that neither does. So neither is ever collected, not even as the interpreter
ends, and lending them keeps their number to that of the workers that are open at once.
"""

import ctypes
from typing import Any, Final

from pyucp.transports.verbs import library

_spare: Final[list[tuple[Any, Any]]] = []


def borrow(identifier: int, flags: int) -> tuple[Any, Any]:
    """Lend a `SendWR` that is set up for a SEND, and its one `SGE` (scatter-gather entry)."""
    verbs = library.load()
    try:
        request, piece = _spare.pop()
    except IndexError:
        piece = verbs.SGE(0, 0, 0)
        request = verbs.SendWR(num_sge=1, sg=[piece])
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((request, piece)))
        request.sg_list = piece  # The constructor has copied the SGE, but the setter points at it.
    request.wr_id, request.opcode, request.num_sge, request.send_flags = identifier, verbs.IBV_WR_SEND, 1, flags
    return request, piece


def give_back(borrowed: tuple[Any, Any]) -> None:
    """Return what `borrow` gave, for the next worker to use."""
    _spare.append(borrowed)
