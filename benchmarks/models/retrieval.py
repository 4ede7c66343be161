"""The maxsim family's cases on a large index: candidates, a scan at each width of code, and the best few.

A CPU gets 2,600 documents, and 8 queries of 100 candidates. Peers' operands are padded beforehand, at no charge.
"""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from apitensor import ragged
from benchmarks.inputs import workloads
from benchmarks.measuring.harness import (
    Case,
    Contender,
    installed,
    relative_error,
    to_float64,
    to_torch,
    torch_on_this_device,
)
from benchmarks.measuring.timing import ON_GPU

_DTYPE = jnp.dtype("bfloat16" if ON_GPU else "float32")
_DOCUMENTS_ON_CPU, _QUERIES_ON_CPU, _CANDIDATES_ON_CPU = 2600, 8, 100
_CHECKED = 6  # columns of a result
_BEST, _BEST_OF_NARROW = 100, 10


def _workload(name: str) -> tuple[np.ndarray, np.ndarray, int, np.ndarray | None]:
    queries, documents, width, ids = workloads.retrieval(name)
    if ON_GPU:
        return queries, documents, width, ids
    ids = None if ids is None else ids[:_QUERIES_ON_CPU, :_CANDIDATES_ON_CPU] % _DOCUMENTS_ON_CPU
    return queries[:_QUERIES_ON_CPU], documents[:_DOCUMENTS_ON_CPU], width, ids


def _random(seed: int, lengths: np.ndarray, width: int) -> ragged.Ragged:
    draw = jax.jit(lambda key: jax.random.normal(key, (lengths.sum(), width), _DTYPE))
    return ragged.Ragged.from_lengths(draw(jax.random.key(seed, impl="rbg")), lengths)


@functools.lru_cache(maxsize=1)
def _documents(name: str) -> ragged.Ragged:
    return _random(0, *_workload(name)[1:3])


