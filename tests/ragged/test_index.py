"""`Index`, against a dict and NumPy."""

import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import apitensor as xp
from apitensor.ragged import Index, Ragged, maxsim, quantize
from apitensor.ragged._index import pieces, rows, search
from tests.ragged.reference import numpy_dequantized
from tests.support import assert_close, compilations

WIDTH = 8


@pytest.fixture
def small_pieces(monkeypatch):
    """A few dozen documents then fill several pieces, and a few rows several chunks."""
    monkeypatch.setattr(pieces, "_SMALL_BYTES", 2**10)
    monkeypatch.setattr(pieces, "_SMALL_SIZES", 1)
    monkeypatch.setattr(pieces, "_FEWEST_PIECES", 2)
    monkeypatch.setattr(pieces, "_SLOT_GROUP", 64)
    monkeypatch.setattr(rows, "SMALLEST_CHUNK", 16)


def exact(rng, length, bits=8):
    """Rows that lose nothing to quantizing. Their products are exact, and often equal."""
    codes = rng.integers(-1, 2, (length, WIDTH)) * (127 if bits else 3)
    codes[:, 0] = 127 if bits else 3
    return (codes * 2.0 ** rng.integers(-1, 1, (length, 1))).astype("float32")


def batch(sequences, **options):
    return Ragged.from_list(sequences, **options)


def numpy_search(documents, queries, k, allowed=None):
    """A dict keeps the order of adding, and Python's sort is stable."""
    found = []
    for query in queries:
        wanted = {name: x for name, x in documents.items() if len(x) and (allowed is None or name in allowed)}
        scores = {name: (query.astype(float) @ x.T).max(1).sum() for name, x in wanted.items()}
        found.append(sorted(scores.items(), key=lambda item: -item[1])[:k])
    return [[score for _, score in best] for best in found], [[name for name, _ in best] for best in found]


def assert_holds(index, documents):
    assert (len(index), list(index)) == (len(documents), list(documents))
    for name, expected in documents.items():
        assert name in index
        assert np.array_equal(index[name], expected)


@pytest.mark.parametrize(("bits", "name", "devices"), [(8, str, 1), (None, int, 2)])
def test_random_programs_agree_with_a_dict(bits, name, devices, small_pieces, tmp_path):
    rng, documents, path = np.random.default_rng(devices), {}, tmp_path / "index.safetensors"
    empty = Index(WIDTH, bits=bits, devices=jax.devices()[:devices])
    index, most_pieces = Index(WIDTH, bits=bits, devices=jax.devices()[:devices]), 0
    for step in range(160):
        action = rng.choice(["add", "delete", "search", "save"], p=[0.4, 0.2, 0.35, 0.05])
        ids = [name(x) for x in rng.choice(120 if bits else 50, rng.integers(1, 9), replace=False)]
        if action == "add":
            new = [exact(rng, rng.integers(0, 9), bits) for _ in ids]
            index.add(batch(new, capacity=64), ids)
            documents = {x: y for x, y in documents.items() if x not in ids} | dict(zip(ids, new, strict=True))
        elif action == "delete":
            ids = list(documents) if step % 50 == 49 else [x for x in ids if x in documents]
            index.delete(ids)
            documents = {x: y for x, y in documents.items() if x not in ids}
        elif action == "search":
            queries = [rng.integers(-2, 3, (rng.integers(0, 4), WIDTH)).astype("float32") for _ in range(2)]
            allowed = [None, ids, {name(x) for x in range(0, 200, 2)}][rng.integers(3)]
            k = int(rng.integers(1, 17))
            assert index.search(batch(queries), k, allowed=allowed) == numpy_search(documents, queries, k, allowed)
        else:
            xp.save(path, index)
            index = xp.load(path, like=empty)
        assert list(index) == list(documents)
        most_pieces = max(most_pieces, len(index._pieces.all))
    assert most_pieces >= 3
    assert_holds(index, documents)


