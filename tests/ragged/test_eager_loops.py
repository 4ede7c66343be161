"""Eager calls on batches of ever new sizes: right results from a few programs, and no copies of an index."""

import functools
import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.backend import get_backend

import apitensor as xp
from apitensor import ragged
from apitensor._array.eager import size_buckets
from apitensor.ragged import Ragged, _programs, _resize, _size_buckets
from apitensor.ragged._maxsim.checks import check_search
from apitensor.ragged._maxsim.functions import _in_buckets
from tests.ragged.reference import flat, matrices, random_batch
from tests.support import assert_close, compilations, forget_sizes

EXACT = {"precision": "highest"}


@pytest.fixture(autouse=True)
def no_size_has_been_met():
    forget_sizes()


@pytest.fixture
def always_rounded(monkeypatch):
    """As late in a loop, when the sizes that are kept exact are all taken."""
    monkeypatch.setattr(_size_buckets._history, "first", 0)


def sequences(seed, lengths, width=3):
    random = np.random.default_rng(seed)
    return [random.standard_normal((length, width), "float32") for length in lengths]


def scores(queries, documents):
    return np.array([[(q.astype(float) @ d.T).max(1, initial=-np.inf).sum() for d in documents] for q in queries])


def test_a_reranking_loop_stops_compiling(monkeypatch):
    monkeypatch.setattr(_size_buckets._history, "first", 1)
    random = np.random.default_rng(0)
    with compilations() as compiled:
        for seed in range(40):
            queries = sequences(seed, [random.integers(1, 9)])
            documents = sequences(seed, [0, *random.integers(15, 17, random.integers(9, 15))])
            batch = Ragged.from_list(jax.device_put(documents) if seed % 2 else documents)
            result = ragged.maxsim(Ragged.from_list(queries), batch, **EXACT)
            assert_close(result, scores(queries, documents), 1e-6)
    # The rows of the documents have one exact size and one bucket. The scores are cut back in a few ways.
    assert compiled.count("jit(maxsim)") <= 2
    assert len(compiled) <= 4


def test_an_eager_gradient_loop_stops_compiling(always_rounded):
    def check(lengths):
        query, documents = np.float32([[1, 0, 0], [0, 1, 0]]), sequences(0, lengths)

        def rerank(values):
            return ragged.maxsim(Ragged.from_list([query]), Ragged.from_lengths(values, lengths), **EXACT)

        (gradient,) = jax.vjp(rerank, np.concatenate(documents))[1](np.ones((1, len(lengths)), "float32"))
        assert gradient.tolist() == np.concatenate([(d == d.max(0)) * [1, 1, 0] for d in documents]).tolist()

    check([2, 9])
    with compilations() as compiled:
        check([4, 1, 8])
    assert compiled == []


def test_the_other_calls_compile_nothing_for_new_sizes(always_rounded):
    def check(x_lengths, y_lengths):
        batch = random_batch(0, x_lengths, y_lengths)
        x, y = Ragged(batch.x.astype("float32"), batch.x_offsets), Ragged(batch.y.astype("float32"), batch.y_offsets)
        w, blocks, width = batch.w.astype("float32"), matrices(batch), max(x_lengths)
        m = ragged.match_matrix(x, w, y, **EXACT)
        assert_close(m.values, flat(blocks, batch.size), 4e-6)
        assert_close(m[0], blocks[0], 4e-6)
        assert np.array_equal(np.asarray(m.to_padded(width, y_lengths[0]))[0, :, : x_lengths[0]], m[0])
        best = np.concatenate([*(block.max(2).T for block in blocks), np.zeros((3, 2))])
        for pooled in (ragged.topk_mean(m, (1,)), ragged.match_topk(x, w, y, (1,), **EXACT)):
            assert_close(pooled.values, best, 4e-6)
        padded, mask = x.to_padded(width, fill=7), np.arange(width) < np.array(x_lengths)[:, None]
        assert np.all(np.asarray(padded)[~mask] == 7)
        for r in (Ragged.from_padded(padded, x_lengths), Ragged.from_mask(padded, mask)):
            assert (r.values.tolist(), r[0].tolist()) == (batch.x[:-3].tolist(), batch.x[: x_lengths[0]].tolist())

    check([4, 5], [4, 3])
    with compilations() as compiled:
        check([6, 0, 4], [4, 1, 1])
    assert compiled == []


