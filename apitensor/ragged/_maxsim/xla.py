"""Every query against every document through XLA.

Documents are taken in groups of similar length, and a group's tokens some at a time. Only one such tile of products is
in memory, and both loops follow the real lengths even when they are traced.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from apitensor._array.dtypes import working_dtype
from apitensor._array.extremes import maximum, restore_nan
from apitensor.pallas.ragged.pairs import PairShape
from apitensor.ragged._match.xla import TILE, gather_rows
from apitensor.ragged._offsets import locate, missing_unless, pairs_hold

# Tuned on a CPU, on the benchmark's workloads: a tile's rows and products stay in the cache.
_MOST_DOCUMENTS = 32
_PRODUCTS_AT_ONCE = 2**20


def sum_by_query(values: jax.Array, query_offsets: jax.Array) -> jax.Array:
    """The sum of each query's rows of ``values``. Spare rows are left out."""
    query, _ = locate(query_offsets, lax.iota(jnp.int32, len(values)))
    return jax.ops.segment_sum(values, query, len(query_offsets) - 1)


def all_against_all(
    queries: jax.Array,
    documents: jax.Array,
    query_offsets: jax.Array,
    document_offsets: jax.Array,
    *,
    with_winners: bool,
    shape: PairShape,
    precision: Any,
) -> list[jax.Array]:
    valid, count, tokens = pairs_hold(query_offsets, document_offsets, shape), len(document_offsets) - 1, len(queries)
    queries, lengths = queries.astype(working_dtype(queries.dtype)), jnp.where(valid, jnp.diff(document_offsets), 0)
    size = max(1, min(_MOST_DOCUMENTS, _PRODUCTS_AT_ONCE // (TILE * max(tokens, 1))))
    order = jnp.argsort(lengths, descending=True).astype(jnp.int32)
    groups = jnp.pad(order, (0, -count % size), mode="edge" if count else "constant").reshape(-1, size)

    def score_group(index: jax.Array, results: list[jax.Array]) -> list[jax.Array]:
        members = groups[index]
        starts, length = document_offsets[members][:, None], lengths[members][:, None]

        def add_tile(step: jax.Array, best: list[jax.Array]) -> list[jax.Array]:
            # Past its end a document repeats its last row, which changes no maximum.
            rows = starts + jnp.minimum(step * TILE + lax.iota(jnp.int32, TILE), length - 1)
            products = jnp.einsum("dch,th->dct", gather_rows(documents, rows), queries, precision=precision)
            top = restore_nan(products.max(axis=1), products, (1,))
            winners = [jnp.take_along_axis(rows, products.argmax(axis=1), axis=1, mode="clip") for _ in best[1:]]
            better = (top > best[0]) | (step == 0)
            return [
                maximum(top, best[0]),
                *(jnp.where(better, *both) for both in zip(winners, best[1:], strict=True)),
            ]

        best = [jnp.full((size, tokens), -jnp.inf, queries.dtype), jnp.zeros((size, tokens), jnp.int32)][: len(results)]
        maxima, *winners = lax.fori_loop(0, -(-length.max() // TILE), add_tile, best)
        scores = sum_by_query(jnp.where(length > 0, maxima, -jnp.inf).T, query_offsets).T
        return [x.at[members].set(new) for x, new in zip(results, [scores, *winners], strict=True)]

    results = [jnp.zeros((count, len(query_offsets) - 1), queries.dtype), jnp.zeros((count, tokens), jnp.int32)]
    results = results[: 1 + with_winners]
    if count and tokens:
        results = lax.fori_loop(0, len(groups), score_group, results)
    return [missing_unless(valid, results[0].T), *results[1:]]
