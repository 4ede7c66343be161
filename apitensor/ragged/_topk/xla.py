"""Top-k pooling through XLA.

Rows are taken in tiles, tiles in groups of similar width, and a group's columns some at a time, merged into the best
so far. Both loops follow the real lengths even when they are traced, and only a group's scores are ever in memory.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from apitensor._array.dtypes import working_dtype
from apitensor._descriptions.pairs import PairShape
from apitensor._descriptions.ranking import top_means
from apitensor._primitive.definition import Shape
from apitensor.ragged._match.xla import GROUP, TILE, gather_rows, locate_rows, shared_by_members
from apitensor.ragged._offsets import lay_out_pairs, locate, missing_unless, running_total


class _Tiles(NamedTuple):
    """The indices of a group of tiles. Those that are not real are past the end of their array, or masked later."""

    projection_rows: jax.Array  # [group, rows]
    y_rows: jax.Array  # [group, columns]
    entries: jax.Array  # [group, rows, columns]


def pool_matrices(matrices: jax.Array, *offsets: jax.Array, **params: Any) -> list[jax.Array]:
    return _pool(lambda tiles: gather_rows(matrices, tiles.entries), working_dtype(matrices.dtype), offsets, **params)


def pool_products(
    projection: jax.Array,
    y: jax.Array,
    *offsets: jax.Array,
    activation: Callable[[jax.Array], jax.Array] | None,
    precision: Any,
    **params: Any,
) -> list[jax.Array]:
    def read(tiles: _Tiles) -> jax.Array:
        left, right = gather_rows(projection, tiles.projection_rows), gather_rows(y, tiles.y_rows)
        scores = jnp.einsum("grh,gch->grc", left, right, precision=precision)
        return scores if activation is None else activation(scores).astype(scores.dtype)

    return _pool(read, working_dtype(y.dtype), offsets, **params)


def _pool(
    read: Callable[[_Tiles], jax.Array],
    dtype: jnp.dtype,
    offsets: Sequence[jax.Array],
    *,
    results: Sequence[Shape],
    shape: PairShape,
    ks: tuple[int, ...],
) -> list[jax.Array]:
    pairs, ranks = lay_out_pairs(offsets[0], offsets[1], shape), shape.ranks(ks)
    step, count = max(TILE, ranks), len(results[0])
    # The widest pairs come first, which leaves the closing empty pair at the end.
    order = jnp.argsort(pairs.y_lengths, descending=True, stable=True).astype(jnp.int32)
    tile_starts = running_total(-(-shape.channels * pairs.x_lengths[order[:-1]] // TILE))

    def pool_group(group: jax.Array, found: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        place, tile = locate(tile_starts, (group * GROUP + lax.iota(jnp.int32, GROUP))[:, None])
        pair = order[place]
        projection_rows, row_starts = locate_rows(pairs, pair, tile * TILE + lax.iota(jnp.int32, TILE), shape)
        y_start, y_length = pairs.y_starts[pair], pairs.y_lengths[pair]

        def candidates(index: jax.Array | int) -> tuple[jax.Array, jax.Array]:
            columns = index * step + lax.iota(jnp.int32, step)
            real = (columns < y_length)[:, None, :]
            scores = read(_Tiles(projection_rows, y_start + columns, row_starts[:, :, None] + columns))
            # top_k orders by bits, where NaN may be negative and -0 is below 0.
            scores = jnp.where(jnp.isnan(scores), jnp.nan, jnp.where(scores == 0, 0, scores))
            winners = jnp.where(real, (y_start + columns)[:, None, :], -1)
            return jnp.where(real, scores, -jnp.inf), jnp.broadcast_to(winners, scores.shape)

        def keep_best(scores: jax.Array, winners: jax.Array) -> tuple[jax.Array, jax.Array]:
            # Of equal scores it takes the first. On a CPU it is fast for matrices only.
            best, places = (x.reshape(GROUP, TILE, ranks) for x in lax.top_k(lax.collapse(scores, 0, 2), ranks))
            return best, jnp.take_along_axis(winners, places, axis=2, mode="clip")

        def merge(index: jax.Array, best: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            return keep_best(*(jnp.concatenate(both, axis=2) for both in zip(best, candidates(index), strict=True)))

        best = lax.fori_loop(1, -(-y_length.max() // step), merge, keep_best(*candidates(0)))
        return tuple(x.at[projection_rows].set(new, mode="drop") for x, new in zip(found, best, strict=True))  # type: ignore[return-value]

    largest, winners = jnp.zeros((count, ranks), dtype), jnp.full((count, ranks), -1, jnp.int32)
    if count:
        groups = shared_by_members(-(-tile_starts[-1] // GROUP))
        largest, winners = lax.fori_loop(0, groups, pool_group, (largest, winners))
    means = jnp.stack(top_means(jnp.where(winners >= 0, largest, 0).T, ks), axis=1)
    return [missing_unless(pairs.valid, means).astype(results[0].dtype), winners.T][: len(results)]
