"""What Dask asks of a communication backend, and a real cluster on it.

Every address names 127.0.0.1: with no host, Dask would look for the machine's outward interface.
"""

import asyncio
import contextlib
import errno
import functools
import gc
import os
import queue
import struct
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

if not os.environ.get("CI"):
    pytest.importorskip("distributed")

from distributed.comm import CommClosedError, connect, listen
from distributed.comm.core import FatalCommClosedError
from distributed.protocol import Serialized, deserialize, serialize, to_serialize

import pyucp
from pyucp.cluster.dask.loop_worker import LoopWorker
from tests.support import reserved_port

ADDRESS = "pyucp://127.0.0.1"
LARGE = 4_000_000


def on_a_loop(test):
    @functools.wraps(test)
    def run(*arguments, **keywords):
        asyncio.run(asyncio.wait_for(test(*arguments, **keywords), 60))

    return run


async def comm_pair(deserialize=True):
    accepted = asyncio.Queue()
    async with listen(ADDRESS, accepted.put, deserialize=deserialize) as listener:
        client = await connect(listener.contact_address, deserialize=deserialize)
        return client, await accepted.get()


async def assert_closed(comm):
    with pytest.raises(CommClosedError):
        await comm.read()
    with pytest.raises(CommClosedError):
        await comm.write({})
    assert comm.closed()


@on_a_loop
async def test_twenty_clients_are_served_at_once():
    async def answer(comm):
        assert comm.peer_address.startswith(ADDRESS)
        await comm.write({**await comm.read(), "op": "pong"})
        assert await comm.read() == {"op": "bye"}
        await comm.close()

    async def ask(number):
        comm = await connect(listener.contact_address)
        assert comm.peer_address == listener.contact_address
        await comm.write({"op": "ping", "number": number})
        await comm.write({"op": "bye"})
        reply = await comm.read()
        await comm.close()
        return reply

    async with listen(ADDRESS, answer) as listener:
        assert await asyncio.gather(*map(ask, range(20))) == [{"op": "pong", "number": n} for n in range(20)]


@pytest.mark.parametrize("closer", [0, 1])
@pytest.mark.parametrize("how", ["close", "abort", "drop"])
@on_a_loop
async def test_a_close_reaches_the_peers_pending_and_later_calls(closer, how):
    comms = list(await comm_pair())
    closing, other = comms.pop(closer), comms.pop()
    pending = asyncio.create_task(other.read())
    if how == "close":
        await closing.close()
    elif how == "abort":
        closing.abort()
    else:
        del closing
        await asyncio.sleep(0)
        gc.collect()
    with pytest.raises(CommClosedError):
        await pending
    await assert_closed(other)


@pytest.mark.parametrize("how", ["close", "abort"])
@on_a_loop
async def test_a_close_ends_this_sides_pending_and_later_calls(how):
    a, b = await comm_pair()
    pending = asyncio.create_task(a.read())
    await asyncio.sleep(0)
    await a.close() if how == "close" else a.abort()
    assert a.closed()
    with pytest.raises(CommClosedError):
        await pending
    await assert_closed(a)
    await asyncio.gather(a.close(), b.close(), b.close())


@on_a_loop
async def test_connecting_to_nobody_tries_until_the_timeout_and_then_gives_an_os_error():
    started = time.monotonic()
    with reserved_port() as port, pytest.raises(OSError, match="Timed out"):
        await connect(f"{ADDRESS}:{port}", timeout=0.15)
    assert time.monotonic() - started >= 0.1


@on_a_loop
async def test_a_hundred_listeners_have_distinct_addresses():
    listeners = [await listen(ADDRESS, print) for _ in range(100)]
    assert len({each.listen_address for each in listeners}) == len({each.contact_address for each in listeners}) == 100
    for listener in listeners:
        listener.stop()


@pytest.mark.parametrize("wanted", [True, False])
@pytest.mark.parametrize("length", [3, LARGE])
@on_a_loop
async def test_either_side_deserializes_only_if_asked(wanted, length):
    a, b = await comm_pair(deserialize=wanted)
    value = os.urandom(length)
    for writer, reader in (a, b), (b, a):
        await writer.write({"plain": value, "to": [to_serialize(value)], "done": Serialized(*serialize(value))})
        message = await reader.read()
        assert message["plain"] == value
        for item in message["to"][0], message["done"]:
            assert isinstance(item, Serialized) != wanted
            assert (item if wanted else deserialize(item.header, item.frames)) == value


