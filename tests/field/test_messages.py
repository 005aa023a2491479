"""Field cases 3 and 11 to 15, on every transport: many messages, and messages that do not fit what awaits them."""

import numpy as np
import pytest

import pyucp
from pyucp.testing.simulator.device_memory import SimulatedMemory
from tests.support import MULTI, RENDEZVOUS, SIZES, TIMEOUT, assert_reaches, pattern


def test_field_case_3_sends_wait_for_a_receiver_that_makes_no_progress(make_context, tls):
    a, b = (make_context(TLS=tls).create_worker() for _ in "ab")
    endpoint, buffer = a.connect(b.address), bytearray(4096)
    assert_reaches(endpoint, b)
    sends = [endpoint.tag_send(number.to_bytes(4096), 1) for number in range(6000)]  # more than two sockets hold
    with pytest.raises(TimeoutError, match=r"for the peer to read|for room at"):
        sends[-1].wait(0.05)
    pyucp.wait_all([endpoint.flush(), b.flush(), *sends], TIMEOUT)
    assert len(b.unexpected_messages()) == len(sends)
    for number in range(len(sends)):
        b.tag_recv(buffer, 1).result()
        assert int.from_bytes(buffer) == number


def test_field_case_11_a_timeout_names_the_nearest_message(ends):
    receive = ends.b.tag_recv(bytearray(RENDEZVOUS), 7)
    with pytest.raises(TimeoutError, match="none is queued"):
        receive.wait(0)
    for size in SIZES:
        ends.near.tag_send(bytes(size), 0x1_0000_0007)
    ends.near.flush().wait(TIMEOUT)
    with pytest.raises(TimeoutError, match=r"tag 0x7 .*of 3 queued the nearest is tag 0x100000007 .*in bit 32"):
        receive.wait(0)


def test_field_case_12_a_large_send_says_that_it_waits_for_its_receive(ends):
    send = ends.near.tag_send(pattern(RENDEZVOUS), 1)
    ends.near.flush().wait(TIMEOUT)
    with pytest.raises(TimeoutError, match=r"rendezvous.*post a matching receive.*262144 bytes up.*RNDV_THRESH=256k"):
        send.wait(0)
    pyucp.wait_all([ends.b.tag_recv(bytearray(RENDEZVOUS), 1), send], TIMEOUT)


@pytest.mark.parametrize("probing", [False, True])
def test_field_case_13_one_tag_many_messages(ends, probing):
    messages = [pattern(size, seed) for seed, size in enumerate([RENDEZVOUS, 8, MULTI, RENDEZVOUS, 0])]
    sends = [ends.near.tag_send(data, 1, sync=len(data) == MULTI) for data in messages]
    buffers = [bytearray(RENDEZVOUS) for _ in messages]
    if probing:
        ends.near.flush().wait(TIMEOUT)
        handles = [ends.b.tag_probe(1, remove=True) for _ in messages]
        receives = [handle.recv(buffer) for handle, buffer in zip(handles[::-1], buffers[::-1], strict=True)][::-1]
        with pytest.raises(pyucp.InvalidParam):
            handles[0].recv(buffers[0])
    else:
        receives = [ends.b.tag_recv(buffer, 1) for buffer in buffers]
    results = pyucp.wait_all(receives + sends, TIMEOUT)
    assert [buffer[: info.length] for buffer, info in zip(buffers, results, strict=False)] == messages


@pytest.mark.parametrize("size", SIZES)
def test_field_case_14_sizes_that_do_not_agree(ends, size):
    small, large = bytearray(size // 2), bytearray(b"\7") * (2 * size)
    receives = ends.b.tag_recv(small, 1), ends.b.tag_recv(large, 1), ends.b.tag_recv_alloc(1)
    pyucp.wait_all([*(ends.near.tag_send(pattern(size, seed), 1) for seed in range(3)), *receives[1:]], TIMEOUT)
    with pytest.raises(pyucp.MessageTruncated, match=f"tag 0x1 has {size} bytes.*holds {size // 2}"):
        receives[0].result()
    assert (receives[1].result().length, large) == (size, pattern(size, 1) + b"\7" * size)
    assert bytes(receives[2].result().data) == pattern(size, 2)


VIEWS = {
    "a column": lambda rows: np.full((rows, 2, 3), -1.0)[:, :, 1],
    "reversed": lambda rows: np.full((rows, 2), -1.0)[::-1],
    "from the middle": lambda rows: np.full((rows + 5, 2), -1.0)[5:],
    "a transpose": lambda rows: np.full((2, rows), -1.0).T,
}


def by_tag(ends, source, destination):
    return [ends.b.tag_recv(destination, 1), ends.near.tag_send(source, 1)]


def by_active_message(ends, source, destination):
    inbox, send = ends.inbox(), ends.near.am_send(1, b"", source)
    return [ends.until(lambda: inbox)[0].recv(destination), send]


def by_stream(ends, source, destination):
    return [ends.far.stream_recv(destination, waitall=True), ends.near.stream_send(source)]


def by_put_and_get(ends, source, destination):
    memory, key = ends.region(getattr(source, "nbytes", None) or len(source))
    put = ends.near.put(source, memory.address, key)
    ends.a.fence()
    return [ends.near.get(destination, memory.address, key), put]


each_family = pytest.mark.parametrize("move", [by_tag, by_active_message, by_stream, by_put_and_get])


@each_family
def test_field_case_15_arrays_that_are_not_plain(ends, move):
    views = list(VIEWS.values())
    for turn, size in enumerate(SIZES):
        for number, view in enumerate(views):
            source, destination = view(size // 16), views[(number + turn + 1) % len(views)](size // 16)
            source[:] = np.arange(source.size).reshape(source.shape)
            pyucp.wait_all(move(ends, source, destination), TIMEOUT)
            assert np.array_equal(source, destination)
            assert np.count_nonzero(destination.base != -1) == destination.size


class BrokenDevice(SimulatedMemory):
    def copy_from_host(self, address, payload):
        raise pyucp.UcpError("the device has fallen off the bus")


@each_family
def test_a_device_copy_that_fails_ends_its_receive_and_nothing_else(ends, move):
    for size in SIZES:
        for destination in BrokenDevice(1 << 40, bytearray(size)), [bytearray(8), BrokenDevice(1, bytearray(size - 8))]:
            receive, send = move(ends, pattern(size), destination)
            ends.until(lambda: receive.done and send.done)  # noqa: B023
            with pytest.raises(pyucp.UcpError, match="fallen off the bus"):
                receive.result()
            send.result()
    assert_reaches(ends.near, ends.b)
    assert ends.near_errors == ends.far_errors == []
