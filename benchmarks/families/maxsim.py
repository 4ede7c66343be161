"""maxsim against padded XLA and the fused PyTorch kernels flash-maxsim and late-interaction-kernels.

"With gradient" is the scores and then the gradients of queries and documents. Only real tokens count as work. No peer
pays for padding its operands; apitensor's offsets are traced.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from apitensor import ragged
from benchmarks.inputs import workloads
from benchmarks.measuring.harness import (
    Case,
    Contender,
    and_gradient,
    installed,
    relative_error,
    to_float64,
    to_torch,
    torch_on_this_device,
)
from benchmarks.measuring.timing import ON_GPU
from benchmarks.models import retrieval

_DTYPE = jnp.dtype("bfloat16" if ON_GPU else "float32")
_SHARE_ON_CPU = 16
_CHECKED = 6  # queries, and documents


def _workload(name: str, awkward: bool) -> tuple[np.ndarray, np.ndarray, int]:
    queries, documents, width = workloads.maxsim(name)
    documents = documents[: len(documents) // (1 if ON_GPU else _SHARE_ON_CPU)]
    return (queries - 1, documents[:-3], width) if awkward else (queries, documents, width)


class _Batch:
    def __init__(self, name: str, awkward: bool) -> None:
        query_lengths, self.lengths, width = _workload(name, awkward)
        shapes = [(query_lengths.sum(), width), (self.lengths.sum(), width), (len(query_lengths), len(self.lengths))]
        keys = jax.random.split(jax.random.key(0, impl="rbg"), 3)
        draw = jax.jit(lambda keys: [jax.random.normal(k, s, _DTYPE) for k, s in zip(keys, shapes, strict=True)])
        queries, documents, cotangent = draw(keys)
        self.queries = ragged.Ragged.from_lengths(queries, query_lengths)
        self.documents = ragged.Ragged.from_lengths(documents, self.lengths)
        self.cotangent = cotangent.astype(jnp.float32)
        self.dense_queries = queries.reshape(len(query_lengths), -1, width)
        self.offsets = np.asarray(self.documents.offsets)
        self.checked_queries, self.checked = (np.unique(np.linspace(0, n - 1, _CHECKED).astype(int)) for n in shapes[2])

    @functools.cached_property
    def _on_host(self) -> tuple[np.ndarray, ...]:
        return to_float64(self.dense_queries), np.asarray(self.documents.values), to_float64(self.cotangent)

    def _rows(self, index: int) -> slice:
        return slice(self.offsets[index], self.offsets[index + 1])

    def _document(self, index: int) -> np.ndarray:
        return to_float64(self._on_host[1][self._rows(index)])

    def score_error(self, scores: Any) -> float:
        expected = np.stack([(self._on_host[0] @ self._document(d).T).max(2).sum(1) for d in self.checked], axis=1)
        return relative_error(to_float64(scores).reshape(self.cotangent.shape)[:, self.checked], expected)

    @functools.cached_property
    def _gradients(self) -> tuple[np.ndarray, list[np.ndarray]]:
        """Those of the checked queries, and of the checked documents."""
        queries, _, cotangent = self._on_host
        some, weights = queries[self.checked_queries], cotangent[self.checked_queries]
        rows = map(self._document, range(len(self.lengths)))
        dq = sum(weights[:, d, None, None] * document[(some @ document.T).argmax(2)] for d, document in enumerate(rows))
        dds = [np.zeros(self._document(d).shape) for d in self.checked]
        for d, dd in zip(self.checked, dds, strict=True):
            np.add.at(dd, (queries @ self._document(d).T).argmax(2), cotangent[:, d, None, None] * queries)
        return dq, dds

    def gradient_error(self, results: Any) -> float:
        scores, dq, dd = results
        found = [dd[self._rows(d)] if dd.ndim == 2 else dd[int(d), : self.lengths[d]] for d in self.checked]
        return max(
            self.score_error(scores),
            relative_error(to_float64(dq).reshape(self.dense_queries.shape)[self.checked_queries], self._gradients[0]),
            *map(relative_error, found, self._gradients[1]),
        )


_batch = functools.lru_cache(maxsize=1)(_Batch)


def _ours(queries: jax.Array, documents: jax.Array, query_offsets: jax.Array, document_offsets: jax.Array) -> jax.Array:
    return ragged.maxsim(ragged.Ragged(queries, query_offsets), ragged.Ragged(documents, document_offsets))


def _padded(queries: jax.Array, documents: jax.Array, lengths: jax.Array) -> jax.Array:
    products = jnp.einsum("djh,qih->djqi", documents, queries, preferred_element_type=jnp.float32)
    real = jnp.arange(documents.shape[1]) < lengths[:, None]
    return jnp.where(real[:, :, None, None], products, -jnp.inf).max(1).sum(2).T


def _scorers(batch: _Batch, with_gradient: bool, peers: bool) -> Iterator[tuple[str, str, Callable[..., Any], Any]]:
    packed = (batch.queries.values, batch.documents.values, batch.queries.offsets, batch.documents.offsets)
    yield "apitensor", "jit", _ours, packed
    if not peers:
        return
    longest, tokens = -(-int(batch.lengths.max()) // 8) * 8, batch.dense_queries.shape[1]
    padded = (batch.dense_queries, batch.documents.to_padded(longest), batch.documents.lengths)
    if not with_gradient:  # Its gradient keeps several copies of all the products, which no GPU has room for.
        yield "XLA padded", "jit", _padded, padded
    if not (ON_GPU and torch_on_this_device()):
        return
    if flash := installed("flash_maxsim"):
        # It computes in float16, and would convert other input at every call.
        dense, flat = ((q.astype(jnp.float16), d.astype(jnp.float16), *rest) for q, d, *rest in (padded, packed))
        if with_gradient:
            yield "flash-maxsim", "torch", lambda q, d, n: flash.flash_maxsim_batched_train(q, d, True, n), dense
        elif len(batch.queries) == 1:
            yield "flash-maxsim", "torch", lambda q, d, _, o: flash.flash_maxsim_packed(q, d, o, longest), flat
        else:
            yield "flash-maxsim", "torch", functools.partial(flash.flash_maxsim_batched, pad_lq=False), dense
    if late := installed("late_interaction_kernels"):
        yield "late-interaction-kernels", "torch", lambda *a: late.maxsim_varlen(*a, tokens, longest), packed


def _contenders(name: str, awkward: bool, with_gradient: bool) -> Iterator[Contender]:
    batch = _batch(name, awkward)
    for label, kind, function, arguments in _scorers(batch, with_gradient, peers=not awkward):
        if with_gradient:
            function = and_gradient(function, 2, kind)
            arguments = (batch.cotangent, *arguments)
        error = batch.gradient_error if with_gradient else batch.score_error
        yield Contender(label, function, arguments if kind == "jit" else to_torch(arguments), error, kind=kind)


def cases() -> Iterator[Case]:
    for name in workloads.MAXSIM:
        for awkward in (False, True)[: 1 + (ON_GPU and name in ("rerank", "in-batch"))]:
            queries, documents, width = _workload(name, awkward)
            tokens, rows = int(queries.sum()), int(documents.sum())
            for with_gradient in (False, True)[: 1 + (name == "in-batch" and ON_GPU)]:
                yield Case(
                    f"{name}{' (awkward)' * awkward}, {'with gradient' if with_gradient else 'forward'}",
                    functools.partial(_contenders, name, awkward, with_gradient),
                    tolerance=1e-2 if ON_GPU else 1e-5,
                    bytes=(tokens + rows) * width * _DTYPE.itemsize,
                    flops=2 * tokens * rows * width if len(queries) > 1 else 0,
                )
    yield from retrieval.cases()
