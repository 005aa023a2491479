import attrs
from hypothesis import given
from hypothesis import strategies as st

from pyucp.config.reading import read_settings
from pyucp.proto.lane import LaneConfig, LinkConfig
from pyucp.proto.protocol import Operation
from pyucp.proto.rails import Rails
from pyucp.proto.select import Selector
from pyucp.testing import SimulatedDevice

DEVICE = SimulatedDevice(segment_size=1024).as_device()


def choose(bandwidths, limits=None, **options):
    am, *others = (
        LaneConfig(attrs.evolve(DEVICE, name=f"d{number}", bandwidth=bandwidth, max_access=limit))
        for number, (bandwidth, limit) in enumerate(zip(bandwidths, limits or [1024] * len(bandwidths), strict=False))
    )
    query = Selector((), read_settings({}, isolated=True)).query(
        Operation.PUT, memoryview, LinkConfig(am, tuple(others))
    )
    return Rails.choose(query, range(len(bandwidths)), 3, **options)


@given(
    bandwidths=st.lists(st.floats(1e6, 1e7), min_size=1, max_size=4),
    limits=st.lists(st.integers(64, 5000), min_size=4, max_size=4),
    length=st.integers(1, 20_000),
    min_chunk=st.integers(0, 4000),
    header=st.sampled_from([0, 48]),
)
def test_the_turns_cover_a_message_and_none_is_over_its_lanes_limit(bandwidths, limits, length, min_chunk, header):
    rails, offset = choose(bandwidths, limits, min_chunk=min_chunk), 0
    while offset < length:
        rail, end = rails.cut(offset, length, header)
        assert 0 < end - offset <= limits[rail.lane] - header
        assert rails.cut(end - 1, length, header) == (rail, end)
        offset = end
    assert offset == length


def test_the_fastest_lanes_are_taken_unless_the_first_must_lead():
    assert choose([1e9, 8e9, 4e9, 6e9, 7e9]).lanes == (1, 4, 3)
    assert choose([1e9, 8e9, 1.9e9], keep_first=True).lanes == (0, 1)


def test_shares_are_printed_as_ucx_info_prints_them():
    assert str(choose([1e9] * 3)) == "34% on sim/d0, 34% on sim/d1 and 32% on sim/d2"
