"""Each transition of a link is taken by a real scenario."""

import pyucp
from pyucp.proto.link import TRANSITIONS
from tests.state_tables import covering
from tests.support import TIMEOUT, progress_until, reserved_port


def test_every_transition_is_taken(pair):
    a, b = pair
    with covering(TRANSITIONS), reserved_port() as port:
        refused = a.connect(("127.0.0.1", port), on_error=lambda *_: None)
        progress_until(lambda: "failed" in repr(refused), a)
        a.connect(("127.0.0.1", port)).close(force=True)
        lost = a.connect(b.address, on_error=lambda *_: None)
        pyucp.wait_all([b.tag_recv(bytearray(), 1), lost.tag_send(b"", 1, sync=True)], TIMEOUT)
        b.close()
        progress_until(lambda: "failed" in repr(lost), a)
