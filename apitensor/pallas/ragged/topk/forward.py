"""The means of each row's k largest matches. A tile is 64 rows of one pair's matrix. Bound by comparisons.

    projection: [rows, hy] and y: [y_rows, hy], or matrices: [size]    means: [rows, len(ks)]    winners: [ranks, rows]

    for each tile that the scheduler gives this block:
        for each tile of the matrix's columns:          # some stages ahead
            scores = activation(projection[tile] @ y.T), or read from the matrices
            each thread merges its scores into its own sorted lists, by a sorting network
        merge the lists of the four lanes that share a row, and store the means

For five ranks that takes about six operations for each entry, and twenty with the winners.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from apitensor._arithmetic import Index, ceil_div
from apitensor._descriptions.pairs import PairShape
from apitensor._descriptions.ranking import LOWEST_KEY, from_key, ranks_before, to_key, top_means
from apitensor._formula.scalar_function import ScalarFunction
from apitensor.pallas.gpu.pipeline import Pipeline
from apitensor.pallas.gpu.ptx.assembly import THREADS
from apitensor.pallas.gpu.ptx.buffer import Buffer
from apitensor.pallas.gpu.ptx.elementwise import map_elements
from apitensor.pallas.gpu.ptx.launch import first_that_fits
from apitensor.pallas.gpu.ptx.registers import (
    WARP,
    as_steps,
    broadcast,
    by_column,
    full,
    split,
    steps_and_threads,
    thread_rows,
    where,
)
from apitensor.pallas.gpu.ptx.shuffles import shuffle
from apitensor.pallas.gpu.ptx.tiles import Rows, row_at
from apitensor.pallas.gpu.tile_scheduler import PairTile, Schedule, Tiling, launch_persistent
from apitensor.pallas.gpu.unaligned_tiles import Submatrix, UnalignedTiles
from apitensor.pallas.ragged.matching import activator, as_operands, mainloop_options, projected_rows, projection_rows

# Tuned on an H200, on the benchmark's workloads.
_FROM_PRODUCTS = Tiling(64, 64, stages=3)
_FROM_MEMORY = Tiling(64, 32, stages=3, blocks_per_sm=4)

# An entry of the lists: its score, or if the winners are wanted its key and its column.
Entry = tuple[jax.Array, ...]
# Where the scores come from. ``source(pair, add, lists, scratch, *operands)`` runs ``add(first column, scores, lists)``
# along the tile. It returns the last lists, the steps for `launch_persistent`, and the tile's rows in the results.
Source = Callable[..., tuple[list[Entry], Index | None, Rows]]


def pool_products(
    projection: jax.Array,
    y: jax.Array,
    x_offsets: jax.Array,
    y_offsets: jax.Array,
    *captured: jax.Array,
    activation: ScalarFunction | None,
    precision: Any,
    shape: PairShape,
    **params: Any,
) -> list[jax.Array]:
    """Pool the scores as they are computed, so that the matrices are never stored."""

    def source(pair: PairTile, add: Any, lists: Any, loop: Any, projection: Buffer, y: Buffer, captured: Any) -> Any:
        activate, left = activator(activation, captured), projected_rows(projection, shape.channels)

        def add_activated(first: jax.Array, scores: jax.Array, lists: Any) -> Any:
            return add(first, activate(scores), lists)

        return *loop.run_on_pair(pair, left, y, precision, add_activated, lists), left(pair)[1]

    tiling = _FROM_PRODUCTS
    operands, scratch = (projection, y, as_operands(captured)), first_that_fits(mainloop_options(projection, y, tiling))
    return _pool("match_topk", source, operands, (x_offsets, y_offsets), tiling, scratch, shape=shape, **params)


def pool_matrices(matrices: jax.Array, *offsets: jax.Array, shape: PairShape, **params: Any) -> list[jax.Array]:
    """Pool matrices that are in memory."""
    tiling = _FROM_MEMORY

    def source(pair: PairTile, add: Any, lists: Any, tiles: UnalignedTiles, matrices: Buffer) -> Any:
        rows = pair.x_length * shape.channels - pair.first
        matrix = Submatrix(pair.entry_start + pair.first * pair.y_length, pair.y_length, rows, pair.y_length)

        def add_step(step: jax.Array, lists: Any) -> Any:
            scores = tiles.read(pipeline.wait(step), matrices, matrix)
            return add(step * tiling.columns, scores.astype(jnp.float32), lists)

        steps = ceil_div(pair.y_length, tiling.columns)
        pipeline = Pipeline(
            steps, lambda step, stage: tiles.fetch(stage, matrices, matrix, 0, step * tiling.columns), [tiles]
        )
        return lax.fori_loop(0, steps, add_step, lists), None, projection_rows(pair, pair.first, shape.channels)

    tiles = UnalignedTiles.of(matrices, stages=tiling.stages, rows=tiling.rows, columns=tiling.columns)
    return _pool("topk_mean", source, (matrices,), offsets, tiling, tiles, shape=shape, **params)


def _pool(
    name: str,
    source: Source,
    operands: Sequence[Any],
    offsets: Sequence[jax.Array],
    tiling: Tiling,
    scratch: Any,
    *,
    results: Sequence[jax.ShapeDtypeStruct],
    shape: PairShape,
    ks: tuple[int, ...],
) -> list[jax.Array]:
    """The means ``[projection rows, len(ks)]``, and if wanted the winning rows of y, ``[ranks, projection rows]``."""
    ranks, has_winners, rows_per_thread = shape.ranks(ks), len(results) > 1, tiling.rows // WARP
    absent = np.int32(LOWEST_KEY) if has_winners else np.float32(-np.inf)

    def merged(lists: list[Entry], *others: list[Entry]) -> list[Entry]:
        return map_elements(lambda lists, others: _top(ranks, [lists, _top(ranks, others)]), lists, others)

    def pool_rows(pair: PairTile, _: jax.Array, inputs: Any, outputs: Sequence[Buffer], scratch: Any) -> Index | None:
        means, *winners = outputs

        def add(first: jax.Array, scores: jax.Array, lists: list[Entry]) -> list[Entry]:
            values, columns = by_column(scores)
            columns = broadcast(first + columns, rows_per_thread)
            values = to_key(values) if has_winners else values
            is_whole = first + scores.shape[1] <= pair.y_length
            values = lax.cond(is_whole, lambda: values, lambda: where(columns < pair.y_length, values, absent))
            entries = [[x] for x in zip(*(split(x, 0) for x in (values, columns)[: len(results)]), strict=True)]
            return merged(lists, *entries)

        nothing = (full((1, THREADS, rows_per_thread), absent, absent.dtype),) * len(results)
        best, steps, rows = source(pair, add, [nothing] * ranks, scratch, *inputs)
        for distance in (1, 2):
            best = merged(best, jax.tree.map(functools.partial(shuffle, mode="bfly", distance=distance), best))
        best = jax.tree.map(as_steps, best)
        step, thread = steps_and_threads(rows_per_thread)
        targets = row_at(rows, thread_rows(step))
        writes = (pair.first + thread_rows(step) < pair.x_length * shape.channels) & (thread & 3 == 0)
        largest = []
        for rank, (value, *column) in enumerate(best):
            exists = full(value.shape, rank < pair.y_length, bool)
            largest.append(where(exists, from_key(value) if has_winners else value, 0))
            for out in winners:
                out.store(rank, targets, value=where(exists, pair.y_start + column[0], -1), mask=writes)
        for index, mean in enumerate(top_means(largest, ks)):
            means.store(targets, index, value=mean, mask=writes)
        return steps

    schedule = Schedule(shape, len(offsets[0]) - 1, tiling, "rows")
    arrays = [operands], [list(results)]
    return launch_persistent(name, pool_rows, *arrays, offsets, schedule, scratch=[scratch], fills="rows")[0]


def _top(count: int, lists: Sequence[list[Entry]]) -> list[Entry]:
    """The ``count`` largest entries of some lists, each of which is in descending order."""
    if len(lists) == 1:
        return lists[0]
    half = len(lists) // 2
    return _merge(_top(count, lists[:half]), _top(count, lists[half:]))[:count]


def _merge(a: list[Entry], b: list[Entry]) -> list[Entry]:
    """Batcher's odd-even merge."""
    if not (a and b):
        return a or b
    if len(a) == len(b) == 1:
        return _in_order(a[0], b[0])
    (first, *even), odd = _merge(a[::2], b[::2]), _merge(a[1::2], b[1::2])
    return [first, *itertools.chain(*map(_in_order, odd, even)), *odd[len(even) :], *even[len(odd) :]]


def _in_order(a: Entry, b: Entry) -> list[Entry]:
    """One comparator of the network: the larger entry, then the smaller."""
    if len(a) == 1:  # A NaN takes both places, but every mean is NaN then anyway.
        return [(lax.max(a[0], b[0]),), (lax.min(a[0], b[0]),)]
    is_first = ranks_before(a, b)
    return [
        (lax.max(a[0], b[0]), lax.select(is_first, a[1], b[1])),
        (lax.min(a[0], b[0]), lax.select(is_first, b[1], a[1])),
    ]
