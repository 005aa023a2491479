"""A worker that has a plug-in protocol neither asks libucp about it nor uses it."""

import pytest

import pyucp
from pyucp.proto.am_id import AmId
from pyucp.study import Trace, why_protocol
from tests.proto.plug_ins import TEXT, CompressedEager
from tests.support import progress_until


@pytest.mark.parametrize("by_port", [False, True])
def test_libucp_gets_only_the_built_in_protocols(start_peer, tmp_path, by_port):
    peer = start_peer(TLS="tcp")
    with pyucp.Context({"TLS": "tcp", "TRACE": str(tmp_path)}, protocols=[CompressedEager]) as context:
        worker = context.create_worker()
        if by_port:
            listener = worker.listen("127.0.0.1", 0)
            accept = listener.accept()
            peer.connect(("127.0.0.1", listener.port))
            progress_until(lambda: accept.done, worker)
            endpoint = accept.result()
        else:
            endpoint = worker.connect(peer.address)
        endpoint.tag_send(TEXT, 7)
        assert peer.wait(peer.tag_recv(len(TEXT), tag=7), progress=worker.progress).data == TEXT
        assert "libucp" in why_protocol(endpoint, len(TEXT)).unfit["egr/deflate"]
    sent = {event["am_id"] for event in Trace.read(tmp_path).events if event["event"] == "FrameSent"}
    assert sent - {AmId.WIREUP} == {AmId.EAGER_ONLY}
