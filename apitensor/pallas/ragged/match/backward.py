"""The match matrices, backward: each pair's matrix of cotangents times its y, or transposed times its projection.

A tile is some rows of the result and up to 128 of their features, and its block sums over the other side of the pair in
float32. Nothing is shared between blocks, so there are no atomics and every run gives the same bits. Memory traffic
limits the speed.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from apitensor._arithmetic import ceil_div
from apitensor._descriptions.pairs import PairShape
from apitensor.pallas.gpu.chained_mainloop import chained_pipeline
from apitensor.pallas.gpu.epilogue import Epilogue
from apitensor.pallas.gpu.mainloop import piece_width
from apitensor.pallas.gpu.matmul import matmul
from apitensor.pallas.gpu.ptx.buffer import Buffer
from apitensor.pallas.gpu.ptx.launch import first_that_fits
from apitensor.pallas.gpu.ptx.registers import full
from apitensor.pallas.gpu.ptx.tiles import Tiles
from apitensor.pallas.gpu.tile_scheduler import Extent, PairTile, Schedule, Tiling, launch_persistent
from apitensor.pallas.gpu.unaligned_tiles import Submatrix, UnalignedTiles
from apitensor.pallas.ragged.matching import has_long_x, projection_rows

# Tuned on an H200, on the benchmark's workloads. Short sums, and float32, take half as many terms in a step.
_DEEP = Tiling(64, 64, stages=4, blocks_per_sm=2)
_SHALLOW = {"rows": Tiling(64, 32, stages=4, blocks_per_sm=3), "y_rows": Tiling(32, 64, stages=4, blocks_per_sm=3)}


def projection_gradient(matrices: jax.Array, y: jax.Array, *offsets: jax.Array, **params: Any) -> jax.Array:
    return _gradient("match_projection_gradient", matrices, y, offsets, "rows", **params)


def y_gradient(matrices: jax.Array, projection: jax.Array, *offsets: jax.Array, **params: Any) -> jax.Array:
    return _gradient("match_y_gradient", matrices, projection, offsets, "y_rows", **params)


def _gradient(
    name: str,
    matrices: jax.Array,
    other: jax.Array,
    offsets: tuple[jax.Array, ...],
    over: Extent,
    *,
    result: jax.ShapeDtypeStruct,
    shape: PairShape,
    precision: Any,
) -> jax.Array:
    tiling = _DEEP if has_long_x(shape, len(offsets[0]) - 1) and other.dtype.itemsize == 2 else _SHALLOW[over]
    width, to_y = piece_width(other.shape[1], other.dtype), over == "y_rows"

    def turned(along_rows: Any, along_columns: Any) -> tuple[Any, Any]:
        """The result's side first and the summed one second, or back again."""
        return (along_columns, along_rows) if to_y else (along_rows, along_columns)

    height, depth = turned(tiling.rows, tiling.columns)

    def lengths(pair: PairTile) -> tuple[Any, Any]:
        """Of the result's side and of the summed one."""
        return turned(pair.x_length * shape.channels, pair.y_length)

    def rows_of(pair: PairTile) -> tuple[Any, Any]:
        return turned(lambda first: projection_rows(pair, first, shape.channels), lambda first: pair.y_start + first)

    def window(pair: PairTile) -> Submatrix:
        (row, column), (rows, columns) = turned(pair.first, 0), turned(*lengths(pair))
        return Submatrix(pair.entry_start + row * pair.y_length + column, pair.y_length, rows - row, columns - column)

    def steps_of(pair: PairTile) -> jax.Array:
        return jnp.maximum(ceil_div(lengths(pair)[1], depth), 1)

    def sum_tile(pair: PairTile, piece: jax.Array, matrices: Buffer, other: Buffer, out: Buffer, *scratch: Any) -> Any:
        windows, tiles, epilogue = scratch

        def fetch(own: PairTile, step: jax.Array, stage: jax.Array) -> None:
            windows.fetch(stage, matrices, window(own), *turned(0, step * depth))
            tiles.fetch(stage, other, rows_of(own)[1](step * depth), lengths(own)[1] - step * depth, piece)

        def add(step: jax.Array, acc: jax.Array) -> jax.Array:
            stage = pipeline.wait(step)
            weights = windows.read(stage, matrices, window(pair), transposed=to_y)
            return matmul(weights, tiles[stage], acc, precision=precision, overlap=pipeline.overlap(step))

        pipeline = chained_pipeline(pair, steps_of, fetch, [windows, tiles])
        acc = lax.fori_loop(0, steps_of(pair), add, full((height, width), 0, jnp.float32))
        epilogue.store_rows(out, rows_of(pair)[0](pair.first), lengths(pair)[0] - pair.first, piece, acc)
        return steps_of(pair)

    scratch = first_that_fits(
        (
            UnalignedTiles.of(matrices, stages=stages, rows=tiling.rows, columns=tiling.columns),
            Tiles.of(other, stages=stages, rows=depth, width=width),
            Epilogue.of(result),
        )
        for stages in range(tiling.stages, 1, -1)
    )
    plan, parts = Schedule(shape, len(offsets[0]) - 1, tiling, over), ceil_div(other.shape[1], width)
    return launch_persistent(
        name, sum_tile, (matrices, other), result, offsets, plan, scratch=scratch, fills=over, parts=parts
    )
