"""The match matrices, backward. A tile is 64 rows and up to 128 columns of a gradient. Bound by memory.

    matrices: [size], the cotangent g of each pair's matrix, [channels * len(x), len(y)]
    y: [y_rows, hy]    projection: [x_rows * channels, hy]

    for each tile that the scheduler gives this block:
        for each k-tile along the other side of the pair:    # cp.async, some stages ahead
            acc += g[tile, k] @ y[k]                         # for the projection's gradient
            acc += g[k, tile].T @ projection[k]              # for y's
        out[tile] = acc

Nothing is shared between blocks, so there are no atomics and every run gives the same bits.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from apitensor._arithmetic import Index, ceil_div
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

# Tuned on an H200, on the benchmark's workloads. Short sums, and float32, take k-tiles of half the depth.
_DEEP = Tiling(64, 64, stages=4, blocks_per_sm=2)
_SHALLOW = {"rows": Tiling(64, 32, stages=4, blocks_per_sm=3), "y_rows": Tiling(32, 64, stages=4, blocks_per_sm=3)}


class _Scratch(NamedTuple):
    cotangents: UnalignedTiles
    tiles: Tiles  # of y, or of the projection
    epilogue: Epilogue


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

    def oriented(along_rows: Any, along_columns: Any) -> tuple[Any, Any]:
        """Turn (along g's rows, along its columns) into (along the result, along the sum), or back."""
        return (along_columns, along_rows) if to_y else (along_rows, along_columns)

    height, depth = oriented(tiling.rows, tiling.columns)

    def lengths(pair: PairTile) -> tuple[Any, Any]:
        """The pair's lengths along the result and along the sum."""
        return oriented(pair.x_length * shape.channels, pair.y_length)

    def rows_of(pair: PairTile) -> tuple[Any, Any]:
        return oriented(lambda first: projection_rows(pair, first, shape.channels), lambda first: pair.y_start + first)

    def submatrix(pair: PairTile) -> Submatrix:
        (row, column), (rows, columns) = oriented(pair.first, 0), oriented(*lengths(pair))
        return Submatrix(pair.entry_start + row * pair.y_length + column, pair.y_length, rows - row, columns - column)

    def steps_of(pair: PairTile) -> jax.Array:
        return jnp.maximum(ceil_div(lengths(pair)[1], depth), 1)

    def sum_tile(pair: PairTile, piece: Index, matrices: Buffer, other: Buffer, out: Buffer, scratch: _Scratch) -> Any:
        cotangents, tiles, epilogue = scratch

        def fetch(own: PairTile, step: jax.Array, stage: jax.Array) -> None:
            cotangents.fetch(stage, matrices, submatrix(own), *oriented(0, step * depth))
            tiles.fetch(stage, other, rows_of(own)[1](step * depth), lengths(own)[1] - step * depth, piece)

        def add(step: jax.Array, acc: jax.Array) -> jax.Array:
            stage = pipeline.wait(step)
            weights = cotangents.read(stage, matrices, submatrix(pair), transposed=to_y)
            return matmul(weights, tiles[stage], acc, precision=precision, overlap=pipeline.overlap(step))

        pipeline = chained_pipeline(pair, steps_of, fetch, [cotangents, tiles])
        acc = lax.fori_loop(0, steps_of(pair), add, full((height, width), 0, jnp.float32))
        epilogue.store_rows(out, rows_of(pair)[0](pair.first), lengths(pair)[0] - pair.first, piece, acc)
        return steps_of(pair)

    scratch = first_that_fits(
        _Scratch(
            UnalignedTiles.of(matrices, stages=stages, rows=tiling.rows, columns=tiling.columns),
            Tiles.of(other, stages=stages, rows=depth, width=width),
            Epilogue.of(result),
        )
        for stages in range(tiling.stages, 1, -1)
    )
    schedule, pieces = Schedule(shape, len(offsets[0]) - 1, tiling, over), ceil_div(other.shape[1], width)
    return launch_persistent(
        name, sum_tile, (matrices, other), result, offsets, schedule, scratch=[scratch], fills=over, pieces=pieces
    )
