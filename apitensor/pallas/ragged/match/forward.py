"""The match matrices, forward. A tile is 64 rows and up to 512 columns of one pair's matrix.

    x: [x_rows, hx]    w: [hx, channels, hy]    projection: [x_rows * channels, hy]    y: [y_rows, hy]
    out: [size], a matrix of [channels * len(x), len(y)] for each pair, end to end

    for each of the block's tiles:
        left = its rows of the projection, or x[its tokens] @ w[:, channel]
        for each 64 rows of the pair's y:               # TMA, some stages ahead
            out[tile, those columns] = activation(left @ y.T)

`match_projected` reads the projection, and packs all the channels of a short x into one tile. Memory limits its speed.
Once a typical x fills half a tile, it pays to compute the projection instead, and shared memory limits the speed.
`match_channels` does that where `projecting` can, and `match_one_channel` elsewhere, with one channel for each block.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from apitensor._arithmetic import Index, div_rem, quotient, round_up
from apitensor._descriptions.pairs import PairShape
from apitensor._formula.scalar_function import ScalarFunction
from apitensor.pallas.gpu.chained_mainloop import ChainedMainloop
from apitensor.pallas.gpu.epilogue import Epilogue, RowWriter
from apitensor.pallas.gpu.mainloop import WIDEST_PIECE, Consumer, Operand, piece_width
from apitensor.pallas.gpu.matmul import uses_wgmma
from apitensor.pallas.gpu.persistent import Tiling, launch_persistent
from apitensor.pallas.gpu.ptx.buffer import Buffer
from apitensor.pallas.gpu.ptx.launch import first_that_fits
from apitensor.pallas.gpu.ptx.mma import paired_column
from apitensor.pallas.gpu.ptx.registers import where
from apitensor.pallas.gpu.ptx.tiles import MMA_K, Tile, Tiles
from apitensor.pallas.gpu.tile_scheduler import Cut, PairTile, Schedule
from apitensor.pallas.ragged.matching import activator, as_operands, mainloop_options, projected_rows
from apitensor.pallas.ragged.projecting import Channel, launch_projecting

# Tuned on an H200, on the benchmark's workloads. The keys are the bytes of an element.
_PROJECTED = {2: Tiling(64, 64, stages=3, blocks_per_sm=3, waves=3), 4: Tiling(64, 64, stages=3, waves=4)}
_PROJECTING = {2: Tiling(64, 64, stages=4, waves=2), 4: Tiling(64, 64, waves=3)}
_SPAN = 512


def projects_well(x: jax.Array, w: jax.Array, shape: PairShape, pairs: int, precision: Any) -> bool:
    """Whether `match_one_channel` can take these operands, and is the faster way."""
    if w.dtype == jnp.float32 and not (uses_wgmma(w.dtype, precision) and np.gcd(*w.shape[::2]) % MMA_K == 0):
        return False
    return w.dtype == x.dtype and w.size > 0 and max(w.shape[::2]) <= WIDEST_PIECE and shape.has_long_x(pairs)


def _storing(
    pair: PairTile, matrix_row: Any, count: Index, activate: Any, out: Buffer, epilogue: Epilogue, **options: Any
) -> Consumer:
    """The epilogue for a tile of ``count`` rows. ``matrix_row`` gives each one's row in the pair's matrix."""

    def start_of(row: jax.Array) -> jax.Array:
        return pair.entry_start + pair.span_start + matrix_row(pair.first + row) * pair.y_length

    writer = RowWriter(epilogue, out, start_of, count, pair.span_length, **options)
    return lambda column, scores, _: writer.write(column, activate(scores))


def match_projected(
    projection: Any,
    y: jax.Array,
    x_offsets: jax.Array,
    y_offsets: jax.Array,
    *captured: jax.Array,
    shape: PairShape,
    activation: ScalarFunction | None = None,
    result: jax.ShapeDtypeStruct,
    precision: Any,
) -> jax.Array:
    """The matrices from a projection in memory, which may be `Pending`."""
    tiling = _PROJECTED[y.dtype.itemsize]

    def match_rows(pair: PairTile, _: jax.Array, inputs: Any, outs: list[Buffer], scratch: Any) -> Index:
        (projection, y, captured), (mainloop, epilogue) = inputs, scratch

        def matrix_row(row: jax.Array) -> jax.Array:
            token, channel = div_rem(row, shape.channels)
            return channel * pair.x_length + token

        def neighbours(row: jax.Array) -> tuple[jax.Array, jax.Array]:
            token, step = quotient(pair.first + row, shape.channels), shape.channels
            wrap = (pair.x_length - 1) * step - 1  # from a channel's first token to the last of the channel before
            return row + where(token > 0, -step, wrap), row + where(token < pair.x_length - 1, step, -wrap)

        left, activate = projected_rows(projection, shape.channels), activator(activation, captured)
        store = _storing(pair, matrix_row, left(pair)[2], activate, outs[0], epilogue, neighbours=neighbours)
        return mainloop.run_on_pair(pair, left, y, precision, store, None)[1]

    return launch_persistent(
        "match_matrix",
        match_rows,
        (projection, y, as_operands(captured)),
        [result],
        (x_offsets, y_offsets),
        Schedule(shape, len(x_offsets) - 1, [Cut("rows", tiling.rows, tiling.columns, "entries", _SPAN)]),
        tiling,
        scratch=first_that_fits((x, Epilogue.of(result)) for x in mainloop_options(projection, y, tiling)),
    )[0]


def match_channels(
    x: jax.Array,
    w: jax.Array,
    y: jax.Array,
    x_offsets: jax.Array,
    y_offsets: jax.Array,
    *captured: jax.Array,
    shape: PairShape,
    activation: ScalarFunction | None,
    result: jax.ShapeDtypeStruct,
) -> jax.Array:
    """The matrices from x and w, with no projection in memory."""

    def store_channel(own: Channel, captured: Sequence[Buffer], out: Buffer, staging: Buffer) -> None:
        def matrix_row(row: jax.Array) -> jax.Array:
            return own.number * own.pair.x_length + row

        own.run(_storing(own.pair, matrix_row, own.rows, activator(activation, captured), out, Epilogue(staging)), None)

    arrays, staging = (x, w, y, (x_offsets, y_offsets), as_operands(captured), result), Epilogue.of(result).memory
    return launch_projecting(
        "match_matrix", store_channel, *arrays, shape=shape, fills="entries", span=_SPAN, staging=staging
    )


class _Inputs(NamedTuple):
    x: Any
    y: Any
    w: Any
    captured: Sequence[Any]


class _Scratch(NamedTuple):
    weights: Tiles
    mainloop: ChainedMainloop
    epilogue: Epilogue


def match_one_channel(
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
    """Like `match_channels`, for any dtype, alignment and GPU."""
    (hx, channels, hy), tiling, is_float32 = w.shape, _PROJECTING[w.dtype.itemsize], w.dtype == jnp.float32
    mainloops = list(ChainedMainloop.options(x, y, stages=tiling.stages))
    pieces = mainloops[0].pieces[0]
    if is_float32:  # TF32's wgmma needs w transposed, and the projection's columns in `paired_column` order.
        w = lax.collapse(w.transpose(1, 2, 0)[:, np.argsort(paired_column(np.arange(hy), w.dtype))], 0, 2)
        weights = Tiles.of(w, stages=len(pieces), rows=hy, width=mainloops[0].tiles.width)
    else:
        w = lax.collapse(w, 1)
        weights = Tiles.of(w, stages=1, rows=round_up(hx, MMA_K), width=piece_width(hy, y.dtype))

    def fetch_weights(channel: jax.Array, inputs: _Inputs, scratch: _Scratch) -> None:
        if not is_float32:
            return scratch.weights.fetch(0, inputs.w, 0, hx, channel, piece_width=hy)
        for piece in range(len(pieces)):
            scratch.weights.fetch(piece, inputs.w, channel * hy, hy, piece)

    def match_tokens(
        pair: PairTile, channel: jax.Array, inputs: _Inputs, outs: list[Buffer], scratch: _Scratch
    ) -> Index:
        weights, mainloop, epilogue = scratch

        def left(pair: PairTile) -> Operand:
            return inputs.x, pair.x_start + pair.first, pair.x_length - pair.first

        def weights_of(piece: int) -> Tile:
            return weights[piece].cut_to(pieces[piece]).T if is_float32 else weights[0]

        activate = activator(activation, inputs.captured)
        store = _storing(pair, lambda row: channel * pair.x_length + row, left(pair)[2], activate, outs[0], epilogue)
        return mainloop.run_on_pair(pair, left, inputs.y, precision, store, None, weights_of)[1]

    return launch_persistent(
        "match_matrix",
        match_tokens,
        _Inputs(x, y, w, as_operands(captured)),
        [result],
        (x_offsets, y_offsets),
        Schedule(shape, len(x_offsets) - 1, [Cut("x_rows", tiling.rows, tiling.columns, "entries", _SPAN)]),
        tiling,
        scratch=first_that_fits(_Scratch(weights, mainloop, Epilogue.of(result)) for mainloop in mainloops),
        pieces=channels,
        prologue=fetch_weights,
    )[0]
