"""The match matrices, backward: each pair's matrix of cotangents times its y, or transposed times its projection.

A tile is some rows of the result and up to 128 of their features, and its block sums over the other side of the pair in
float32. Nothing is shared between blocks, so there are no atomics and every run gives the same bits. Memory traffic
limits the speed.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from apitensor.pallas.arithmetic import ceil_div
from apitensor.pallas.mosaic.launch import first_that_fits
from apitensor.pallas.mosaic.memory import Buffer
from apitensor.pallas.mosaic.outbox import Outbox
from apitensor.pallas.mosaic.patches import Patches, Window
from apitensor.pallas.mosaic.product import product
from apitensor.pallas.mosaic.registers import full
from apitensor.pallas.mosaic.tiles import Tiles
from apitensor.pallas.ragged.chains import linked_ring
from apitensor.pallas.ragged.pairs import PairShape
from apitensor.pallas.ragged.products import has_long_x, piece_width, projection_rows
from apitensor.pallas.ragged.schedule import Extent, Pair, Plan, Tiling, launch_tiles

# Tuned on an H200, on the benchmark's workloads. Short sums, and float32, take half as many terms in a step.
_DEEP = Tiling(64, 64, slots=4, on_a_core=2)
_SHALLOW = {"rows": Tiling(64, 32, slots=4, on_a_core=3), "y_rows": Tiling(32, 64, slots=4, on_a_core=3)}


def projection_gradient(matrices: jax.Array, y: jax.Array, *offsets: jax.Array, **params: Any) -> jax.Array:
    return _gradient("match_projection_gradient", matrices, y, offsets, "rows", **params)


def y_gradient(matrices: jax.Array, projection: jax.Array, *offsets: jax.Array, **params: Any) -> jax.Array:
    return _gradient("match_y_gradient", matrices, projection, offsets, "y_rows", **params)


def _gradient(
    name: str,
    matrices: jax.Array,
    other: jax.Array,
    offsets: tuple[jax.Array, ...],
    over: Extent,
    *,
    result: jax.ShapeDtypeStruct,
    shape: PairShape,
    precision: Any,
) -> jax.Array:
    tiling = _DEEP if has_long_x(shape, len(offsets[0]) - 1) and other.dtype.itemsize == 2 else _SHALLOW[over]
    width, to_y = piece_width(other.shape[1], other.dtype), over == "y_rows"

    def turned(along_rows: Any, along_columns: Any) -> tuple[Any, Any]:
        """The result's side first and the summed one second, or back again."""
        return (along_columns, along_rows) if to_y else (along_rows, along_columns)

    height, depth = turned(tiling.rows, tiling.columns)

    def lengths(pair: Pair) -> tuple[Any, Any]:
        """Of the result's side and of the summed one."""
        return turned(pair.x_length * shape.channels, pair.y_length)

    def rows_of(pair: Pair) -> tuple[Any, Any]:
        return turned(lambda first: projection_rows(pair, first, shape.channels), lambda first: pair.y_start + first)

    def window(pair: Pair) -> Window:
        (row, column), (rows, columns) = turned(pair.first, 0), turned(*lengths(pair))
        return Window(pair.entry_start + row * pair.y_length + column, pair.y_length, rows - row, columns - column)

    def steps_of(pair: Pair) -> jax.Array:
        return jnp.maximum(ceil_div(lengths(pair)[1], depth), 1)

    def sum_tile(pair: Pair, piece: jax.Array, matrices: Buffer, other: Buffer, out: Buffer, *scratch: Any) -> Any:
        patches, tiles, outbox = scratch

        def fetch(own: Pair, step: jax.Array, slot: jax.Array) -> None:
            patches.fetch(slot, matrices, window(own), *turned(0, step * depth))
            tiles.fetch(slot, other, rows_of(own)[1](step * depth), lengths(own)[1] - step * depth, piece)

        def add(step: jax.Array, total: jax.Array) -> jax.Array:
            slot = ring.take(step)
            weights = patches.read(slot, matrices, window(pair), transposed=to_y)
            return product(weights, tiles[slot], total, precision=precision, meanwhile=ring.meanwhile(step))

        ring = linked_ring(pair, steps_of, fetch, [patches, tiles])
        total = lax.fori_loop(0, steps_of(pair), add, full((height, width), 0, jnp.float32))
        outbox.store_rows(out, rows_of(pair)[0](pair.first), lengths(pair)[0] - pair.first, piece, total)
        return steps_of(pair)

    scratch = first_that_fits(
        (
            Patches.of(matrices, slots=slots, rows=tiling.rows, columns=tiling.columns),
            Tiles.of(other, slots=slots, rows=depth, width=width),
            Outbox.of(result),
        )
        for slots in range(tiling.slots, 1, -1)
    )
    plan, parts = Plan(shape, len(offsets[0]) - 1, tiling, over), ceil_div(other.shape[1], width)
    return launch_tiles(
        name, sum_tile, (matrices, other), result, offsets, plan, scratch=scratch, fills=over, parts=parts
    )
