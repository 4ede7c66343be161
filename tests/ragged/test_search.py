"""`maxsim` with candidates, a compressed index or mixed dtypes, and `maxsim_topk`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import apitensor as xp
from apitensor.ragged import Quantized, Ragged, maxsim, maxsim_topk, quantize
from apitensor.ragged._maxsim import best
from tests.ragged.reference import TOLERANCE, numpy_best, numpy_maxsim, random_rows
from tests.support import KERNEL_PATH, assert_close, gpu

QUERY_LENGTHS, DOCUMENT_LENGTHS = [5, 0, 33, 1], [17, 0, 1, 16, 150, 15, 0, 32, 2, 70, 33]


def exact_rows(rng, lengths, width, kind, capacity=None):
    """float64 rows with NaN in the spare ones, their offsets, and the same as a `Ragged` or, for bits, an index.

    Every product is exact, so that rounding cannot change a winner, and many are equal.
    """
    rows, offsets = random_rows(rng, lengths, width, "float32", capacity)
    if isinstance(kind, str):
        rows = np.round(8 * rows) / 8
        return rows, offsets, Ragged(jnp.asarray(rows, kind), offsets)
    highest = max(1, 2 ** (kind - 1) - 1)
    codes = rng.choice([-1, 1], rows.shape) if kind == 1 else rng.integers(-highest, highest + 1, rows.shape)
    codes[:, 0] = highest * rng.choice([-1, 1], len(rows))
    rows = 0 * rows + codes * 2.0 ** rng.integers(-2, 1, (len(rows), 1))
    return rows, offsets, quantize(Ragged(rows.astype("float32"), offsets), bits=kind)


@functools.partial(jax.jit, static_argnames="precision")
def scores_and_gradients(queries, documents, candidates, cotangent, precision):
    def score(tokens, rows=None):
        index = documents if rows is None else Ragged(rows, documents.offsets)
        return maxsim(Ragged(tokens, queries.offsets), index, candidates=candidates, precision=precision)

    scores, pull_back = jax.vjp(score, queries.values, *[] if isinstance(documents, Quantized) else [documents.values])
    return scores, *pull_back(cotangent)


def check_against_numpy(dtype, kind, width, named, precision, query_lengths, document_lengths, seeds=2):
    for seed in range(seeds):
        rng = np.random.default_rng(seed)
        *tokens, queries = exact_rows(rng, rng.permutation(query_lengths), width, dtype)
        *rows, documents = exact_rows(rng, rng.permutation(document_lengths), width, kind)
        candidates = rng.integers(-1, len(documents), (len(queries), named)) if named else None
        cotangent = rng.integers(-4, 5, (len(queries), named or len(documents))).astype("float32")
        scores, *slopes = numpy_maxsim(*tokens, *rows, cotangent, candidates)
        results = scores_and_gradients(queries, documents, candidates, cotangent, precision)
        assert [x.dtype for x in results] == ["float32", dtype, kind][: len(results)]
        assert_close(results[0], scores, TOLERANCE["float32"])
        for result, slope in zip(results[1:], slopes, strict=False):
            assert_close(result, slope, TOLERANCE[result.dtype.name])
    return queries, documents, candidates, scores


# The queries' dtype, the documents' dtype or bits, the width, the candidates of each query, and the precision.
@pytest.mark.parametrize(
    "case",
    [
        ("bfloat16", "bfloat16", 144, 6, None),
        ("float32", 4, 100, 0, "highest"),
        ("bfloat16", 1, 40, 0, None),
        gpu(("float32", "bfloat16", 7, 0, "highest")),
        gpu(("float32", 8, 150, 0, None)),
        gpu(("float16", 1, 40, 9, None)),
        gpu(("bfloat16", "bfloat16", 128, 70, None)),
        gpu(("float16", "float16", 1022, 5, None)),
        gpu(("float32", "float32", 100, 5, None)),
        gpu(("float32", "float32", 33, 5, "highest")),
        gpu(("bfloat16", "float16", 96, 0, None)),
        gpu(("float32", "bfloat16", 384, 0, None)),
        gpu(("bfloat16", 8, 128, 0, None)),
        gpu(("float16", 8, 5, 40, None)),
        gpu(("bfloat16", 4, 128, 0, None)),
        gpu(("float16", 4, 300, 0, None)),
        gpu(("float32", 4, 64, 7, "highest")),
        gpu(("bfloat16", 1, 384, 0, None)),
        gpu(("float32", 1, 7, 0, None)),
        gpu(("float32", 1, 150, 3, None)),
        gpu(("bfloat16", 8, 1100, 0, None)),
        gpu(("bfloat16", 8, 72, 3, "highest")),
    ],
    ids=str,
)
def test_scores_and_gradients_agree_with_numpy(path, case):
    check_against_numpy(*case, QUERY_LENGTHS, DOCUMENT_LENGTHS)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "named", "query_lengths"), [("bfloat16", 3001, [32, 7]), (8, 0, [20, 300]), (4, 0, [50]), (1, 0, [32])]
)
def test_thousands_of_documents(path, kind, named, query_lengths):
    lengths = [4096, *np.random.default_rng(0).integers(0, 40, 9000)]
    *sides, candidates, scores = check_against_numpy("bfloat16", kind, 128, named, None, query_lengths, lengths, 1)
    assert_close(maxsim(*sides, candidates=candidates), scores, TOLERANCE["float32"])


@pytest.mark.kernels
@pytest.mark.parametrize(("bits", "query_bits"), [(8, 15), (4, 15), (1, 8)])
def test_queries_of_any_size_keep_the_documented_bits_on_codes(bits, query_bits):
    rng, offsets = np.random.default_rng(0), np.arange(7)
    *rows, documents = exact_rows(rng, [17, 1, 40], 72, bits)
    tokens = rng.standard_normal((6, 72)).astype("float32") * np.float32([1, 1e-25, 1e25, 0, 1, 1])[:, None]
    expected = numpy_maxsim(tokens.astype(float), offsets, *rows, np.ones((6, 3)))[0]
    tokens[4, 5], tokens[5, 0] = np.nan, np.inf
    with xp.implementation(KERNEL_PATH):
        scores = np.asarray(maxsim(Ragged(tokens, offsets), documents))
    # One bit is the sign. Each element of a token is rounded by at most the last of the others.
    bounds = 2 ** (1 - query_bits) * np.abs(tokens[:4]).max(1, keepdims=True) * np.nanmax(np.abs(rows[0]).sum(1))
    assert (np.abs(scores[:4] - expected[:4]) <= bounds).all()
    assert np.isnan(scores[4:]).all()


@pytest.mark.parametrize(("dtype", "kind"), [("float32", "float16"), ("float32", 4)])
def test_pairs_may_be_compressed_or_of_mixed_dtypes(dtype, kind):
    rng = np.random.default_rng(0)
    *tokens, queries = exact_rows(rng, [3, 0, 2, 0, 40], 20, dtype)
    *rows, documents = exact_rows(rng, [40, 0, 0, 3, 17], 20, kind)
    expected = np.diag(numpy_maxsim(*tokens, *rows, np.ones((5, 5)))[0])
    assert_close(maxsim(queries, documents, paired=True, empty=-7), np.nan_to_num(expected, neginf=-7), 1e-6)


def test_empty_documents_leave_a_temperature_a_finite_gradient():
    queries, documents = Ragged(jnp.ones((1, 2)), [0, 1]), Ragged(jnp.full((2, 2), 1.5), [0, 2, 2])

    def slope(**options):
        return jax.grad(lambda t: jax.nn.logsumexp(t * maxsim(queries, documents, empty=0, **options)))(1.0)

    np.testing.assert_allclose([slope(), slope(candidates=[[-1, 0]])], 3 * np.exp(3) / (np.exp(3) + 1), rtol=1e-6)
    assert jax.jit(lambda empty: maxsim(queries, documents, empty=empty))(-2).tolist() == [[3, -2]]


def test_bad_traced_ids_and_offsets_give_nan(path):
    rows, offsets, ids = jnp.ones((1030, 4)), np.arange(1031), np.array([[0, -1, 1029, 1030, -2, 2**31 - 1]] * 2)

    @jax.jit
    def score(query_offsets, offsets):
        return maxsim(
            Ragged(rows[:2], query_offsets), Ragged(rows, offsets), candidates=jnp.asarray(ids) + 0 * offsets[0]
        )

    expected = [[4, -np.inf, 4, *[np.nan] * 3], [0, -np.inf, 0, *[np.nan] * 3]]
    np.testing.assert_array_equal(score(np.array([0, 1, 1]), offsets), expected)
    for at, value in [(0, -(2**31)), (1, 2**31 - 1), (1026, 3), (1030, 1031)]:
        assert np.isnan(score(np.array([0, 1, 1]), np.where(offsets == at, value, offsets))).all()
    for bad in ([0, 2, 1], [-5, 1, 2], [0, 1, 2**31 - 1]):
        assert np.isnan(score(np.array(bad), offsets)).all()


def test_checkify_names_a_bad_id():
    rows = Ragged(jnp.ones((1, 1)), [0, 1])
    error, _ = checkify.checkify(jax.jit(lambda ids: maxsim(rows, rows, candidates=ids)))(jnp.array([[1]]))
    assert "a candidate is out of range" in error.get()


@pytest.mark.parametrize("kind", ["bfloat16", gpu(4)])
def test_the_best_documents_are_numpys(path, kind, monkeypatch):
    # Three batches, of which the last overlaps the second.
    monkeypatch.setattr(best, "_BATCH_BYTES", 40 * 4 * (42 + 2 * 4))
    monkeypatch.setattr(best, "_SCORES_AT_ONCE", 40 * 4)
    search = jax.jit(lambda queries, documents, mask: maxsim_topk(queries, documents, 12, mask=mask))
    for seed, share in enumerate([1, 0.5, 0.1]):
        rng = np.random.default_rng(seed)
        lengths = rng.permutation([0, 1, 2, 9] * 25)
        *tokens, queries = exact_rows(rng, QUERY_LENGTHS, 2, "bfloat16")
        rows, offsets, _ = exact_rows(rng, lengths, 2, kind)
        rows[rng.integers(0, offsets[-1], 2)] = np.nan
        documents = Ragged(jnp.asarray(rows, "bfloat16"), offsets)
        documents, mask = (
            documents if kind == "bfloat16" else quantize(documents, bits=kind),
            rng.random((4, 100)) < share,
        )
        expected = numpy_best(numpy_maxsim(*tokens, rows, offsets, np.ones((4, 100)))[0], mask & (lengths > 0), 12)
        for result, wanted in zip(search(queries, documents, mask), expected, strict=True):
            np.testing.assert_array_equal(result, wanted)
    for bad in (offsets[::-1], np.where(offsets > 200, 2**31 - 1, offsets)):
        leaves, tree = jax.tree.flatten(documents)
        scores, ids = search(queries, tree.unflatten([*leaves[:-1], jnp.asarray(bad)]), mask)
        assert np.isnan(scores).all()
        assert (ids == -1).all()


@pytest.mark.kernels
@pytest.mark.parametrize(("count", "k"), [(8195, 100), gpu(3, 7), gpu(200_001, 2048), gpu(5000, 1)])
def test_the_selection_keeps_the_first_of_equal_keys(count, k):
    from apitensor.pallas.ragged.maxsim.selection import select
    from tests.support import KERNEL_PATH

    rng, lowest = np.random.default_rng(0), -(2**31)
    keys = np.stack([rng.integers(*ends, count, np.int32) for ends in [(lowest + 1, 2**31), (-9, -3), (5, 6)]])
    with xp.implementation(KERNEL_PATH):
        found, ids = jax.jit(select, static_argnums=3)(keys, np.tile(np.int32([0, 1]), (3, 1)), np.int32(2), k)
    expected = np.sort(np.argsort(~keys, kind="stable")[:, :k])
    np.testing.assert_array_equal(ids[:, :count], expected)
    np.testing.assert_array_equal(found[:, :count], np.take_along_axis(keys, expected, 1))
    assert (found[:, count:] == lowest).all()


def test_a_score_of_minus_infinity_keeps_its_id_and_k_may_pass_the_index():
    documents = Ragged(xp.asarray([[-np.inf], [2.0], [-0.0], [0.0], [5.0]], dtype=xp.float64), [0, 1, 1, 2, 3, 4, 5])
    scores, ids = maxsim_topk(Ragged(np.ones((1, 1)), [0, 1]), documents, 7, mask=[True] * 5 + [False])
    assert isinstance(ids, xp.Array)
    assert (scores.dtype, ids.tolist()) == (xp.float64, [[2, 3, 4, 0, -1, -1, -1]])
    assert scores.tolist() == [[2, 0, 0, *[-np.inf] * 4]]


def test_the_best_scores_have_gradients_under_vmap():
    rng = np.random.default_rng(0)
    members, (*rows, documents) = (
        [exact_rows(rng, [3, 2], 4, "float32") for _ in range(2)],
        exact_rows(rng, [4] * 5, 4, 8),
    )

    def total(tokens):
        return maxsim_topk(Ragged(tokens, members[0][1]), documents, 2)[0].sum()

    slopes = jax.jit(jax.vmap(jax.grad(total)))(jnp.stack([queries.values for *_, queries in members]))
    for slope, (*tokens, _) in zip(slopes, members, strict=True):
        _, ids = numpy_best(numpy_maxsim(*tokens, *rows, np.ones((2, 5)))[0], True, 2)
        assert_close(slope, numpy_maxsim(*tokens, *rows, np.ones((2, 2)), ids)[1], 1e-6)


@pytest.mark.parametrize(("query_lengths", "document_lengths"), [([], [2]), ([2], []), ([0], [2]), ([2], [0])], ids=str)
def test_sides_with_no_sequences_or_no_rows(query_lengths, document_lengths):
    queries, documents = (Ragged.from_lengths(jnp.ones((sum(x), 3)), x) for x in (query_lengths, document_lengths))
    index, count, found = quantize(documents), len(queries), sum(document_lengths) > 0
    ids = np.full((count, 1), len(documents) - 1)
    assert maxsim(queries, index, candidates=ids).tolist() == [[0 if found else -np.inf]] * count
    assert maxsim_topk(queries, index, 1)[1].tolist() == [[0 if found else -1]] * count


def temporary_bytes(function, queries, count, rows, kind):
    def shaped(count, rows, dtype):
        return Ragged.tree_unflatten(None, map(jax.ShapeDtypeStruct, [(rows, 128), (count + 1,)], [dtype, "int32"]))

    documents = shaped(count, rows, "bfloat16")
    documents = documents if kind == "bfloat16" else jax.eval_shape(functools.partial(quantize, bits=kind), documents)
    compiled = jax.jit(function).lower(shaped(queries, 32 * queries, "float32"), documents).compile()
    return compiled.memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize("kind", ["bfloat16", 8])
def test_nothing_widens_the_index(kind):
    def loss(tokens, queries, documents):
        queries = Ragged(tokens, queries.offsets)
        return maxsim(queries, documents).sum() + maxsim(queries, documents, candidates=[[1, 2]]).sum()

    def slope(queries, documents):
        return jax.value_and_grad(loss)(queries.values, queries, documents)

    assert temporary_bytes(slope, 1, 1500, 1_700_000, kind) < 20e6  # The index has 435 or 224 MB.


def test_the_best_of_a_million_documents_need_little_memory():
    assert temporary_bytes(functools.partial(maxsim_topk, k=100), 1024, 10**6, 8 * 10**6, "bfloat16") < 64e6


@pytest.mark.parametrize(
    ("function", "options", "error", "message"),
    [
        (maxsim, {"candidates": [[0.0]]}, TypeError, "candidates has dtype float64; it must hold integers"),
        (maxsim, {"candidates": [0]}, ValueError, r"candidates has shape \(1,\); it must be \(1, K\)"),
        (maxsim, {"candidates": [[0], [0, 1]]}, ValueError, "candidates is no array"),
        (maxsim, {"candidates": 0}, TypeError, "candidates is of type int"),
        (maxsim, {"candidates": [[0, 2]]}, IndexError, r"candidates\[0, 1\] is 2; it must be the id of one of the 2"),
        (maxsim, {"candidates": jnp.array([[-2]])}, IndexError, r"candidates\[0, 0\] is -2"),
        (maxsim, {"candidates": np.array([[2**32]])}, IndexError, "is 4294967296"),
        (maxsim, {"candidates": [[0]], "paired": True}, ValueError, "candidates was given with paired=True"),
        (maxsim, {"empty": None}, TypeError, "empty is of type NoneType"),
        (maxsim, {"empty": np.zeros(2)}, ValueError, "empty has shape"),
        (maxsim_topk, {"k": 0}, ValueError, "k is 0; it must be at least 1"),
        (maxsim_topk, {"k": 1.0}, TypeError, "k is 1.0; it must be a concrete integer"),
        (maxsim_topk, {"k": 2**31}, ValueError, "k times the number of queries would be"),
        (maxsim_topk, {"k": 1, "mask": np.ones(2, int)}, TypeError, "mask has dtype int64; it must be bool"),
        (maxsim_topk, {"k": 1, "mask": [True]}, ValueError, r"mask has shape \(1,\); it must be \(2,\) or \(1, 2\)"),
    ],
)
def test_the_error_names_the_cause(function, options, error, message):
    with pytest.raises(error, match=message):
        function(Ragged(jnp.ones((1, 2)), [0, 1]), Ragged(jnp.ones((2, 2)), [0, 1, 2]), **options)
