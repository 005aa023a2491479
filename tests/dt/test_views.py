"""Every kind of view, exporter and array subclass, in every call: it is right, or it is refused by name."""

import ctypes
import gc
import pickle
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import as_strided, sliding_window_view

import pyucp
from pyucp.dt.buffers import element_size, iterate, outgoing
from tests.am.routes import connect
from tests.dt.layouts import Tensor
from tests.limits.steps import assert_linear, count_steps
from tests.support import RENDEZVOUS, TIMEOUT, pattern


def by_tag(ends, source, destination):
    pyucp.wait_all([ends.b.tag_recv(destination, 1), ends.near.tag_send(source, 1)], TIMEOUT)


def by_probe(ends, source, destination):
    sent = ends.near.tag_send(source, 1)
    ends.until(ends.b.unexpected_messages)
    pyucp.wait_all([ends.b.tag_probe(1, remove=True).recv(destination), sent], TIMEOUT)


def by_active_message(ends, source, destination):
    inbox = []
    ends.b.set_am_handler(1, inbox.append)
    sent = ends.near.am_send(1, data=source)
    ends.until(lambda: inbox)
    pyucp.wait_all([inbox[0].recv(destination), sent], TIMEOUT)


def by_stream(ends, source, destination):
    pyucp.wait_all([ends.far.stream_recv(destination, waitall=True), ends.near.stream_send(source)], TIMEOUT)


def by_put_and_get(ends, source, destination):
    memory, rkey = ends.region(len(iterate(source, False)))
    pyucp.wait_all([ends.near.put(source, memory.address, rkey), ends.near.flush()], TIMEOUT)
    ends.near.get(destination, memory.address, rkey).wait(TIMEOUT)


every_call = pytest.mark.parametrize("move", [by_tag, by_probe, by_active_message, by_stream, by_put_and_get])

TABLE = np.dtype([("x", "f8"), ("owner", "i8"), ("z", "f8")])
PADDED = np.dtype([("x", "u1"), ("owner", "u1"), ("z", "f8"), ("last", "u2")], align=True)
DATED = np.dtype([("x", "M8[s]"), ("owner", "i8"), ("z", "i4", (2,))])


def filled(rows, dtype, seed):
    """Records that own their memory, with every byte set, padding included."""
    records = np.empty(rows, dtype)
    records.view(np.uint8)[:] = np.random.default_rng(seed).integers(1, 64, records.nbytes)
    return records


def raw(records):
    return np.ascontiguousarray(records.view(f"V{records.itemsize}")).tobytes()


SOME_FIELDS = {
    "two": lambda table: table[["x", "z"]],
    "out of order": lambda table: table[["z", "x"]],
    "first": lambda table: table[["x"]],
    "strided": lambda table: table[["x", "z"]][::-2],
    "recarray": lambda table: table.view(np.recarray)[["x", "z"]],
    "transposed": lambda table: table.reshape(2, -1).T[["x", "z"]],
}