@pytest.mark.parametrize("allowed", [None, [31, 2, 3], range(1, 40, 2)])
def test_scores_are_those_of_maxsim_on_quantized_documents(path, allowed, small_pieces):
    rng = np.random.default_rng(0)
    new = [rng.standard_normal((length, WIDTH), "float32") for length in rng.integers(0, 7, 40)]
    queries = [rng.standard_normal((length, WIDTH), "float32") for length in (3, 1)]
    index = Index(WIDTH, bits=4)
    index.add(batch(new), np.arange(40))
    index.delete([3])
    documents = {i: numpy_dequantized(x.astype(float), 4) for i, x in enumerate(new) if i != 3}
    scores, ids = index.search(batch(queries), 5, allowed=allowed)
    expected = numpy_search(documents, queries, 5, allowed)
    assert ids == expected[1]
    assert_close(scores, expected[0], 1e-3)


def test_large_batches_stay_on_the_device_and_many_queries_go_in_groups(monkeypatch):
    monkeypatch.setattr(rows, "_MOST_THROUGH_HOST", 0)
    monkeypatch.setattr(search, "_MOST_TOKENS", 64)
    rng = np.random.default_rng(0)
    values, lengths = rng.standard_normal((700, WIDTH)).astype(jnp.bfloat16), [300, 0, 7, 390]
    values[697:] = np.nan
    documents, queries = Ragged.from_lengths(values, lengths), Ragged.from_lengths(values, [2, 70, 1, 1, 30])
    index = Index(WIDTH)
    index.add(documents, ["a", "b", "c", "d"])
    scores, _ = index.search(queries, 1000)
    assert_close(scores, -np.sort(-np.asarray(maxsim(queries, quantize(documents)), float))[:, :3], 1e-5)
    with pytest.raises(ValueError, match="row 390 of document 'y' holds NaN"):
        index.add(Ragged.from_lengths(values, [307, 391]), ["x", "y"])


@pytest.mark.parametrize("query_device", [None, 0])
def test_queries_that_fill_a_size_bucket_are_searched_from_any_device(query_device, small_pieces):
    rng, index = np.random.default_rng(0), Index(WIDTH, devices=jax.devices()[-2:])
    documents = {name: exact(rng, 8) for name in range(20)}
    index.add(batch(documents.values()), documents)
    queries = [rng.integers(-2, 3, (length, WIDTH)).astype("float32") for length in (30, 2)]
    placed = batch(queries) if query_device is None else jax.device_put(batch(queries), jax.devices()[query_device])
    assert index.search(placed, 5) == numpy_search(documents, queries, 5)


def two(value=1.0, dtype="float32"):
    return batch([np.ones((1, WIDTH), dtype), np.array([[1] * WIDTH, [value] * WIDTH], dtype)])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: x.add(batch([np.ones((1, 3), "float32")]), ["c"]), ValueError, "'c' has rows of width 3"),
        (lambda x: x.add(two(), ["a", "a"]), ValueError, "'a' comes twice"),
        (lambda x: x.add(two(), ["a", 1]), TypeError, r"ids\[1\] is 1 and"),
        (lambda x: x.add(two(), [1, 2]), TypeError, "the id 1 is an integer"),
        (lambda x: x.add(two(), [True, False]), TypeError, "must be an integer or a string"),
        (lambda x: x.add(two(), "ab"), TypeError, "collection of ids"),
        (lambda x: x.add(two(), ["a"]), ValueError, "2 documents and 1 ids"),
        (lambda x: x.add(two(), [1, 2**63]), OverflowError, "does not fit"),
        (lambda x: x.add(two(), [1, -1]), ValueError, "padding"),
        (lambda x: x.add(two(np.nan), ["a", "c"]), ValueError, "row 1 of document 'c'"),
        (lambda x: x.add(two(-np.inf, "float16"), ["a", "c"]), ValueError, "row 1 of document 'c'"),
        (lambda x: x.add(two(1e300, "float64"), ["a", "c"]), ValueError, "too large for float32"),
        (lambda x: x.add(two(1, "int32"), ["a", "c"]), TypeError, "int32"),
        (lambda x: jax.jit(lambda r: x.add(r, ["a", "c"]))(two()), TypeError, "eager code"),
        (lambda x: x.delete(["a", "c"]), KeyError, "'c'"),
        (lambda x: x.delete(["a", "a"]), ValueError, "'a' comes twice"),
        (lambda x: x["c"], KeyError, "'c'"),
        (lambda x: x.search(two(np.nan), 1), ValueError, "query 1 holds NaN"),
        (lambda x: x.search(two(), 0), ValueError, "k is 0"),
        (lambda x: x.search(two(), 1, allowed=[1]), TypeError, "the id 1 is an integer"),
        (lambda x: x.search(batch([np.ones((1, 3), "float32")]), 1), ValueError, "width 3"),
        (lambda x: Index(WIDTH, bits=2), ValueError, "bits is 2"),
        (lambda x: Index(WIDTH, devices=[]), ValueError, "distinct devices"),
    ],
)
def test_a_bad_call_raises_and_changes_nothing(call, error, message):
    rng, index = np.random.default_rng(0), Index(WIDTH)
    documents = {"a": exact(rng, 2), "b": exact(rng, 1)}
    index.add(batch(documents.values()), documents)
    with pytest.raises(error, match=message):
        call(index)
    assert_holds(index, documents)


