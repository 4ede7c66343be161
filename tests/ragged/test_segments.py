"""Reductions, softmax and broadcast along each sequence, against a loop in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from scipy import special

import apitensor as xp
from apitensor.ragged import Ragged
from tests.support import assert_close, rounded

TOLERANCES = {"float32": 1e-5, "bfloat16": 2**-7, "float16": 2**-10}


def to_first_extreme(extreme):
    return lambda x, g: (np.indices(x.shape)[0] == extreme(x, 0)) * g


# For a sequence that has rows: the result, the gradient for a cotangent g, and the result for one that has none.
LOOPS = {
    "sum": (lambda x: x.sum(0), lambda x, g: g + 0 * x, 0),
    "mean": (lambda x: x.mean(0), lambda x, g: g / len(x) + 0 * x, 0),
    "max": (lambda x: x.max(0), to_first_extreme(np.argmax), -np.inf),
    "min": (lambda x: x.min(0), to_first_extreme(np.argmin), np.inf),
    "softmax": (
        lambda x: special.softmax(x, 0),
        lambda x, g: special.softmax(x, 0) * (g - (special.softmax(x, 0) * g).sum(0)),
        None,
    ),
    "log_softmax": (lambda x: special.log_softmax(x, 0), lambda x, g: g - special.softmax(x, 0) * g.sum(0), None),
}


def batch(lengths, row, dtype="float32", spare=3, seed=0):
    """float64 values that the dtype holds, with NaN in the spare rows, and offsets."""
    offsets = np.cumsum([0, *lengths], dtype=np.int32)
    values = rounded(np.random.default_rng(seed).standard_normal((offsets[-1] + spare, *row)), dtype)
    values[offsets[-1] :] = np.nan
    return values, offsets


def apply(name, values, offsets):
    result = getattr(Ragged(values, offsets), name)()
    return result.values if isinstance(result, Ragged) else result


def by_loop(name, values, offsets, cotangent):
    function, pull_back, empty = LOOPS[name]
    result, gradient = np.full(cotangent.shape, empty or 0.0), np.zeros(values.shape)
    for i in np.flatnonzero(np.diff(offsets)):
        rows = slice(offsets[i], offsets[i + 1])
        place = rows if empty is None else i
        result[place], gradient[rows] = function(values[rows]), pull_back(values[rows], cotangent[place])
    return result, gradient


def check(name, lengths, row, dtype):
    values, offsets = batch(lengths, row, dtype)
    per_row = LOOPS[name][2] is None
    cotangent = batch(lengths, row, dtype, seed=1)[0] if per_row else batch([len(lengths)], row, dtype, 0, 1)[0]

    @jax.jit
    def both(values, offsets, cotangent):
        result, pull_back = jax.vjp(lambda values: apply(name, values, offsets), values)
        return result, *pull_back(cotangent)

    actual = both(jnp.asarray(values, dtype), offsets, jnp.asarray(cotangent, dtype))
    for got, expected in zip(actual, by_loop(name, values, offsets, cotangent), strict=True):
        assert got.dtype == dtype
        assert_close(got, expected, TOLERANCES[dtype])


SHORT = [0, 3, 1, 0, 9, 2, 0]
WITH_LONG = [*SHORT, 333, *SHORT * 12, 130]  # Some sequences hold whole chunks.


@pytest.mark.parametrize(
    ("name", "lengths", "row", "dtype"),
    [
        ("sum", [700, 0, 41], (72,), "bfloat16"),
        ("mean", WITH_LONG, (2, 3), "float32"),
        ("max", WITH_LONG, (20,), "bfloat16"),
        ("min", SHORT, (), "float16"),
        ("softmax", WITH_LONG, (33,), "float32"),
        ("log_softmax", [40, 0, 77], (8,), "bfloat16"),
        ("softmax", [500, 0, 41, 130], (72,), "float16"),  # A block's first rows stay in shared memory.
        ("max", [1500, 0, 41], (72,), "float32"),
    ],
)
def test_values_and_gradients(path, name, lengths, row, dtype):
    check(name, lengths, row, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("name", LOOPS)
@pytest.mark.parametrize(("row", "dtype"), [((), "float32"), ((264,), "bfloat16"), ((7, 3), "float16")])
def test_lengths_of_every_scale(path, name, row, dtype):
    lengths = [*SHORT, 70_001 if dtype != "float16" else 2001, *np.random.default_rng(0).geometric(0.01, 300)]
    check(name, lengths + SHORT * 2000 * (not row), row, dtype)


def test_16_bit_sums_are_kept_in_float32(path):
    """Among so many sequences, the long one's chunks are summed in groups."""
    lengths = [1, 100_000, *[0] * 13_000]
    means = Ragged.from_lengths(jnp.ones(100_001, jnp.bfloat16), lengths).mean()
    assert means.tolist() == [min(length, 1) for length in lengths]


