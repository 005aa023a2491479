"""Numbers, lists, views and subclasses of arrays: in each call of a World, each is right or is refused by name."""

import collections
import json
import math

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import pyucp
from pyucp.cluster.collectives import operations
from tests.cluster.test_collectives import check_all, each, simulate
from tests.cluster.test_in_step import CALLS, assert_all_fail


def typed(values):
    return [(type(value), value) for value in values]


@pytest.mark.parametrize("value", [True, 7, -(2**63), 2**63, -(10**40), 1.5, 2j, np.float32(1.5), np.int8(3)], ids=repr)
@pytest.mark.parametrize("small", [0, operations.SMALL])
def test_a_number_comes_back_as_the_kind_of_number_that_it_was(value, small, monkeypatch):
    monkeypatch.setattr(operations, "SMALL", small)
    _, worlds = simulate(3)
    total = value + value + value
    assert typed(each(worlds, lambda w: w.allreduce(value))) == typed([total] * 3)
    assert typed(each(worlds, lambda w: w.reduce(value, root=1))) == typed([None, total, None])
    assert typed(each(worlds, lambda w: w.broadcast(None if w.rank else value))) == typed([value] * 3)


def test_scatter_gives_what_indexing_does_and_an_array_of_no_axes_stays_one():
    _, worlds = simulate(2)
    assert json.dumps(each(worlds, lambda w: w.scatter([4, 5]))) == "[4, 5]"
    assert typed(each(worlds, lambda w: w.scatter(np.array([4, 5], "u1")))) == typed([np.uint8(4), np.uint8(5)])
    assert typed(each(worlds, lambda w: w.allreduce(np.array(1)))) == typed([np.array(2)] * 2)
    assert typed(each(worlds, lambda w: w.allreduce(bool(w.rank), "and"))) == typed([False] * 2)


def test_python_integers_are_exact_under_every_operation():
    _, worlds = simulate(3)
    a, b, c = values = [2**62 + 1, -(3**90), 2**64 - 1]
    expected = {"sum": sum(values), "prod": math.prod(values), "min": b, "max": c}
    for op, wanted in (expected | {"and": a & b & c, "or": a | b | c, "xor": a ^ b ^ c}).items():
        assert typed(each(worlds, lambda w, op=op: w.allreduce(values[w.rank], op))) == typed([wanted] * 3)
    assert each(worlds, lambda w: w.allreduce(2**62 + 1)) == [3 * (2**62 + 1)] * 3


def test_python_integers_mix_with_int64_as_long_as_the_result_fits():
    _, (a, b) = _, worlds = simulate(2)
    assert typed(pyucp.wait_all([a.allreduce(1), b.allreduce(np.int64(2))])) == typed([3, np.int64(3)])
    for requests in (
        [a.allreduce(2**62), b.allreduce(np.int64(2**62))],
        [a.allreduce(2**70), b.allreduce(1, out=np.zeros((), np.int64))],
        [a.broadcast(2**70), b.broadcast(np.zeros((), np.int64))],
    ):
        assert_all_fail(requests, pyucp.InvalidParam, "does not fit the numpy int64 that rank 1 gave")
    check_all(worlds, (2,), root=0)


@pytest.mark.parametrize("length", [1, 3000])
@pytest.mark.parametrize(("op", "fitting", "large"), [("sum", 2**63 - 3, 2**63 - 2), ("prod", -(2**63), 2**62)])
def test_a_list_of_integers_never_wraps(op, fitting, large, length):
    _, worlds = simulate(3)
    results = each(worlds, lambda w: w.allreduce([1 if w.rank else fitting] * length, op))
    assert [result.tolist() for result in results] == [[fitting + 2 * (op == "sum")] * length] * 3
    requests = [w.reduce([0] * (length - 1) + [2 if w.rank else large], op, root=1) for w in worlds]
    assert_all_fail(requests, pyucp.InvalidParam, f"the {op} of these integers does not fit int64")
    check_all(worlds, (2,), root=0)


class Reader:
    """As a netCDF variable is, it is no array, but gives a masked one."""

    def __array__(self, dtype=None, copy=None):
        return np.ma.array([1.0], mask=[True])


