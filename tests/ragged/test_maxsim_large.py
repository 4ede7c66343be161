"""The kernels for large searches, which are made to take small ones."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import apitensor as xp
from apitensor import ragged
from apitensor.ragged import Ragged
from tests.ragged.reference import numpy_maxsim, random_rows
from tests.ragged.test_maxsim import check_against_numpy
from tests.support import KERNEL_PATH, assert_close, gpu

pytestmark = pytest.mark.kernels


@pytest.fixture(autouse=True)
def everything_is_large(monkeypatch):
    from apitensor.pallas.ragged.maxsim.large import backward, forward, limits, query_gradient

    monkeypatch.setattr(limits, "_FEWEST_TOKENS", 1)
    monkeypatch.setattr(limits, "_FEWEST_PRODUCTS", 1)
    monkeypatch.setattr(forward, "_SHORTEST_MEAN", 0)
    monkeypatch.setattr(backward, "_SHORTEST_MEAN", 0)
    monkeypatch.setattr(query_gradient, "_COST_FROM_L2", np.inf)
    with xp.implementation(KERNEL_PATH):
        if not limits.is_large(jax.ShapeDtypeStruct((1, 8), "bfloat16"), 1):
            pytest.skip("these kernels need Hopper, or Pallas's own interpreter")
        yield


def test_documents_that_end_anywhere_agree_with_numpy():
    lengths = [0, 1, 2, 0, 5, 290, 7, 16, 80, 0]
    check_against_numpy(0, [3, 0, 30], lengths, 72, "bfloat16", paired=False, capacities=(40, 420))


def test_rows_in_pieces_agree_with_numpy():
    check_against_numpy(0, [9], [130, 3], 136, "float16", paired=False)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "width", "tokens", "longest"),
    [
        ("bfloat16", 128, 1500, 600),
        ("float16", 72, 1101, 12),
        ("bfloat16", 8, 250, 100),
        ("float16", 328, 777, 100),
        ("bfloat16", 64, 40, 3),
        ("bfloat16", 200, 1000, 100),
        ("bfloat16", 520, 333, 900),
        ("float16", 128, 2001, 200),
    ],
)
def test_every_tiling_agrees_with_numpy(dtype, width, tokens, longest):
    lengths = np.random.default_rng(0).integers(0, longest, 150)
    lengths[20:50] = 0
    for real in (tokens, tokens // 3):
        check_against_numpy(0, [7, 0, real - 7], lengths, width, dtype, False, (tokens, lengths.sum() + 301))


@pytest.mark.parametrize(("width", "tokens", "documents"), [(68, 9, 2), gpu(100, 1000, 150), gpu(132, 333, 150)])
def test_float32_agrees_with_numpy(width, tokens, documents):
    rng = np.random.default_rng(0)
    offsets = np.r_[0, np.cumsum(rng.integers(1, 200, documents))]
    queries, rows = (rng.integers(-8, 9, (count, width)) / 8 for count in (tokens, offsets[-1]))  # exact in TF32
    expected, *_ = numpy_maxsim(queries, [0, 3, tokens], rows, offsets, np.zeros((2, documents)))
    sides = Ragged(jnp.float32(queries), [0, 3, tokens]), Ragged(jnp.float32(rows), offsets)
    assert_close(jax.jit(ragged.maxsim)(*sides), expected, 1e-6)


def check_codes(dtype, width, query_lengths, lengths):
    rng = np.random.default_rng(0)
    queries, query_offsets = random_rows(rng, query_lengths, width, dtype)
    rows, offsets = random_rows(rng, lengths, width, "float32")
    rows[offsets[2]] = np.nan
    codes = ragged.quantize(Ragged(jnp.float32(rows), offsets))
    decoded = np.nan_to_num(np.asarray(codes.dequantize().values, np.float64))
    expected, *_ = numpy_maxsim(queries, query_offsets, decoded, offsets, np.zeros((len(query_lengths), len(lengths))))
    queries[0, 0] = np.inf
    expected[0, np.diff(offsets) > 0] = expected[:, 2] = np.nan
    assert_close(jax.jit(ragged.maxsim)(Ragged(jnp.asarray(queries, dtype), query_offsets), codes), expected, 1e-5)


def test_codes_are_multiplied_exactly_and_nan_stays_in_its_own_scores():
    check_codes("bfloat16", 48, [2, 9], [100, 0, 3, 170, 1])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "width", "tokens"), [("bfloat16", 128, 1000), ("float16", 80, 700), ("bfloat16", 16, 200)]
)
def test_codes_in_every_tiling(dtype, width, tokens):
    check_codes(dtype, width, [3, tokens], np.random.default_rng(0).integers(1, 400, 500))


@pytest.mark.gpu
def test_each_member_of_a_vmap_has_its_own_offsets_and_bad_ones_give_nan():
    rng = np.random.default_rng(0)
    queries, documents = (rng.integers(-8, 9, (5, rows, 128)) / 8 for rows in (801, 5001))
    offsets = np.sort(rng.integers(0, 5001, (5, 61)).astype("int32"))
    offsets[:, 0], offsets[2, 30], offsets[3, -1], offsets[4, 1:] = 0, -7, 2**31 - 1, offsets[4, :0:-1].copy()

    def total(queries, documents, offsets):
        return ragged.maxsim(Ragged(queries, [0, 800]), Ragged(documents, offsets), empty=0).sum()

    operands = jnp.bfloat16(queries), jnp.bfloat16(documents), offsets
    value, slopes = jax.jit(jax.vmap(jax.value_and_grad(total, (0, 1))))(*operands)
    for member in (0, 1):
        scores, *expected = numpy_maxsim(
            queries[member], [0, 800], documents[member], offsets[member], np.ones((1, 60))
        )
        assert_close(value[member], scores[np.isfinite(scores)].sum(), 1e-5)
        for slope, wanted in zip(slopes, expected, strict=True):
            assert_close(slope[member], wanted, 1e-2)
    assert all(np.isnan(np.float32(x[2:])).all() for x in (value, *slopes))
