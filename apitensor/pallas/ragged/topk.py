"""The means of each row's largest matches, from the matrices in memory or straight from the products.

A block owns some rows of one pair's matrix and takes its columns in tiles. Each thread sorts the columns that it holds
into short lists of its own, with no exchange between threads; the lists are merged once, at the end. Integer
arithmetic limits the speed: about two operations for each entry and rank, and five when the winners are wanted too.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from apitensor._formula.scalar_function import ScalarFunction
from apitensor.pallas.ragged.match_tiles import STRIP, activate, column_strips, load_entries, matrix_rows, row_products
from apitensor.pallas.ragged.pairs import PairShape
from apitensor.pallas.ragged.ranking import LOWEST_KEY, from_key, to_key, top_means
from apitensor.pallas.ragged.schedule import Pair, Tiling, launch_tiles
from apitensor.pallas.triton.launch import Buffer, ceil_div, lanes

# Tuned on an H200, on the benchmark's workloads.
_FROM_PRODUCTS = Tiling(64, 32)
_FROM_MEMORY = Tiling(16, 32, warps=1, stages=1)

# An entry of the lists: its keys [rows, STRIP], and then its columns if the winners are wanted.
Entry = tuple[jax.Array, ...]
# (pair, *matrix_rows, *operands) -> (columns -> that tile of the matrix, in float32)
Source = Callable[..., Callable[[jax.Array], jax.Array]]


def pool_products(
    projection: jax.Array,
    y: jax.Array,
    *offsets: jax.Array,
    activation: ScalarFunction | None,
    precision: Any,
    **params: Any,
) -> list[jax.Array]:
    def source(pair: Pair, _: jax.Array, real: jax.Array, sources: jax.Array, projection: Buffer, y: Buffer) -> Any:
        products = row_products(pair, sources, real, projection, y, precision)
        return lambda columns: activate(activation, products(columns))

    return _pool("match_topk", source, (projection, y), offsets, _FROM_PRODUCTS, **params)


def pool_matrices(matrices: jax.Array, *offsets: jax.Array, **params: Any) -> list[jax.Array]:
    def source(pair: Pair, rows: jax.Array, real: jax.Array, _: jax.Array, matrices: Buffer) -> Any:
        return lambda columns: load_entries(matrices, pair, rows, real, columns).astype(jnp.float32)

    return _pool("topk_mean", source, (matrices,), offsets, _FROM_MEMORY, **params)


def _pool(
    name: str,
    source: Source,
    operands: Sequence[jax.Array],
    offsets: Sequence[jax.Array],
    tiling: Tiling,
    *,
    results: Sequence[jax.ShapeDtypeStruct],
    shape: PairShape,
    ks: tuple[int, ...],
    interpret: bool,
) -> list[jax.Array]:
    """The means ``[projection rows, len(ks)]``, and if wanted the winning rows of y, ``[ranks, projection rows]``."""
    ranks = shape.ranks(ks)

    def pool_rows(pair: Pair, _: jax.Array, *buffers: Buffer) -> None:
        rows, real, targets = matrix_rows(pair, tiling, shape.channels)
        tile_at, (means, *winners) = (
            source(pair, rows, real, targets, *buffers[: len(operands)]),
            buffers[len(operands) :],
        )

        def add_tile(step: jax.Array, best: list[Entry]) -> list[Entry]:
            first = step * tiling.columns
            for columns, scores in column_strips(first, tile_at(first + lanes(tiling.columns))):
                keys = jnp.where(columns < pair.y_length, to_key(scores), LOWEST_KEY)
                best = _insert(best, (keys, columns)[: len(results)])
            return best

        nothing = (jnp.full((tiling.rows, STRIP), LOWEST_KEY, jnp.int32),) * len(results)
        best = lax.fori_loop(0, ceil_div(pair.y_length, tiling.columns), add_tile, [nothing] * ranks)
        largest = []
        for rank in range(ranks):
            (key, column), best = _take_largest(best)
            largest.append(jnp.where(key == LOWEST_KEY, 0, from_key(key)))
            for out in winners:
                out.store(rank, targets, value=jnp.where(key == LOWEST_KEY, -1, pair.y_start + column), mask=real)
        for index, mean in enumerate(top_means(largest, ks)):
            means.store(targets, index, value=mean, mask=real)

    options: dict[str, Any] = {
        "shape": shape,
        "tiling": tiling,
        "over": "rows",
        "fills": "rows",
        "interpret": interpret,
    }
    return launch_tiles(name, pool_rows, operands, list(results), offsets, **options)


def _insert(lists: list[Entry], new: Entry) -> list[Entry]:
    """Descending lists with one more entry each, and their last dropped. It goes behind those that it equals."""
    if len(new) == 1:
        # Each place takes the median of its neighbour ahead, itself and the newcomer.
        ahead = [new[0], *(jnp.minimum(keys, new[0]) for (keys,) in lists[:-1])]
        return [(jnp.maximum(keys, other),) for (keys,), other in zip(lists, ahead, strict=True)]
    beats = [new[0] > entry[0] for entry in lists]
    arriving = [new, *(_choose(beaten, entry, new) for beaten, entry in zip(beats, lists[:-1], strict=False))]
    return [_choose(*choice) for choice in zip(beats, arriving, lists, strict=True)]


def _take_largest(lists: list[Entry]) -> tuple[Entry, list[Entry]]:
    """For each row, the key and column of the best entry of all its lists, and the lists without it."""
    keys = lists[0][0]
    order = lists[0][1] if len(lists[0]) > 1 else lax.broadcasted_iota(jnp.int32, keys.shape, 1)
    key = keys.max(axis=1)
    first = jnp.where(keys == key[:, None], order, jnp.iinfo(jnp.int32).max).min(axis=1)
    advance = functools.partial(_choose, order == first[:, None])
    return (key, first), [advance(behind, entry) for entry, behind in itertools.pairwise(lists)]


def _choose(condition: jax.Array, chosen: Entry, other: Entry) -> Entry:
    return tuple(lax.select(condition, a, b) for a, b in zip(chosen, other, strict=True))
