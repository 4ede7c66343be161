"""Late interaction through XLA.

Documents are taken in groups of similar length, and a group's tokens some at a time. Only one such tile of products is
in memory, and every loop follows the real lengths even when they are traced.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from apitensor._array.dtypes import working_dtype
from apitensor._array.extremes import maximum, restore_nan
from apitensor._descriptions.codes import unpack
from apitensor._descriptions.search import PADDING, Search
from apitensor.ragged._match.xla import TILE, gather_rows
from apitensor.ragged._offsets import locate, missing_unless, pairs_hold, running_total, take_rows

# Tuned on a CPU, on the benchmark's workloads: a tile's rows and products stay in the cache.
_MOST_DOCUMENTS, _MOST_CANDIDATES = 32, 8
_PRODUCTS_AT_ONCE = 2**20


def sum_by_query(values: jax.Array, query_offsets: jax.Array) -> jax.Array:
    """The sum of each query's rows of ``values``. Spare rows are left out."""
    query, _ = locate(query_offsets, lax.iota(jnp.int32, len(values)))
    # In the gradient, XLA would repeat the end of that search for every column.
    return jax.ops.segment_sum(values, lax.optimization_barrier(query), len(query_offsets) - 1)


def offsets_hold(search: Search) -> jax.Array:
    return pairs_hold(search.query_offsets, search.document_offsets, search.shape)


def member_lengths(search: Search) -> jax.Array:
    """Of the documents that each query meets, ``[1 or queries, documents]``; 0 for an id that names none."""
    if (ids := search.candidates) is None:
        return jnp.diff(search.document_offsets)[None]
    exists = (ids >= 0) & (ids < search.document_count)
    return take_rows(search.document_offsets, ids + 1, exists) - take_rows(search.document_offsets, ids, exists)


def unless_empty(winners: jax.Array, search: Search) -> jax.Array:
    """-1 where a token's document has no rows."""
    has_rows = member_lengths(search) > 0
    if search.candidates is not None:
        token = lax.iota(jnp.int32, len(search.queries))
        has_rows = take_rows(has_rows, locate(search.query_offsets, token)[0], token < search.query_offsets[-1])
    return jnp.where(has_rows.T, winners, -1)


def scores(search: Search, *, with_winners: bool, precision: Any) -> list[jax.Array]:
    valid = offsets_hold(search)
    result, *winners = scores_if(valid, search, with_winners=with_winners, precision=precision)
    return [missing_unless(valid, result), *(unless_empty(x, search) for x in winners)]


def scores_if(valid: jax.Array, search: Search, *, with_winners: bool, precision: Any) -> list[jax.Array]:
    """With no check: the documents' offsets need not start at 0. Unless they are ``valid``, nothing is read."""
    dtype, lengths = working_dtype(search.queries.dtype), jnp.where(valid, member_lengths(search), 0)
    results = [
        jnp.zeros((search.documents_per_query, search.query_count), dtype),
        jnp.zeros((search.documents_per_query, len(search.queries)), jnp.int32),
    ][: 1 + with_winners]
    if results[0].size and len(search.queries):
        search = search.replace(query_offsets=jnp.where(valid, search.query_offsets, 0))
        results = (_of_all if search.candidates is None else _of_candidates)(search, lengths, results, precision)
    result = results[0].T
    if (ids := search.candidates) is not None:
        result = jnp.where(ids == PADDING, -jnp.inf, missing_unless((ids >= 0) & (ids < search.document_count), result))
    return [result, *results[1:]]


