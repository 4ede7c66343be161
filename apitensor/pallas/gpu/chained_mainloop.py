"""Work on tiles of pairs whose copies go on from one tile into the next, so that no tile starts by waiting."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from apitensor._arithmetic import Index, ceil_div, div_rem, round_up
from apitensor.pallas.gpu.mainloop import Operand, piece_depth
from apitensor.pallas.gpu.matmul import matmul
from apitensor.pallas.gpu.pipeline import FEWEST_STAGES_TO_OVERLAP, Pipeline
from apitensor.pallas.gpu.ptx.buffer import Buffer
from apitensor.pallas.gpu.ptx.registers import FRAGMENT_ROWS, column_iota, where
from apitensor.pallas.gpu.ptx.tiles import MMA_K, Tile, Tiles, static
from apitensor.pallas.gpu.tile_scheduler import PairTile


def chained_pipeline(
    pair: PairTile, steps_of: Callable[[PairTile], Any], fetch: Callable[..., None], filled: Sequence[Any]
) -> Pipeline:
    """Runs ``fetch(pair, step, slot)``, and with enough slots goes on into the next tile. Each must have a step."""
    steps, following = steps_of(pair), pair.following
    if following is None or filled[0].stages < FEWEST_STAGES_TO_OVERLAP:
        return Pipeline(steps, functools.partial(fetch, pair), filled)

    def fetch_either(step: jax.Array, stage: jax.Array) -> None:
        own = jax.tree.map(functools.partial(where, step < steps), pair._replace(following=None), following)
        fetch(own, step - where(step < steps, 0, steps), stage)

    further = where(following.span_length < 0, 0, steps_of(following))
    return Pipeline(steps, fetch_either, filled, late=True, link=(pair.steps_before, further))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ChainedMainloop:
    """Scratch memory for products whose left side is narrow enough to stay in registers.

    It comes through the same slots as the right side, so a tile's first copies can start during the tile before.
    """

    tiles: Tiles
    pieces: tuple[tuple[int, ...], tuple[int, ...]] = static()  # the widths of each side's

    @classmethod
    def options(cls, left: Any, right: Any, *, stages: int) -> Iterator["ChainedMainloop"]:
        depth = round_up(piece_depth(max(left.shape[1], right.shape[1]), left.dtype), MMA_K)
        pieces: Any = [tuple(min(depth, x.shape[1] - at) for at in range(0, x.shape[1], depth)) for x in (left, right)]
        for count in range(stages, 1, -1):
            tiles = Tiles.of(left, right, stages=count, rows=FRAGMENT_ROWS, width=depth, may_overrun=True)
            yield cls(tiles, tuple(pieces))

    def pair_products(
        self,
        pair: PairTile,
        left: Callable[[PairTile], Operand],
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
    fragment = fragment[:, : round_up(width, MMA_K)]
    if width % MMA_K:  # An infinite x would turn a projection's features past the last into NaN.
        fragment = where(column_iota(fragment.shape) < width, fragment, 0)
    return fragment.astype(dtype)
