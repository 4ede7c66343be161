"""What the kernels share: one operand that a block keeps, multiplied by tiles of another that stream past."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from apitensor._formula.scalar_function import ScalarFunction
from apitensor.pallas.arithmetic import Index, ceil_div, div_rem, round_up
from apitensor.pallas.mosaic.maths import convert, evaluate
from apitensor.pallas.mosaic.memory import Buffer
from apitensor.pallas.mosaic.product import product
from apitensor.pallas.mosaic.registers import FRAGMENT_ROWS, column_numbers, full, where
from apitensor.pallas.mosaic.tiles import DEPTH, FEWEST_LATE_SLOTS, STRIP_BYTES, Ring, Rows, Tile, Tiles, repeat, static
from apitensor.pallas.ragged.pairs import PairShape
from apitensor.pallas.ragged.schedule import Pair, Tiling

WIDEST_PIECE = 128  # of a result, whose sums fill a thread's registers
_DEEPEST_PIECE_BYTES = 256  # of the summed axis, for one step

# An array, its first row and their number.
Side = tuple[Buffer, Index, Index]


def has_long_x(shape: PairShape, pairs: int) -> bool:
    """Whether a typical x fills half a tile, as far as the capacity tells."""
    return shape.x_capacity >= 32 * pairs


def piece_width(width: int, dtype: jnp.dtype) -> int:
    """How many of a result's features one block sums."""
    return min(WIDEST_PIECE, round_up(max(width, 1), STRIP_BYTES // dtype.itemsize))


def piece_depth(depth: int, dtype: jnp.dtype, deepest: int = _DEEPEST_PIECE_BYTES) -> int:
    return max(1, min(depth, deepest // dtype.itemsize))


def projection_rows(pair: Pair, first: Index, channels: int) -> Rows:
    """Where rows of a pair's matrix, which go channel by channel, lie in the projection, which goes token by token."""
    if channels == 1:
        return pair.x_start + first

    def locate(row: jax.Array) -> jax.Array:
        channel, token = div_rem(first + row, jnp.maximum(pair.x_length, 1))
        return (pair.x_start + token) * channels + channel

    return locate


def as_operands(captured: Sequence[jax.Array]) -> list[jax.Array]:
    """Scalars, as `activator` reads them."""
    return [x[None] for x in captured]


def activator(activation: ScalarFunction | None, captured: Sequence[Buffer]) -> Callable[[jax.Array], jax.Array]:
    scalars = [x.load(0) for x in captured]
    return lambda scores: (
        scores if activation is None else convert(evaluate(activation, *scalars, scores)[0], jnp.float32)
    )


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
class Stream:
    """Scratch memory for products whose summed axis comes in ``pieces``."""

    kept: Tiles
    moving: Tiles
    pieces: int = static()
    keeps: bool = static()
    is_dense: bool = static(default=False)  # Its tiles are full, and so many that the matrix units limit the speed.

    @classmethod
    def options(
        cls,
        left: Any,
        right: Any,
        *,
        rows: int,
        columns: int,
        slots: int,
        deepest: int = _DEEPEST_PIECE_BYTES,
        is_dense: bool = False,
    ) -> Iterator["Stream"]:
        """For `row_products`, the best first. If the left side is too wide to keep, it streams past with the right."""
        width = piece_depth(right.shape[1], right.dtype, deepest)
        pieces = max(1, ceil_div(right.shape[1], width))
        for keeps, count in itertools.product((True, False), range(slots, 1, -1)):
            kept = Tiles.of(
                left, slots=pieces if keeps else count, rows=rows, width=width, may_overrun=is_dense and not keeps
            )
            yield cls(
                kept, Tiles.of(right, slots=count, rows=columns, width=width, may_overrun=True), pieces, keeps, is_dense
            )

    def run(
        self,
        tiles: Index,
        shape: tuple[int, int],
        fetch_kept: Callable[[Any, Any], None],
        fetch_moving: Callable[[Any, Any, Any], None],
        arrange: Callable[[Tile, Tile], tuple[Tile, Tile]],
        precision: Any,
        consume: Callable[[jax.Array, jax.Array, Any], Any],
        carry: Any,
    ) -> Any:
        """``carry = consume(tile, its product, carry)`` for each tile.

        The others are ``fetch_kept(slot, piece)``, ``fetch_moving(slot, tile, piece)`` and
        ``arrange(kept, moving)``, which gives the factors.
        """
        keeps = self.keeps

        def fetch(step: jax.Array, slot: jax.Array) -> None:
            tile, piece = div_rem(step, self.pieces) if self.pieces > 1 else (step, 0)
            fetch_moving(slot, tile, piece)
            if not keeps:
                fetch_kept(slot, piece)

        def fetch_all_kept() -> None:
            repeat(self.pieces, lambda piece: fetch_kept(piece, piece))

        filled = [self.moving] if keeps else [self.moving, self.kept]
        ring = Ring(tiles * self.pieces, fetch, filled, fetch_all_kept if keeps else None, late=self.is_dense)

        def add_tile(tile: jax.Array, carry: Any) -> Any:
            def add_piece(piece: Any, total: jax.Array | None) -> jax.Array:
                slot = ring.take(step := tile * self.pieces + piece)
                factors = arrange(self.kept[piece if keeps else slot], self.moving[slot])
                return product(*factors, total, precision=precision, meanwhile=ring.meanwhile(step))

            if self.pieces == 1:
                return consume(tile, add_piece(0, None), carry)
            return consume(tile, lax.fori_loop(0, self.pieces, add_piece, full(shape, 0, jnp.float32)), carry)

        return lax.fori_loop(0, tiles, add_tile, carry)

    def row_products(
        self,
        left: Side,
        right: Side,
        precision: Any,
        consume: Callable[[jax.Array, jax.Array, Any], Any],
        carry: Any = None,
    ) -> Any:
        """``consume(first column, scores, carry)`` along ``left @ right.T``.

        Scores past either count hold anything.
        """
        (source, start, count), columns = right, self.moving.rows
        return self.run(
            ceil_div(count, columns),
            (self.kept.rows, columns),
            lambda slot, piece: self.kept.fetch(slot, *left, piece),
            lambda slot, tile, piece: self.moving.fetch(
                slot, source, start + tile * columns, count - tile * columns, piece
            ),
            lambda kept, moving: (kept, moving.T),
            precision,
            lambda tile, scores, carry: consume(tile * columns, scores, carry),
            carry,
        )

    def pair_products(self, pair: Pair, left: Callable[[Pair], Side], y: Buffer, *rest: Any) -> tuple[Any, int]:
        """As `Chain.pair_products`."""
        return self.row_products(left(pair), (y, pair.y_start + pair.span_start, pair.span_length), *rest), 0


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
