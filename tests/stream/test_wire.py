import pytest

import pyucp
from pyucp.proto.am_id import AmId
from pyucp.stream.wire import STREAM_DATA
from tests.am.routes import captured, failure
from tests.support import RawPeer, assert_reaches, u64


@pytest.mark.parametrize(("frame", "fields"), captured("STREAM_DATA"))
def test_the_layout_gives_the_fields_of_a_captured_frame(frame, fields):
    assert frame[0] == STREAM_DATA.am_id
    assert [*STREAM_DATA.parse(frame[5:]), len(frame) - 5 - STREAM_DATA.size] == list(fields.values())


@pytest.mark.parametrize("body", [b"", bytes(7), u64(3) + b"for a link that never was"])
def test_a_malformed_frame_fails_the_stream_after_the_good_bytes(pair, body):
    a, b = pair
    with RawPeer(b) as peer:
        endpoint = peer.wire_up().connect()
        peer.send(AmId.STREAM_DATA, u64(peer.worker_link_id) + b"good")
        peer.send(AmId.STREAM_DATA, body)
        peer.wait_until_dropped()
    buffer = bytearray(5)
    error = failure(endpoint.stream_recv(buffer, waitall=True))
    assert (type(error), buffer[: error.length]) == (pyucp.ProtocolError, b"good")
    assert_reaches(a.connect(b.address), b, 64)
