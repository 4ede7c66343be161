"""topk_mean of match_matrix, and match_topk, which must be the same thing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import apitensor as xp
from apitensor import ragged
from apitensor.ragged import Ragged
from tests.ragged.reference import TOLERANCE, Batch, flat, gradients, match, matrices, pooled, random_batch
from tests.support import assert_close, not_interpreted, rounded


def in_two_steps(x, w, y, x_offsets, y_offsets, ks, size, **options):
    return ragged.topk_mean(match(x, w, y, x_offsets, y_offsets, size=size, **options), ks).values


def fused(x, w, y, x_offsets, y_offsets, ks, size=None, **options):
    return ragged.match_topk(Ragged(x, x_offsets), w, Ragged(y, y_offsets), ks, precision="highest", **options).values


both_ways = pytest.mark.parametrize("pool", [in_two_steps, fused])


def check_against_numpy(pool, batch, ks, dtype="float32", activation=None, function=None, slope=None):
    scores = matrices(batch)
    expected, pull_back = pooled(batch, ks, function and [function(block) for block in scores])
    cotangent = rounded(np.random.default_rng(1).standard_normal(expected.shape), dtype)
    slopes = gradients(batch, pull_back(cotangent) * (slope(flat(scores, batch.size)) if slope else 1))

    @jax.jit
    def run(x, w, y, *offsets):
        def means(*operands):
            return pool(*operands, *offsets, ks, batch.size + 3, activation=activation)

        with_winners, vjp = jax.vjp(means, x, w, y)
        return means(x, w, y), with_winners, *vjp(jnp.asarray(cotangent, dtype))

    for result, reference in zip(run(*batch.on_device(dtype)), (expected, expected, *slopes), strict=True):
        assert result.dtype == dtype
        assert_close(result, reference, TOLERANCE[dtype])


def pool_row(pool, row, ks):
    """The means of one row of a match matrix."""
    return pool(jnp.ones((1, 1)), jnp.ones((1, 1, 1)), row[:, None], [0, 1], [0, len(row)], ks, len(row))[0]


def top_three(pool, row):
    """For k = 1, 2 and 3. Spare rows give all calls the same shapes, and so one program."""
    y = jnp.full((150, 1), 1000.0).at[: len(row), 0].set(row)
    return pool(jnp.ones((1, 1)), jnp.ones((1, 1, 1)), y, [0, 1], [0, len(row)], (1, 2, 3), len(y))[0]


LENGTHS = [3, 0, 140, 2, 5, 1], [200, 4, 3, 0, 64, 65]


@both_ways
@pytest.mark.parametrize("lengths", [LENGTHS, ([], [])], ids=["awkward", "no pairs"])
def test_values_and_gradients_agree_with_numpy(path, pool, lengths):
    check_against_numpy(pool, random_batch(0, *lengths), (1, 3, 5))


@pytest.mark.gpu
@both_ways
def test_the_largest_k_of_the_kernel_and_wide_rows(path, pool):
    check_against_numpy(pool, random_batch(0, [70, 1000], [1000, 15], hx=100, hy=300), (2, 16))


@both_ways
def test_a_larger_k_goes_through_xla(pool):
    check_against_numpy(pool, random_batch(0, *LENGTHS), (2, 70))


@pytest.mark.parametrize("dtype", ["bfloat16", not_interpreted("float16")])
def test_16_bit_gradients_where_rounding_cannot_change_the_winners(path, dtype):
    rng = np.random.default_rng(0)
    # Small integers make the projection exact, so the products are the ones that NumPy ranks.
    batch = random_batch(0, [9, 70], [70, 9], hx=8, hy=100, dtype=dtype)
    batch = batch._replace(x=np.round(batch.x), w=rng.integers(-2, 3, batch.w.shape).astype(float))
    check_against_numpy(fused, batch, (1, 4), dtype)


def test_the_activation_comes_before_the_ranking(path):
    batch = random_batch(0, [3, 9], [1, 40])
    check_against_numpy(fused, batch, (1, 2), activation=xp.cos, function=np.cos, slope=lambda s: -np.sin(s))


def test_what_an_activation_captures_is_differentiated(path):
    batch = random_batch(0, [3, 2], [4, 1])
    slope = jax.grad(lambda a: fused(*batch.on_device("float32"), (2,), activation=lambda s: a * jnp.log(s * s)).sum())
    assert_close(slope(2.0), pooled(batch, (2,), [np.log(block**2) for block in matrices(batch)])[0].sum(), 1e-5)


@pytest.mark.parametrize("pool", [not_interpreted(in_two_steps), fused])
def test_vmap_of_a_second_derivative(path, pool):
    batches = [
        random_batch(seed, *n, capacities=(9, 10)) for seed, n in enumerate([([3, 4], [5, 1]), ([0, 8], [1, 6])])
    ]

    def numpy_gradient(batch, step):
        moved = Batch(*(a * (1 + step) for a in batch[:3]), *batch[3:])
        means, pull_back = pooled(moved, (2,))
        return gradients(moved, pull_back(2 * means))

    def along_the_operands(x, w, y, *offsets):
        slope = jax.grad(lambda a: (pool(*a, *offsets, (2,), 100) ** 2).sum())
        return jax.jvp(slope, ((x, w, y),), ((x, w, y),))[1]

    stacked = map(jnp.stack, zip(*(batch.on_device("float32") for batch in batches), strict=True))
    for index, result in enumerate(jax.jit(jax.vmap(along_the_operands))(*stacked)):
        expected = [(numpy_gradient(b, 1e-6)[index] - numpy_gradient(b, -1e-6)[index]) / 2e-6 for b in batches]
        assert_close(result, expected, 1e-5)


@both_ways
def test_the_divisor_is_k_even_for_a_shorter_row(path, pool):
    assert top_three(pool, jnp.array([-2.0, -4.0])).tolist() == [-2, -3, -2]
    assert pool_row(pool, jnp.zeros(0), (3,)).tolist() == [0]


@both_ways
def test_a_tie_gives_its_gradient_to_the_first(path, pool):
    row = jnp.zeros(150).at[jnp.array([5, 70, 140])].set(1)
    assert np.flatnonzero(jax.grad(lambda row: pool_row(pool, row, (2,))[0])(row)).tolist() == [5, 70]


@pytest.mark.parametrize("special", [np.nan, -np.nan, np.inf])
@both_ways
def test_nan_and_infinity_are_never_passed_over(path, pool, special):
    np.testing.assert_array_equal(top_three(pool, jnp.ones(150).at[99].set(special)), [special] * 3)


@both_ways
def test_minus_infinity_is_an_entry_like_any_other(path, pool):
    assert top_three(pool, jnp.array([-jnp.inf, 4.0])).tolist() == [4, -np.inf, -np.inf]


def test_the_result_has_the_offsets_dtype_and_kind_of_x():
    batch = random_batch(0, [2, 3], [4, 1])
    result = ragged.topk_mean(match(*map(xp.asarray, batch.on_device("bfloat16"))), [1, 2])
    assert isinstance(result.values, xp.Array)
    assert (result.offsets.tolist(), result.values.dtype) == ([0, 2, 5], xp.bfloat16)


@pytest.mark.parametrize("ks", [(), (0,), (3, 1), (2, 2)])
@both_ways
def test_ks_must_ascend_from_one(pool, ks):
    with pytest.raises(ValueError, match=r"ks is .*positive integers, ascending"):
        pool_row(pool, jnp.ones(3), ks)
