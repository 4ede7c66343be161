"""The match matrices, backward: both gradients in one launch. A tile is some rows and up to 128 columns of either.

    matrices: [size], the cotangent g of each pair's matrix, [channels * len(x), len(y)]
    y: [y_rows, hy]    projection: [x_rows * channels, hy]

    for each of the block's tiles:
        for each k-tile along the other side of the pair:    # cp.async, some stages ahead
            acc += g[tile, k] @ y[k]                         # for the projection's gradient
            acc += g[k, tile].T @ projection[k]              # for y's
        out[tile] = acc

The traffic between the L2 cache and the SMs limits the speed. Nothing is shared between blocks, so there are no atomics
and every run gives the same bits.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from apitensor._arithmetic import Index, ceil_div
from apitensor._descriptions.pairs import PairShape
from apitensor.pallas.gpu.chained_mainloop import chained_pipeline
from apitensor.pallas.gpu.epilogue import Epilogue
from apitensor.pallas.gpu.mainloop import piece_width
from apitensor.pallas.gpu.matmul import matmul
from apitensor.pallas.gpu.persistent import Tiling, launch_persistent
from apitensor.pallas.gpu.ptx.buffer import Buffer
from apitensor.pallas.gpu.ptx.launch import first_that_fits
from apitensor.pallas.gpu.ptx.registers import full
from apitensor.pallas.gpu.ptx.tiles import Tiles
from apitensor.pallas.gpu.tile_scheduler import Cut, Extent, PairTile, Schedule
from apitensor.pallas.gpu.unaligned_tiles import Submatrix, UnalignedTiles
from apitensor.pallas.ragged.matching import projection_rows

# Tuned on an H200, on the benchmark's workloads. For long sequences, tall tiles read y and the projection fewer times,
# and every tile has a block of its own. The keys are the bytes of an element.
_LONG = {size: Tiling(128, 128 // size, stages=3, blocks_per_sm=2, waves=None) for size in (2, 4)}
_SHORT = Tiling(64, 32, stages=4, blocks_per_sm=3, waves=4)


class _Side(NamedTuple):
    """One of the two gradients. Its methods give a pair: for its own rows, and for the axis that it sums over."""

    over: Extent
    channels: int

    @property
    def is_y(self) -> bool:
        return self.over == "y_rows"

    def oriented(self, along_rows: Any, along_columns: Any) -> tuple[Any, Any]:
        """Turn (along g's rows, along its columns) into such a pair, or back."""
        return (along_columns, along_rows) if self.is_y else (along_rows, along_columns)

    def lengths(self, pair: PairTile) -> tuple[Any, Any]:
        return self.oriented(pair.x_length * self.channels, pair.y_length)

    def rows_from(self, pair: PairTile) -> tuple[Any, Any]:
        return self.oriented(lambda i: projection_rows(pair, i, self.channels), lambda i: pair.y_start + i)

    def submatrix(self, pair: PairTile) -> Submatrix:
        (row, column), (rows, columns) = self.oriented(pair.first, 0), self.oriented(*self.lengths(pair))
        return Submatrix(pair.entry_start + row * pair.y_length + column, pair.y_length, rows - row, columns - column)


class _Scratch(NamedTuple):
    cotangents: Any  # the memory of `UnalignedTiles` in either orientation
    tiles: Tiles  # of y, or of the projection
    epilogue: Epilogue


def gradients(
    matrices: jax.Array,
    projection: jax.Array | None,
    y: jax.Array | None,
    *offsets: jax.Array,
    shape: PairShape,
    precision: Any,
) -> list[jax.Array]:
    """The projection's gradient if y is given, and y's if the projection is."""
    if (
        projection is not None and y is not None and not (projection.size and y.size)
    ):  # No launch takes an empty result.
        return [
            gradients(matrices, *x, *offsets, shape=shape, precision=precision)[0]
            for x in [(None, y), (projection, None)]
        ]
    wanted: dict[Extent, Any] = {"rows": y, "y_rows": projection}
    sides = [_Side(over, shape.channels) for over, other in wanted.items() if other is not None]
    others, pairs = [wanted[side.over] for side in sides], len(offsets[0]) - 1
    hy, dtype = others[0].shape[1], others[0].dtype
    tiling = _LONG[dtype.itemsize] if shape.has_long_x(pairs) else _SHORT
    height, depth, width = tiling.rows, tiling.columns, piece_width(hy, dtype)
    schedule = Schedule(shape, pairs, [Cut(side.over, height, depth, side.over) for side in sides])
    results = [
        jax.ShapeDtypeStruct((schedule.extent(x.over, shape.x_capacity, shape.y_capacity), hy), dtype) for x in sides
    ]

    def sum_tile(pair: PairTile, piece: Index, inputs: Any, outs: list[Buffer], scratch: _Scratch) -> jax.Array:
        (matrices, others), tiles = inputs, scratch.tiles

        def on_its_side(own: PairTile, function: Callable[..., Any]) -> Any:
            branches = [lambda i=i: function(sides[i], others[i], outs[i]) for i in range(len(sides))]
            return branches[0]() if len(sides) == 1 else lax.cond(own.cut == 0, *branches)

        def cotangents(side: _Side) -> UnalignedTiles:
            return UnalignedTiles(scratch.cotangents, tiles.stages, *side.oriented(height, depth))

        def steps_of(own: PairTile) -> jax.Array:
            return on_its_side(own, lambda side, *_: jnp.maximum(ceil_div(side.lengths(own)[1], depth), 1))

        def fetch(own: PairTile, step: jax.Array, stage: jax.Array) -> None:
            def fetch_side(side: _Side, other: Buffer, _: Buffer) -> None:
                k = step * depth
                cotangents(side).fetch(stage, matrices, side.submatrix(own), *side.oriented(0, k))
                tiles.fetch(stage, other, side.rows_from(own)[1](k), side.lengths(own)[1] - k, piece)

            on_its_side(own, fetch_side)

        def sum_side(side: _Side, _: Buffer, out: Buffer) -> None:
            def add(step: jax.Array, acc: jax.Array) -> jax.Array:
                stage = pipeline.wait(step)
                weights = cotangents(side).read(stage, matrices, side.submatrix(pair), transposed=side.is_y)
                return matmul(weights, tiles[stage], acc, precision=precision, overlap=pipeline.overlap(step))

            acc = lax.fori_loop(0, steps_of(pair), add, full((height, width), 0, jnp.float32))
            rows, count = side.rows_from(pair)[0](pair.first), side.lengths(pair)[0] - pair.first
            scratch.epilogue.store_rows(out, rows, count, piece, acc)

        pipeline = chained_pipeline(pair, steps_of, fetch, [tiles])
        on_its_side(pair, sum_side)
        return steps_of(pair)

    scratch = first_that_fits(
        _Scratch(
            UnalignedTiles.of(matrices, stages=stages, rows=height, columns=depth).memory,
            Tiles.of(others[0], stages=stages, rows=depth, width=width),
            Epilogue.of(results[0]),
        )
        for stages in range(tiling.stages, 1, -1)
    )
    arrays, pieces = ((matrices, others), results, offsets), ceil_div(hy, width)
    return launch_persistent("match_gradients", sum_tile, *arrays, schedule, tiling, scratch=scratch, pieces=pieces)
