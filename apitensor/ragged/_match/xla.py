"""The match matrices and their two transposes through XLA.

Every pair's matrix is cut into tiles, and a loop takes the tiles a group at a time: gather rows, multiply, scatter.
The loop runs once for each group of real tiles, so time follows the lengths even when they are traced. A tile's entries
move in runs, one for each row, which costs a small part of what moving them one by one does.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from apitensor._array.dtypes import working_dtype
from apitensor._compat import CPU_WIDENS_BEFORE_LOOPS
from apitensor._descriptions.pairs import PairShape
from apitensor._formula.scalar_function import ScalarFunction
from apitensor._primitive.definition import Shape
from apitensor.nn._fused import evaluate
from apitensor.ragged._offsets import (
    Pairs,
    lay_out_pairs,
    locate,
    map_rows,
    missing_unless,
    pairs_hold,
    running_total,
    take_rows,
)

Offsets = tuple[jax.Array, ...]  # of x and of y
_Carry = TypeVar("_Carry")

# Tuned on a CPU, on the benchmark's workloads: a group's operands and products stay in the L2 cache.
TILE, GROUP = 32, 32  # for pooling, which stores no matrix
_ENTRIES_OF_A_GROUP, _ROWS_OF_A_GROUP = 1 << 18, 1 << 11
_SIDES = range(16, 257, 16)
_GATHERING_A_ROW = 40  # takes as long as computing this many entries


def activate(
    activation: ScalarFunction, scores: jax.Array, offsets: Offsets, shape: PairShape, captured: Sequence[Any] = ()
) -> jax.Array:
    """The activation of finished, unrounded matrices. Spare entries stay 0, and NaN for bad offsets stays NaN."""
    pairs = lay_out_pairs(offsets[0], offsets[1], shape)
    results = map_rows(functools.partial(evaluate, activation, *captured), scores, pairs.entry_starts[-1])
    return missing_unless(pairs.valid, results.astype(scores.dtype))


class _Tiles(NamedTuple):
    """The indices of a group of tiles. Where a tile overhangs its matrix, they are past the end of their array."""

    projection_rows: jax.Array  # [group, rows]
    y_rows: jax.Array  # [group, columns]
    runs: jax.Array  # [group, rows, 1]: the first entry of each row
    real: jax.Array  # [group, rows, columns]


def _side(mean: float) -> int:
    """The side that costs least, for lengths that are as likely all equal to their mean as spread around it."""
    return min(
        _SIDES, key=lambda side: (math.ceil(mean / side) * side + mean + side / 2) * (1 + _GATHERING_A_ROW / side)
    )


def _tiling(offsets: Offsets, shape: PairShape) -> tuple[int, int, int]:
    """The tiles of a group, and the rows and columns of each."""
    pairs = max(len(offsets[0]) - 1, 1)
    rows, columns, size = shape.channels * shape.x_capacity / pairs, shape.y_capacity / pairs, shape.size or 0
    used = math.sqrt(min(1, size / max(pairs * rows * columns, 1)))  # Few entries tell of spare rows.
    rows, columns = _side(used * rows), max(1, min(_side(used * columns), size))
    tiles = min(min(_ENTRIES_OF_A_GROUP, size) // (rows * columns), _ROWS_OF_A_GROUP // (rows + columns))
    return max(1, tiles), rows, columns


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


def _zeros(result: Shape, offsets: Offsets, shape: PairShape) -> jax.Array:
    """Or NaN, if the offsets are bad."""
    return missing_unless(
        pairs_hold(offsets[0], offsets[1], shape), jnp.zeros(result.shape, working_dtype(result.dtype))
    )


def _over_tiles(
    update: Callable[[_Tiles, _Carry], _Carry], start: _Carry, offsets: Offsets, shape: PairShape
) -> _Carry:
    """``update`` with every group of tiles."""
    size = shape.size
    if not (size and all(x.size for x in jax.tree.leaves(start))):
        return start
    pairs = lay_out_pairs(offsets[0], offsets[1], shape)
    tiles, rows, columns = _tiling(offsets, shape)
    row_tiles, column_tiles = -(-shape.channels * pairs.x_lengths // rows), -(-pairs.y_lengths // columns)
    tile_starts = running_total((row_tiles * column_tiles)[:-1])

    def step(group: jax.Array, carry: _Carry) -> _Carry:
        pair, tile = locate(tile_starts, (group * tiles + lax.iota(jnp.int32, tiles))[:, None])
        row_tile, column_tile = jnp.divmod(tile, jnp.maximum(column_tiles[pair], 1))
        projection_rows, row_starts = locate_rows(pairs, pair, row_tile * rows + lax.iota(jnp.int32, rows), shape)
        column = column_tile * columns + lax.iota(jnp.int32, columns)
        real_row, real_column = projection_rows < shape.x_capacity * shape.channels, column < pairs.y_lengths[pair]
        y_rows = jnp.where(real_column, pairs.y_starts[pair] + column, shape.y_capacity)
        runs = jnp.where(real_row, row_starts + column_tile * columns, size + columns)
        real = real_row[:, :, None] & real_column[:, None, :]
        return update(_Tiles(projection_rows, y_rows, runs[:, :, None], real), carry)

    return lax.fori_loop(0, shared_by_members(-(-tile_starts[-1] // tiles)), step, start)


def gather_rows(array: jax.Array, rows: jax.Array) -> jax.Array:
    if CPU_WIDENS_BEFORE_LOOPS and array.dtype == jnp.bfloat16:
        array, rows = lax.optimization_barrier((array, rows))
    return take_rows(array, rows, rows < len(array)).astype(working_dtype(array.dtype))


# XLA drops or moves a run that passes the end of its array. Such a run goes through a tail instead: the array's last
# `columns` entries, and as many zeros.


def _add_runs(entries: jax.Array, runs: jax.Array, values: jax.Array) -> jax.Array:
    return lax.scatter_add(entries, runs, values, lax.ScatterDimensionNumbers((2,), (), (0,)), mode="drop")


def _take_runs(entries: jax.Array, runs: jax.Array, columns: int) -> jax.Array:
    return lax.gather(entries, runs, lax.GatherDimensionNumbers((2,), (), (0,)), (columns,), mode="clip")


def _entries_of(cotangents: jax.Array, tiles: _Tiles) -> jax.Array:
    columns, runs = tiles.real.shape[2], tiles.runs
    if CPU_WIDENS_BEFORE_LOOPS and cotangents.dtype == jnp.bfloat16:
        cotangents, runs = lax.optimization_barrier((cotangents, runs))
    last = len(cotangents) - columns
    tail = jnp.pad(cotangents[last:], (0, columns))
    taken = jnp.where(runs > last, _take_runs(tail, runs - last, columns), _take_runs(cotangents, runs, columns))
    return jnp.where(tiles.real, taken, 0).astype(working_dtype(cotangents.dtype))


def matrices(
    projection: jax.Array, y: jax.Array, *offsets: jax.Array, result: Shape, shape: PairShape, precision: Any
) -> jax.Array:
    entries = _zeros(result, offsets, shape)
    if not result.size:
        return entries.astype(result.dtype)
    columns = _tiling(offsets, shape)[2]
    last = result.size - columns

    def add(tiles: _Tiles, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        left, right = gather_rows(projection, tiles.projection_rows), gather_rows(y, tiles.y_rows)
        # A run that overhangs its row adds zeros to the next.
        values = jnp.where(tiles.real, jnp.einsum("grh,gch->grc", left, right, precision=precision), 0)
        values, in_tail = values.astype(entries.dtype), jnp.where(tiles.runs > last, tiles.runs - last, -1)
        return _add_runs(carry[0], tiles.runs, values), _add_runs(carry[1], in_tail, values)

    entries, tail = _over_tiles(add, (entries, jnp.zeros(2 * columns, entries.dtype)), offsets, shape)
    at = lax.optimization_barrier(jnp.full((1, 1, 1), last))  # For a fixed place, XLA would copy all the entries.
    return _add_runs(entries, at, tail[None, None, :columns]).astype(result.dtype)


def projection_gradient(
    cotangents: jax.Array, y: jax.Array, *offsets: jax.Array, result: Shape, shape: PairShape, precision: Any
) -> jax.Array:
    def add(tiles: _Tiles, total: jax.Array) -> jax.Array:
        weights, right = _entries_of(cotangents, tiles), gather_rows(y, tiles.y_rows)
        sums = jnp.einsum("grc,gch->grh", weights, right, precision=precision)
        return total.at[tiles.projection_rows].add(sums, mode="drop")

    return _over_tiles(add, _zeros(result, offsets, shape), offsets, shape).astype(result.dtype)


def y_gradient(
    cotangents: jax.Array, projection: jax.Array, *offsets: jax.Array, result: Shape, shape: PairShape, precision: Any
) -> jax.Array:
    def add(tiles: _Tiles, total: jax.Array) -> jax.Array:
        weights, left = _entries_of(cotangents, tiles), gather_rows(projection, tiles.projection_rows)
        return total.at[tiles.y_rows].add(jnp.einsum("grc,grh->gch", weights, left, precision=precision), mode="drop")

    return _over_tiles(add, _zeros(result, offsets, shape), offsets, shape).astype(result.dtype)
