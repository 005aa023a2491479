"""Every frame that was captured from libucp is parsed to the recorded fields, and built again."""

import pytest

from pyucp.rndv import wire as rndv
from pyucp.tag import wire as tag
from pyucp.transports.tcp import wire as tcp
from pyucp.wireup.address import WorkerAddress
from pyucp.wireup.wire import WIREUP
from tests.vectors.load import records

HEADERS = {
    "WIREUP": WIREUP,
    "EAGER_ONLY": tag.EAGER_ONLY,
    "EAGER_FIRST": tag.EAGER_FIRST,
    "EAGER_MIDDLE": tag.EAGER_MIDDLE,
    "SYNC_ONLY": tag.SYNC_ONLY,
    "SYNC_FIRST": tag.SYNC_FIRST,
    "SYNC_ACK": tag.SYNC_ACK,
    "RTS": rndv.RTS,
    "RTR": rndv.RTR,
    "DATA": rndv.DATA,
    "ATS": rndv.ATS,
    "ATP": getattr(rndv, "ATP", rndv.ATS),  # laid out alike; it ends a PUT, which tcp does not ask for
    "CM": tcp.CONNECTION_EVENT,
    "PUT_REQ": tcp.PUT_REQUEST,
    "PUT_ACK": tcp.PUT_ACK,
    "KEEPALIVE": tcp.KEEPALIVE,
}

FRAMES = [pytest.param(record, id=f"{version} {record['name']}") for version, record in records("frame")]


def test_every_header_has_a_captured_frame():
    assert {case.values[0]["name"] for case in FRAMES} == set(HEADERS)


@pytest.mark.parametrize("record", FRAMES)
def test_a_captured_frame_is_parsed_and_rebuilt(record):
    captured, recorded = bytes.fromhex(record["hex"]), record["fields"]
    am_id, length = tcp.FRAME.unpack_from(captured)
    body = captured[tcp.FRAME.size :]
    header = tcp.CONNECTION_REQUEST if "port" in recorded else HEADERS[record["name"]]
    assert (am_id, length) == (record["id"], len(body) + record["omitted_bytes"])
    assert header.am_id == am_id or record["name"] == "ATP"

    fields, rest = header.parse(body), body[header.size :]
    if header is WIREUP:
        address = WorkerAddress.parse(rest, in_wireup=True)
        assert [*fields, address.uuid] == [*list(recorded.values())[:-1], recorded["address"]["uuid"]]
        rest = address.pack(in_wireup=True)
    elif header is tcp.CONNECTION_REQUEST:
        address = tcp.SocketAddress.parse(rest)
        assert [*fields, address.host, address.port] == list(recorded.values())
        rest = address.pack()
    else:
        assert (list(fields), rest.hex()) == (list(recorded.values()), record["tail"])
    assert tcp.FRAME.pack(am_id, length) + header.pack(*fields) + rest == captured
