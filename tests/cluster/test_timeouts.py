"""A World's messages under asyncio's timeouts, and beyond the receiver's budget."""

import asyncio

import numpy as np
import pytest

import pyucp
from pyucp.cluster import World


@pytest.mark.parametrize("call", ["recv", "recv_array"])
@pytest.mark.parametrize("length", [1, 500_000])
def test_a_timeout_never_costs_a_message(make_context, call, length):
    async def send(world):
        for number in range(20):
            await world.send(np.full(length, number), 1)
            await asyncio.sleep(0)

    async def receive(world):
        numbers, buffer, steps = [], np.empty(length, int), 0
        while len(numbers) < 20:
            task = asyncio.ensure_future(world.recv(buffer) if call == "recv" else world.recv_array())
            steps += 1
            for _ in range(1 + steps % 7):
                await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
            if not task.cancelled():
                array = buffer if call == "recv" else task.result().array.view(int)
                assert array[0] == array[-1]
                numbers.append(array[0])
        return numbers

    async def main():
        context = make_context()
        a, b = World.from_workers(context.create_worker(on_exception=reports.append) for _ in range(2))
        async with asyncio.timeout(30):
            return (await asyncio.gather(send(a), receive(b)))[1]

    reports = []
    assert asyncio.run(main()) == list(range(20))
    assert not reports


def test_collectives_and_closing_go_on_while_sends_wait_for_room(make_context, caplog):
    context = make_context(MAX_UNEXPECTED="1M")
    a, b = worlds = World.from_workers(context.create_worker() for _ in range(2))
    sent = [a.send(bytes(50_000), 1) for _ in range(100)]
    assert pyucp.wait_all([world.allreduce(1) for world in worlds], 30) == [2, 2]
    assert not sent[-1].done
    a.leave()
    with pytest.raises(pyucp.ConnectionReset, match="rank 0 has closed its World"):
        b.recv(bytearray(1), 0, tag=9).wait(30)
    b.close(30)
    a.close(30)
    pyucp.wait_all(sent, 30)
    assert "100 of its messages never received" in caplog.text
