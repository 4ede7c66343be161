"""Values and gradients of match_matrix, on every path."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import i0e, i1e

import apitensor as xp
from apitensor import ragged
from tests.ragged.reference import TOLERANCE, flat, gradients, match, matrices, random_batch
from tests.support import assert_close, gpu, not_interpreted, rounded


@functools.partial(jax.jit, static_argnames=("activation", "precision"))
def values_and_gradients(x, w, y, x_offsets, y_offsets, cotangent, activation=None, precision="highest"):
    options = {"size": len(cotangent), "activation": activation, "precision": precision}
    values, pull_back = jax.vjp(lambda *operands: match(*operands, x_offsets, y_offsets, **options).values, x, w, y)
    return values, *pull_back(cotangent)


def check_against_numpy(batch, dtype="float32", size=None, precision="highest", tolerance=None):
    size = batch.size + 5 if size is None else size
    cotangent = rounded(np.random.default_rng(1).standard_normal(size), dtype)
    cotangent[batch.size :] = np.nan
    results = values_and_gradients(*batch.on_device(dtype), jnp.asarray(cotangent, dtype), precision=precision)
    for result, expected in zip(results, (flat(matrices(batch), size), *gradients(batch, cotangent)), strict=True):
        assert result.dtype == dtype
        assert_close(result, expected, tolerance or TOLERANCE[dtype])
    assert not np.asarray(results[0][batch.size :]).any()
    assert not np.asarray(results[1][batch.x_offsets[-1] :]).any()
    assert not np.asarray(results[3][batch.y_offsets[-1] :]).any()


def test_the_reference_case_is_exact(path):
    x = ragged.Ragged(xp.reshape(xp.arange(10.0), (5, 2)), [0, 2, 5])
    y = ragged.Ragged(xp.reshape(xp.arange(8.0), (4, 2)), [0, 3, 4])
    w = xp.reshape(xp.arange(8.0), (2, 2, 2))
    m = ragged.match_matrix(x, w, y)
    assert m.values.tolist() == [5, 23, 41, 17, 75, 133, 7, 33, 59, 27, 125, 223, 323, 455, 587, 557, 793, 1029]
    assert m.offsets.tolist() == [0, 12, 18]
    assert m[1].tolist() == [[[323], [455], [587]], [[557], [793], [1029]]]
    assert (len(m), ragged.match_size(x, w, y)) == (2, 18)
    assert isinstance(m.values, xp.Array)


# A capacity of 400 makes x long on average, so that the kernel projects; with 150 it reads a projection.
@pytest.mark.parametrize(
    ("dtype", "x_capacity"),
    [
        *[("float32", 150), ("bfloat16", 150), ("bfloat16", 400)],
        *[not_interpreted("float16", 150), not_interpreted("float16", 400), not_interpreted("float32", 400)],
    ],
)
def test_random_lengths_agree_with_numpy_and_share_one_program(path, dtype, x_capacity):
    for seed in range(8):
        rng = np.random.default_rng(seed)
        # The last two batches have no rows on one side.
        x_lengths = rng.permutation([0, 1, rng.choice([63, 64, 65]), *rng.integers(0, 20, 4)]) * (seed != 6)
        y_lengths = rng.permutation([0, 1, 63, 64, 65, 8 * rng.integers(10), rng.integers(140)]) * (seed != 7)
        batch = random_batch(seed, x_lengths, y_lengths, channels=3, dtype=dtype, capacities=(x_capacity, 410))
        check_against_numpy(batch, dtype, size=40_000)


@pytest.mark.parametrize(
    ("hx", "channels", "hy", "dtype"),
    [
        (100, 3, 100, "bfloat16"),
        (300, 2, 100, "float16"),
        (100, 1, 300, "float32"),
        not_interpreted(128, 4, 128, "bfloat16"),
    ],
)
def test_any_widths_and_channels(path, hx, channels, hy, dtype):
    check_against_numpy(random_batch(0, [70, 5, 40], [16, 72, 33], hx=hx, channels=channels, hy=hy, dtype=dtype), dtype)


@pytest.mark.parametrize(
    ("x_lengths", "y_lengths"),
    [
        ([1000, 3, 1], [2, 1000, 1]),
        ([1] * 1100, [2, 0] * 550),
        ([], []),
        not_interpreted([3, 4], [0, 0]),
        not_interpreted([0, 0], [3, 4]),
    ],
    ids=["long", "many", "no pairs", "empty y", "empty x"],
)
def test_extreme_batches(path, x_lengths, y_lengths):
    check_against_numpy(random_batch(0, x_lengths, y_lengths))


@pytest.mark.parametrize("options", [{"capacities": (0, 0)}, {"hx": 0}, {"hy": 0}, {"channels": 0}], ids=str)
def test_empty_arrays(path, options):
    lengths = [0, 0] if "capacities" in options else [2, 3]
    batch = random_batch(0, lengths, lengths, **options)
    check_against_numpy(batch, size=batch.size)


@pytest.mark.gpu
def test_a_huge_pair_among_so_many_that_a_block_lists_them_in_several_turns(path):
    lengths = np.random.default_rng(0).integers(0, 4, (2, 40_000))
    lengths[:, 777] = 30_000, 3
    check_against_numpy(random_batch(0, *lengths, dtype="float16"), "float16")


@pytest.mark.parametrize(
    ("x_lengths", "hx", "hy"),
    [([90, 70], 48, 112), gpu([9, 3], 128, 128), gpu([90, 70], 128, 128), gpu([64, 1], 96, 16)],
)
def test_float32_is_tf32_by_default(path, x_lengths, hx, hy):
    # TF32 keeps 10 bits, and the matrix units truncate to it, twice along each result.
    check_against_numpy(random_batch(0, x_lengths, [64, 77], hx=hx, hy=hy), precision=None, tolerance=2**-8)


@pytest.mark.parametrize(("pairs", "longest"), [(30, 40), gpu(3000, 40), gpu(1500, 150)])
def test_blocks_go_on_from_tiles_of_any_length_to_the_next(path, pairs, longest):
    rng = np.random.default_rng(0)
    lengths = rng.choice([0, 1, 5, longest], pairs), rng.choice([0, 1, 64, 70, 300], pairs)
    check_against_numpy(random_batch(0, *lengths, hx=64, channels=2, hy=64, dtype="bfloat16"), "bfloat16")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_result_just_under_the_size_limit(dtype):
    length = 46_001  # 98.5% of the limit, and more than 2³² bytes in float32
    rows, w = (jnp.arange(length) % 11 + 1).astype(dtype)[:, None], jnp.ones((1, 1, 1), dtype)
    values, pull_back = jax.vjp(lambda y: match(rows, w, y, [0, length], [0, length], precision=None).values, rows)
    expected = np.arange(length) % 11 + 1
    assert values[-length:].tolist() == (expected[-1] * expected).tolist()
    assert pull_back(jnp.zeros_like(values).at[-1].set(1))[0][-2:, 0].tolist() == [0, expected[-1]]


def test_a_nan_stays_in_its_own_row_or_column(path):
    batch = random_batch(0, [40, 30], [9, 5])
    batch.x[3, 0], batch.y[10, 0] = np.nan, np.nan
    assert_close(match(*batch.on_device("float32")).values, flat(matrices(batch), batch.size), TOLERANCE["float32"])


ACTIVATIONS = {
    "relu": (jax.nn.relu, lambda s: np.maximum(s, 0), lambda s: s > 0),
    "exp, which is not 0 at 0": (xp.exp, np.exp, np.exp),
    "one that the kernel cannot lower": (jax.scipy.special.i0e, i0e, lambda s: i1e(s) - np.sign(s) * i0e(s)),
}


ACTIVATED = [*((name, [9, 3]) for name in ACTIVATIONS), ("relu", [50, 40])]


@pytest.mark.parametrize(("name", "x_lengths"), ACTIVATED)
def test_an_activation_reaches_no_spare_entry(path, name, x_lengths):
    (activation, function, _), batch = ACTIVATIONS[name], random_batch(0, x_lengths, [8, 5])
    values = match(*batch.on_device("float32"), size=batch.size + 4, activation=activation).values
    assert_close(values, flat(map(function, matrices(batch)), batch.size + 4), 1e-5)


# Under a derivative XLA applies the activation, so the kernels are the same for all.
@pytest.mark.parametrize(("name", "x_lengths"), [ACTIVATED[0], *(not_interpreted(*case) for case in ACTIVATED[1:])])
def test_an_activation_reaches_value_and_gradient_but_no_spare_entry(path, name, x_lengths):
    activation, function, slope = ACTIVATIONS[name]
    batch = random_batch(0, x_lengths, [8, 5])
    scores, size = flat(matrices(batch), batch.size), batch.size + 4
    cotangent = np.random.default_rng(1).standard_normal(size)
    results = values_and_gradients(*batch.on_device("float32"), jnp.asarray(cotangent, "float32"), activation)
    expected = (flat([function(scores)], size), *gradients(batch, cotangent[:-4] * slope(scores)))
    for result, wanted in zip(results, expected, strict=True):
        assert_close(result, wanted, 1e-5)


def test_an_activation_keeps_nan(path):
    batch = random_batch(0, [2], [3])
    batch.x[0, 0] = np.nan
    values = match(*batch.on_device("float32"), activation=lambda s: jnp.clip(s, 0, 1)).values
    assert_close(values, np.clip(flat(matrices(batch), batch.size), 0, 1), 1e-5)


def test_an_activation_sees_scores_before_they_are_rounded(path):
    x, y = ragged.Ragged(jnp.array([[256, 1]], "bfloat16"), [0, 1]), ragged.Ragged(jnp.ones((1, 2), "bfloat16"), [0, 1])
    m = ragged.match_matrix(x, jnp.eye(2, dtype="bfloat16")[:, None], y, activation=lambda s: s - 256)
    assert m.values.tolist() == [1]  # 257 is no bfloat16


def test_what_an_activation_captures_is_differentiated(path):
    batch = random_batch(0, [3, 2], [4, 1])

    def loss(scale):
        activation = lambda s: scale * jnp.log(s * s)  # noqa: E731
        return match(*batch.on_device("float32"), size=batch.size + 2, activation=activation).values.sum()

    expected = np.log(flat(matrices(batch), batch.size) ** 2).sum()
    assert_close(jax.grad(loss)(2.0), expected, 1e-5)
    assert_close(loss(2.0), 2 * expected, 1e-5)


@pytest.mark.parametrize(
    ("dtypes", "result"),
    [
        (("bfloat16", "float32", "bfloat16"), "bfloat16"),
        not_interpreted(("bfloat16", "bfloat16", "float32"), "float32"),
    ],
)
def test_x_and_y_promote_and_w_never_widens(path, dtypes, result):
    batch = random_batch(0, [40, 30], [4, 1], dtype="bfloat16")
    operands = [jnp.asarray(a, dtype) for a, dtype in zip(batch[:3], dtypes, strict=True)]
    values, *slopes = values_and_gradients(*operands, *batch[3:], jnp.ones(batch.size, result))
    assert (values.dtype, *(slope.dtype for slope in slopes)) == (result, *dtypes)
    assert_close(values, flat(matrices(batch), batch.size), TOLERANCE[result])


def test_float64_arrays_keep_their_precision_with_x64_off():
    batch = random_batch(0, [3, 2], [4, 1], dtype="float64")
    m = match(*map(xp.asarray, batch), activation=xp.tanh)
    assert m.values.dtype == xp.float64
    assert_close(m.values, np.tanh(flat(matrices(batch), batch.size)), 1e-14)
    assert_close(m[1], np.tanh(matrices(batch)[1]), 1e-14)


def test_float32_is_right_with_x64_on(path):
    with jax.enable_x64(True):
        check_against_numpy(random_batch(0, [3, 2], [4, 1]))


def test_matches_can_be_padded_and_indexed():
    batch = random_batch(0, [3, 0, 2], [1, 2, 4])
    m, expected = match(*batch.on_device("float32")), np.full((3, 2, 4, 5), -1.0)
    for index, block in enumerate(matrices(batch)):
        expected[index, :, : block.shape[1], : block.shape[2]] = block
        assert_close(m[index - 3], block, 1e-5)
    assert_close(m.to_padded(4, 5, fill=-1), expected, 1e-5)
    assert_close(jax.jit(lambda m: m.to_padded(4, 5, fill=-1))(m), expected, 1e-5)
    assert np.isnan(jax.jit(lambda m: m.to_padded(2, 5))(m)).all()
    with pytest.raises(ValueError, match="columns is 3; it must be at least 4"):
        m.to_padded(4, 3)