def test_pooling_and_editing_compile_nothing_for_new_sizes(always_rounded):
    def check(lengths):
        parts = sequences(0, lengths)
        r = ragged.concat([Ragged.from_list(parts[:1]), Ragged.from_list(parts[1:])])[::-1]
        centred = (r - r.broadcast(r.mean())) * 2
        assert_close(
            centred.shift(1).max(),
            np.stack([2 * (x - x.mean(0, float))[:-1].max(0, initial=0) for x in parts[::-1]]),
            1e-5,
        )
        assert_close(r.softmax().sum(), np.ones((len(parts), 3)), 1e-6)
        assert r.segment_ids.tolist() == np.repeat(range(len(parts)), lengths[::-1]).tolist()

    check([4, 5])
    with compilations() as compiled:
        check([6, 2, 4])
    assert compiled == []


def test_more_room_does_not_hide_offsets_that_are_past_the_end(always_rounded):
    r = jax.tree.map(lambda x: x[:3], Ragged(jnp.ones((5, 1)), [0, 2, 5]))
    assert np.isnan(r.to_padded(3)).all()
    x = Ragged(jnp.ones((3, 1)), [0, 1, 3])
    m = jax.jit(lambda x: ragged.match_matrix(x, jnp.ones((1, 1, 1)), x, size=1))(x)
    assert np.isnan(m.to_padded(2, 2)).all()


def test_an_index_is_read_in_place(monkeypatch):
    index = jnp.ones((100, 3))
    monkeypatch.setattr(size_buckets, "WORTH_A_COMPILATION", 2 * index.nbytes)
    monkeypatch.setattr(_size_buckets, "_history", size_buckets.SizeHistory(first=2, calls=256, most=4))
    query = Ragged(jnp.ones((1, 3)), [0, 1])

    def copies(values):
        search = check_search("maxsim", query, Ragged(values, [0, 5]))
        return sum(_in_buckets(search, paired=False)[1].documents is not values for _ in range(10))

    assert copies(index) == 0
    assert [copies(jnp.ones((rows, 3))) for rows in (99, 98)] == [0, 2]
    monkeypatch.setattr(_size_buckets._history, "first", 0)
    assert copies(jnp.ones((201, 3))) == 0


def test_the_programs_for_sizes_that_cannot_be_rounded_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(_programs, "_program", functools.lru_cache(1)(_programs._program.__wrapped__))
    monkeypatch.setattr(size_buckets, "WORTH_A_COMPILATION", 0)

    def programs_after(rows):
        assert Ragged(np.ones(rows, "int8"), [0, rows]).to_padded(rows).tolist() == [[1] * rows]
        assert _resize.resized(np.ones(rows, "int8"), 4).tolist() == [1] * rows + [0] * (4 - rows)
        gc.collect()
        return len(get_backend().live_executables())

    assert programs_after(1) >= programs_after(2) >= programs_after(3)


def test_rounded_arrays_keep_their_device_and_can_be_mapped():
    device, data = jax.devices()[-1], np.arange(6).reshape(3, 2)
    grown = _resize.resized(jnp.asarray(xp.asarray(data, device=device)), 4, 1)
    assert (grown.tolist(), grown.dtype, grown.device) == ([[0], [2], [4], [0]], data.dtype, device)
    assert jax.vmap(lambda x: _resize.resized(x, 2), 1)(data.astype("int8")).tolist() == [[0, 2], [1, 3]]


def test_a_long_list_of_jax_arrays_compiles_nothing():
    parts = sequences(0, np.arange(2000) % 5)
    on_device = jax.device_put([*parts[:-1], parts[-1].astype("float16")], jax.devices()[-1])
    with compilations() as compiled:
        r = Ragged.from_list(on_device, capacity=4001)
    assert (compiled, r.values.dtype, r.values.device) == ([], "float32", jax.devices()[-1])
    assert np.array_equal(r.values, np.concatenate([*parts[:-1], on_device[-1], np.zeros((1, 3))]))


