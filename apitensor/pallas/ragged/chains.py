"""Work on tiles of pairs whose copies go on from one tile into the next, so that no tile starts by waiting."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from apitensor.pallas.arithmetic import Index, ceil_div, div_rem, round_up
from apitensor.pallas.mosaic.memory import Buffer
from apitensor.pallas.mosaic.product import product
from apitensor.pallas.mosaic.registers import FRAGMENT_ROWS, column_numbers, where
from apitensor.pallas.mosaic.tiles import DEPTH, FEWEST_LATE_SLOTS, Ring, Tile, Tiles, static
from apitensor.pallas.ragged.products import WIDEST_PIECE, piece_depth
from apitensor.pallas.ragged.schedule import Pair, Tiling
from apitensor.pallas.ragged.streams import Side, Stream


def linked_ring(pair: Pair, steps_of: Callable[[Pair], Any], fetch: Callable[..., None], filled: Sequence[Any]) -> Ring:
    """Runs ``fetch(pair, step, slot)``, and with enough slots goes on into the next tile. Each must have a step."""
    steps, following = steps_of(pair), pair.following
    if following is None or filled[0].slots < FEWEST_LATE_SLOTS:
        return Ring(steps, functools.partial(fetch, pair), filled)

    def fetch_either(step: jax.Array, slot: jax.Array) -> None:
        own = jax.tree.map(functools.partial(where, step < steps), pair._replace(following=None), following)
        fetch(own, step - where(step < steps, 0, steps), slot)

    further = where(following.span_length < 0, 0, steps_of(following))
    return Ring(steps, fetch_either, filled, late=True, link=(pair.steps_before, further))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Chain:
    """Scratch memory for products whose left side is narrow enough to stay in registers.

    It comes through the same slots as the right side, so a tile's first copies can start during the tile before.
    """

    tiles: Tiles
    pieces: tuple[tuple[int, ...], tuple[int, ...]] = static()  # the widths of each side's

    @classmethod
    def options(cls, left: Any, right: Any, *, slots: int) -> Iterator["Chain"]:
        depth = round_up(piece_depth(max(left.shape[1], right.shape[1]), left.dtype), DEPTH)
        pieces: Any = [tuple(min(depth, x.shape[1] - at) for at in range(0, x.shape[1], depth)) for x in (left, right)]
        for count in range(slots, 1, -1):
            tiles = Tiles.of(left, right, slots=count, rows=FRAGMENT_ROWS, width=depth, may_overrun=True)
            yield cls(tiles, tuple(pieces))

    def pair_products(
        self,
        pair: Pair,
        left: Callable[[Pair], Side],
        y: Buffer,
        precision: Any,
        consume: Callable[[jax.Array, jax.Array, Any], Any],
        carry: Any = None,
        weights: Callable[[int], Tile] | None = None,
    ) -> tuple[Any, Index]:
        """`Stream.row_products` of ``left(pair)``, times each piece's ``weights``, with the pair's span of y.

        Gives the carry, and the steps for `launch_tiles`.
        """
        tiles, (left_pieces, y_pieces) = self.tiles, self.pieces

        def steps_of(pair: Pair) -> jax.Array:
            return len(left_pieces) + ceil_div(pair.span_length, tiles.rows) * len(y_pieces)

        def fetch(own: Pair, step: jax.Array, slot: jax.Array) -> None:
            tile, piece = div_rem(step - len(left_pieces), len(y_pieces))
            first, count = own.y_start + own.span_start + tile * tiles.rows, own.span_length - tile * tiles.rows
            lax.cond(
                step >= len(left_pieces),
                lambda: tiles.fetch(slot, y, first, count, piece),
                lambda: tiles.fetch(slot, *left(own), step * (len(left_pieces) > 1)),
            )

        ring = linked_ring(pair, steps_of, fetch, [tiles])
        fragment: Any = None
        for piece, width in enumerate(left_pieces):
            rows, meanwhile = tiles[ring.take(piece)].cut_to(width), ring.meanwhile(piece)
            if weights is not None:
                fragment = product(rows, weights(piece), fragment, precision=precision, meanwhile=meanwhile)
                continue
            fragment = rows.read()
            if meanwhile is not None:
                meanwhile()
        fragment = _rounded(fragment, sum(y_pieces), y.dtype)

        def add_tile(tile: jax.Array, carry: Any) -> Any:
            scores: Any = None
            for piece, width in enumerate(y_pieces):
                right = tiles[ring.take(step := len(left_pieces) + tile * len(y_pieces) + piece)].cut_to(width)
                factors = fragment[:, piece * tiles.width : piece * tiles.width + right.width]
                scores = product(factors, right.T, scores, precision=precision, meanwhile=ring.meanwhile(step))
            return consume(tile * tiles.rows, scores, carry)

        return lax.fori_loop(0, ceil_div(pair.span_length, tiles.rows), add_tile, carry), steps_of(pair)


def _rounded(fragment: Any, width: int, dtype: jnp.dtype) -> jax.Array:
    fragment = fragment[:, : round_up(width, DEPTH)]
    if width % DEPTH:  # An infinite x would turn a projection's features past the last into NaN.
        fragment = where(column_numbers(fragment.shape) < width, fragment, 0)
    return fragment.astype(dtype)


def projection_options(projection: Any, y: Any, tiling: Tiling) -> Iterator[Stream | Chain]:
    """For the products of `projected_rows` with y."""
    if y.dtype.itemsize == 2 and 0 < y.shape[1] <= WIDEST_PIECE:
        chains = list(Chain.options(projection, y, slots=tiling.slots))
        if chains[0].tiles.arrivals:  # Plain copies gain nothing from a chain.
            return iter(chains)
    return Stream.options(projection, y, rows=tiling.rows, columns=tiling.columns, slots=tiling.slots)


def projected_rows(projection: Buffer, channels: int) -> Callable[[Pair], Side]:
    """A tile of a pair's projection, which goes token by token."""
    return lambda pair: (projection, pair.x_start * channels + pair.first, pair.x_length * channels - pair.first)
