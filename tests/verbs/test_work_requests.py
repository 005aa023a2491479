"""These need pyverbs, but no device."""

import gc
import importlib.util
import weakref

from pyucp.transports.verbs import library, work_requests
from tests.interop.stock import unavailable


def test_a_request_and_its_piece_are_lent_again_as_new_and_never_freed():
    if importlib.util.find_spec("pyverbs") is None:
        unavailable("this Python has no pyverbs; see docs/verbs.md")
    verbs = library.load()
    first = request, piece = work_requests.borrow(1, 0)
    request.opcode, request.num_sge = verbs.IBV_WR_RDMA_READ, 0
    work_requests.give_back(first)
    assert work_requests.borrow(2, verbs.IBV_SEND_SIGNALED) == first
    assert (request.wr_id, request.opcode, request.num_sge) == (2, verbs.IBV_WR_SEND, 1)
    watched = weakref.ref(request), weakref.ref(piece)
    del first, request, piece
    gc.collect()
    assert None not in [each() for each in watched]
