"""A mainloop whose pipeline does not drain between a block's tiles: it fetches for the next tile as this one ends.

for each piece of the left side:                    # through the same stages as y
    left = its rows, or left + its rows @ weights   # stays in registers
for each tile of the pair's span of y:
    for each piece:
        acc += left[piece] @ tile[piece].T
    carry = consume(first column, acc, carry)
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from apitensor._arithmetic import Index, ceil_div, div_rem, round_up
from apitensor.pallas.gpu.mainloop import Consumer, Left, piece_depth
from apitensor.pallas.gpu.matmul import matmul
from apitensor.pallas.gpu.pipeline import FEWEST_STAGES_TO_OVERLAP, Pipeline
from apitensor.pallas.gpu.ptx.buffer import Buffer
from apitensor.pallas.gpu.ptx.registers import FRAGMENT_ROWS, column_iota, where
from apitensor.pallas.gpu.ptx.tiles import MMA_K, Tile, Tiles, static
from apitensor.pallas.gpu.tile_scheduler import PairTile


def chained_pipeline(
    pair: PairTile, steps_of: Callable[[PairTile], Any], fetch: Callable[..., None], buffers: Sequence[Any]
) -> Pipeline:
    """A pipeline of ``fetch(pair, step, stage)``. With enough stages, it goes on into the block's next tile.

    ``steps_of`` must give at least 1 for every tile.
    """
    steps, following = steps_of(pair), pair.following
    if following is None or buffers[0].stages < FEWEST_STAGES_TO_OVERLAP:
        return Pipeline(steps, functools.partial(fetch, pair), buffers, overlapped=True)

    def fetch_either(step: jax.Array, stage: jax.Array) -> None:
        own = jax.tree.map(
            functools.partial(where, step < steps), pair._replace(following=None, steps_before=None), following
        )
        fetch(own, step - where(step < steps, 0, steps), stage)

    further = where(following.span_length < 0, 0, steps_of(following))
    return Pipeline(steps, fetch_either, buffers, overlapped=True, chain=(pair.steps_before, further))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ChainedMainloop:
    """The loop's scratch memory. The left side must be narrow enough to stay in registers."""

    tiles: Tiles
    pieces: tuple[tuple[int, ...], tuple[int, ...]] = static()  # the width of each piece of the left side, and of y

    @classmethod
    def options(cls, left: Any, right: Any, *, stages: int) -> Iterator["ChainedMainloop"]:
        """The ways to lay out shared memory, from the most stages to the fewest."""
        depth = round_up(piece_depth(max(left.shape[1], right.shape[1]), left.dtype), MMA_K)
        pieces: Any = [tuple(min(depth, x.shape[1] - at) for at in range(0, x.shape[1], depth)) for x in (left, right)]
        for count in range(stages, 1, -1):
            tiles = Tiles.of(left, right, stages=count, rows=FRAGMENT_ROWS, width=depth, may_overrun=True)
            yield cls(tiles, tuple(pieces))

    def run_on_pair(
        self,
        pair: PairTile,
        left: Left,
        y: Buffer,
        precision: Any,
        consume: Consumer,
        carry: Any,
        weights: Callable[[int], Tile] | None = None,
    ) -> tuple[Any, Index]:
        """Run the loop on ``left(pair)``, which is first multiplied by ``weights(piece)`` if there are any.

        It returns the last carry, and the number of pipeline steps for `launch_persistent`.
        """
        tiles, (left_pieces, y_pieces) = self.tiles, self.pieces

        def steps_of(pair: PairTile) -> jax.Array:
            return len(left_pieces) + ceil_div(pair.span_length, tiles.rows) * len(y_pieces)

        def fetch(own: PairTile, step: jax.Array, stage: jax.Array) -> None:
            tile, piece = div_rem(step - len(left_pieces), len(y_pieces))
            first, count = own.y_start + own.span_start + tile * tiles.rows, own.span_length - tile * tiles.rows
            lax.cond(
                step >= len(left_pieces),
                lambda: tiles.fetch(stage, y, first, count, piece),
                lambda: tiles.fetch(stage, *left(own), step * (len(left_pieces) > 1)),
            )

        pipeline = chained_pipeline(pair, steps_of, fetch, [tiles])
        fragment: Any = None
        for piece, width in enumerate(left_pieces):
            rows, overlap = tiles[pipeline.wait(piece)].cut_to(width), pipeline.overlap(piece)
            if weights is not None:
                fragment = matmul(rows, weights(piece), fragment, precision=precision, overlap=overlap)
                continue
            fragment = rows.read()
            if overlap is not None:
                overlap()
        fragment = _rounded(fragment, sum(y_pieces), y.dtype)

        def add_tile(tile: jax.Array, carry: Any) -> Any:
            scores: Any = None
            for piece, width in enumerate(y_pieces):
                right = tiles[pipeline.wait(step := len(left_pieces) + tile * len(y_pieces) + piece)].cut_to(width)
                factors = fragment[:, piece * tiles.width : piece * tiles.width + right.width]
                scores = matmul(factors, right.T, scores, precision=precision, overlap=pipeline.overlap(step))
            return consume(tile * tiles.rows, scores, carry)

        return lax.fori_loop(0, ceil_div(pair.span_length, tiles.rows), add_tile, carry), steps_of(pair)


def _rounded(fragment: Any, width: int, dtype: jnp.dtype) -> jax.Array:
    """The left side in ``dtype``, with zeros past its ``width``."""
    fragment = fragment[:, : round_up(width, MMA_K)]
    if width % MMA_K:  # An infinite x would turn a projection's features past the last into NaN.
        fragment = where(column_iota(fragment.shape) < width, fragment, 0)
    return fragment.astype(dtype)
