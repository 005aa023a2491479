import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import pyucp
from pyucp.testing import Simulation
from tests.am.routes import failure
from tests.support import pattern

SEEDS = st.integers(0, 2**32)
LENGTHS = st.integers(0, 12) | st.integers(0, 9000)
SIDES = st.integers(0, 1)
STEPS = st.one_of(
    st.tuples(st.just("send"), SIDES, LENGTHS),
    st.tuples(st.just("receive"), SIDES, st.tuples(LENGTHS, st.sampled_from([1, 3, 8]), st.booleans())),
    st.tuples(st.just("run"), SIDES, st.integers(1, 30)),
)


@settings(max_examples=150)
@given(SEEDS, st.lists(STEPS, min_size=4, max_size=20))
def test_any_split_in_gives_the_same_bytes_out_both_ways(seed, steps):
    with Simulation(seed) as sim:
        a, b = sim.create_worker(), sim.create_worker()
        endpoints = a.connect(b.address), b.connect(a.address)
        written, sends, receives = [b"", b""], [], ([], [])

        def send(side, length):
            data = pattern(length, len(sends))
            written[side] += data
            sends.append(endpoints[side].stream_send(data))

        for verb, side, argument in steps:
            if verb == "send":
                send(side, argument)
            elif verb == "receive":
                count, element, waitall = argument
                buffer = np.zeros(count, f"S{element}")
                receives[side].append((endpoints[side].stream_recv(buffer, waitall=waitall), buffer, waitall))
            else:
                for _ in range(argument):
                    sim.step()
        for side in 0, 1:
            send(1 - side, sum(buffer.nbytes for _, buffer, _ in receives[side]))  # enough to end every receive
        pyucp.wait_all(sends)
        sim.run()

        for side in 0, 1:
            taken = b""
            for receive, buffer, waitall in receives[side]:
                count = receive.result()
                assert count == buffer.nbytes if waitall or not buffer.size else count > 0
                assert count % buffer.itemsize == 0
                assert not any(buffer.tobytes()[count:])
                taken += buffer.tobytes()[:count]
            assert taken + b"".join(iter(endpoints[side].stream_recv_data, None)) == written[1 - side]


@settings(max_examples=60)
@given(SEEDS, st.integers(0, 40))
def test_a_crashed_sender_leaves_a_prefix_and_its_length(seed, steps):
    with Simulation(seed) as sim:
        a, b = sim.create_worker(), sim.create_worker()
        data, buffer = pattern(30_000), bytearray(30_001)
        a.connect(b.address).stream_send(data)
        receive = b.connect(a.address).stream_recv(buffer, waitall=True)
        for _ in range(steps):
            sim.step()
        sim.crash(a)
        sim.run()
        error = failure(receive)
        assert isinstance(error, ConnectionError)
        assert buffer == data[: error.length].ljust(len(buffer), b"\0")


@settings(max_examples=60)
@given(st.lists(st.sampled_from(["post", "post", "send"]) | st.integers(0, 40), max_size=60))
def test_receives_canceled_anywhere_in_the_queue_leave_the_bytes_to_the_others_in_order(steps):
    with Simulation(0) as sim:
        a, b = sim.create_worker(), sim.create_worker()
        near, far, receives, sent = a.connect(b.address), b.connect(a.address), [], b""
        for number, step in enumerate(steps):
            if step == "post":
                receives.append((far.stream_recv(buffer := bytearray(1), waitall=number % 2), buffer))
            elif step == "send":
                near.stream_send(data := pattern(number % 3, number))
                sent += data
                sim.run()
            elif receives:
                receive, _ = receives[step % len(receives)]
                assert (not receive.done) == receive.cancel()
        taken = b"".join(buffer for receive, buffer in receives if receive.status is pyucp.Status.OK)
        pending = [receive for receive, _ in receives if not receive.done]
        assert taken + b"".join(iter(far.stream_recv_data, None)) == sent
        assert ["behind" in receive.explain() for receive in pending] == [n > 0 for n in range(len(pending))]