def _groups(lengths: jax.Array, most: int) -> jax.Array:
    """The documents, longest first, ``[len(lengths), groups, size]``. The last one fills up its group."""
    count = lengths.shape[1]
    size = -(-count // -(-count // most))
    order = jnp.argsort(lengths, descending=True).astype(jnp.int32)
    return jnp.pad(order, ((0, 0), (0, -count % size)), mode="edge").reshape(len(lengths), -1, size)


def _of_all(search: Search, lengths: jax.Array, results: list[jax.Array], precision: Any) -> list[jax.Array]:
    tokens = search.queries.astype(results[0].dtype)
    (groups,) = _groups(lengths, max(1, min(_MOST_DOCUMENTS, _PRODUCTS_AT_ONCE // (TILE * len(tokens)))))

    def score_group(index: jax.Array, results: list[jax.Array]) -> list[jax.Array]:
        ids = groups[index]
        maxima, *winners = _token_maxima(search, tokens, ids, lengths[0, ids], len(results) > 1, precision)
        found = [sum_by_query(maxima.T, search.query_offsets).T, *winners]
        return [x.at[ids].set(new) for x, new in zip(results, found, strict=True)]

    return lax.fori_loop(0, len(groups), score_group, results)


def _of_candidates(search: Search, lengths: jax.Array, results: list[jax.Array], precision: Any) -> list[jax.Array]:
    groups, capacity = _groups(lengths, _MOST_CANDIDATES), len(search.queries)
    within = lax.iota(jnp.int32, min(TILE, capacity))

    def score_query(query: jax.Array, results: list[jax.Array]) -> list[jax.Array]:
        start, end = search.query_offsets[query], search.query_offsets[query + 1]

        def add_tokens(step: jax.Array, results: list[jax.Array]) -> list[jax.Array]:
            at = start + step * len(within) + within
            at, before = jnp.where(at < end, at, capacity), results[0][:, query]
            tokens = gather_rows(search.queries, at)

            def add_group(index: jax.Array, results: list[jax.Array]) -> list[jax.Array]:
                group = groups[query, index]
                ids, length = search.candidates[query, group], lengths[query, group]
                maxima, *winners = _token_maxima(search, tokens, ids, length, len(results) > 1, precision)
                total = before[group] + jnp.where(at < end, maxima, 0).sum(1)
                rows = (
                    x.at[group[:, None], at].set(new, mode="drop") for x, new in zip(results[1:], winners, strict=True)
                )
                return [results[0].at[group, query].set(total), *rows]

            return lax.fori_loop(0, groups.shape[1], add_group, results)

        return lax.fori_loop(0, -((start - end) // len(within)), add_tokens, results)

    return lax.fori_loop(0, search.query_count, score_query, results)


def _steps(tiles: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The fewest steps for a group of documents with these numbers of tiles.

    First come shared steps, with a tile of each document. Then those with tiles left take turns to have whole steps to
    themselves, or one long document would keep all the others waiting. The turns are given as offsets.
    """
    turns = -(-jnp.maximum(tiles[None] - tiles[:, None], 0) // len(tiles))  # if each one's tiles were the shared steps
    best = jnp.argmin(tiles + turns.sum(1, dtype=jnp.int32))
    return tiles[best], running_total(turns[best])


def _best(products: jax.Array, rows: jax.Array, with_winners: bool) -> list[jax.Array]:
    """The largest along axis 1, and if wanted the first of ``rows`` that has it."""
    top = restore_nan(products.max(axis=1), products, (1,))
    if not with_winners:
        return [top]
    return [top, jnp.take_along_axis(rows, products.argmax(axis=1, keepdims=True), axis=1, mode="clip")[:, 0]]


def _token_maxima(
    search: Search, tokens: jax.Array, ids: jax.Array, lengths: jax.Array, with_winners: bool, precision: Any
) -> list[jax.Array]:
    """Each token's largest product in each of these documents, ``[ids, tokens]``, and if wanted its row."""
    starts, lengths = search.document_offsets[ids][:, None], lengths[:, None]
    multiply = functools.partial(jnp.einsum, "dch,th->dct", precision=precision)

    def products_of(rows: jax.Array) -> jax.Array:
        if not search.bits:
            return multiply(gather_rows(search.documents, rows), tokens)
        codes = unpack(take_rows(search.documents, rows, rows >= 0), search.bits)[..., : tokens.shape[1]]
        return multiply(codes.astype(tokens.dtype), tokens) * gather_rows(search.scales, rows)[..., None]

    def add_tiles(step: jax.Array, best: list[jax.Array]) -> list[jax.Array]:
        slots, is_shared = lax.iota(jnp.int32, len(ids))[:, None], step < shared
        owner, turn = locate(turns, step - shared)
        members = jnp.where(is_shared, slots[:, 0], owner)
        tiles = jnp.where(is_shared, step, shared + turn * len(ids) + slots)
        # Past its end a document repeats its last row, which changes no maximum.
        rows = starts[members] + jnp.minimum(tiles * TILE + lax.iota(jnp.int32, TILE), lengths[members] - 1)
        found = _best(products_of(rows), rows[..., None], with_winners)
        of_owner = _best(found[0][None], found[-1][None], with_winners)
        top, *winners = (jnp.where(is_shared, *both) for both in zip(found, of_owner, strict=True))
        takes_part = is_shared | (slots == owner)
        better = takes_part & ((top > best[0]) | (tiles[0] == 0))
        top = jnp.where(takes_part, maximum(top, best[0]), best[0])
        return [top, *(jnp.where(better, *both) for both in zip(winners, best[1:], strict=True))]

    shape, (shared, turns) = (len(ids), len(tokens)), _steps(-(-lengths[:, 0] // TILE))
    nothing = [jnp.full(shape, -jnp.inf, tokens.dtype), jnp.zeros(shape, jnp.int32)][: 1 + with_winners]
    maxima, *winners = lax.fori_loop(0, shared + turns[-1], add_tiles, nothing)
    return [jnp.where(lengths > 0, maxima, -jnp.inf), *winners]
