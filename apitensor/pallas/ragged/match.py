"""The match matrices, forward.

A tile is some rows of one pair's matrix, over a limited span of columns. Its block keeps their projected tokens, and y
streams past; each product is written once, straight to its place. Memory traffic limits the speed.

`match_projected` reads a projection from memory, and packs all the channels of a short x into one tile.
`project_and_match` makes the projection itself, which pays once a typical x fills half a tile. Each of its blocks keeps
the weights of one channel for its whole life.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from apitensor._formula.scalar_function import ScalarFunction
from apitensor.pallas.arithmetic import Index, ceil_div, round_up
from apitensor.pallas.mosaic.launch import first_that_fits
from apitensor.pallas.mosaic.memory import Buffer
from apitensor.pallas.mosaic.patches import Outbox, Window
from apitensor.pallas.mosaic.product import product
from apitensor.pallas.mosaic.registers import column_numbers, where
from apitensor.pallas.mosaic.tiles import DEPTH, Ring, Tiles
from apitensor.pallas.ragged.pairs import PairShape
from apitensor.pallas.ragged.products import (
    WIDEST_PIECE,
    Stream,
    activator,
    as_operands,
    has_long_x,
    piece_width,
    projection_rows,
)
from apitensor.pallas.ragged.schedule import Pair, Plan, Tiling, launch_tiles

# Tuned on an H100, on the benchmark's workloads. The first is by the size of an element.
_PROJECTED = {2: Tiling(64, 64, span=512), 4: Tiling(64, 64, slots=3, span=512)}
_PROJECTING = Tiling(64, 64, slots=4, span=1024, team=2, overhead=1)


def projects_well(x: jax.Array, w: jax.Array, shape: PairShape, pairs: int) -> bool:
    """Whether `project_and_match` can take these operands, and is the faster way."""
    narrow = w.dtype == x.dtype and x.dtype.itemsize == 2 and w.size > 0 and max(w.shape[::2]) <= WIDEST_PIECE
    return narrow and has_long_x(shape, pairs)


def _window(pair: Pair, row: Index, rows: Any, column: jax.Array) -> Window:
    """From that row of the pair's matrix, and that column of the tile's span."""
    first = pair.entry_start + row * pair.y_length + pair.span_start + column
    return Window(first, pair.y_length, rows, pair.span_length - column)


def match_projected(
    projection: jax.Array,
    y: jax.Array,
    x_offsets: jax.Array,
    y_offsets: jax.Array,
    *captured: jax.Array,
    shape: PairShape,
    activation: ScalarFunction | None = None,
    result: jax.ShapeDtypeStruct,
    precision: Any,
) -> jax.Array:
    """``projection`` has a row for each token of x and each channel."""
    tiling = _PROJECTED[y.dtype.itemsize]

    def match_rows(
        pair: Pair, _: Any, projection: Buffer, y: Buffer, captured: Any, out: Buffer, stream: Stream, outbox: Outbox
    ) -> None:
        rows, activate = pair.x_length * shape.channels - pair.first, activator(activation, captured)

        def store(column: jax.Array, scores: jax.Array, _: None) -> None:
            outbox.store_window(out, _window(pair, pair.first, rows, column), activate(scores))

        left = projection, projection_rows(pair, pair.first, shape.channels), rows
        stream.row_products(left, (y, pair.y_start + pair.span_start, pair.span_length), precision, store)

    streams = Stream.options(projection, y, rows=tiling.rows, columns=tiling.columns, slots=tiling.slots)
    return launch_tiles(
        "match_matrix",
        match_rows,
        (projection, y, as_operands(captured)),
        result,
        (x_offsets, y_offsets),
        Plan(shape, len(x_offsets) - 1, tiling, "rows"),
        scratch=first_that_fits((stream, Outbox.of(result)) for stream in streams),
        fills="entries",
    )


def project_and_match(
    x: jax.Array,
    w: jax.Array,
    y: jax.Array,
    x_offsets: jax.Array,
    y_offsets: jax.Array,
    *captured: jax.Array,
    shape: PairShape,
    activation: ScalarFunction | None = None,
    result: jax.ShapeDtypeStruct,
    precision: Any,
) -> jax.Array:
    (hx, channels, hy), tiling = w.shape, _PROJECTING

    def fetch_weights(channel: jax.Array, x: Buffer, w: Buffer, *rest: Any) -> None:
        weights, _, _ = rest[-3:]
        weights.fetch(0, w, 0, hx, channel, piece_width=hy)

    def match_tokens(pair: Pair, channel: jax.Array, x: Buffer, w: Buffer, y: Buffer, *rest: Any) -> None:
        captured, out, weights, tokens, outbox = rest
        rows, activate = pair.x_length - pair.first, activator(activation, captured)

        def fetch(step: jax.Array, slot: jax.Array) -> None:
            column = (step - 1) * tiling.columns
            lax.cond(
                step > 0,
                lambda: tokens.fetch(slot, y, pair.y_start + pair.span_start + column, pair.span_length - column),
                lambda: tokens.fetch(slot, x, pair.x_start + pair.first, rows),
            )

        steps = 1 + ceil_div(pair.span_length, tiling.columns)
        ring = Ring(steps, fetch, [tokens])
        projection = _rounded(product(tokens[ring.take(0)].cut_to(hx), weights[0]), hy, y.dtype)

        @pl.loop(1, steps)
        def _(step: jax.Array) -> None:
            scores = product(projection, tokens[ring.take(step)].cut_to(hy).T)
            window = _window(pair, channel * pair.x_length + pair.first, rows, (step - 1) * tiling.columns)
            outbox.store_window(out, window, activate(scores))

    weights = Tiles.of(w, slots=1, rows=round_up(hx, DEPTH), width=piece_width(hy, y.dtype))
    tokens = functools.partial(Tiles.of, x, y, rows=tiling.columns, width=max(hx, hy), may_overrun=True)
    scratch = first_that_fits((weights, tokens(slots=n), Outbox.of(result)) for n in range(tiling.slots, 1, -1))
    return launch_tiles(
        "match_matrix",
        match_tokens,
        (x, lax.collapse(w, 1), y, as_operands(captured)),
        result,
        (x_offsets, y_offsets),
        Plan(shape, len(x_offsets) - 1, tiling, "x_rows"),
        scratch=scratch,
        fills="entries",
        parts=channels,
        prepare=fetch_weights,
    )


def _rounded(projection: jax.Array, width: int, dtype: jnp.dtype) -> jax.Array:
    projection = projection[:, : round_up(width, DEPTH)]
    if width % DEPTH:  # An infinite x would turn the features past the last into NaN.
        projection = where(column_numbers(projection.shape) < width, projection, 0)
    return projection.astype(dtype)
