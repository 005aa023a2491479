"""Finding the buffer that a PUT names."""

from pyucp.transports.tcp.targets import PutTargets
from tests.limits.steps import assert_linear, count_steps


def test_puts_to_many_buffers_in_any_order_are_linear():
    def cost(count):
        targets, buffers = PutTargets(0), [bytearray(8) for _ in range(count)]
        regions = [targets.register(memoryview(buffer), True) for buffer in buffers]

        def put_to_each():
            for region in reversed(regions):
                targets.place(region.address + 1, 1, lambda: None).view[:] = b"!"

        steps = count_steps(put_to_each)
        assert all(buffer[1:2] == b"!" for buffer in buffers)
        return steps

    assert_linear(cost)
