"""The match matrices, forward. A tile is 64 rows and up to 512 columns of one pair's matrix. Bound by memory.

    x: [x_rows, hx]    w: [hx, channels, hy]    projection: [x_rows * channels, hy]    y: [y_rows, hy]
    out: [size], a matrix of [channels * len(x), len(y)] for each pair, end to end

    for each tile that the scheduler gives this block:
        left = its rows of the projection, or x[its tokens] @ w[:, channel]
        for each 64 rows of the pair's y:               # TMA, some stages ahead
            out[tile, those columns] = activation(left @ y.T)

`match_projected` reads the projection, and packs all the channels of a short x into one tile. `project_and_match`
computes it, which pays once a typical x fills half a tile. Each of its blocks keeps one channel of w in shared memory.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from apitensor._arithmetic import Index, div_rem, round_up
from apitensor._descriptions.pairs import PairShape
from apitensor._formula.scalar_function import ScalarFunction
from apitensor.pallas.gpu.chained_mainloop import ChainedMainloop
from apitensor.pallas.gpu.epilogue import Epilogue
from apitensor.pallas.gpu.mainloop import WIDEST_PIECE, Consumer, Operand, piece_width
from apitensor.pallas.gpu.matmul import uses_wgmma
from apitensor.pallas.gpu.ptx.buffer import Buffer
from apitensor.pallas.gpu.ptx.launch import first_that_fits
from apitensor.pallas.gpu.ptx.mma import paired_column
from apitensor.pallas.gpu.ptx.tiles import MMA_K, Tile, Tiles
from apitensor.pallas.gpu.tile_scheduler import PairTile, Schedule, Tiling, launch_persistent
from apitensor.pallas.ragged.matching import activator, as_operands, has_long_x, mainloop_options, projected_rows

# Tuned on an H200, on the benchmark's workloads. The keys are the bytes of an element.
_PROJECTED = {2: Tiling(64, 64, stages=3, blocks_per_sm=3, span=512, overhead=1), 4: Tiling(64, 64, stages=3, span=512)}
_PROJECTING = {
    2: Tiling(64, 64, stages=4, span=512, blocks_per_share=2),
    4: Tiling(64, 64, span=512, blocks_per_share=2),
}


def projects_well(x: jax.Array, w: jax.Array, shape: PairShape, pairs: int, precision: Any) -> bool:
    """Whether `project_and_match` can take these operands, and is the faster way."""
    if w.dtype == jnp.float32 and not (uses_wgmma(w.dtype, precision) and np.gcd(*w.shape[::2]) % MMA_K == 0):
        return False
    return w.dtype == x.dtype and w.size > 0 and max(w.shape[::2]) <= WIDEST_PIECE and has_long_x(shape, pairs)


def _storing(pair: PairTile, matrix_row: Any, count: Index, activate: Any, out: Buffer, epilogue: Epilogue) -> Consumer:
    """The epilogue for a tile of ``count`` rows. ``matrix_row`` gives each one's row in the pair's matrix."""
    first = pair.entry_start + pair.span_start
    columns = pair.span_length
    writer = epilogue.open(out, lambda row: first + matrix_row(pair.first + row) * pair.y_length, count, columns)
    return lambda column, scores, _: writer.write(column, activate(scores))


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
    """The matrices from a projection that is already in memory."""
    tiling = _PROJECTED[y.dtype.itemsize]

    def match_rows(pair: PairTile, _: jax.Array, inputs: Any, out: Buffer, mainloop: Any, epilogue: Epilogue) -> Index:
        projection, y, captured = inputs

        def matrix_row(row: jax.Array) -> jax.Array:
            token, channel = div_rem(row, shape.channels)
            return channel * pair.x_length + token

        left = projected_rows(projection, shape.channels)
        store = _storing(pair, matrix_row, left(pair)[2], activator(activation, captured), out, epilogue)
        return mainloop.run_on_pair(pair, left, y, precision, store, None)[1]

    return launch_persistent(
        "match_matrix",
        match_rows,
        [(projection, y, as_operands(captured))],
        result,
        (x_offsets, y_offsets),
        Schedule(shape, len(x_offsets) - 1, tiling, "rows"),
        scratch=first_that_fits((x, Epilogue.of(result)) for x in mainloop_options(projection, y, tiling)),
        fills="entries",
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
    """The matrices from x and w, with no projection in memory."""
    (hx, channels, hy), tiling, is_float32 = w.shape, _PROJECTING[w.dtype.itemsize], w.dtype == jnp.float32
    mainloops = list(ChainedMainloop.options(x, y, stages=tiling.stages))
    pieces = mainloops[0].pieces[0]
    if is_float32:  # TF32's wgmma needs w transposed, and the projection's columns in `paired_column` order.
        w = lax.collapse(w.transpose(1, 2, 0)[:, np.argsort(paired_column(np.arange(hy), w.dtype))], 0, 2)
        weights = Tiles.of(w, stages=len(pieces), rows=hy, width=mainloops[0].tiles.width)
    else:
        w = lax.collapse(w, 1)
        weights = Tiles.of(w, stages=1, rows=round_up(hx, MMA_K), width=piece_width(hy, y.dtype))

    def fetch_weights(channel: jax.Array, inputs: _Inputs, _: Buffer, scratch: _Scratch) -> None:
        if not is_float32:
            return scratch.weights.fetch(0, inputs.w, 0, hx, channel, piece_width=hy)
        for piece in range(len(pieces)):
            scratch.weights.fetch(piece, inputs.w, channel * hy, hy, piece)

    def match_tokens(pair: PairTile, channel: jax.Array, inputs: _Inputs, out: Buffer, scratch: _Scratch) -> Index:
        weights, mainloop, epilogue = scratch

        def left(pair: PairTile) -> Operand:
            return inputs.x, pair.x_start + pair.first, pair.x_length - pair.first

        def weights_of(piece: int) -> Tile:
            return weights[piece].cut_to(pieces[piece]).T if is_float32 else weights[0]

        activate = activator(activation, inputs.captured)
        store = _storing(pair, lambda row: channel * pair.x_length + row, left(pair)[2], activate, out, epilogue)
        return mainloop.run_on_pair(pair, left, inputs.y, precision, store, None, weights_of)[1]

    return launch_persistent(
        "match_matrix",
        match_tokens,
        [_Inputs(x, y, w, as_operands(captured))],
        result,
        (x_offsets, y_offsets),
        Schedule(shape, len(x_offsets) - 1, tiling, "x_rows"),
        scratch=[first_that_fits(_Scratch(weights, mainloop, Epilogue.of(result)) for mainloop in mainloops)],
        fills="entries",
        pieces=channels,
        prologue=fetch_weights,
    )
