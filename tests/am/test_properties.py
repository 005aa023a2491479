from hypothesis import given, settings
from hypothesis import strategies as st

import pyucp
from pyucp.testing import SimulatedDevice, Simulation
from tests.support import pattern

SENDS = st.tuples(
    st.integers(0, 1),  # who sends
    st.sampled_from([0, 1, 100, -1]),  # the header's length; -1 is the most allowed
    st.integers(0, 60) | st.integers(0, 12_000),
    st.booleans(),  # with a reply endpoint
    st.sampled_from(["now", "later", "decline"]),
)


@settings(max_examples=100)
@given(st.integers(0, 2**32), st.sampled_from(["0", "64", "5000", "inf"]), st.lists(SENDS, min_size=1, max_size=8))
def test_each_message_reaches_its_handler_once_whole_and_in_order(seed, threshold, plan):
    with Simulation(seed, {"RNDV_THRESH": threshold}) as sim:
        workers = [sim.create_worker(), sim.create_worker()]
        endpoints = [workers[0].connect(workers[1].address), workers[1].connect(workers[0].address)]
        arrived, requests = [], []
        buffers = [bytearray(size) for _, _, size, _, _ in plan]
        headers = [pattern(step[1] % (workers[0].max_am_header + 1), 99) for step in plan]

        def handler(message):
            arrived.append(message)
            if plan[message.am_id][-1] == "now":
                requests.append(message.recv(buffers[message.am_id]))
            elif plan[message.am_id][-1] == "decline":
                message.decline()

        for number, (side, _, size, reply, _) in enumerate(plan):
            workers[1 - side].set_am_handler(number, handler)
            requests.append(endpoints[side].am_send(number, headers[number], pattern(size, number), reply=reply))
        sim.run()
        requests += [m.recv(buffers[m.am_id]) for m in reversed(arrived) if plan[m.am_id][-1] == "later"]
        pyucp.wait_all(requests)

        for side in 0, 1:
            sent = [number for number, step in enumerate(plan) if step[0] == side]
            assert [message.am_id for message in arrived if message.am_id in sent] == sent
        for message in arrived:
            side, _, size, reply, answer = plan[number := message.am_id]
            assert (message.header, message.length) == (headers[number], size)
            assert message.reply_ep is (endpoints[1 - side] if reply else None)
            assert buffers[number] == (bytes(size) if answer == "decline" else pattern(size, number))


@settings(max_examples=100)
@given(st.integers(0, 2**32), st.sampled_from(["0", "inf"]), st.integers(0, 1), st.integers(0, 40))
def test_after_a_crash_at_any_step_nothing_hangs_and_no_part_of_a_message_is_delivered(seed, threshold, victim, steps):
    with Simulation(seed, {"RNDV_THRESH": threshold}) as sim:
        a, b = workers = sim.create_worker(), sim.create_worker()
        buffer, fetches = bytearray(20_000), []
        b.set_am_handler(1, lambda message: fetches.append(message.recv(buffer)))
        sent = a.connect(b.address).am_send(1, b"head", pattern(20_000))
        for _ in range(steps):
            sim.step()
        sim.crash(workers[victim])
        sim.run()
        assert all(request.done for request in [sent, *fetches])
        assert all(fetch.status < 0 or buffer == pattern(20_000) for fetch in fetches)


@settings(max_examples=50)
@given(st.integers(0, 2**32), st.sampled_from([0, 9, -1]), st.lists(st.integers(0, 30_000), min_size=1, max_size=4))
def test_fragments_that_race_over_two_rails_make_whole_messages(seed, header_length, sizes):
    devices = [SimulatedDevice("near"), SimulatedDevice("far", latency=8e-6)]
    with Simulation(seed, {"MAX_EAGER_RAILS": "2"}, devices=devices, keep_events=False) as sim:
        a, b, arrived = sim.create_worker(), sim.create_worker(), {}
        endpoint, header = a.connect(b.address), pattern(header_length % (a.max_am_header + 1))
        for number, size in enumerate(sizes):
            b.set_am_handler(number, lambda message: arrived.update({message.am_id: (message.header, message.data)}))
            endpoint.am_send(number, header, pattern(size, number), protocol="eager")
        endpoint.flush().wait()
        assert len(endpoint.transports) == 2
        assert arrived == {number: (header, pattern(size, number)) for number, size in enumerate(sizes)}