@on_a_loop
async def test_a_message_that_was_not_deserialized_can_be_passed_on():
    (a, b), (c, d) = await comm_pair(deserialize=False), await comm_pair()
    arrays = [np.arange(length) for length in (0, 3, 4095, 4096, 8000, 20_000, LARGE // 8)]
    await a.write({"arrays": [to_serialize(array) for array in arrays]})
    await c.write(await b.read())
    for got, sent in zip((await d.read())["arrays"], arrays, strict=True):
        np.testing.assert_array_equal(got, sent, strict=True)
        assert got.flags.writeable
        assert got.flags.aligned


@on_a_loop
async def test_megabytes_of_small_frames_arrive_in_order_with_the_large_ones():
    a, b = await comm_pair()
    values = [os.urandom(length) for length in [30_000] * 100 + [LARGE, 5]]
    await a.write([to_serialize(value) for value in values])
    await a.write("next")
    assert [list(await b.read()), await b.read()] == [values, "next"]


@pytest.mark.parametrize("length", [40_000, 2**21])
@on_a_loop
async def test_more_large_frames_than_are_received_at_once_outlive_the_writers_close(length):
    a, b = await comm_pair()
    values = [bytes([index]) * (length if index % 20 == 0 else 40_000) for index in range(150)]
    await a.write([to_serialize(value) for value in values])
    await a.close()
    assert list(await b.read()) == values


@on_a_loop
async def test_a_peer_that_only_lists_large_frames_gets_few_receives(make_context):
    async with listen(ADDRESS, print) as listener:
        endpoint = make_context().create_worker().connect(listener.get_host_port())
        endpoint.am_send(0, b"\1" * 9, struct.pack("<Q", 5000) + struct.pack("<Q", 2**40) * 5000, reply=True)
        await endpoint.flush()
        await asyncio.sleep(0)
        assert 64 <= len(LoopWorker.current().worker.pending_requests()) < 100


def _cut_short():
    raise EOFError


class CutShort:
    def __reduce__(self):
        return _cut_short, ()


@on_a_loop
async def test_an_eof_error_while_decoding_closes_the_comm():
    a, b = await comm_pair()
    await a.write({"data": to_serialize(CutShort())})
    await assert_closed(b)


@on_a_loop
async def test_repr_shows_both_addresses_and_whether_it_is_closed():
    for comm in await comm_pair():
        assert f"local={comm.local_address} remote={comm.peer_address}" in repr(comm)
        comm.abort()
        assert "closed" in repr(comm)
    assert "closed" not in repr((await comm_pair())[0])


@on_a_loop
async def test_each_sides_local_address_is_the_others_peer_address():
    a, b = await comm_pair()
    assert (a.local_address, a.peer_address) == (b.peer_address, b.local_address)
    assert a.local_address != a.peer_address


@on_a_loop
async def test_a_writer_waits_for_no_reader_and_what_it_wrote_outlives_its_close():
    a, b = await comm_pair()
    messages = [bytes([index]) * length for index, length in enumerate([LARGE, 1, 100_000, 0, LARGE, 9000] * 3)]
    for message in messages:
        await a.write(to_serialize(message))
    await a.close()
    assert [await b.read() for _ in messages] == messages
    await assert_closed(b)


@on_a_loop
@pytest.mark.parametrize("length", [9000, 300_000, 2**21])
async def test_a_slow_reader_holds_little_and_gets_everything(monkeypatch, length):
    monkeypatch.setenv("PYUCP_MAX_UNEXPECTED", "2M")
    monkeypatch.setattr("pyucp.cluster.dask.pipe._READ_AHEAD", 2**20)
    a, b = await comm_pair()
    count = 12 * 2**20 // length
    for index in range(count):
        await a.write(to_serialize(bytes([index % 256]) * length))
    closing = asyncio.create_task(a.close())
    budget = LoopWorker.current().worker._engine.budget
    while b._pipe._inbox_size < 2**20 or not b._pipe._untaken:
        await asyncio.sleep(0.001)
    assert not closing.done()
    for index in range(count):
        assert b._pipe._inbox_size + budget.held < 4 * 2**20 + length
        assert await b.read() == bytes([index % 256]) * length
    await closing
    await assert_closed(b)


@on_a_loop
@pytest.mark.parametrize(("setting", "limit"), [(None, 64 * 2**20), ("1G", 2**30)])
async def test_the_budget_is_small_unless_it_is_set(monkeypatch, setting, limit):
    if setting:
        monkeypatch.setenv("PYUCP_MAX_UNEXPECTED", setting)
    assert LoopWorker.current().worker._engine.budget.limit == limit


@contextlib.contextmanager
def echo_in_a_thread(may_serve):
    """Gives the address of a listener whose event loop is held up until `may_serve` is set."""
    addresses, leave = queue.SimpleQueue(), threading.Event()

    async def echo(comm):
        await comm.write(await comm.read())
        await comm.close()

    async def main():
        async with listen(ADDRESS, echo) as listener:
            addresses.put(listener.contact_address)
            may_serve.wait(60)
            await asyncio.to_thread(leave.wait, 60)

    thread = threading.Thread(target=lambda: asyncio.run(main()))
    thread.start()
    try:
        yield addresses.get(timeout=60)
    finally:
        may_serve.set(), leave.set()
        thread.join()


@on_a_loop
@pytest.mark.parametrize("key", ["none", "secret"])
async def test_a_peer_whose_loop_is_busy_is_no_connect_timeout(monkeypatch, key):
    monkeypatch.setenv("PYUCP_KEY", key)
    with echo_in_a_thread(may_serve := threading.Event()) as address:
        asyncio.get_running_loop().call_later(1.5, may_serve.set)
        comm = await connect(address, timeout=1)
        await comm.write("hello")
        assert await comm.read() == "hello"
        assert comm.local_info["address"] == comm.local_address
        assert comm.local_address.startswith("pyucp://127.0.0.1:")
        await comm.close()


@on_a_loop
async def test_a_wrong_key_is_not_tried_again(monkeypatch):
    monkeypatch.setenv("PYUCP_KEY", "one")
    with echo_in_a_thread(may_serve := threading.Event()) as address:
        may_serve.set()
        monkeypatch.setenv("PYUCP_KEY", "another")
        with pytest.raises(FatalCommClosedError, match="PYUCP_KEY"):
            await connect(address, timeout=600)


@on_a_loop
async def test_a_taken_port_and_a_demand_for_encryption_are_refused_as_dask_expects():
    async with listen(ADDRESS, print) as listener:
        with pytest.raises(OSError, match=str(listener.get_host_port()[1])) as caught:
            await listen(listener.listen_address, print)
        assert caught.value.errno == errno.EADDRINUSE
        with pytest.raises(RuntimeError, match="require encryption"):
            await connect(listener.contact_address, require_encryption=True)
    with pytest.raises(RuntimeError, match="require encryption"):
        listen(ADDRESS, print, require_encryption=True)


@pytest.mark.parametrize(("header", "data"), [(b"odd", b""), (b"\1" * 9, b"x"), (b"\1" * 9, b"\xff" * 8)])
@on_a_loop
async def test_a_ucp_client_that_is_not_dask_is_dropped_and_others_are_served(make_context, header, data):
    accepted = asyncio.Queue()
    async with listen(ADDRESS, accepted.put) as listener:
        endpoint = make_context().create_worker().connect(listener.get_host_port())
        endpoint.am_send(0, header, data, reply=True)
        with pytest.raises(pyucp.ConnectionReset):
            await endpoint.stream_recv(bytearray(1))
        client = await connect(listener.contact_address)
        assert (await accepted.get()).peer_address == client.local_address


@pytest.mark.parametrize("closed", [True, False])
def test_no_socket_or_task_outlives_the_last_comm_or_the_loop(closed, caplog):
    def sockets():
        return {connection.laddr for connection in psutil.Process().net_connections()}

    async def main():
        comms = await comm_pair()
        assert sockets() - before
        if closed:
            await asyncio.gather(*(comm.close() for comm in comms))
            async with asyncio.timeout(30):
                while len(asyncio.all_tasks()) > 1:
                    await asyncio.sleep(0.01)
            assert sockets() <= before
        return comms

    before = sockets()
    assert all(comm.closed() for comm in asyncio.run(main()))
    assert sockets() <= before
    assert not caplog.records


def test_a_scheduler_two_workers_and_a_client_shuffle_an_array():
    example = Path(__file__).parents[2] / "examples" / "dask_shuffle.py"
    finished = subprocess.run([sys.executable, example], capture_output=True, text=True, timeout=110)
    assert finished.returncode == 0, finished.stderr
    assert "shuffle ok" in finished.stdout
    assert finished.stdout.count("worker at pyucp://127.0.0.1:") == 2
    assert "Traceback" not in finished.stderr