def test_an_empty_index_and_an_empty_allowed_find_nothing():
    index = Index(WIDTH)
    assert index.search(two(), 3) == ([[], []], [[], []])
    index.add(batch([np.ones((1, WIDTH), "float32"), np.ones((0, WIDTH), "float32")]), np.array([7, -1]))
    assert list(index) == [7]
    assert index.search(two(), 3, allowed=[]) == ([[], []], [[], []])
    assert index.search(two()[:0], 3) == ([], [])


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_with_no_bits_rows_keep_their_dtype(dtype, tmp_path):
    index, value = Index(WIDTH, bits=None), float(jnp.dtype(dtype).type(1 + 2**-7 + 2**-40))
    index.add(two(value, jnp.dtype(dtype)), [0, 1])
    xp.save(tmp_path / "file", index)
    index = xp.load(tmp_path / "file")
    assert (index[1].dtype, index[1].tolist()[1][0]) == (dtype, value)
    assert index.search(two()[:1], 1) == ([[WIDTH * value]], [[1]])
    if dtype == "bfloat16":
        with pytest.raises(TypeError, match="has dtype float32, and the index holds bfloat16"):
            index.add(two(), [2, 3])


def test_changes_stop_compiling_and_memory_stays_level():
    rng, index = np.random.default_rng(0), Index(WIDTH)
    index.add(batch([exact(rng, 5) for _ in range(200)]), range(200))

    def change(count):
        for name in rng.integers(0, 200, count).tolist():
            if name in index and name % 3 == 0:
                index.delete([name])
            else:
                index.add(batch([exact(rng, rng.integers(1, 10))]), [name])
            index.search(batch([exact(rng, rng.integers(1, 9))]), int(rng.integers(1, 11)))

    change(60)
    before = index.nbytes
    with compilations() as compiled:
        change(250)
    assert (compiled, index.nbytes) == ([], before)


def test_documents_are_dealt_out_and_deleting_frees_their_memory(small_pieces):
    rng, devices = np.random.default_rng(0), jax.devices()[-4:]
    index = Index(WIDTH, devices=devices)
    index.add(batch([exact(rng, 8) for _ in range(128)]), range(128))
    held = [sum(piece.used for piece in index._pieces.all if piece.arrays[0].device == x) for x in devices]
    assert held == [1024 // len(devices)] * len(devices)
    full = index.nbytes
    index.delete(range(112))
    assert index.nbytes == full // 8


def test_searches_in_other_threads_see_each_change_whole(small_pieces):
    """Every change replaces all the documents by those of the next version, which scores its own number."""
    index, done, query = Index(WIDTH, bits=None), threading.Event(), batch([np.eye(1, WIDTH, dtype="float32")])

    def publish(version):
        index.add(batch([np.full((3, WIDTH), version, "float32")] * 12), range(12))

    def watch(allowed):
        seen = []
        while not done.is_set():
            (scores,), (ids,) = index.search(query, 16, allowed=allowed)
            assert (ids, len(set(scores))) == (list(allowed or range(12)), 1)
            seen.append(scores[0])
        return seen

    publish(0)
    with ThreadPoolExecutor() as pool:
        watchers = [pool.submit(watch, allowed) for allowed in (None, [4], range(6))]
        try:
            for version in range(1, 30):
                publish(version)
        finally:
            done.set()
    for watcher in watchers:
        assert watcher.result() == sorted(watcher.result())
    assert len({version for watcher in watchers for version in watcher.result()}) > 1
