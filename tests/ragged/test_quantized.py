"""`quantize` and `Quantized`. Their scores are tested with those of `maxsim`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import apitensor as xp
from apitensor import ragged
from apitensor._array.eager.size_buckets import SizeHistory
from apitensor.ragged import Quantized, Ragged, _size_buckets, quantize
from apitensor.ragged._quantized import rounding
from tests.ragged.reference import numpy_best, numpy_dequantized, numpy_maxsim, random_rows
from tests.support import assert_close, compilations


@pytest.mark.parametrize(("bits", "width", "words"), [(8, 7, 2), (4, 17, 3), (1, 33, 2)])
def test_rows_are_rounded_as_numpy_does(bits, width, words, monkeypatch):
    monkeypatch.setattr(rounding, "_ROUNDED_AT_ONCE", 7 * width)  # so that the last batch overlaps another
    rows, offsets = random_rows(np.random.default_rng(0), [4, 0, 11], width, "float32")
    rows[1], rows[2], rows[3] = 0, rows[2] / np.abs(rows[2]).max() * 3e38, rows[3] * 1e-30
    rows = rows.astype("float32")
    index = jax.jit(functools.partial(quantize, bits=bits))(Ragged(rows, offsets))
    assert (len(index), index.lengths.tolist(), index.nbytes) == (3, [4, 0, 11], 18 * 4 * (words + 1) + 16)
    found = np.asarray(index.dequantize().values)
    np.testing.assert_allclose(found[:15], numpy_dequantized(rows[:15].astype(float), bits), rtol=1e-6)
    assert not found[15:].any()


def test_codes_lie_in_words_as_the_manual_says():
    documents = Ragged(xp.asarray([[1.0, -7.0, 0.0, -1.0, 7.0]], dtype=xp.float64), [0, 1])
    codes = {bits: np.asarray(quantize(documents, bits=bits).codes).tobytes().hex() for bits in (8, 4, 1)}
    assert codes == {8: "128100ee7f000000", 4: "91f00700", 1: "0a000000"}
    index = quantize(documents, bits=4)
    assert isinstance(index[0], xp.Array)
    assert (index[0].dtype, index[0].tolist()) == (xp.float64, documents[0].tolist())


@pytest.mark.parametrize("bits", [8, 1])
def test_a_row_that_is_not_finite_spoils_its_own_document_only(bits):
    rows = jnp.ones((40, 3)).at[2, 1].set(jnp.nan).at[35, 0].set(-jnp.inf).at[39].set(0)
    index = quantize(Ragged(rows, [0, 2, 3, 4, 39, 40]), bits=bits)
    assert_close(ragged.maxsim(Ragged(rows[:1], [0, 1]), index), [[3, np.nan, 3, np.nan, 0]], 1e-6)


def test_an_index_is_edited_saved_and_searched(tmp_path):
    rng = np.random.default_rng(0)
    (*first, old), (*second, new), (*tokens, queries) = (
        (rows, offsets, Ragged(rows.astype("float32"), offsets))
        for rows, offsets in (random_rows(rng, lengths, 9, "float32") for lengths in ([3, 0, 5, 2], [4], [2, 3]))
    )
    xp.save(tmp_path / "index.safetensors", ragged.concat([quantize(old, bits=4)[[3, 1, 0]], quantize(new, bits=4)]))
    index = xp.load(tmp_path / "index.safetensors")
    assert (type(index), index.bits, index.width) == (Quantized, 4, 9)
    rows = numpy_dequantized(np.concatenate([first[0][8:10], first[0][:3], second[0][:4]]), 4)
    scores = numpy_maxsim(*tokens, rows, [0, 2, 2, 5, 9], np.ones((2, 4)))[0]

    @jax.jit
    def search(index, ids):
        taken = index.take(ids, capacity=12)
        return ragged.maxsim_topk(queries, ragged.concat([taken, taken]), 3, precision="highest")

    expected = numpy_best(scores[:, [3, 0, 3, 0]], True, 3)
    for result, wanted in zip(search(index, np.array([3, 0])), expected, strict=True):
        assert_close(result, wanted.astype(float), 1e-6)
    assert np.isnan(search(index, np.array([4, 0]))[0]).all()


def test_a_saved_index_is_not_read_as_one_of_other_bits(tmp_path):
    documents, file = Ragged(jnp.ones((2, 3)), [0, 2]), tmp_path / "index.safetensors"
    xp.save(file, quantize(documents))
    assert_close(xp.load(file, like=quantize(documents))[0], np.ones((2, 3)), 1e-6)
    with pytest.raises(ValueError, match="codes_3x4"):  # Either takes one word for a row.
        xp.load(file, like=quantize(documents, bits=4))


def test_eager_searches_of_a_growing_index_stop_compiling(monkeypatch):
    monkeypatch.setattr(_size_buckets, "_history", SizeHistory(first=0, calls=256, most=4))

    def check(count):
        queries = Ragged(np.float32([[1], [-1]]), [0, 1, 2])
        index = quantize(Ragged(np.arange(count, dtype="float32")[:, None], np.arange(count + 1)))
        _, ids = ragged.maxsim_topk(queries, index, 2, mask=np.arange(count) > 0)
        assert ids.tolist() == [[count - 1, count - 2], [1, 2]]
        scores = ragged.maxsim(queries, index, candidates=[list(range(count))] * 2)
        assert_close(scores, [[1.0], [-1.0]] * np.arange(count), 1e-6)

    check(11)
    with compilations() as compiled:
        check(14)
    assert compiled == []


def test_quantizing_needs_little_more_memory_than_its_result():
    shapes = map(jax.ShapeDtypeStruct, [(10**8, 128), (10**6,)], ["bfloat16", "int32"])
    compiled = jax.jit(quantize).lower(Ragged.tree_unflatten(None, shapes)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 64e6


def test_the_error_names_the_cause():
    documents = Ragged(jnp.ones((2, 5)), [0, 2])
    index = quantize(documents)
    codes, scales, offsets = jax.tree.leaves(index)

    def rebuilt(*leaves, form=(8, 5)):
        return lambda: ragged.maxsim(documents, Quantized.tree_unflatten(form, leaves))

    for call, error, message in [
        (lambda: quantize(documents, bits=2), ValueError, "bits is 2; it must be one of 8, 4, 1"),
        (lambda: quantize(documents, bits=8.0), TypeError, "bits is 8.0"),
        (lambda: quantize(documents, bits=True), TypeError, "bits is True"),
        (lambda: quantize(index), TypeError, "documents is of type Quantized; it must be a Ragged"),
        (lambda: ragged.concat([index, documents]), TypeError, r"parts\[1\] is of type Ragged; it must be a Quantized"),
        (lambda: ragged.concat([index, quantize(documents, bits=1)]), ValueError, r"parts\[1\] has 1 bits"),
        (lambda: index[1], IndexError, "index 1 is out of range"),
        (rebuilt(codes, scales[:1], offsets), ValueError, r"documents has codes of shape \(2, 2\) and scales of"),
        (rebuilt(codes, scales, offsets, form=(4, 5)), ValueError, r"they must be \[capacity, 1\]"),
        (rebuilt(codes, codes[:, 0], offsets), TypeError, "scales of int32"),
        (rebuilt(codes, scales, np.array([0, 3])), ValueError, "past the capacity"),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_a_float64_document_does_not_widen_an_index():
    index, added = quantize(Ragged(jnp.eye(2), [0, 2])), quantize(Ragged(np.array([[3.0, 0.0]]), [0, 1]))
    for parts, expected in (([index, added], [[1, 3]]), ([added, index], [[3, 1]])):
        joined = ragged.concat(parts)
        assert joined.scales.dtype == "float32"
        assert_close(jax.jit(ragged.maxsim)(Ragged(jnp.eye(2)[:1], [0, 1]), joined), np.float64(expected), 1e-6)
    with pytest.raises(OverflowError, match=r"parts\[1\] has a scale of"):
        ragged.concat([index, quantize(Ragged(np.array([[1e300, 0.0]]), [0, 1]))])
