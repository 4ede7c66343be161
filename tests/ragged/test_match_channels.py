"""The kernels in which warpgroups share y: for 16-bit rows of a long x, with several channels."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import apitensor as xp
from apitensor import ragged
from tests.ragged.reference import TOLERANCE, flat, match, matrices, pooled, random_batch
from tests.support import assert_close, gpu

KS = (1, 3, 8)


def both(x, w, y, x_offsets, y_offsets, size, activation=None):
    means = ragged.match_topk(ragged.Ragged(x, x_offsets), w, ragged.Ragged(y, y_offsets), KS, activation=activation)
    return match(x, w, y, x_offsets, y_offsets, size=size, activation=activation).values, means.values


def expected(batch, size, function=lambda scores: scores):
    blocks = [function(block) for block in matrices(batch)]
    return flat(blocks, size), pooled(batch, KS, blocks)[0]


def many_pairs(seed, pairs, **options):
    rng = np.random.default_rng(seed)
    lengths = rng.choice([0, 1, 17, 63, 64, 65, 200], pairs), rng.choice([0, 1, 7, 16, 17, 64, 79, 130, 601], pairs)
    return random_batch(seed, *lengths, capacities=(200 * pairs, 601 * pairs), **options)


def test_an_odd_channel_unequal_widths_and_an_activation_that_captures(path):
    batch = random_batch(
        0, [3, 0, 66, 2], [83, 5, 3, 0], hx=72, channels=5, hy=96, dtype="float16", capacities=(130, 99)
    )

    @jax.jit
    def run(slope, *operands):
        return both(*operands, batch.size + 5, lambda scores: jnp.maximum(scores, slope * scores))

    references = expected(batch, batch.size + 5, lambda scores: np.maximum(scores, scores / 4))
    for result, reference in zip(run(0.25, *batch.on_device("float16")), references, strict=True):
        assert_close(result, reference, TOLERANCE["float16"])


@pytest.mark.parametrize(
    ("hx", "channels", "hy", "dtype"),
    [gpu(128, 4, 128, "bfloat16"), gpu(64, 2, 64, "float16"), gpu(120, 3, 64, "bfloat16"), gpu(64, 9, 88, "float16")],
)
def test_blocks_claim_many_tiles_of_any_length(path, hx, channels, hy, dtype):
    batch = many_pairs(1, 300, hx=hx, channels=channels, hy=hy, dtype=dtype)
    size = batch.size + 100_001
    results = jax.jit(both, static_argnums=5)(*batch.on_device(dtype), size)
    for result, reference in zip(results, expected(batch, size), strict=True):
        assert_close(result, reference, TOLERANCE[dtype])


@pytest.mark.gpu
def test_each_member_of_a_vmap_has_its_own_offsets_and_bad_ones_give_nan():
    batches = [many_pairs(seed, 40, hx=64, channels=3, hy=64, dtype="bfloat16") for seed in range(3)]
    size = max(batch.size for batch in batches) | 1  # so that members start at any element
    *arrays, y_offsets = map(jnp.stack, zip(*(batch.on_device("bfloat16") for batch in batches), strict=True))
    with xp.implementation("pallas"):
        results = jax.jit(jax.vmap(lambda *a: both(*a, size)))(*arrays, y_offsets.at[1, 5].set(-1))
    for member in (0, 2):
        for result, reference in zip(results, expected(batches[member], size), strict=True):
            assert_close(result[member], reference, TOLERANCE["bfloat16"])
    assert all(np.isnan(result[1]).all() for result in results)


@pytest.mark.gpu
def test_an_infinity_stays_in_its_own_row_or_column(path):
    batch = random_batch(0, [70, 40], [50, 90], hx=72, channels=2, hy=80, dtype="bfloat16")
    batch.x[71, 3], batch.y[49, 79] = np.inf, np.nan
    values = jax.jit(both, static_argnums=5)(*batch.on_device("bfloat16"), batch.size)[0]
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(np.isfinite(values), np.isfinite(flat(matrices(batch), batch.size)))