@every_call
@pytest.mark.parametrize("rows", [4, RENDEZVOUS // 16])
def test_a_view_of_some_fields_is_received_into_as_numpy_assigns_to_it(make_context, move, rows):
    ends = connect(make_context, "address")
    for dtype in TABLE, PADDED, DATED:
        for view in SOME_FIELDS.values():
            source, table, expected = filled(rows, dtype, 1), filled(rows, dtype, 2), filled(rows, dtype, 2)
            for name in view(source).dtype.names:
                view(expected)[name] = view(source)[name]
            move(ends, view(source), view(table))
            assert raw(table) == raw(expected)


@pytest.mark.parametrize("rows", [2, 1000])
def test_zeros_travel_in_place_of_the_fields_that_a_view_leaves_out(rows):
    table, expected = filled(rows, TABLE, 1), filled(rows, TABLE, 1)
    expected["owner"] = 0
    view, laid_over_bytes = table[["x", "z"]], table.view(np.uint8).copy().view(TABLE)[["x", "z"]]
    for buffer in view, [view], memoryview(view), pickle.PickleBuffer(view), laid_over_bytes, list(view):
        assert bytes(outgoing(buffer)[:]) == raw(expected)


def test_the_header_of_an_active_message_leaves_out_fields_too(make_context):
    ends, inbox, table = connect(make_context, "address"), [], np.array([(1, 2, 3)], TABLE)
    ends.b.set_am_handler(1, inbox.append)
    ends.near.am_send(1, table[["x", "z"]])
    ends.until(lambda: inbox)
    assert np.frombuffer(inbox[0].header, TABLE).tolist() == [(1, 0, 3)]


@given(cuts=st.lists(st.integers(0, 5 * PADDED.itemsize)), over_bytes=st.booleans(), order=st.randoms())
def test_fragments_cut_anywhere_leave_a_field_that_looks_like_padding_alone(cuts, over_bytes, order):
    source, table, expected = filled(5, PADDED, 1), filled(5, PADDED, 2), filled(5, PADDED, 2)
    names = ["x", "z", "last"]
    for name in names:
        expected[name] = source[name]
    if over_bytes:
        table = table.view(np.uint8).copy().view(PADDED)
    edges = sorted({0, *cuts, source.nbytes})
    spans = list(map(slice, edges, edges[1:]))
    order.shuffle(spans)
    for span in spans:
        iterate(table[names], True)[span] = raw(source)[span]
    assert raw(table) == raw(expected)


def test_a_view_of_nested_records_leaves_the_inner_field_alone():
    table = filled(3, [("inner", TABLE, (2,)), ("outer", "i8")], 1)
    owners, outer = table["inner"]["owner"].copy(), table["outer"].copy()
    for view in table["inner"][["x", "z"]], table.view([("inner", table["inner"][["x", "z"]].dtype, 2), ("n", "i8")]):
        assert np.array_equal(table["outer"], outer)
        iterate(view, True)[:] = bytes(view.nbytes)
        assert np.array_equal(table["inner"]["owner"], owners)
        assert not table["inner"]["x"].any()


@every_call
@pytest.mark.parametrize("rows", [4, RENDEZVOUS // 16])
@pytest.mark.parametrize("step", [1, 2])
def test_whole_records_travel_with_their_padding(make_context, move, rows, step):
    source, destination = filled(rows, PADDED, 1)[::step], filled(rows, PADDED, 2)[::step]
    move(connect(make_context, "address"), source, destination)
    assert raw(destination) == raw(source)


def test_whole_records_can_be_mapped_and_some_of_their_fields_cannot(make_context):
    context, table = make_context(), filled(4, PADDED, 1)
    memory = table.view(np.uint8).copy()
    for whole in table, table.view(np.recarray), np.frombuffer(bytearray(memory), PADDED):
        assert context.mem_map(whole).view == raw(table)
    with pytest.raises(pyucp.InvalidParam, match="can be mapped"):
        context.mem_map(table[["x", "z"]])


class HasMaskField(ctypes.Structure):
    _fields_ = (("mask", ctypes.c_uint8), ("Ozone", ctypes.c_double))


@every_call
@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning", "ignore::DeprecationWarning")
def test_subclasses_that_are_only_their_elements_arrive_equal(make_context, move, tmp_path):
    ends, count = connect(make_context, "address"), iter(range(9))
    for dtype, wrap in [
        ("f8", lambda array: np.asmatrix(array.reshape(2, 3)).T),
        ("M8[s]", lambda array: np.asmatrix(array.reshape(2, 3))),
        ("S3", lambda array: array.view(np.char.chararray)[::2]),
        ([("mask", "u1"), ("unit", ">i2")], lambda array: array.view(np.recarray)),
        ("i4", lambda array: array.tofile(path := tmp_path / str(next(count))) or np.memmap(path, "i4")[::-1]),
        ("u8", lambda array: (ctypes.c_void_p * 6).from_buffer(array)),
        ("u8", lambda array: HasMaskField.from_buffer(array)),
        ("c16", lambda array: memoryview(array)[::2]),
        (PADDED, lambda array: memoryview(array)[1:]),
    ]:
        source, destination = wrap(filled(6, dtype, 1)), wrap(filled(6, dtype, 2))
        move(ends, source, destination)
        if isinstance(source, np.ndarray):
            assert destination.tobytes() == source.tobytes()
        else:
            assert bytes(destination) == bytes(source)


class Metres(np.ndarray):
    unit = "m"


class TensorInMetres(Tensor):
    units = "m"


class NegatedTensor(Tensor):
    def is_neg(self):
        return True


class HoldsObject(ctypes.Structure):
    _fields_ = (("number", ctypes.c_int), ("object", ctypes.py_object))


class InheritsObject(HoldsObject):
    _fields_ = (("more", ctypes.c_int),)


class MayHoldObject(ctypes.Union):
    _fields_ = (("number", ctypes.c_int), ("objects", ctypes.py_object * 2))


OBJECTS = np.zeros(2, [("x", "f8"), ("inner", [("object", "O", (2,))]), ("z", "f8")])
MASKED = np.ma.masked_equal([1.0, -9.0], -9.0)
REFUSED = {
    "masked": (MASKED, "masked array"),
    "masked with nothing hidden": (np.ma.zeros(2), "masked array"),
    "masked dates": (np.ma.zeros(2, "M8[s]"), "masked array"),
    "a masked record": (np.ma.zeros(2, TABLE)[0], "masked array"),
    "a memoryview of masked": (memoryview(MASKED), "masked array"),
    "a unit": (np.zeros(2).view(Metres), r"Metres has a unit \(m\)"),
    "a tensor with a unit": (TensorInMetres(np.zeros(2)), "has a unit"),
    "a negated tensor": (NegatedTensor(np.zeros(2)), "other sign"),
    "nested objects": (OBJECTS, "Python objects"),
    "objects between the fields": (OBJECTS[["x", "z"]], "Python objects"),
    "a memoryview that hides objects": (memoryview(OBJECTS[["x", "z"]]), "Python objects"),
    "objects cast to bytes": (memoryview(np.array([None])).cast("B"), "Python objects"),
    "py_object": ((ctypes.py_object * 2)(1, 2), "Python objects"),
    "py_object cast to bytes": (memoryview(HoldsObject()).cast("B"), "Python objects"),
    "an inherited py_object": (InheritsObject(), "Python objects"),
    "py_object in a union": ((MayHoldObject * 2)(), "Python objects"),
    "C strings": ((ctypes.c_char_p * 2)(b"a", b"b"), "holds pointers"),
    "wide C strings": ((ctypes.c_wchar_p * 2)("a", "b"), "holds pointers"),
    "a pointer": (ctypes.pointer(ctypes.c_int()), "holds pointers"),
    "a function": (ctypes.CFUNCTYPE(None)(print), "holds pointers"),
    "a sliced memoryview of some fields": (memoryview(np.zeros(4, TABLE)[["x", "z"]])[1:], "leave out some fields"),
}
if hasattr(np.dtypes, "StringDType"):
    REFUSED["strings of any length"] = (np.array(["a" * 99], np.dtypes.StringDType()), "StringDType")

SHARED = memoryview(bytearray(8))
OVERLAPPING = {
    "broadcast": as_strided(np.zeros(3), (2, 3), (0, 8)),
    "windows": sliding_window_view(np.zeros(5), 3, writeable=True),
    "half elements": as_strided(np.zeros(3), (3,), (4,)),
    "dates": as_strided(np.zeros(1, "M8[s]"), (2,), (0,)),
    "a memoryview": memoryview(as_strided(np.zeros(1), (2,), (0,))),
    "a tensor": Tensor(as_strided(np.zeros(3), (2, 3), (0, 8))),
    "one entry twice": [bytearray(4)] * 2,
    "one strided entry twice": [np.zeros(4)[::2]] * 2,
    "a row and a column": [(SQUARE := np.zeros((3, 3)))[1], SQUARE[:, 2]],
    "one entry in two lists": [[SHARED], [SHARED]],
    "a field twice": [(RECORDS := np.zeros(2, TABLE))[["x", "z"]], RECORDS["z"]],
    "entries that share a byte": [SHARED[3:], bytearray(1), SHARED[:4]],
}


@pytest.mark.parametrize("case", [*REFUSED, *OVERLAPPING])
def test_every_call_refuses_by_name_and_takes_no_message(make_context, case):
    buffer, complaint = REFUSED.get(case) or (OVERLAPPING[case], "overlap in memory")
    ends, inbox = connect(make_context, "address"), []
    memory, rkey = ends.region(64)
    ends.b.set_am_handler(1, inbox.append)
    ends.near.tag_send(b"tag", 1)
    ends.near.am_send(1, data=b"active")
    ends.until(lambda: inbox and ends.b.unexpected_messages())
    probed = ends.b.tag_probe(1, remove=True)
    calls = [probed.recv, inbox[0].recv, ends.far.stream_recv, lambda each: ends.b.tag_recv(each, 1)]
    calls += [lambda each: ends.near.get(each, memory.address, rkey)]
    if case in REFUSED:
        calls += [ends.near.stream_send, make_context().mem_map, lambda each: ends.near.tag_send(each, 2)]
        calls += [lambda each: ends.near.am_send(1, each), lambda each: ends.near.am_send(1, data=each)]
        calls += [lambda each: ends.near.put(each, memory.address, rkey)]
    for call in calls:
        for each in buffer, [bytearray(1), buffer]:
            with pytest.raises(pyucp.InvalidParam, match=complaint):
                call(each)
    tagged, active = bytearray(3), bytearray(6)
    pyucp.wait_all([probed.recv(tagged), inbox[0].recv(active)], TIMEOUT)
    assert (tagged, active) == (b"tag", b"active")


@given(axes=st.lists(st.tuples(st.integers(1, 4), st.integers(-12, 12)), min_size=1, max_size=3))
def test_a_destination_is_refused_exactly_when_two_elements_share_a_byte(axes):
    shape, strides = zip(*axes, strict=True)
    array = as_strided(np.zeros(256, np.uint16)[128:], shape, strides)
    touched = [np.dot(index, strides) + byte for index in np.ndindex(shape) for byte in (0, 1)]
    assert bytes(iterate(array, False)[:]) == array.tobytes()
    if len(set(touched)) < len(touched):
        with pytest.raises(pyucp.InvalidParam, match="overlap in memory"):
            iterate(array, True)
    else:
        iterate(array, True)[:] = pattern(array.nbytes)
        assert array.tobytes() == pattern(array.nbytes)


def test_the_entries_of_a_list_may_interleave():
    matrix, table = np.zeros((2, 3), np.uint8), np.zeros(2, "u1,u1,u1")
    iterate(list(matrix.T), True)[:] = bytes(range(6))
    iterate([table[["f0", "f2"]], table["f1"]], True)[:] = bytes(range(8))
    assert (matrix.tolist(), table.tolist()) == ([[0, 2, 4], [1, 3, 5]], [(0, 6, 2), (3, 7, 5)])


def test_a_plain_field_of_records_that_hold_objects_is_a_buffer():
    table = np.array([(1.0, "kept"), (2.0, "too")], [("x", "f8"), ("name", "O")])
    iterate(table["x"], True)[:] = np.array([3.0, 4.0]).tobytes()
    assert table.tolist() == [(3.0, "kept"), (4.0, "too")]


def test_a_stream_counts_the_elements_of_any_exporter():
    assert [element_size(each) for each in ((ctypes.c_double * 3)(), np.zeros(1, "M8[s]"), [bytearray(2)])] == [8, 8, 1]


class OldTensor(Tensor):
    """A producer from before version 1 of DLPack, whose capsule has no flags."""

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


class ImmutableTensor(OldTensor):
    def __getitem__(self, index):
        return self.array[index]


@every_call
@pytest.mark.parametrize("kind", [Tensor, OldTensor])
def test_a_dlpack_tensor_of_any_version_is_received_into(make_context, move, kind):
    ends = connect(make_context, "address")
    for view in np.ravel, np.transpose, lambda array: array[::-1, 1::2], lambda array: array[1, 1, ...]:
        source, whole, expected = np.arange(12.0).reshape(3, 4), np.zeros((3, 4)), np.zeros((3, 4))
        view(expected)[...] = view(source)
        move(ends, kind(view(source)), kind(view(whole)))
        assert np.array_equal(whole, expected)


def test_an_immutable_tensor_is_sent_and_never_written():
    tensor = ImmutableTensor(np.ones(2))
    assert bytes(iterate(tensor, False)[:]) == tensor.array.tobytes()
    with pytest.raises(pyucp.InvalidParam, match="read-only ImmutableTensor"):
        iterate(tensor, True)


def test_a_tensors_memory_lives_as_long_as_its_iterator():
    tensor = OldTensor(np.zeros(4))
    array, iterator = weakref.ref(tensor.array), iterate(tensor, True)
    del tensor
    gc.collect()
    assert array() is not None
    del iterator
    gc.collect()
    assert array() is None


@pytest.mark.parametrize("dtype", [PADDED, np.dtype([("x", "u1"), ("owner", "u1"), ("z", "f8")])])
def test_a_narrow_field_of_records_laid_over_bytes_is_neither_sent_nor_mapped(make_context, dtype):
    table, expected = filled(4, dtype, 1).view(np.uint8).copy().view(dtype), np.zeros(4, dtype)
    names = [name for name in dtype.names if name != "owner"]
    for name in names:
        expected[name] = table[name]
    assert bytes(outgoing(table[names])[:]) == raw(expected)
    with pytest.raises(pyucp.InvalidParam, match="can be mapped"):
        make_context().mem_map(table[names])


def test_records_with_holes_that_are_laid_over_a_buffer_leave_the_bytes_in_the_holes_alone():
    memory = bytearray(b"abcdefghij")
    view = np.frombuffer(memory, np.dtype([("x", "u2"), ("owner", "u1"), ("z", "u2")])[["x", "z"]])
    assert bytes(outgoing(view)[:]) == b"ab\0defg\0ij"
    iterate(view, True)[:] = b"0123456789"
    assert memory == b"01c3456h89"


@given(data=st.data(), dtype=st.sampled_from(["u1", "u8", "S3"]))
def test_a_long_list_is_refused_exactly_if_two_entries_share_an_element(data, dtype):
    matrix = np.arange(6 * 40).reshape(6, 40)
    columns = data.draw(st.lists(st.integers(0, 39), min_size=12, unique=True))
    row, start, step = data.draw(st.tuples(st.integers(0, 5), st.integers(0, 39), st.sampled_from([1, -1, 7])))
    places = [*(np.s_[:: (-1) ** column, column] for column in columns), np.s_[row, start : start + 2 * step : step]]
    covered = np.concatenate([matrix[place] for place in places])
    memory = np.zeros(matrix.shape, dtype)
    entries = [memory[place] for place in places]
    if len(set(covered)) < len(covered):
        with pytest.raises(pyucp.InvalidParam, match="overlap in memory"):
            iterate(entries, True)
    else:
        assert len(iterate(entries, True)) == len(covered) * memory.itemsize


def test_checking_the_columns_of_a_matrix_for_overlap_is_linear():
    assert_linear(lambda count: count_steps(lambda: iterate(list(np.zeros((2, count)).T), True)))