def test_a_long_sum_keeps_its_digits():
    assert_close(Ragged(jnp.full(10**6, 0.1), [0, 10**6]).sum(), np.array([1e5]), 2e-5)


def test_softmax_of_large_and_infinite_values_and_a_nan_that_stays_in_its_sequence(path):
    values = jnp.array([1000, 1000, -np.inf, 0, np.nan, 1, -1000, np.nan])
    result = Ragged(values, [0, 2, 4, 6, 7]).softmax().values
    np.testing.assert_array_equal(result, [0.5, 0.5, 0, 1, np.nan, np.nan, 1, 0])


def test_a_nan_is_the_extreme_of_its_own_sequence_and_ties_go_to_the_first(path):
    values = jnp.array([1, np.nan, 5, 2, 2, -np.inf, -np.inf])
    result, pull_back = jax.vjp(lambda values: Ragged(values, [0, 3, 5, 7]).max(), values)
    np.testing.assert_array_equal(result, [np.nan, 2, -np.inf])
    assert pull_back(jnp.ones(3))[0].tolist() == [0, 1, 0, 1, 0, 1, 0]


def test_integers_and_booleans(path):
    def pooled(r):
        flags = r.with_values(r.values > 110)
        return r.sum(), r.mean(), r.max(), flags.min(), flags.broadcast(jnp.array([True, True, False])).values

    r = Ragged(np.array([100, 120, 127, 126, 9], np.int8), [0, 2, 2, 4])
    assert [(x.dtype, x.tolist()) for x in jax.jit(pooled)(r)] == [
        ("int32", [220, 0, 253]),
        ("float32", [110, 0, 126.5]),
        ("int8", [120, -128, 127]),
        ("bool", [False, True, True]),
        ("bool", [True, True, False, False, False]),
    ]


def test_empty_stands_for_a_sequence_without_rows():
    r = Ragged(xp.asarray([1.0, 3.0]), [0, 0, 2])
    results = r.mean(empty=-1), r.max(empty=0), r.min(empty=jnp.array(9.0))
    assert [x.tolist() for x in results] == [[-1, 2], [0, 3], [9, 1]]
    assert all(isinstance(x, xp.Array) for x in results)


@pytest.mark.parametrize(("capacity", "offsets", "row"), [(0, [0, 0], (2,)), (3, [0], (2,)), (3, [0, 2], (0,))])
def test_batches_with_nothing_in_them(path, capacity, offsets, row):
    r, count = Ragged(jnp.ones((capacity, *row)), offsets), len(offsets) - 1
    np.testing.assert_array_equal(r.sum(), np.zeros((count, *row), "float32"), strict=True)
    for result in (r.softmax(), r.broadcast(r.sum())):
        np.testing.assert_array_equal(result.values, np.zeros((capacity, *row), "float32"), strict=True)


def test_64_bits_and_complex_numbers_are_kept():
    assert Ragged(np.array([2**40, 1]), [0, 2]).sum().tolist() == [2**40 + 1]
    assert Ragged(np.array([1j, 2], "complex64"), [0, 2]).mean().tolist() == [1 + 0.5j]


@pytest.mark.parametrize("name", ["mean", "max", "softmax", "log_softmax"])
def test_second_derivatives(name):
    values, offsets = batch([2, 0, 3], (), spare=1)

    def loss(values):
        return jnp.sin(jnp.nan_to_num(apply(name, values, offsets), neginf=0)).sum()

    def slope(values):
        result = by_loop(name, values, offsets, np.zeros(6 if "soft" in name else 3))[0]
        return by_loop(name, values, offsets, np.cos(np.nan_to_num(result, neginf=0)))[1]

    expected = np.stack([(slope(values + step) - slope(values - step)) / 2e-6 for step in 1e-6 * np.eye(6)])
    for hessian in (jax.hessian(loss), jax.jacrev(jax.grad(loss))):
        assert_close(jax.jit(hessian)(values.astype("float32")), expected, 1e-5)


