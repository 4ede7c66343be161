"""The match matrices, forward.

A tile is some rows of one pair's matrix, over a limited span of columns. Its block keeps their projected tokens, and y
streams past; each product is written once, straight to its place. Memory traffic limits the speed.

`match_projected` reads a projection from memory, and packs all the channels of a short x into one tile.
`project_and_match` makes the projection itself, which pays once a typical x fills half a tile. Each of its blocks keeps
the weights of one channel for its whole life.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from apitensor._arithmetic import Index, div_rem, round_up
from apitensor._descriptions.pairs import PairShape
from apitensor._formula.scalar_function import ScalarFunction
from apitensor.pallas.gpu.chained_mainloop import ChainedMainloop
from apitensor.pallas.gpu.epilogue import Epilogue
from apitensor.pallas.gpu.mainloop import WIDEST_PIECE, Operand, piece_width
from apitensor.pallas.gpu.matmul import uses_wgmma
from apitensor.pallas.gpu.ptx.buffer import Buffer
from apitensor.pallas.gpu.ptx.launch import first_that_fits
from apitensor.pallas.gpu.ptx.mma import paired_column
from apitensor.pallas.gpu.ptx.tiles import MMA_K, Tile, Tiles
from apitensor.pallas.gpu.tile_scheduler import PairTile, Schedule, Tiling, launch_persistent
from apitensor.pallas.ragged.matching import activator, as_operands, has_long_x, mainloop_options, projected_rows

# Tuned on an H200, on the benchmark's workloads. They are by the size of an element.
_PROJECTED = {2: Tiling(64, 64, stages=3, blocks_per_sm=3, span=512, overhead=1), 4: Tiling(64, 64, stages=3, span=512)}
_PROJECTING = {2: Tiling(64, 64, stages=4, span=512, team=2), 4: Tiling(64, 64, span=512, team=2)}


def projects_well(x: jax.Array, w: jax.Array, shape: PairShape, pairs: int, precision: Any) -> bool:
    """Whether `project_and_match` can take these operands, and is the faster way."""
    if w.dtype == jnp.float32 and not (uses_wgmma(w.dtype, precision) and np.gcd(*w.shape[::2]) % MMA_K == 0):
        return False
    return w.dtype == x.dtype and w.size > 0 and max(w.shape[::2]) <= WIDEST_PIECE and has_long_x(shape, pairs)


def _storing(
    pair: PairTile,
    matrix_row: Callable[[jax.Array], jax.Array],
    count: Index,
    activate: Any,
    out: Buffer,
    epilogue: Epilogue,
) -> Callable[..., None]:
    """What consumes a tile's products. ``matrix_row`` gives the row of the pair's matrix for each of ``count``."""
    first = pair.entry_start + pair.span_start
    writer = epilogue.open(
        out, lambda row: first + matrix_row(pair.first + row) * pair.y_length, count, pair.span_length
    )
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
    """``projection`` has a row for each token of x and each channel."""
    tiling = _PROJECTED[y.dtype.itemsize]

    def match_rows(
        pair: PairTile, _: Any, projection: Buffer, y: Buffer, captured: Any, out: Buffer, *scratch: Any
    ) -> Any:
        def matrix_row(row: jax.Array) -> jax.Array:
            token, channel = div_rem(row, shape.channels)
            return channel * pair.x_length + token

        (products, epilogue), left = scratch, projected_rows(projection, shape.channels)
        store = _storing(pair, matrix_row, left(pair)[2], activator(activation, captured), out, epilogue)
        return products.pair_products(pair, left, y, precision, store)[1]

    return launch_persistent(
        "match_matrix",
        match_rows,
        (projection, y, as_operands(captured)),
        result,
        (x_offsets, y_offsets),
        Schedule(shape, len(x_offsets) - 1, tiling, "rows"),
        scratch=first_that_fits((x, Epilogue.of(result)) for x in mainloop_options(projection, y, tiling)),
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
    (hx, channels, hy), tiling, is_single = w.shape, _PROJECTING[w.dtype.itemsize], w.dtype == jnp.float32
    mainloops = list(ChainedMainloop.options(x, y, stages=tiling.stages))
    pieces = mainloops[0].pieces[0]
    if is_single:  # TF32 takes w only transposed, and the projection's columns in an order of its own.
        w = lax.collapse(w.transpose(1, 2, 0)[:, np.argsort(paired_column(np.arange(hy), w.dtype))], 0, 2)
        weights = Tiles.of(w, stages=len(pieces), rows=hy, width=mainloops[0].tiles.width)
    else:
        w = lax.collapse(w, 1)
        weights = Tiles.of(w, stages=1, rows=round_up(hx, MMA_K), width=piece_width(hy, y.dtype))

    def fetch_weights(channel: jax.Array, x: Buffer, y: Buffer, w: Buffer, *rest: Any) -> None:
        weights, _, _ = rest[-3:]
        if not is_single:
            return weights.fetch(0, w, 0, hx, channel, piece_width=hy)
        for piece in range(len(pieces)):
            weights.fetch(piece, w, channel * hy, hy, piece)

    def match_tokens(pair: PairTile, channel: jax.Array, x: Buffer, y: Buffer, w: Buffer, *rest: Any) -> Index:
        captured, out, weights, mainloop, epilogue = rest

        def left(pair: PairTile) -> Operand:
            return x, pair.x_start + pair.first, pair.x_length - pair.first

        def weights_of(piece: int) -> Tile:
            return weights[piece].cut_to(pieces[piece]).T if is_single else weights[0]

        activate = activator(activation, captured)
        store = _storing(pair, lambda row: channel * pair.x_length + row, left(pair)[2], activate, out, epilogue)
        return mainloop.pair_products(pair, left, y, precision, store, None, weights_of)[1]

    scratch = first_that_fits((weights, mainloop, Epilogue.of(result)) for mainloop in mainloops)
    return launch_persistent(
        "match_matrix",
        match_tokens,
        (x, y, w, as_operands(captured)),
        result,
        (x_offsets, y_offsets),
        Schedule(shape, len(x_offsets) - 1, tiling, "x_rows"),
        scratch=scratch,
        fills="entries",
        parts=channels,
        prepare=fetch_weights,
    )
