"""The match matrices, forward.

A block owns some rows of one pair's matrix, over a limited span of columns. It keeps their projected tokens, and y
streams past in tiles; each product is written once, straight to its place. Memory traffic limits the speed.

`match_projected` reads a projection from memory, and packs all the channels of a short x into one tile.
`project_and_match` makes the projection itself, which pays once a typical x fills half a tile.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from apitensor._formula.scalar_function import ScalarFunction
from apitensor.pallas.ragged.match_tiles import (
    WIDEST_TILE,
    activate,
    entries_at,
    features,
    has_long_x,
    load_rows,
    loop_by_alignment,
    matrix_rows,
    product,
    row_products,
    tile_width,
)
from apitensor.pallas.ragged.pairs import PairShape
from apitensor.pallas.ragged.schedule import Pair, Tiling, launch_tiles
from apitensor.pallas.triton.launch import Buffer, all_of, ceil_div, lanes

# Tuned on an H200, on the benchmark's workloads. The first is by the size of an element, and whether x is long.
_PROJECTED = {
    (2, False): Tiling(64, 32, span=512),
    (2, True): Tiling(64, 64, span=512),
    (4, False): Tiling(64, 32, span=512),
    (4, True): Tiling(128, 32, warps=8, stages=3, span=512),
}
_PROJECTING = Tiling(64, 64, stages=3, span=1024)
_CHANNELS_PER_BLOCK = 2  # They share each tile of y. The registers hold no more.
_PROJECTION_DEPTH = 64


def projects_well(x: jax.Array, w: jax.Array, shape: PairShape, pairs: int) -> bool:
    """Whether `project_and_match` can take these operands, and is the faster way."""
    narrow = w.dtype == x.dtype and x.dtype.itemsize == 2 and w.size > 0 and max(w.shape[::2]) <= WIDEST_TILE
    return narrow and has_long_x(shape, pairs)


def _over_columns(pair: Pair, tiling: Tiling, dtype: jnp.dtype, work: Callable[[Pair, jax.Array], None]) -> None:
    """``work(pair, columns)`` for each tile of this block's span."""
    assert tiling.span
    first = pair.span * tiling.span
    width = jnp.minimum(pair.y_length - first, tiling.span)

    def step(pair: Pair, index: jax.Array, _: None) -> None:
        work(pair, first + index * tiling.columns + lanes(tiling.columns))

    loop_by_alignment(pair, dtype, ceil_div(width, tiling.columns), step, None)


def match_projected(
    projection: jax.Array,
    y: jax.Array,
    *offsets: jax.Array,
    shape: PairShape,
    activation: ScalarFunction | None = None,
    result: jax.ShapeDtypeStruct,
    precision: Any,
    interpret: bool,
) -> jax.Array:
    """``projection`` has a row for each token of x and each channel."""
    tiling = _PROJECTED[y.dtype.itemsize, has_long_x(shape, len(offsets[0]) - 1)]

    def match_rows(pair: Pair, _: jax.Array, projection: Buffer, y: Buffer, out: Buffer) -> None:
        rows, real, sources = matrix_rows(pair, tiling, shape.channels)
        products = row_products(pair, sources, real, projection, y, precision)

        def match_columns(pair: Pair, columns: jax.Array) -> None:
            positions, exist = entries_at(pair, rows, real, columns)
            out.store(positions, value=activate(activation, products(columns)), mask=exist)

        _over_columns(pair, tiling, out.dtype, match_columns)

    return launch_tiles(
        "match_matrix",
        match_rows,
        (projection, y),
        result,
        offsets,
        shape=shape,
        tiling=tiling,
        over="rows",
        fills="entries",
        interpret=interpret,
    )


def project_and_match(
    x: jax.Array,
    w: jax.Array,
    y: jax.Array,
    *offsets: jax.Array,
    shape: PairShape,
    activation: ScalarFunction | None = None,
    result: jax.ShapeDtypeStruct,
    precision: Any,
    interpret: bool,
) -> jax.Array:
    tiling, groups = _PROJECTING, ceil_div(shape.channels, _CHANNELS_PER_BLOCK)
    group_size, last = ceil_div(shape.channels, groups), shape.channels - 1

    def match_tokens(pair: Pair, group: jax.Array, x: Buffer, w: Buffer, y: Buffer, out: Buffer) -> None:
        tokens = pair.tile * tiling.rows + lanes(tiling.rows)
        real = tokens < pair.x_length
        channels = [group * group_size + member for member in range(group_size)]
        projections = [_project(x, pair.x_start + tokens, real, w, jnp.minimum(channel, last)) for channel in channels]

        def match_columns(pair: Pair, columns: jax.Array) -> None:
            y_tile = load_rows(y, pair.y_start + columns, columns < pair.y_length)
            for channel, projected in zip(channels, projections, strict=True):
                positions, exist = entries_at(pair, channel * pair.x_length + tokens, real & (channel <= last), columns)
                scores = product(projected, y_tile, (1, 1), precision)
                out.store(positions, value=activate(activation, scores), mask=exist)

        _over_columns(pair, tiling, out.dtype, match_columns)

    return launch_tiles(
        "match_matrix",
        match_tokens,
        (x, w, y),
        result,
        offsets,
        shape=shape,
        tiling=tiling,
        over="x_rows",
        parts=groups,
        fills="entries",
        interpret=interpret,
    )


def _project(x: Buffer, rows: jax.Array, real: jax.Array, w: Buffer, channel: jax.Array) -> jax.Array:
    """``x[rows] @ w[:, channel, :]``, rounded. As a loop it loads straight to shared memory, and spares registers."""
    hx, _, hy = w.shape
    (outputs, outputs_exist), depth = features(hy, 0), min(tile_width(hx), _PROJECTION_DEPTH)

    def add_piece(piece: jax.Array, total: jax.Array) -> jax.Array:
        inputs = piece * depth + lanes(depth)
        across, down = (inputs < hx, inputs[:, None] < hx) if hx % depth else (None, None)
        x_tile = x.load(rows[:, None], inputs[None, :], mask=all_of(real[:, None], across))
        w_tile = w.load(inputs[:, None], channel, outputs[None, :], mask=all_of(down, outputs_exist))
        return total + product(x_tile, w_tile, (1, 0), None)

    total = lax.fori_loop(0, ceil_div(hx, depth), add_piece, jnp.zeros((len(rows), len(outputs)), jnp.float32))
    # An infinite x would turn the features past hy into NaN.
    return (total if outputs_exist is None else jnp.where(outputs_exist[None, :], total, 0)).astype(x.dtype)
