"""Any layout to any layout, by every operation, with fragments that cut elements anywhere."""

import math

import attrs
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import pyucp
from pyucp.dt.buffers import iterate
from pyucp.testing import Simulation
from tests.dt.layouts import Packer, contents
from tests.support import pattern

DTYPES = ["u1", ">i2", "f4", "f8", "c16", "S3", "M8[ns]", [("a", "u1"), ("b", "<i4")]]
GUARD = 0xEE


@attrs.frozen
class Array:
    """A view of a larger array: its axes in any order, each with any step, and a margin all round."""

    dtype: object
    shape: tuple
    steps: tuple
    order: tuple

    @property
    def nbytes(self):
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def make(self, data, backings):
        dtype = np.dtype(self.dtype)
        outer = [length * abs(step) + (step != 1) * 2 for length, step in zip(self.shape, self.steps, strict=True)]
        backing = np.full(math.prod(outer) * dtype.itemsize, GUARD, np.uint8)
        backings.append(backing)
        whole = backing.view(dtype).reshape([outer[axis] for axis in self.order]).transpose(np.argsort(self.order))
        view = whole[(..., *(slice(None) if step == 1 else slice(1, -1) for step in self.steps))]
        view = view[(..., *(slice(None, None, step) for step in self.steps))]
        view[...] = np.frombuffer(data, dtype).reshape(self.shape)
        return view


@st.composite
def arrays(draw):
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 7, 12, 0]), max_size=3))
    steps = [draw(st.sampled_from([1, -1, 2, -3])) for _ in shape]
    return Array(draw(st.sampled_from(DTYPES)), tuple(shape), tuple(steps), draw(st.permutations(range(len(shape)))))


LAYOUTS = st.one_of(
    arrays(),
    st.lists(arrays(), max_size=3),  # an iov
    st.tuples(st.integers(0, 5000), st.sampled_from([None, 7, 1000])),  # a packer, and how much it packs at once
)


def size_of(layout):
    if isinstance(layout, tuple):
        return layout[0]
    return layout.nbytes if isinstance(layout, Array) else sum(array.nbytes for array in layout)


def make(layout, data, backings):
    if isinstance(layout, Array):
        return layout.make(data, backings)
    if isinstance(layout, tuple):
        return Packer(data, layout[1])
    ends = np.cumsum([0, *(array.nbytes for array in layout)])
    return [array.make(data[ends[index] : ends[index + 1]], backings) for index, array in enumerate(layout)]


def unguarded(size, seed):
    """So that whatever is written outside a view shows in the count of guard bytes."""
    return pattern(size, seed).replace(bytes([GUARD]), b"\1")


def guards(backings):
    return sum(int((backing == GUARD).sum()) for backing in backings)


def by_tag(sim, a, b, source, destination, length):
    pyucp.wait_all([a.connect(b.address).tag_send(source, 1), b.tag_recv(destination, 1)])


def by_unexpected_tag(sim, a, b, source, destination, length):
    sent = a.connect(b.address).tag_send(source, 1)
    sim.run()
    pyucp.wait_all([sent, b.tag_recv(destination, 1)])


def by_am(sim, a, b, source, destination, length):
    receives = []
    b.set_am_handler(1, lambda message: receives.append(message.recv(destination)))
    a.connect(b.address).am_send(1, b"header", source).wait()
    sim.run()
    assert receives[0].result() == length


def by_stream(sim, a, b, source, destination, length):
    sender = a.connect(b.address)
    sender.stream_send(source)
    sender.stream_send(contents(destination)[length:])
    b.connect(a.address).stream_recv(destination, waitall=True).wait()


def by_rma(sim, a, b, source, destination, length):
    endpoint, memory = a.connect(b.address), sim.mem_map(bytearray(contents(destination)))
    rkey = endpoint.unpack_rkey(memory.pack_rkey())
    endpoint.put(source, memory.address, rkey)
    a.fence()
    endpoint.get(destination, memory.address, rkey).wait()


@settings(max_examples=300)
@given(
    st.integers(0, 2**32),
    st.sampled_from(["0", "inf"]),
    st.sampled_from([by_tag, by_unexpected_tag, by_am, by_stream, by_rma]),
    st.lists(LAYOUTS, min_size=2, max_size=2),
)
def test_rules_68_and_69_any_layout_goes_to_any_layout_and_nothing_else_changes(seed, threshold, move, layouts):
    source_layout, destination_layout = sorted(layouts, key=size_of)
    data, before, backings = unguarded(size_of(source_layout), 1), unguarded(size_of(destination_layout), 2), []
    source, destination = make(source_layout, data, backings), make(destination_layout, before, backings)
    untouched = guards(backings)
    with Simulation(seed, {"RNDV_THRESH": threshold}, keep_events=False) as sim:
        move(sim, sim.create_worker(), sim.create_worker(), source, destination, len(data))
    assert contents(destination) == data + before[len(data) :]
    assert (contents(source), guards(backings)) == (data, untouched)


@settings(max_examples=200)
@given(LAYOUTS, st.lists(st.floats(0, 1), max_size=5), st.randoms())
def test_an_iterator_packs_and_unpacks_any_spans_in_any_order(layout, fractions, random):
    size, backings = size_of(layout), []
    old, new = unguarded(size, 1), unguarded(size, 2)
    buffer = make(layout, old, backings)
    untouched, iterator = guards(backings), iterate(buffer, True)
    cuts = sorted([0, size, *(int(fraction * size) for fraction in fractions)])
    spans = list(map(slice, cuts, cuts[1:]))
    random.shuffle(spans)
    assert (len(iterator), [iterator[span] for span in spans]) == (size, [old[span] for span in spans])
    for span in spans:
        iterator[span] = new[span]
    assert (contents(buffer), guards(backings)) == (new, untouched)