def test_vmap_over_values_and_offsets(path):
    values, _ = batch([9], (2, 4), spare=0)
    offsets = np.array([[0, 2, 9], [0, 0, 5]], np.int32)
    means = jax.vmap(lambda values, offsets: apply("mean", values, offsets), (1, 0))(values.astype("float32"), offsets)
    expected = [by_loop("mean", values[:, i], offsets[i], np.zeros((2, 4)))[0] for i in range(2)]
    assert_close(means, np.stack(expected), 1e-6)


def test_bad_traced_offsets_give_nan_and_touch_nothing_outside(path):
    @jax.jit
    def results(offsets):
        r = Ragged(jnp.ones((300, 8)), offsets)
        return r.sum(), r.softmax().values, r.broadcast(jnp.ones(60)).values, r.take([1], capacity=300).values

    for place, bad in [(0, 1), (30, -(2**31)), (30, 2**31 - 1), (60, 301)]:
        offsets = np.minimum(np.arange(61, dtype=np.int32) * 100, 300)
        offsets[place] = bad
        assert all(np.isnan(x).all() for x in results(offsets))


def test_checkify_names_the_cause():
    error, _ = jax.jit(checkify.checkify(lambda offsets: apply("mean", jnp.ones(3), offsets)))(np.array([0, 2, 1]))
    assert "mean: the offsets fall" in error.get()


@pytest.mark.gpu
@pytest.mark.kernels
def test_more_than_two_to_the_31_elements():
    rows = 2**19 + 3

    @jax.jit
    def sums(offsets):
        values = jnp.broadcast_to((jnp.arange(rows) % 7).astype("int8")[:, None], (rows, 2**12))
        return Ragged(values, offsets).take([1, 0], capacity=rows).sum()[:, [0, -1]]

    first, second = (int(part.sum()) for part in np.split(np.arange(rows) % 7, [rows - 2]))
    assert sums(np.int32([0, rows - 2, rows])).tolist() == [[second] * 2, [first] * 2]


@pytest.mark.gpu
def test_results_repeat_bit_for_bit(path):
    values, offsets = batch([50_000, *SHORT * 500], (24,))
    ids = np.random.default_rng(0).integers(1, 9, 4000)

    @jax.jit
    @jax.value_and_grad
    def loss(values):
        r = Ragged(values, offsets)
        return jnp.sin(jnp.cumsum((r.softmax() * r).take(ids).sum(), 0)).sum() + jnp.sin(r.sum()).sum()

    first, *others = (jax.tree.map(np.asarray, loss(values.astype("float32"))) for _ in range(4))
    assert all(value == first[0] and (gradient == first[1]).all() for value, gradient in others)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda r: r.broadcast(jnp.ones(3)), ValueError, r"per_sequence has shape \(3,\); it must have 2 rows"),
        (lambda r: r.astype("int32").max(empty=0.5), TypeError, "max: empty"),
        (lambda r: r.mean(empty=jnp.ones(2)), ValueError, "empty has shape"),
        (lambda r: r.astype("complex64").max(), TypeError, "must be real"),
        (lambda r: Ragged.tree_unflatten(None, (r.values, r.offsets + 1)).sum(), ValueError, "must start at 0"),
    ],
)
def test_the_error_names_the_cause(call, error, message):
    with pytest.raises(error, match=message):
        call(Ragged(jnp.ones(4), [0, 1, 3]))


def test_the_mean_of_integers_that_cancel_or_wrap_around_is_exact(path):
    sequences = [[2**30 + 1, -(2**30)], [], [2**31 - 1] * 3]
    r = Ragged(np.int32([x for sequence in sequences for x in sequence]), [0, 2, 2, 5])
    assert jax.jit(Ragged.mean)(r).tolist() == [0.5, 0, np.float32(2**31 - 1)]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_eager_mean_fits_though_the_sum_does_not(path, dtype):
    values = jnp.array([3e38, 3e38, 1e-37, np.inf, 1], dtype)
    assert Ragged(values, [0, 2, 3, 5]).mean().tolist() == values[1:4].tolist()
