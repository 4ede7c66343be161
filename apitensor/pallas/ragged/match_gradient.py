"""The match matrices, backward: each pair's matrix of cotangents times its y, or transposed times its projection.

A block owns some rows of the result and up to 128 of their features, and sums over the other side of its pair in
float32. Nothing is shared between blocks, so there are no atomics and every run gives the same bits. Reading the
cotangents limits the speed: matrix rows of odd lengths load an element at a time.
"""

from typing import Any

import jax
import jax.numpy as jnp

from apitensor.pallas.ragged.match_tiles import (
    has_long_x,
    load_entries,
    load_rows,
    loop_by_alignment,
    matrix_rows,
    pieces_of,
    product,
    projection_rows,
    store_rows,
    tile_width,
)
from apitensor.pallas.ragged.pairs import PairShape
from apitensor.pallas.ragged.schedule import Pair, Tiling, launch_tiles
from apitensor.pallas.triton.launch import Buffer, ceil_div, lanes

# Tuned on an H200, on the benchmark's workloads; by the size of an element, and for y whether x is long. Two warps
# make Triton use the older matrix instruction, which takes TF32 operands in any order without transposing them first.
_TO_PROJECTION = {2: Tiling(64, 64), 4: Tiling(64, 16, warps=2, stages=4)}
_TO_Y = {
    (2, False): Tiling(32, 64, stages=3),
    (2, True): Tiling(64, 64, stages=3),
    (4, False): Tiling(16, 64, warps=2, stages=4),
    (4, True): Tiling(16, 64, warps=2, stages=4),
}


def projection_gradient(
    matrices: jax.Array,
    y: jax.Array,
    *offsets: jax.Array,
    result: jax.ShapeDtypeStruct,
    shape: PairShape,
    precision: Any,
    interpret: bool,
) -> jax.Array:
    tiling, width = _TO_PROJECTION[y.dtype.itemsize], y.shape[1]

    def sum_over_y(pair: Pair, piece: jax.Array, matrices: Buffer, y: Buffer, out: Buffer) -> None:
        rows, real, targets = matrix_rows(pair, tiling, shape.channels)

        def add_tile(pair: Pair, step: jax.Array, total: jax.Array) -> jax.Array:
            columns = step * tiling.columns + lanes(tiling.columns)
            weights = load_entries(matrices, pair, rows, real, columns).astype(y.dtype)
            y_tile = load_rows(y, pair.y_start + columns, columns < pair.y_length, piece)
            return total + product(weights, y_tile, (1, 0), precision)

        total = jnp.zeros((tiling.rows, tile_width(width)), jnp.float32)
        total = loop_by_alignment(pair, matrices.dtype, ceil_div(pair.y_length, tiling.columns), add_tile, total)
        store_rows(out, targets, real, piece, total)

    return launch_tiles(
        "match_projection_gradient",
        sum_over_y,
        (matrices, y),
        result,
        offsets,
        shape=shape,
        over="rows",
        tiling=tiling,
        parts=pieces_of(width),
        fills="rows",
        interpret=interpret,
    )


def y_gradient(
    matrices: jax.Array,
    projection: jax.Array,
    *offsets: jax.Array,
    result: jax.ShapeDtypeStruct,
    shape: PairShape,
    precision: Any,
    interpret: bool,
) -> jax.Array:
    tiling, width = _TO_Y[projection.dtype.itemsize, has_long_x(shape, len(offsets[0]) - 1)], projection.shape[1]

    def sum_over_rows(pair: Pair, piece: jax.Array, matrices: Buffer, projection: Buffer, out: Buffer) -> None:
        columns = pair.tile * tiling.columns + lanes(tiling.columns)
        row_count = pair.x_length * shape.channels

        def add_tile(pair: Pair, step: jax.Array, total: jax.Array) -> jax.Array:
            rows = step * tiling.rows + lanes(tiling.rows)
            real = rows < row_count
            weights = load_entries(matrices, pair, rows, real, columns).astype(projection.dtype)
            projected = load_rows(projection, projection_rows(pair, rows, shape.channels), real, piece)
            return total + product(weights, projected, (0, 0), precision)

        total = jnp.zeros((tiling.columns, tile_width(width)), jnp.float32)
        total = loop_by_alignment(pair, matrices.dtype, ceil_div(row_count, tiling.rows), add_tile, total)
        store_rows(out, pair.y_start + columns, columns < pair.y_length, piece, total)

    return launch_tiles(
        "match_y_gradient",
        sum_over_rows,
        (matrices, projection),
        result,
        offsets,
        shape=shape,
        over="y_rows",
        tiling=tiling,
        parts=pieces_of(width),
        fills="y_rows",
        interpret=interpret,
    )
