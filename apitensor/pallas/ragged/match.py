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

from apitensor._formula.scalar_function import ScalarFunction
from apitensor.pallas.arithmetic import Index, div_rem, round_up
from apitensor.pallas.mosaic.launch import first_that_fits
from apitensor.pallas.mosaic.memory import Buffer
from apitensor.pallas.mosaic.outbox import Outbox
from apitensor.pallas.mosaic.product import is_by_wgmma, paired_column
from apitensor.pallas.mosaic.tiles import DEPTH, Tile, Tiles
from apitensor.pallas.ragged.chains import Chain, projected_rows, projection_options
from apitensor.pallas.ragged.pairs import PairShape
from apitensor.pallas.ragged.products import WIDEST_PIECE, activator, as_operands, has_long_x, piece_width
from apitensor.pallas.ragged.schedule import Pair, Plan, Tiling, launch_tiles
from apitensor.pallas.ragged.streams import Side

# Tuned on an H200, on the benchmark's workloads. They are by the size of an element.
_PROJECTED = {2: Tiling(64, 64, slots=3, on_a_core=3, span=512, overhead=1), 4: Tiling(64, 64, slots=3, span=512)}
_PROJECTING = {2: Tiling(64, 64, slots=4, span=512, team=2), 4: Tiling(64, 64, span=512, team=2)}


def projects_well(x: jax.Array, w: jax.Array, shape: PairShape, pairs: int, precision: Any) -> bool:
    """Whether `project_and_match` can take these operands, and is the faster way."""
    if w.dtype == jnp.float32 and not (is_by_wgmma(w.dtype, precision) and np.gcd(*w.shape[::2]) % DEPTH == 0):
        return False
    return w.dtype == x.dtype and w.size > 0 and max(w.shape[::2]) <= WIDEST_PIECE and has_long_x(shape, pairs)


def _storing(
    pair: Pair, matrix_row: Callable[[jax.Array], jax.Array], count: Index, activate: Any, out: Buffer, outbox: Outbox
) -> Callable[..., None]:
    """What consumes a tile's products. ``matrix_row`` gives the row of the pair's matrix for each of ``count``."""
    first = pair.entry_start + pair.span_start
    writer = outbox.open(out, lambda row: first + matrix_row(pair.first + row) * pair.y_length, count, pair.span_length)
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

    def match_rows(pair: Pair, _: Any, projection: Buffer, y: Buffer, captured: Any, out: Buffer, *scratch: Any) -> Any:
        def matrix_row(row: jax.Array) -> jax.Array:
            token, channel = div_rem(row, shape.channels)
            return channel * pair.x_length + token

        (products, outbox), left = scratch, projected_rows(projection, shape.channels)
        store = _storing(pair, matrix_row, left(pair)[2], activator(activation, captured), out, outbox)
        return products.pair_products(pair, left, y, precision, store)[1]

    return launch_tiles(
        "match_matrix",
        match_rows,
        (projection, y, as_operands(captured)),
        result,
        (x_offsets, y_offsets),
        Plan(shape, len(x_offsets) - 1, tiling, "rows"),
        scratch=first_that_fits((x, Outbox.of(result)) for x in projection_options(projection, y, tiling)),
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
    chains = list(Chain.options(x, y, slots=tiling.slots))
    pieces = chains[0].pieces[0]
    if is_single:  # TF32 takes w only transposed, and the projection's columns in an order of its own.
        w = lax.collapse(w.transpose(1, 2, 0)[:, np.argsort(paired_column(np.arange(hy), w.dtype))], 0, 2)
        weights = Tiles.of(w, slots=len(pieces), rows=hy, width=chains[0].tiles.width)
    else:
        w = lax.collapse(w, 1)
        weights = Tiles.of(w, slots=1, rows=round_up(hx, DEPTH), width=piece_width(hy, y.dtype))

    def fetch_weights(channel: jax.Array, x: Buffer, y: Buffer, w: Buffer, *rest: Any) -> None:
        weights, _, _ = rest[-3:]
        if not is_single:
            return weights.fetch(0, w, 0, hx, channel, piece_width=hy)
        for piece in range(len(pieces)):
            weights.fetch(piece, w, channel * hy, hy, piece)

    def match_tokens(pair: Pair, channel: jax.Array, x: Buffer, y: Buffer, w: Buffer, *rest: Any) -> Index:
        captured, out, weights, chain, outbox = rest

        def left(pair: Pair) -> Side:
            return x, pair.x_start + pair.first, pair.x_length - pair.first

        def weights_of(piece: int) -> Tile:
            return weights[piece].cut_to(pieces[piece]).T if is_single else weights[0]

        activate = activator(activation, captured)
        store = _storing(pair, lambda row: channel * pair.x_length + row, left(pair)[2], activate, out, outbox)
        return chain.pair_products(pair, left, y, precision, store, None, weights_of)[1]

    scratch = first_that_fits((weights, chain, Outbox.of(result)) for chain in chains)
    return launch_tiles(
        "match_matrix",
        match_tokens,
        (x, y, w, as_operands(captured)),
        result,
        (x_offsets, y_offsets),
        Plan(shape, len(x_offsets) - 1, tiling, "x_rows"),
        scratch=scratch,
        fills="entries",
        parts=channels,
        prepare=fetch_weights,
    )