@pytest.mark.parametrize(("method", "rows"), [("sum", 140), ("softmax", 1050)])
def test_a_sum_has_the_same_bits_padded_as_at_its_own_size(path, method, rows, monkeypatch):
    """At these sizes, a kernel that was planned for the rows at hand would use other threads than for their bucket."""
    r = Ragged(np.random.default_rng(0).standard_normal((rows, 8), "float32"), [0, 1, 3, 3, 9, 20, 50, 51, rows])

    def bits():
        return np.asarray(jax.tree.leaves(getattr(r, method)())[0]).tobytes()

    fresh = bits()
    forget_sizes()
    monkeypatch.setattr(_size_buckets._history, "first", 0)
    assert bits() == fresh


@pytest.mark.parametrize(
    "call",
    [
        "r.mean()",
        "r.softmax().values",
        "(r @ w[:, 0]).values",
        "ragged.maxsim(r, r)",
        "ragged.maxsim_topk(r, ragged.quantize(r, bits=1), 3)[0]",
        "ragged.match_matrix(r, w, r).values",
        "ragged.match_topk(r, w, r, (2,)).values",
        "jax.grad(lambda s: (r * s).values.sum())(w[0, 0])",
    ],
)
def test_no_sum_is_computed_at_a_size_that_depends_on_earlier_calls(call, monkeypatch):
    random = np.random.default_rng(0)
    r = Ragged(random.standard_normal((21, 40), "float32"), [0, 1, 3, 3, 9, 21])
    names = {"jax": jax, "ragged": ragged, "r": r, "w": jnp.asarray(random.standard_normal((40, 1, 40), "float32"))}
    fresh = np.asarray(eval(call, names)).tobytes()
    forget_sizes()
    monkeypatch.setattr(_size_buckets._history, "first", 0)
    assert np.asarray(eval(call, names)).tobytes() == fresh


def test_a_size_that_keeps_coming_is_padded_on_its_device():
    x = jnp.ones((77, 5), "int8")
    with compilations() as compiled:
        results = [_resize.resized(x, 78) for _ in range(40)]
    assert compiled == ["jit(resize)"]
    assert results[0].tolist() == results[-1].tolist() == [[1] * 5] * 77 + [[0] * 5]


@pytest.mark.parametrize("convert", [jnp.asarray, xp.asarray])
def test_reading_the_sequences_and_lengths_of_ever_new_batches_compiles_a_handful(convert):
    random, batches = np.random.default_rng(0), []
    for count in range(2, 32):
        parts = sequences(count, random.integers(0, 60, count))
        batches.append((parts, Ragged.from_lengths(convert(np.concatenate(parts)), list(map(len, parts)))))
    with compilations() as compiled:
        for parts, r in batches:
            assert [x.tolist() for x in r] == [x.tolist() for x in parts]
            assert r.lengths.tolist() == list(map(len, parts))
    assert len(compiled) <= 3


def test_reading_the_documents_of_an_index_compiles_a_handful():
    parts = [np.full((length, 2), 2.0 ** (length - 30), "float32") for length in range(70)]
    index = ragged.quantize(Ragged.from_list(parts), bits=1)
    with compilations() as compiled:
        assert [x.tolist() for x in index] == [x.tolist() for x in parts]
        assert index.lengths.tolist() == list(range(70))
    assert len(compiled) <= 3


def test_a_search_for_every_k_compiles_a_handful():
    queries, documents = sequences(0, [2, 3]), sequences(1, [2] * 50)
    order = np.argsort(-scores(queries, documents), axis=1)
    operands = Ragged.from_list(queries), Ragged.from_list(documents)
    with compilations() as compiled:
        for k in range(1, 51):
            assert ragged.maxsim_topk(*operands, k, **EXACT)[1].tolist() == order[:, :k].tolist()
    assert len(compiled) <= 5