class Quantity(np.ndarray):
    unit = "m"


ENDLESS = []
ENDLESS.append(ENDLESS)
REFUSED = {
    "masked": (np.ma.array([1.0]), "would lose its mask"),
    "masked-rows": ([[np.ma.array([1.0])]], "would lose its mask"),
    "masked-in-a-deque": (collections.deque([np.ma.array([1.0])]), "would lose its mask"),
    "masked-constant": ([np.ma.masked], "would lose its mask"),
    "gives-masked": (Reader(), "would lose its mask"),
    "list-that-gives-masked": ([Reader()], "would lose its mask"),
    "unit": (np.ones(1).view(Quantity), "has a unit"),
    "objects": (np.array([None]), "not plain data"),
    "object-field": (np.zeros(1, [("a", "f8"), ("b", "O")]), "not plain data"),
    "rounded-integers": ([[2**63 + 1, -1]], "would not be exact"),
    "long-integers": ([2**70], "would not be exact"),
    "endless": (ENDLESS, "nested more deeply"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_would_not_arrive_as_it_is_is_refused_by_every_call(name):
    value, message = REFUSED[name]
    _, (world,) = simulate(1)
    for call in "broadcast", "allreduce", "reduce", "allgather", "gather", "scatter", "alltoall":
        with pytest.raises(pyucp.InvalidParam, match=message):
            getattr(world, call)(value)
    with pytest.raises(pyucp.InvalidParam, match=message):
        world.send_array(value, 0)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (np.ma.zeros((2, 2)), "would lose its mask"),
        (as_strided(np.zeros(2), (2, 2), (0, 8)), "overlap in memory"),
        (as_strided(np.zeros(3), (2, 2), (8, 8)), "overlap in memory"),
    ],
)
def test_an_array_that_cannot_hold_the_result_is_not_filled(target, message):
    _, (world, _) = simulate(2)
    for call in (
        lambda: world.broadcast(target, root=1),
        lambda: world.allreduce(np.ones((2, 2)), out=target),
        lambda: world.recv(target, 1),
    ):
        with pytest.raises(pyucp.InvalidParam, match=message):
            call()


def table(shape, owner):
    records = np.zeros(shape, [("x", "f8"), ("owner", "S8"), ("z", "f8")])
    records["x"], records["owner"], records["z"] = np.arange(records.size).reshape(shape), owner, 0.25
    return records


VIEWS = {
    "fields": lambda data: table(data.shape, b"private!")[["x", "z"]],
    "one-field": lambda data: table(data.shape, b"private!")["x"],
    "recarray": lambda data: np.rec.fromarrays([data, data], names="mask,unit"),
    "matrix": lambda data: data.view(np.matrix),
    "big-endian": lambda data: data.astype(">f8"),
    "reversed": lambda data: data[::-1, ::-1],
    "broadcast": lambda data: np.broadcast_to(data[0], data.shape),
    "windows": lambda data: np.lib.stride_tricks.sliding_window_view(data.ravel(), data.shape[1])[:3],
    "dates": lambda data: data.astype(int).astype("datetime64[s]"),
    "durations": lambda data: data.astype(int).astype(">m8[ms]")[:, ::2],
}


@pytest.mark.parametrize("length", [2, 3000])
@pytest.mark.parametrize("name", VIEWS)
def test_each_call_sends_the_elements_of_a_view_and_nothing_else(name, length):
    _, worlds = simulate(3)
    view = VIEWS[name](np.arange(3.0 * length).reshape(3, length))
    plain = np.asarray(view)
    worlds[1].send_array(view, 0)
    pairs = [(worlds[0].recv_array().wait().array, plain)]
    pairs.append((each(worlds, lambda w: w.broadcast(view if w.rank == 1 else None, 1))[0], plain))
    expected = {"allgather": [plain] * 3, "gather": [plain] * 3, "scatter": plain[0], "alltoall": [plain[0]] * 3}
    if plain.dtype.kind in "fm":
        expected |= {"allreduce": plain * 3, "reduce": plain * 3}
    pairs += [(each(worlds, lambda w, call=call: CALLS[call](w, view))[0], expected[call]) for call in expected]
    for result, wanted in pairs:
        assert result.dtype == plain.dtype
        assert np.array_equal(result, wanted)
        assert b"private!" not in result.reshape(-1).view(np.uint8).tobytes()


