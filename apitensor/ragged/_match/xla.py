"""The match matrices and their two transposes through XLA.

Every pair's matrix is cut into square tiles, and a loop takes the tiles a group at a time: gather rows, multiply,
scatter. The loop runs once for each group of real tiles, so time follows the lengths even when they are traced.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from apitensor._array.dtypes import working_dtype
from apitensor._compat import CPU_WIDENS_BEFORE_LOOPS
from apitensor._formula.scalar_function import ScalarFunction
from apitensor._primitive.definition import Shape
from apitensor.nn._fused import evaluate
from apitensor.pallas.ragged.pairs import PairShape
from apitensor.ragged._offsets import Pairs, lay_out_pairs, locate, map_rows, missing_unless, running_total, take_rows

Offsets = tuple[jax.Array, ...]  # of x and of y

# Tuned on a CPU, on the benchmark's workloads: a group's operands and products stay in the L2 cache.
TILE = 32
GROUP = 32


def activate(
    activation: ScalarFunction, scores: jax.Array, offsets: Offsets, shape: PairShape, captured: Sequence[Any] = ()
) -> jax.Array:
    """The activation of finished, unrounded matrices. Spare entries stay 0, and NaN for bad offsets stays NaN."""
    pairs = lay_out_pairs(offsets[0], offsets[1], shape)
    results = map_rows(functools.partial(evaluate, activation, *captured), scores, pairs.entry_starts[-1])
    return missing_unless(pairs.valid, results.astype(scores.dtype))


class _Tiles(NamedTuple):
    """The indices of a group of tiles. Where a tile overhangs its matrix, they are past the end of their array."""

    projection_rows: jax.Array  # [group, tile]
    y_rows: jax.Array  # [group, tile]
    entries: jax.Array  # [group, tile, tile]


@jax.custom_batching.custom_vmap
def shared_by_members(steps: jax.Array) -> jax.Array:
    """Under vmap, the largest. A loop whose members stop apart would copy its whole result at every step."""
    return steps


@shared_by_members.def_vmap
def _largest_of_members(size: int, batched: list[bool], steps: jax.Array) -> tuple[jax.Array, bool]:
    return shared_by_members(steps.max()), False


def locate_rows(pairs: Pairs, pair: jax.Array, row: jax.Array, shape: PairShape) -> tuple[jax.Array, jax.Array]:
    """For rows of matrices: their rows of the projection (past its end if they overhang), and their first entries."""
    x_length = pairs.x_lengths[pair]
    channel, token = jnp.divmod(row, jnp.maximum(x_length, 1))
    source = (pairs.x_starts[pair] + token) * shape.channels + channel
    source = jnp.where(row < shape.channels * x_length, source, shape.x_capacity * shape.channels)
    return source, pairs.entry_starts[pair] + row * pairs.y_lengths[pair]


def _over_tiles(
    update: Callable[[_Tiles, jax.Array], jax.Array], result: Shape, offsets: Offsets, shape: PairShape
) -> jax.Array:
    """Start from zeros, or from NaN if the offsets are bad, and ``update`` with every group of tiles."""
    pairs = lay_out_pairs(offsets[0], offsets[1], shape)
    start = missing_unless(pairs.valid, jnp.zeros(result.shape, working_dtype(result.dtype)))
    size = shape.size
    if not (result.size and size):
        return start.astype(result.dtype)
    row_tiles, column_tiles = (-(-n // TILE) for n in (shape.channels * pairs.x_lengths, pairs.y_lengths))
    tile_starts = running_total((row_tiles * column_tiles)[:-1])
    within = lax.iota(jnp.int32, TILE)

    def step(group: jax.Array, result: jax.Array) -> jax.Array:
        pair, tile = locate(tile_starts, (group * GROUP + lax.iota(jnp.int32, GROUP))[:, None])
        row_tile, column_tile = jnp.divmod(tile, jnp.maximum(column_tiles[pair], 1))
        projection_rows, row_starts = locate_rows(pairs, pair, row_tile * TILE + within, shape)
        column = column_tile * TILE + within
        real_column = column < pairs.y_lengths[pair]
        real = (projection_rows < shape.x_capacity * shape.channels)[:, :, None] & real_column[:, None, :]
        tiles = _Tiles(
            projection_rows=projection_rows,
            y_rows=jnp.where(real_column, pairs.y_starts[pair] + column, shape.y_capacity),
            entries=jnp.where(real, row_starts[:, :, None] + column[:, None, :], size),
        )
        return update(tiles, result)

    return lax.fori_loop(0, shared_by_members(-(-tile_starts[-1] // GROUP)), step, start).astype(result.dtype)


def gather_rows(array: jax.Array, rows: jax.Array) -> jax.Array:
    if CPU_WIDENS_BEFORE_LOOPS and array.dtype == jnp.bfloat16:
        array, rows = lax.optimization_barrier((array, rows))
    return take_rows(array, rows, rows < len(array)).astype(working_dtype(array.dtype))


def matrices(
    projection: jax.Array, y: jax.Array, *offsets: jax.Array, result: Shape, shape: PairShape, precision: Any
) -> jax.Array:
    def write(tiles: _Tiles, entries: jax.Array) -> jax.Array:
        left, right = gather_rows(projection, tiles.projection_rows), gather_rows(y, tiles.y_rows)
        return entries.at[tiles.entries].set(jnp.einsum("grh,gch->grc", left, right, precision=precision), mode="drop")

    return _over_tiles(write, result, offsets, shape)


def projection_gradient(
    cotangents: jax.Array, y: jax.Array, *offsets: jax.Array, result: Shape, shape: PairShape, precision: Any
) -> jax.Array:
    def add(tiles: _Tiles, total: jax.Array) -> jax.Array:
        weights, right = gather_rows(cotangents, tiles.entries), gather_rows(y, tiles.y_rows)
        sums = jnp.einsum("grc,gch->grh", weights, right, precision=precision)
        return total.at[tiles.projection_rows].add(sums, mode="drop")

    return _over_tiles(add, result, offsets, shape)


def y_gradient(
    cotangents: jax.Array, projection: jax.Array, *offsets: jax.Array, result: Shape, shape: PairShape, precision: Any
) -> jax.Array:
    def add(tiles: _Tiles, total: jax.Array) -> jax.Array:
        weights, left = gather_rows(cotangents, tiles.entries), gather_rows(projection, tiles.projection_rows)
        return total.at[tiles.y_rows].add(jnp.einsum("grc,grh->gch", weights, left, precision=precision), mode="drop")

    return _over_tiles(add, result, offsets, shape)
