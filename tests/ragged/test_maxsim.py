import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import apitensor as xp
from apitensor.ragged import Ragged, maxsim
from apitensor.ragged._maxsim import xla
from tests.ragged.reference import TOLERANCE, numpy_maxsim, random_rows
from tests.support import KERNEL_PATH, assert_close

both_ways = pytest.mark.parametrize("paired", [False, True], ids=["all against all", "paired"])


@functools.partial(jax.jit, static_argnames="paired")
def scores_and_gradients(queries, query_offsets, documents, document_offsets, cotangent, paired):
    def score(queries, documents):
        sides = Ragged(queries, query_offsets), Ragged(documents, document_offsets)
        return maxsim(*sides, paired=paired, precision="highest")

    with_winners, pull_back = jax.vjp(score, queries, documents)
    return score(queries, documents), with_winners, *pull_back(cotangent)


def check_against_numpy(seed, query_lengths, document_lengths, width, dtype, paired, capacities=(None, None)):
    rng = np.random.default_rng(seed)
    queries, query_offsets = random_rows(rng, query_lengths, width, dtype, capacities[0])
    documents, document_offsets = random_rows(rng, document_lengths, width, dtype, capacities[1])
    # Eighths make every product exact, so that rounding cannot change a winner. They also make many ties.
    queries, documents = np.round(8 * queries) / 8, np.round(8 * documents) / 8
    cotangent = rng.standard_normal((len(query_lengths), len(document_lengths)))
    pick = np.diag if paired else np.asarray
    scores, *slopes = numpy_maxsim(queries, query_offsets, documents, document_offsets, pick(pick(cotangent)))
    operands = jnp.asarray(queries, dtype), query_offsets, jnp.asarray(documents, dtype), document_offsets
    results = scores_and_gradients(*operands, jnp.asarray(pick(cotangent), "float32"), paired)
    for result in results[:2]:
        assert result.dtype == "float32"
        assert_close(result, pick(scores), TOLERANCE["float32"])
    for result, slope in zip(results[2:], slopes, strict=True):
        assert result.dtype == dtype
        assert_close(result, slope, TOLERANCE[dtype])


@both_ways
@pytest.mark.parametrize(("dtype", "width"), [("bfloat16", 48), ("float32", 200)])
def test_random_lengths_agree_with_numpy(path, paired, dtype, width):
    for seed in range(4):
        rng = np.random.default_rng(seed)
        query_lengths = rng.permutation([0, 1, 33, *rng.integers(0, 40, 6)])
        document_lengths = rng.permutation([0, 1, 31, 32, 33, 64, 65, *rng.integers(0, 150, 2)])
        check_against_numpy(seed, query_lengths, document_lengths, width, dtype, paired, (280, 530))


@pytest.mark.kernels
def test_runs_of_many_documents_that_end_anywhere_in_a_tile(monkeypatch):
    # The interpreter would take minutes over as many documents as it takes to make runs of both lengths.
    from apitensor.pallas.ragged.maxsim import dense as kernel

    monkeypatch.setattr(kernel, "_FEWEST_BLOCKS", 8)
    monkeypatch.setattr(kernel, "_FEW_TOKENS", kernel._MANY_TOKENS)
    monkeypatch.setattr(kernel, "resident_blocks", lambda *_: 2)
    for seed in range(3):
        lengths = np.random.default_rng(seed).choice([0, 0, 1, 2, 7, 16, 17, 64, 70], 101)
        lengths[24:36] = 0  # a whole run
        with xp.implementation(KERNEL_PATH):
            check_against_numpy(seed, [20], lengths, 16, "float16", paired=False, capacities=(None, 3000))


@pytest.mark.gpu
@pytest.mark.parametrize("width", [64, 200, 384])
def test_thousands_of_documents(path, width):
    check_against_numpy(0, [20, 300], np.random.default_rng(0).integers(0, 40, 9001), width, "bfloat16", paired=False)


def test_a_nan_token_leaves_the_gradient_of_spare_rows_zero(path):
    queries = Ragged(jnp.array([[jnp.nan, 1]]), [0, 1])
    assert jax.grad(lambda rows: maxsim(queries, Ragged(rows, [0, 2])).sum())(jnp.ones((3, 2)))[2].tolist() == [0, 0]


@pytest.mark.gpu
@both_ways
@pytest.mark.parametrize(("dtype", "width"), [("float16", 1024), ("bfloat16", 128), ("float32", 128)])
def test_the_longest_sequences(path, paired, dtype, width):
    check_against_numpy(0, [4096, 1, 7], [3, 4096, 1], width, dtype, paired)


@pytest.mark.parametrize(("query_lengths", "document_lengths"), [([], [2]), ([2], []), ([0], [2]), ([2], [0])], ids=str)
def test_sides_with_no_sequences_or_no_rows(path, query_lengths, document_lengths):
    check_against_numpy(
        0, query_lengths, document_lengths, 4, "float32", False, (sum(query_lengths), sum(document_lengths))
    )


def test_one_fall_among_many_offsets_makes_every_score_nan(path):
    rows, offsets = jnp.ones((1030, 4)), jnp.arange(1031)
    score = jax.jit(lambda offsets: maxsim(Ragged(rows[:1], [0, 1]), Ragged(rows, offsets)))
    assert (score(offsets) == 4).all()
    for at in (2, 1024, 1025, 1030):
        assert np.isnan(score(offsets.at[at].add(-2))).all()