@pytest.mark.parametrize("rows", [10, 682, 683, 30_000])
@pytest.mark.parametrize("call", ["broadcast", "recv"])
def test_filling_some_fields_of_a_table_leaves_the_others(call, rows):
    _, (a, b) = simulate(2)
    theirs, mine = table(rows, b"theirs"), table(rows, b"mine")
    mine["x"] = mine["z"] = -1
    given, filled = theirs[["x", "z"]], mine[["x", "z"]]
    pyucp.wait_all([a.send(given, 1), b.recv(filled)] if call == "recv" else [a.broadcast(given), b.broadcast(filled)])
    assert np.array_equal(mine, table(rows, b"mine"))


def test_fields_out_of_order_are_refused_with_a_remedy():
    _, (world,) = simulate(1)
    with pytest.raises(pyucp.InvalidParam, match="repack_fields"):
        world.broadcast(table(2, b"")[["z", "x"]])


@pytest.mark.parametrize("length", [2, 3000])
def test_a_subclass_is_filled_and_returned_as_itself(length):
    _, worlds = simulate(2)
    matrices = [np.full((2, length), rank + 1.0).view(np.matrix) for rank in range(2)]
    results = each(worlds, lambda w: w.allreduce(matrices[w.rank], out=matrices[w.rank]))
    matrices[0] += 1
    results += each(worlds, lambda w: w.broadcast(matrices[w.rank]))
    assert list(map(id, results)) == list(map(id, matrices * 2))
    assert all((matrix == 4).all() for matrix in matrices)


class Column:
    """A sequence that is not registered as one."""

    def __init__(self, *items):
        self.items = items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]


@pytest.mark.parametrize(
    "value",
    [
        *(np.int8(100), np.uint8(200), np.int32(2e9), np.int64(2**62), np.uint64(2**63)),
        *(collections.deque([2**62, 1]), Column(2**62), [2**63, 1], [np.uint64(2**63), 1], [np.uint8(200)]),
    ],
)
@pytest.mark.parametrize("op", ["sum", "prod"])
def test_integers_outside_an_array_never_wrap(value, op):
    _, worlds = simulate(2)
    assert_all_fail([world.allreduce(value, op) for world in worlds], pyucp.InvalidParam, "does not fit")
    assert each(worlds, lambda w: w.allreduce(np.uint8(127 + w.rank))) == [255, 255]


def test_a_python_integer_does_not_wrap_into_out():
    _, worlds = simulate(2)
    requests = [world.allreduce(2**62, out=np.zeros((), np.int64)) for world in worlds]
    assert_all_fail(requests, pyucp.InvalidParam, "does not fit")


def test_an_array_wraps_as_in_numpy_and_a_list_of_signed_and_unsigned_integers_is_exact():
    _, worlds = simulate(2)
    assert each(worlds, lambda w: w.allreduce(np.full(1, 200, np.uint8)))[0].tolist() == [144]
    assert each(worlds, lambda w: w.allreduce([np.uint64(2**60 + 1), -1]))[0].tolist() == [2**61 + 2, -2]


class Wrapper:
    """Another library's array, which is no subclass of numpy's and converts itself to one."""

    dtype = np.dtype(float)

    def __array__(self, dtype=None, copy=None):
        return np.ones(2)


class Quantity(Wrapper):
    units = "km"


class Nullable(Wrapper):
    null_count = 1


@pytest.mark.parametrize(
    ("value", "complaint"), [(Quantity(), "has a unit"), (Nullable(), "missing"), ([1, "a"], "mixes")]
)
def test_what_numpy_would_convert_with_a_loss_is_refused(value, complaint):
    _, [world] = simulate(1)
    for call in world.allreduce, world.broadcast, world.allgather, lambda given: world.send_array(given, 0):
        for given in value, [value]:
            with pytest.raises(pyucp.InvalidParam, match=complaint):
                call(given)
