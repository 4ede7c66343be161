"""One operand that a block keeps in shared memory, multiplied by tiles of another that stream past."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from apitensor._arithmetic import Index, ceil_div, div_rem, round_up
from apitensor.pallas.gpu.matmul import matmul
from apitensor.pallas.gpu.pipeline import Pipeline
from apitensor.pallas.gpu.ptx.buffer import Buffer
from apitensor.pallas.gpu.ptx.registers import full
from apitensor.pallas.gpu.ptx.tiles import SWIZZLE_BYTES, Tile, Tiles, repeat, static
from apitensor.pallas.gpu.tile_scheduler import PairTile

WIDEST_PIECE = 128  # of a result, whose sums fill a thread's registers
DEEPEST_PIECE_BYTES = 256  # of the summed axis, for one step

# An array, its first row and their number.
Operand = tuple[Buffer, Index, Index]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mainloop:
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
        stages: int,
        deepest: int = DEEPEST_PIECE_BYTES,
        is_dense: bool = False,
    ) -> Iterator["Mainloop"]:
        """For `row_products`, the best first. If the left side is too wide to keep, it streams past with the right."""
        width = piece_depth(right.shape[1], right.dtype, deepest)
        pieces = max(1, ceil_div(right.shape[1], width))
        for keeps, count in itertools.product((True, False), range(stages, 1, -1)):
            by_tma = is_dense and not keeps
            kept = Tiles.of(left, stages=pieces if keeps else count, rows=rows, width=width, may_overrun=by_tma)
            moving = Tiles.of(right, stages=count, rows=columns, width=width, may_overrun=True)
            yield cls(kept, moving, pieces, keeps, is_dense)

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

        def fetch(step: jax.Array, stage: jax.Array) -> None:
            tile, piece = div_rem(step, self.pieces) if self.pieces > 1 else (step, 0)
            fetch_moving(stage, tile, piece)
            if not keeps:
                fetch_kept(stage, piece)

        def fetch_all_kept() -> None:
            repeat(self.pieces, lambda piece: fetch_kept(piece, piece))

        filled = [self.moving] if keeps else [self.moving, self.kept]
        pipeline = Pipeline(tiles * self.pieces, fetch, filled, fetch_all_kept if keeps else None, late=self.is_dense)

        def add_tile(tile: jax.Array, carry: Any) -> Any:
            def add_piece(piece: Any, acc: jax.Array | None) -> jax.Array:
                stage = pipeline.wait(step := tile * self.pieces + piece)
                factors = arrange(self.kept[piece if keeps else stage], self.moving[stage])
                return matmul(*factors, acc, precision=precision, overlap=pipeline.overlap(step))

            if self.pieces == 1:
                return consume(tile, add_piece(0, None), carry)
            return consume(tile, lax.fori_loop(0, self.pieces, add_piece, full(shape, 0, jnp.float32)), carry)

        return lax.fori_loop(0, tiles, add_tile, carry)

    def row_products(
        self,
        left: Operand,
        right: Operand,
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
            lambda stage, piece: self.kept.fetch(stage, *left, piece),
            lambda stage, tile, piece: self.moving.fetch(
                stage, source, start + tile * columns, count - tile * columns, piece
            ),
            lambda kept, moving: (kept, moving.T),
            precision,
            lambda tile, scores, carry: consume(tile * columns, scores, carry),
            carry,
        )

    def pair_products(
        self, pair: PairTile, left: Callable[[PairTile], Operand], y: Buffer, *rest: Any
    ) -> tuple[Any, int]:
        """As `Chain.pair_products`."""
        return self.row_products(left(pair), (y, pair.y_start + pair.span_start, pair.span_length), *rest), 0


def piece_width(width: int, dtype: jnp.dtype) -> int:
    """How many of a result's features one block sums."""
    return min(WIDEST_PIECE, round_up(max(width, 1), SWIZZLE_BYTES // dtype.itemsize))


def piece_depth(depth: int, dtype: jnp.dtype, deepest: int = DEEPEST_PIECE_BYTES) -> int:
    return max(1, min(depth, deepest // dtype.itemsize))