@both_ways
def test_padding_never_scores(path, paired):
    query = Ragged.from_padded(xp.asarray([[[1.0, 0], [0, 0]]]), [1], capacity=2)
    document = Ragged.from_padded(xp.asarray([[[-0.5, 0], [0, 0], [0, 0]]]), [1], capacity=3)
    score = maxsim(query, document, paired=paired)
    assert isinstance(score, xp.Array)
    assert score.item() == -0.5


@both_ways
def test_a_tie_gives_its_gradient_to_the_first(path, paired):
    def score(rows):
        return maxsim(Ragged(jnp.ones((1, 1)), [0, 1]), Ragged(rows, [0, 150]), paired=paired).sum()

    rows = jnp.zeros((150, 1)).at[jnp.array([13, 17, 21, 70, 140])].set(1)
    assert np.flatnonzero(jax.grad(score)(rows)).tolist() == [13]


@both_ways
def test_a_nan_in_a_real_token_reaches_its_own_scores_only(path, paired):
    queries, documents = jnp.ones((6, 4)).at[5, 1].set(jnp.nan), jnp.ones((140, 4)).at[33, 2].set(-jnp.nan)
    scores = maxsim(Ragged(queries, [0, 2, 4, 6]), Ragged(documents, [0, 70, 100, 140]), paired=paired)
    expected = np.array([[np.nan, 8, 8], [np.nan, 8, 8], [np.nan] * 3])
    np.testing.assert_array_equal(scores, np.diag(expected) if paired else expected)


def test_vmap_of_jvp_and_of_grad_with_shared_documents(path):
    rng = np.random.default_rng(0)
    members = [random_rows(rng, lengths, 4, "float32", 9) for lengths in ([3, 4], [0, 8])]
    documents, offsets = random_rows(rng, [5, 2, 7], 4, "float32")

    def total(queries, query_offsets, documents):
        return maxsim(Ragged(queries, query_offsets), Ragged(documents, offsets), precision="highest").sum()

    def derivatives(queries, query_offsets):
        along = functools.partial(total, queries, query_offsets)
        rows = jnp.asarray(documents, "float32")
        return jax.jvp(along, (rows,), (rows,))[1], jax.grad(along)(rows)

    tangents, slopes = jax.jit(jax.vmap(derivatives))(*map(np.stack, zip(*members, strict=True)))
    expected = [numpy_maxsim(*member, documents, offsets, np.ones((2, 3))) for member in members]
    assert_close(tangents, [scores.sum() for scores, _, _ in expected], 1e-5)  # The scores scale with the documents.
    assert_close(slopes, [slope for _, _, slope in expected], 1e-5)


def test_the_xla_path_needs_little_memory_for_many_documents():
    def score(queries, query_offsets, documents, document_offsets):
        with xp.implementation("xla"):
            return maxsim(Ragged(queries, query_offsets), Ragged(documents, document_offsets))

    for dtype in ("float32", "bfloat16"):
        shapes = [((64 * 32, 128), dtype), ((65,), "int32"), ((12_000_000, 128), dtype), ((100_001,), "int32")]
        compiled = jax.jit(score).lower(*(jax.ShapeDtypeStruct(*shape) for shape in shapes)).compile()
        assert compiled.memory_analysis().temp_size_in_bytes < 100e6


@pytest.mark.parametrize(
    ("documents", "paired", "error", "message"),
    [
        (Ragged(np.ones((2, 3)), [0, 2]), False, ValueError, "queries have width 2 and documents 3"),
        (Ragged(np.ones((2, 2)), [0, 1, 2]), True, ValueError, "queries holds 1 sequences and documents holds 2"),
        (Ragged(np.ones((2, 2), int), [0, 2]), False, TypeError, "documents has dtype int64"),
        (np.ones((2, 2)), False, TypeError, "documents is of type ndarray; it must be a Ragged"),
    ],
)
def test_the_error_names_the_cause(documents, paired, error, message):
    with pytest.raises(error, match=message):
        maxsim(Ragged(np.ones((1, 2)), [0, 1]), documents, paired=paired)


def test_a_long_document_among_short_ones_keeps_no_others_waiting():
    lengths, width = np.array([3, 2500, 0, 40, 700, *[5] * 27]), 4
    shared, turns = xla._steps(jnp.asarray(-(-lengths // xla.TILE)))
    assert shared + turns[-1] <= 6  # of 32 tiles each, for 131 tiles. The longest document has 79.
    random = np.random.default_rng(0)
    query, rows = random.integers(-3, 4, (3, width)), random.integers(-30, 31, (lengths.sum(), width))
    products = [query @ x.T for x in np.split(rows, np.cumsum(lengths)[:-1])]
    expected = np.zeros(rows.shape)
    for start, x in zip(np.cumsum(lengths) - lengths, products, strict=True):
        if x.size:
            np.add.at(expected, start + x.argmax(1), query)

    def score(rows):
        sides = Ragged(jnp.float32(query), [0, 3]), Ragged.from_lengths(rows, lengths)
        return maxsim(*sides, empty=0)[0]

    with xp.implementation("xla"):
        scores, pull_back = jax.vjp(score, jnp.float32(rows))
        assert pull_back(jnp.ones_like(scores))[0].tolist() == expected.tolist()
    assert scores.tolist() == [x.max(1).sum() if x.size else 0 for x in products]
