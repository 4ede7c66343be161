"""What the kernels share: one operand that a block keeps, multiplied by tiles of another that stream past."""

import dataclasses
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
from apitensor.pallas.mosaic.registers import full
from apitensor.pallas.mosaic.tiles import STRIP_BYTES, Ring, Rows, Tiles, repeat, static
from apitensor.pallas.ragged.pairs import PairShape
from apitensor.pallas.ragged.schedule import Pair

WIDEST_PIECE = 128  # of a result, whose sums fill a thread's registers
_DEEPEST_PIECE_BYTES = 256  # of the summed axis, for one step


def has_long_x(shape: PairShape, pairs: int) -> bool:
    """Whether a typical x fills half a tile, as far as the capacity tells."""
    return shape.x_capacity >= 32 * pairs


def piece_width(width: int, dtype: jnp.dtype) -> int:
    """How many of a result's features one block sums."""
    return min(WIDEST_PIECE, round_up(max(width, 1), STRIP_BYTES // dtype.itemsize))


def piece_depth(depth: int, dtype: jnp.dtype) -> int:
    return max(1, min(depth, _DEEPEST_PIECE_BYTES // dtype.itemsize))


def projection_rows(pair: Pair, first: Index, channels: int) -> Rows:
    """Where rows of a pair's matrix, which go channel by channel, lie in the projection, which goes token by token."""
    if channels == 1:
        return pair.x_start + first

    def locate(row: jax.Array) -> jax.Array:
        channel, token = div_rem(first + row, pair.x_length)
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


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stream:
    """Scratch memory for products whose summed axis comes in ``pieces``."""

    kept: Tiles
    moving: Tiles
    pieces: int = static()

    @classmethod
    def options(cls, left: Any, right: Any, *, rows: int, columns: int, slots: int) -> Iterator["Stream"]:
        """For `row_products`, the best first. If the left side is too wide to keep, it streams past with the right."""
        width = piece_depth(right.shape[1], right.dtype)
        pieces = max(1, ceil_div(right.shape[1], width))
        for keeps, count in itertools.product((True, False), range(slots, 1, -1)):
            kept = Tiles.of(left, slots=pieces if keeps else count, rows=rows, width=width)
            yield cls(kept, Tiles.of(right, slots=count, rows=columns, width=width, may_overrun=True), pieces)

    def run(
        self,
        tiles: Index,
        shape: tuple[int, int],
        fetch_kept: Callable[[Any, Any], None],
        fetch_moving: Callable[[Any, Any, Any], None],
        multiply: Callable[..., jax.Array],
        consume: Callable[[jax.Array, jax.Array, Any], Any],
        carry: Any,
    ) -> Any:
        """``carry = consume(tile, its product, carry)`` for each tile.

        The others are ``fetch_kept(slot, piece)``, ``fetch_moving(slot, tile, piece)`` and
        ``multiply(kept, moving, total)``.
        """
        keeps = self.kept.slots == self.pieces

        def fetch(step: jax.Array, slot: jax.Array) -> None:
            tile, piece = div_rem(step, self.pieces) if self.pieces > 1 else (step, 0)
            fetch_moving(slot, tile, piece)
            if not keeps:
                fetch_kept(slot, piece)

        def fetch_all_kept() -> None:
            repeat(self.pieces, lambda piece: fetch_kept(piece, piece))

        filled = [self.moving] if keeps else [self.moving, self.kept]
        ring = Ring(tiles * self.pieces, fetch, filled, fetch_all_kept if keeps else None)

        def add_tile(tile: jax.Array, carry: Any) -> Any:
            def add_piece(piece: Any, total: jax.Array | None) -> jax.Array:
                slot = ring.take(tile * self.pieces + piece)
                return multiply(self.kept[piece if keeps else slot], self.moving[slot], total)

            if self.pieces == 1:
                return consume(tile, add_piece(0, None), carry)
            return consume(tile, lax.fori_loop(0, self.pieces, add_piece, full(shape, 0, jnp.float32)), carry)

        return lax.fori_loop(0, tiles, add_tile, carry)

    def row_products(
        self,
        left: tuple[Buffer, Rows, Index],
        right: tuple[Buffer, jax.Array, jax.Array],
        precision: Any,
        consume: Callable[[jax.Array, jax.Array, Any], Any],
        carry: Any = None,
    ) -> Any:
        """``consume(first column, scores, carry)`` along ``left @ right.T``. Each side is an array, rows and a count.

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
            lambda kept, moving, total: product(kept, moving.T, total, precision=precision),
            lambda tile, scores, carry: consume(tile * columns, scores, carry),
            carry,
        )
