"""The messages of client and server, against bytes captured from libucp."""

import json

import attrs
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyucp.base.errors import ProtocolError
from pyucp.base.status import Status
from pyucp.transports.tcp import wire
from pyucp.wireup.address import WorkerAddress
from pyucp.wireup.private_data import RESOURCE_INDEX, PrivateData
from pyucp.wireup.wire import WIREUP
from tests.support import ROOT


def captured(*messages):
    found = [
        pytest.param(bytes.fromhex(record["hex"]), record["fields"], id=f"{path.stem}-{record['scenario']}")
        for path in sorted((ROOT / "tests" / "vectors").glob("cm-*.json"))
        for record in json.loads(path.read_text(encoding="utf-8"))["vectors"]
        if record["message"] in messages
    ]
    assert found
    return found


CAPTURES = captured("CM_REQUEST", "CM_REPLY")


def channels(address):
    return [
        {"lane": channel.lane, **wire.ChannelAddress.parse(channel.address)._asdict()}
        for device in address.devices
        for entry in device.interfaces
        for channel in entry.channels
    ]


def expected_channels(fields):
    return [channel for entry in fields["address"]["entries"] for channel in entry["eps"]]


@pytest.mark.parametrize(("message", "fields"), CAPTURES)
def test_private_data_is_read_and_written_as_libucp_does(message, fields):
    data = message[wire.SESSION_MESSAGE.size :]
    assert wire.SESSION_MESSAGE.unpack_from(message) == (len(data), Status.OK)
    private_data = PrivateData.parse(data)
    assert (private_data.link_id, private_data.error_mode) == (fields["ep_id"], fields["err_mode"])
    assert (private_data.version, private_data.indexed) == (
        fields["sa_data_version"],
        fields["address"]["has_resource_index"],
    )
    assert private_data.address.client_id == fields["address"].get("client_id")
    assert channels(private_data.address) == expected_channels(fields)
    assert private_data.pack() == data


@pytest.mark.parametrize(("message", "fields"), captured("CM_NOTIFY", "CM_REJECT"))
def test_notify_and_reject_are_bare_headers(message, fields):
    assert wire.SESSION_MESSAGE.unpack(message) == (0, Status.REJECTED if fields["status"] else Status.OK)


@pytest.mark.parametrize(("message", "fields"), captured("WIREUP_PRE_REQ", "WIREUP_REQ", "WIREUP_REP"))
def test_wireup_names_the_channel(message, fields):
    body = message[wire.FRAME.size :]
    assert WIREUP.parse(body) == tuple(fields[key] for key in ("type", "err_mode", "conn_sn", "src_ep_id", "dst_ep_id"))
    assert channels(WorkerAddress.parse(body[WIREUP.size :], in_wireup=True)) == expected_channels(fields)


@pytest.mark.parametrize(("message", "fields"), captured("TCP_CONN"))
def test_a_paired_connection_request_names_the_key(message, fields):
    assert wire.CONNECTION_REQUEST.parse(message[wire.FRAME.size :]) == (wire.Event.REQUEST, wire.PAIRED, fields["key"])


def with_port(port, **changes):
    private_data = PrivateData.parse(CAPTURES[0].values[0][wire.SESSION_MESSAGE.size :])
    (device,) = private_data.address.devices
    channel = device.interfaces[0].channels[0]._replace(address=wire.ChannelAddress(port, 3).pack())
    entry = attrs.evolve(device.interfaces[0], address=port.to_bytes(2), channels=(channel,), **changes)
    return attrs.evolve(private_data, address=WorkerAddress(devices=(attrs.evolve(device, interfaces=(entry,)),)))


def test_no_port_makes_an_address_without_indexes_look_like_one_with_them():
    for port in (high << 8 | low for high in range(256) for low in (0, 10, 11, 0x81)):
        private_data = attrs.evolve(with_port(port), indexed=False)
        assert PrivateData.parse(private_data.pack()) == private_data


def test_a_reader_that_expects_no_index_finds_our_channel_all_the_same():
    address = with_port(4242, resource_index=RESOURCE_INDEX).address
    assert channels(WorkerAddress.parse(address.pack(in_wireup=True), in_wireup=False)) == channels(address)


@given(data=st.data())
def test_damaged_private_data_is_read_or_refused_and_never_crashes(data):
    message = bytearray(data.draw(st.sampled_from(CAPTURES)).values[0][wire.SESSION_MESSAGE.size :])
    position = data.draw(st.integers(0, len(message) - 1))
    with pytest.raises(ProtocolError):
        PrivateData.parse(bytes(message[:position]))
    message[position] = data.draw(st.integers(0, 255))
    try:
        assert PrivateData.parse(bytes(message)).link_id
    except ProtocolError as error:
        assert "malformed" in str(error) or "private data" in str(error)  # noqa: PT017
