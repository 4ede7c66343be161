"""The means of each row's k largest matches. A tile is 64 rows of one pair's matrix. Bound by comparisons.

x: [x_rows, hx] and w, or projection: [rows, hy], with y: [y_rows, hy]; or matrices: [size]
means: [rows, len(ks)]    winners: [ranks, rows]

for each of the block's tiles:
    for each tile of the matrix's columns:          # some stages ahead
        scores = activation(projection[tile] @ y.T), or read from the matrices
        keep each row's largest                     # see `selection`
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from apitensor._arithmetic import Index, ceil_div
from apitensor._descriptions.pairs import PairShape
from apitensor._formula.scalar_function import ScalarFunction
from apitensor.pallas.gpu.persistent import Tiling, launch_persistent
from apitensor.pallas.gpu.pipeline import Pipeline
from apitensor.pallas.gpu.ptx.buffer import Buffer
from apitensor.pallas.gpu.ptx.launch import first_that_fits
from apitensor.pallas.gpu.tile_scheduler import Cut, PairTile, Schedule
from apitensor.pallas.gpu.unaligned_tiles import Submatrix, UnalignedTiles
from apitensor.pallas.ragged.matching import activator, as_operands, mainloop_options, projected_rows, projection_rows
from apitensor.pallas.ragged.projecting import Channel, launch_projecting
from apitensor.pallas.ragged.topk.selection import Selection

# Tuned on an H200, on the benchmark's workloads.
_FROM_PRODUCTS = Tiling(64, 64, stages=3, waves=3)
_FROM_MEMORY = Tiling(64, 32, stages=3)
MOST_RANKS_BESIDE_W = 8  # `project_and_pool` has no registers for more


def project_and_pool(
    x: jax.Array,
    w: jax.Array,
    y: jax.Array,
    x_offsets: jax.Array,
    y_offsets: jax.Array,
    *captured: jax.Array,
    activation: ScalarFunction | None,
    results: Sequence[jax.ShapeDtypeStruct],
    shape: PairShape,
    ks: tuple[int, ...],
) -> list[jax.Array]:
    """The means alone, with neither the projection nor the matrices in memory."""

    def pool_channel(own: Channel, captured: Sequence[Buffer], means: Buffer, _: None) -> None:
        activate, selection = activator(activation, captured), Selection(own.pair, [means], shape, ks)
        lists = own.run(lambda first, x, lists: selection.add(first, activate(x), lists), selection.empty_lists())
        selection.store(
            lists, lambda row: (own.pair.x_start + own.pair.first + row) * shape.channels + own.number, own.rows
        )

    arrays = x, w, y, (x_offsets, y_offsets), as_operands(captured), results[0]
    return [launch_projecting("match_topk", pool_channel, *arrays, shape=shape, fills="rows")]


def pool_products(
    projection: Any,
    y: jax.Array,
    x_offsets: jax.Array,
    y_offsets: jax.Array,
    *captured: jax.Array,
    activation: ScalarFunction | None,
    precision: Any,
    results: Sequence[jax.ShapeDtypeStruct],
    shape: PairShape,
    ks: tuple[int, ...],
) -> list[jax.Array]:
    """Pool the scores as they are computed, so that the matrices are never stored. ``projection`` may be `Pending`."""

    def pool_rows(pair: PairTile, _: jax.Array, inputs: Any, results: Sequence[Buffer], mainloop: Any) -> Index:
        (projection, y, captured), selection = inputs, Selection(pair, results, shape, ks)
        activate, left = activator(activation, captured), projected_rows(projection, shape.channels)

        def add(first: jax.Array, scores: jax.Array, lists: Any) -> Any:
            return selection.add(first, activate(scores), lists)

        lists, steps = mainloop.run_on_pair(pair, left, y, precision, add, selection.empty_lists())
        selection.store(lists, *left(pair)[1:])
        return steps

    arrays = (projection, y, as_operands(captured)), results, (x_offsets, y_offsets)
    mainloop = first_that_fits(mainloop_options(projection, y, _FROM_PRODUCTS))
    return _launch("match_topk", pool_rows, *arrays, shape, _FROM_PRODUCTS, mainloop)


def pool_matrices(
    matrices: jax.Array,
    *offsets: jax.Array,
    results: Sequence[jax.ShapeDtypeStruct],
    shape: PairShape,
    ks: tuple[int, ...],
) -> list[jax.Array]:
    """Pool matrices that are in memory."""
    tiling = _FROM_MEMORY

    def pool_rows(pair: PairTile, _: jax.Array, matrices: Buffer, results: Any, tiles: UnalignedTiles) -> None:
        rows, selection = pair.x_length * shape.channels - pair.first, Selection(pair, results, shape, ks)
        matrix = Submatrix(pair.entry_start + pair.first * pair.y_length, pair.y_length, rows, pair.y_length)

        def add(step: jax.Array, lists: Any) -> Any:
            scores = tiles.read(pipeline.wait(step), matrices, matrix)
            return selection.add(step * tiling.columns, scores.astype(jnp.float32), lists)

        steps = ceil_div(pair.y_length, tiling.columns)
        pipeline = Pipeline(
            steps, lambda step, stage: tiles.fetch(stage, matrices, matrix, 0, step * tiling.columns), [tiles]
        )
        lists = lax.fori_loop(0, steps, add, selection.empty_lists())
        selection.store(lists, projection_rows(pair, pair.first, shape.channels), rows)

    tiles = UnalignedTiles.of(matrices, stages=tiling.stages, rows=tiling.rows, columns=tiling.columns)
    return _launch("topk_mean", pool_rows, matrices, results, offsets, shape, tiling, tiles)


def _launch(
    name: str,
    work: Callable[..., Any],
    operands: Any,
    results: Sequence[jax.ShapeDtypeStruct],
    offsets: Sequence[jax.Array],
    shape: PairShape,
    tiling: Tiling,
    scratch: Any,
) -> list[jax.Array]:
    schedule = Schedule(shape, len(offsets[0]) - 1, [Cut("rows", tiling.rows, tiling.columns, "rows")])
    return launch_persistent(name, work, operands, results, offsets, schedule, tiling, scratch=scratch)
