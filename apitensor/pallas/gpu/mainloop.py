"""The mainloop of a matmul in which one operand stays in shared memory while tiles of the other stream past.

copy every piece of the stationary operand          # or, if it is too wide, with each step
for each tile of the streamed operand:
    for each piece of the summed axis:              # one step of the pipeline
        acc += stationary[piece] @ tile[piece]
    carry = consume(tile, acc, carry)
"""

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

WIDEST_PIECE = 128  # columns of an accumulator; more would not fit into a thread's registers
DEEPEST_PIECE_BYTES = 256  # of the summed axis in one step of a pipeline

# Consecutive rows of an array: the array, the first row and the number of rows.
Operand = tuple[Buffer, Index, Index]
Left = Callable[[PairTile], Operand]  # the left side of each tile's matmul
Consumer = Callable[[jax.Array, jax.Array, Any], Any]  # (where the tile is, its accumulator, carry) -> carry


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mainloop:
    """The loop's scratch memory. The summed axis is cut into ``pieces``."""

    stationary: Tiles
    streamed: Tiles
    pieces: int = static()
    is_resident: bool = static()  # All pieces of the stationary operand fit into shared memory.
    is_overlapped: bool = static()  # Copies start during the matmuls, and not before them.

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
        is_compute_bound: bool = False,
    ) -> Iterator["Mainloop"]:
        """The ways to lay out shared memory for `run_on_rows`, from the fastest to the smallest."""
        width = piece_depth(right.shape[1], right.dtype, deepest)
        pieces = max(1, ceil_div(right.shape[1], width))
        for is_resident, count in itertools.product((True, False), range(stages, 1, -1)):
            by_tma = is_compute_bound and not is_resident
            own_stages = pieces if is_resident else count
            stationary = Tiles.of(left, stages=own_stages, rows=rows, width=width, may_overrun=by_tma)
            streamed = Tiles.of(right, stages=count, rows=columns, width=width, may_overrun=True)
            yield cls(stationary, streamed, pieces, is_resident, is_compute_bound)

    def run(
        self,
        tiles: Index,
        shape: tuple[int, int],
        fetch_stationary: Callable[[Any, Any], None],
        fetch_streamed: Callable[[Any, Any, Any], None],
        arrange: Callable[[Tile, Tile], tuple[Tile, Tile]],
        precision: Any,
        consume: Consumer,
        carry: Any,
    ) -> Any:
        """Run the loop over ``tiles`` tiles, with accumulators of ``shape``, and return the last carry.

        The copies are started by ``fetch_stationary(stage, piece)`` and ``fetch_streamed(stage, tile, piece)``.
        ``arrange(stationary, streamed)`` returns the left and the right side of the matmul.
        """
        is_resident = self.is_resident

        def fetch(step: jax.Array, stage: jax.Array) -> None:
            tile, piece = div_rem(step, self.pieces) if self.pieces > 1 else (step, 0)
            fetch_streamed(stage, tile, piece)
            if not is_resident:
                fetch_stationary(stage, piece)

        def fetch_all_stationary() -> None:
            repeat(self.pieces, lambda piece: fetch_stationary(piece, piece))

        buffers = [self.streamed] if is_resident else [self.streamed, self.stationary]
        prologue = fetch_all_stationary if is_resident else None
        pipeline = Pipeline(tiles * self.pieces, fetch, buffers, prologue, overlapped=self.is_overlapped)

        def add_tile(tile: jax.Array, carry: Any) -> Any:
            def add_piece(piece: Any, acc: jax.Array | None) -> jax.Array:
                stage = pipeline.wait(step := tile * self.pieces + piece)
                factors = arrange(self.stationary[piece if is_resident else stage], self.streamed[stage])
                return matmul(*factors, acc, precision=precision, overlap=pipeline.overlap(step))

            if self.pieces == 1:
                return consume(tile, add_piece(0, None), carry)
            return consume(tile, lax.fori_loop(0, self.pieces, add_piece, full(shape, 0, jnp.float32)), carry)

        return lax.fori_loop(0, tiles, add_tile, carry)

    def run_on_rows(self, left: Operand, right: Operand, precision: Any, consume: Consumer, carry: Any) -> Any:
        """``carry = consume(first column, scores, carry)`` for each tile of ``left @ right.T``, from left to right.

        Scores past the last row of either operand hold anything.
        """
        (source, start, count), columns = right, self.streamed.rows
        return self.run(
            ceil_div(count, columns),
            (self.stationary.rows, columns),
            lambda stage, piece: self.stationary.fetch(stage, *left, piece),
            lambda stage, i, piece: self.streamed.fetch(stage, source, start + i * columns, count - i * columns, piece),
            lambda stationary, streamed: (stationary, streamed.T),
            precision,
            lambda tile, scores, carry: consume(tile * columns, scores, carry),
            carry,
        )

    def run_on_pair(self, pair: PairTile, left: Left, y: Buffer, precision: Any, consume: Consumer, carry: Any) -> Any:
        """Like `ChainedMainloop.run_on_pair`, but the pipeline drains after each tile."""
        sides = left(pair), (y, pair.y_start + pair.span_start, pair.span_length)
        return self.run_on_rows(*sides, precision, consume, carry), 0


def piece_width(width: int, dtype: jnp.dtype) -> int:
    """How many of a result's columns one block accumulates."""
    return min(WIDEST_PIECE, round_up(max(width, 1), SWIZZLE_BYTES // dtype.itemsize))


def piece_depth(depth: int, dtype: jnp.dtype, deepest: int = DEEPEST_PIECE_BYTES) -> int:
    """How much of the summed axis one step of a pipeline takes."""
    return max(1, min(depth, deepest // dtype.itemsize))
