"""Sequences from lists, other libraries' arrays and Arrow columns, and back; and `batches`."""

import array
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import apitensor as xp
from apitensor import ragged
from apitensor.ragged import Ragged
from tests.support import compilations

LISTS = [[1, 2, 3], [], [4], [5, 6]]
MATRICES = [[[1.0, 2.0]], [], [[3.0, 4.0], [5.0, 6.0]]]


@pytest.fixture
def pa():
    return pytest.importorskip("pyarrow")


@pytest.mark.parametrize(
    ("sequences", "dtype"),
    [
        (LISTS, "int32"),
        (MATRICES, "float32"),
        ([[1], [0.5]], "float32"),
        ([[], [True]], "bool"),
        ([[1], [2**40]], "int64"),
        ([[], []], "float32"),
        ([(1, 2), range(2), [], b"a", array.array("h", [3]), jnp.array([4])], "int32"),
        ([[], np.ones((1, 2)), [np.ones(2)]], "float64"),
    ],
)
def test_lists_get_the_dtypes_of_asarray(sequences, dtype, x32):
    r = Ragged.from_list(sequences, capacity=8)
    assert (r.dtype, r.tolist()) == (dtype, [np.asarray(list(x)).tolist() for x in sequences])


def test_a_named_dtype_takes_pythons_numbers_unrounded_and_lists_may_be_traced():
    assert Ragged.from_list([[0.1], (0.2,)], dtype=xp.float64).tolist() == [[0.1], [0.2]]
    assert jax.jit(lambda x: Ragged.from_list([[x, 2 * x], [], [3]]))(1).tolist() == [[1, 2], [], [3]]


@pytest.mark.parametrize(
    ("sequences", "dtype", "error", "message"),
    [
        ([1, 2], None, TypeError, r"arrays\[0\] is of type int"),
        ([[1], "text"], None, TypeError, r"arrays\[1\] is of type str"),
        ([[1], [2, None]], None, TypeError, r"arrays\[1\] has dtype object"),
        ([[1], ["2"]], None, TypeError, r"arrays\[1\] has dtype"),
        ([[], [[1], [2, 3]]], None, ValueError, r"rows of arrays\[1\] differ"),
        ([[], [[1]], [[2, 3]]], None, ValueError, r"arrays\[2\] has rows of shape \(2,\) and arrays\[1\]"),
        ([[300]], "int8", OverflowError, "300"),
        ([[0.5]], "int32", TypeError, "int32"),
    ],
)
def test_a_bad_list_is_named(sequences, dtype, error, message):
    with pytest.raises(error, match=message):
        Ragged.from_list(sequences, dtype=dtype)


@pytest.mark.parametrize("dtype", ["int64", "bfloat16"])
def test_tensors_of_pytorch_are_copied(dtype):
    torch = pytest.importorskip("torch")
    whole = torch.arange(12).reshape(6, 2).to(getattr(torch, dtype))
    tensors = [whole[:2], whole[:0], whole[1::2]]
    expected, r = [x.tolist() for x in tensors], Ragged.from_list(tensors)
    ((batch, _),) = ragged.batches(tensors, capacity=5, count=3)
    whole += 1
    assert [(x.dtype, x.tolist()) for x in (r, batch)] == [(dtype, expected)] * 2


class Foreign:
    """An array that has only DLPack."""

    def __init__(self, x):
        self.__dlpack__, self.__dlpack_device__ = x.__dlpack__, x.__dlpack_device__


@pytest.mark.parametrize("dtype", ["int16", "bfloat16"])
def test_any_array_with_dlpack(dtype):
    r = Ragged.from_list([Foreign(jnp.array(x, dtype)) for x in LISTS], max_length=2)
    assert (r.dtype, r.tolist()) == (dtype, [x[:2] for x in LISTS])


@pytest.mark.parametrize("outer", ["list_", "large_list", "list_view"])
def test_arrow_columns_may_be_sliced_and_chunked(pa, outer):
    for lists, inner, dtype in [
        (LISTS, pa.int16(), "int16"),
        (MATRICES, pa.list_(pa.float32(), 2), "float32"),
        (MATRICES, pa.list_(pa.float64()), "float64"),
        ([[True, False], [], [True]], pa.bool_(), "bool"),
    ]:
        column = pa.array([None, *lists, None], getattr(pa, outer)(inner))[1:-1]
        chunked = pa.chunked_array([column[1:2], column[:0], column[2:], column])
        for given, expected in [(column, lists), (chunked, lists[1:] + lists), (chunked[:0], [])]:
            r = Ragged.from_arrow(given, capacity=20)
            assert (r.dtype, r.capacity, r.tolist()) == (dtype, 20, expected)
    assert Ragged.from_arrow(pa.array([[1, 2], [3, 4]], pa.list_(pa.int8(), 2))[1:]).tolist() == [[3, 4]]