class _Search:
    def __init__(self, name: str) -> None:
        query_lengths, self.lengths, width, self.ids = _workload(name)
        self.queries, self.documents = (
            _random(1, query_lengths, width),
            _documents(name if name == "narrow" else "scan"),
        )
        self.dense_queries = self.queries.values.reshape(len(query_lengths), -1, width)
        self.offsets, self.longest = np.asarray(self.documents.offsets), -(-int(self.lengths.max()) // 8) * 8

    def _score(self, query: np.ndarray, document: int, bits: int | None) -> float:
        """Against the rows as NumPy rounds them."""
        at = np.minimum(self.offsets[document] + np.arange(self.longest), self.offsets[document + 1] - 1)
        rows = to_float64(_take(self.documents.values, at))
        if bits == 1:
            rows = np.where(rows < 0, -1, 1) * np.abs(rows).mean(1, keepdims=True)
        elif bits:
            step = np.abs(rows).max(1, keepdims=True) / (2 ** (bits - 1) - 1)
            rows = np.round(rows / step) * step
        return (query @ rows.T).max(1).sum()

    def error(self, scores: Any, bits: int | None = None, ids: Any = None) -> float:
        queries, ids = to_float64(self.dense_queries), self.ids if ids is None else to_float64(ids).astype(int)
        scores = to_float64(scores).reshape(len(queries), -1)
        rows, columns = (np.unique(np.linspace(0, n - 1, _CHECKED).astype(int)) for n in scores.shape)
        expected = [[self._score(queries[q], c if ids is None else ids[q, c], bits) for c in columns] for q in rows]
        return relative_error(scores[np.ix_(rows, columns)], np.array(expected))

    def best_error(self, best: Any, index: Any, bits: int | None) -> float:
        """The scores must be those of their ids, and the largest of all."""
        everything = np.asarray(jax.jit(ragged.maxsim)(self.queries, index))
        largest = -np.sort(-everything)[:, : best[0].shape[1]].astype(np.float64)
        return max(self.error(best[0], bits, best[1]), relative_error(best[0], largest))

    def on_host(self) -> tuple[np.ndarray, ...]:
        return np.asarray(self.dense_queries), np.asarray(self.documents.values), self.offsets


_take = jax.jit(lambda values, rows: values[rows])


def _peer(package: str) -> Any:
    return ON_GPU and torch_on_this_device() and installed(package)


def _gathered(queries: jax.Array, rows: jax.Array, offsets: jax.Array, ids: jax.Array, *, longest: int) -> jax.Array:
    at = jnp.minimum(offsets[ids][..., None] + jnp.arange(longest), offsets[ids + 1][..., None] - 1)
    return jnp.einsum("qkjh,qih->qkji", rows[at], queries, preferred_element_type=jnp.float32).max(2).sum(2)


def _numpy_candidates(queries: np.ndarray, rows: np.ndarray, offsets: np.ndarray, ids: np.ndarray) -> Any:
    return [
        [(rows[offsets[d] : offsets[d + 1]] @ query.T).max(0).sum() for d in named]
        for query, named in zip(queries, ids, strict=True)
    ]


def _numpy_scan(queries: np.ndarray, rows: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    return np.maximum.reduceat(queries[0] @ rows.T, offsets[:-1], axis=1).sum(0)


def _candidates() -> Iterator[Contender]:
    search = _Search("candidates")
    queries, documents, ids, longest = search.queries, search.documents, jnp.asarray(search.ids), search.longest
    ours = (queries, documents, ids)
    yield Contender("apitensor", lambda q, d, ids: ragged.maxsim(q, d, candidates=ids), ours, search.error)
    dense = (search.dense_queries, documents.values, documents.offsets, ids)
    yield Contender("XLA gathered", functools.partial(_gathered, longest=longest), dense, search.error)
    if not ON_GPU:
        yield Contender("NumPy", _numpy_candidates, (*search.on_host(), search.ids), search.error, kind="host")
    if late := _peer("late_interaction_kernels"):
        sides = queries.values, documents.values, queries.offsets, documents.offsets
        pairs = jnp.repeat(jnp.arange(len(ids)), ids.shape[1]), ids.ravel()
        bounds = {"max_seqlen_q": search.dense_queries.shape[1], "max_seqlen_d": longest}
        score = functools.partial(installed(f"{late.__name__}.score_pairs").score_pairs_packed, **bounds)
        yield Contender("late-interaction-kernels", score, to_torch((*sides, *pairs)), search.error, kind="torch")
    if flash := _peer("flash_maxsim"):

        def rerank(queries: Any, rows: Any, starts: Any, lengths: Any) -> Any:
            each = zip(queries, starts, lengths, strict=True)
            return installed("torch").stack(
                [flash.flash_maxsim_rerank_direct(q, rows, *at, longest) for q, *at in each]
            )

        # It computes in float16, and would convert other input at every call.
        operands = *(x.astype(jnp.float16) for x in dense[:2]), documents.offsets[ids], documents.lengths[ids]
        yield Contender("flash-maxsim", rerank, to_torch(operands), search.error, kind="torch")


def _scan(name: str, bits: int | None) -> Iterator[Contender]:
    search = _Search(name)
    queries, documents, error = search.queries, search.documents, functools.partial(search.error, bits=bits)
    index = ragged.quantize(documents, bits=bits) if bits else documents
    yield Contender("apitensor", ragged.maxsim, (queries, index), error)
    if name != "scan":
        return
    if not (ON_GPU or bits):
        yield Contender("NumPy", _numpy_scan, search.on_host(), error, kind="host")
    if not bits and (late := _peer("late_interaction_kernels")):
        packed = to_torch((queries.values, documents.values, queries.offsets, documents.offsets))
        bounds = len(queries.values), search.longest
        yield Contender("late-interaction-kernels", lambda *a: late.maxsim_varlen(*a, *bounds), packed, error, "torch")
    if not bits and (flash := _peer("flash_maxsim")):
        flat = to_torch((queries.values.astype(jnp.float16), documents.values.astype(jnp.float16), documents.offsets))
        yield Contender("flash-maxsim", lambda *a: flash.flash_maxsim_packed(*a, search.longest), flat, error, "torch")
    if bits == 8 and (flash := _peer("flash_maxsim")):
        yield from _flash_at_8_bits(flash, search, index, error)


def _flash_at_8_bits(flash: Any, search: _Search, index: ragged.Quantized, error: Any) -> Iterator[Contender]:
    at = np.minimum(search.offsets[:-1, None] + np.arange(search.longest), search.offsets[1:, None] - 1)
    query, words, scales, lengths = to_torch(
        (search.queries.values, _take(index.codes, at), _take(index.scales, at), index.lengths)
    )
    operands = query.half(), words.view(installed("torch").int8), scales.half(), lengths
    yield Contender("flash-maxsim", flash.flash_maxsim_int8_symmetric, operands, error, kind="torch")

    def with_rounded_query(query: Any, codes: Any, scales: Any, lengths: Any, *rounded: Any) -> Any:
        return flash.flash_maxsim_int8x8(query, codes, scales, *rounded, lengths)

    operands += tuple(flash.quantize_query_int8(query))
    yield Contender("flash-maxsim, 8-bit query", with_rounded_query, operands, error, kind="torch")


def _best(name: str, k: int, bits: int | None = None) -> Iterator[Contender]:
    search = _Search(name)
    index = ragged.quantize(search.documents, bits=bits) if bits else search.documents
    sides, error = (search.queries, index), functools.partial(search.best_error, index=index, bits=bits)
    yield Contender("apitensor", functools.partial(ragged.maxsim_topk, k=k), sides, error)
    yield Contender("maxsim, then lax.top_k", lambda *sides: jax.lax.top_k(ragged.maxsim(*sides), k), sides, error)


def cases() -> Iterator[Case]:
    case = functools.partial(Case, tolerance=1e-2 if ON_GPU else 1e-3)  # NumPy may round a tie the other way.
    _, lengths, width, ids = _workload("candidates")
    rows, row_bytes = int(lengths.sum()), width * _DTYPE.itemsize
    yield case("candidates", _candidates, bytes=int(lengths[ids].sum()) * row_bytes)
    for name in ("scan", "batch"):
        flops = 2 * int(_workload(name)[0].sum()) * rows * width if name == "batch" else 0
        for bits in (None, 8, 4, 1)[: 4 if name == "scan" else 2]:
            label, size = (f"{name}, {bits}-bit", width * bits // 8 + 4) if bits else (name, row_bytes)
            yield case(label, functools.partial(_scan, name, bits), bytes=rows * size, flops=flops)
        yield case(f"{name}, best {_BEST}", functools.partial(_best, name, _BEST), bytes=rows * row_bytes, flops=flops)
    _, lengths, width, _ = _workload("narrow")
    for bits in (8, 4, 1):
        label, size = f"narrow, {bits}-bit, best {_BEST_OF_NARROW}", 4 * -(-width * bits // 32) + 4
        yield case(label, functools.partial(_best, "narrow", _BEST_OF_NARROW, bits), bytes=int(lengths.sum()) * size)