@pytest.mark.parametrize("row", [(), (3,), (2, 3)])
def test_a_round_trip_through_parquet(pa, row, tmp_path):
    import pyarrow.parquet as parquet

    r = Ragged(np.random.default_rng(0).standard_normal((9, *row)).astype("float16"), [0, 2, 2, 3, 7])
    assert r.to_arrow().to_pylist() == r.tolist()
    parquet.write_table(pa.table({"x": r.to_arrow()}), tmp_path / "file", row_group_size=3)
    back = Ragged.from_arrow(parquet.read_table(tmp_path / "file")["x"])
    assert (back.dtype, back.capacity, back.tolist()) == (r.dtype, 7, r.tolist())


@pytest.mark.parametrize(
    ("chunks", "error", "message"),
    [
        ([[[1]], [[2], None]], ValueError, "row 2 is null"),
        ([[[1]], [[2, 3], [], [None]]], ValueError, "row 3 holds a null"),
        ([[[[1, 2], [3, 4]], [[5, None]]]], ValueError, "row 1 holds a null"),
        ([[[], [[1, 2]], [[3]]]], ValueError, "row 2 holds a list of 1, and row 1 one of 2"),
        ([[[[1, 2]]], [[[3]]]], ValueError, "the chunk from row 1 on has rows of shape"),
        ([[1, 2]], TypeError, "type int64"),
        ([[["a"]]], TypeError, "string"),
        ([["text"]], TypeError, "string"),
    ],
)
def test_a_bad_arrow_row_is_named(pa, chunks, error, message):
    with pytest.raises(error, match=message):
        Ragged.from_arrow(pa.chunked_array(chunks))


def test_what_cannot_pass_to_or_from_arrow(pa):
    with pytest.raises(TypeError, match="must be an Arrow array"):
        Ragged.from_arrow(LISTS)
    with pytest.raises(TypeError, match="no type for bfloat16"):
        Ragged.from_list(LISTS, dtype="bfloat16").to_arrow()
    with pytest.raises(TypeError, match="traced"):
        jax.jit(Ragged.to_arrow)(Ragged.from_list(LISTS))


@pytest.mark.parametrize("kind", ["lists", "arrays", "arrow"])
def test_batches_are_full_in_order_and_of_one_shape(kind):
    rng = np.random.default_rng(0)
    lists = [rng.integers(0, 99, length).tolist() for length in [*rng.integers(0, 14, 60), *[0] * 8]]
    source = lists if kind == "lists" else [np.array(x, "int32") for x in lists]
    if kind == "arrow":
        source = pytest.importorskip("pyarrow").chunked_array([source[:7], source[7:]])
    total, found = jax.jit(lambda r: r.sum()), []
    with compilations() as compiled:
        for batch, ids in ragged.batches(source, capacity=20, count=4, max_length=10):
            real = ids.tolist().index(-1) if -1 in ids else 4
            assert ids.tolist() == [*range(len(found), len(found) + real), *[-1] * (4 - real)]
            assert (batch.capacity, batch.tolist()[real:]) == (20, [[]] * (4 - real))
            found += batch.tolist()[:real]
            if real < 4 and len(found) < len(lists):
                assert sum(map(len, batch.tolist())) + len(lists[len(found)][:10]) > 20
            total(batch)
    assert (found, len(compiled)) == ([x[:10] for x in lists], 1)


def test_batches_read_lazily_and_keep_no_buffer_of_the_reader():
    def endless():
        buffer = [0]
        for buffer[0] in itertools.count():
            yield buffer

    source = endless()
    assert next(ragged.batches(source, capacity=9, count=3))[0].tolist() == [[0], [1], [2]]
    assert next(source) == [3]
    assert list(ragged.batches([], capacity=1, count=1)) == []


def test_batches_name_what_they_refuse():
    with pytest.raises(ValueError, match="count is 0"):
        ragged.batches(LISTS, capacity=4, count=0)
    with pytest.raises(ValueError, match="sequence 1 has 3 rows, and capacity is 2"):
        list(ragged.batches([[1], [1, 2, 3]], capacity=2, count=2))
    with pytest.raises(TypeError, match="sequence 3 has dtype object"):
        list(ragged.batches([[1], [2], [3], [None]], capacity=2, count=2))
