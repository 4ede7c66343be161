"""The projection ``x @ w``, and the gradient of w. Writing the first, or reading its gradient, limits the speed.

Unlike a library product, these need no workspace, no pass to clear the spare rows of x, and none to pad an odd number.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from apitensor.pallas.arithmetic import ceil_div, div_rem, round_up
from apitensor.pallas.mosaic.launch import first_that_fits, launch, resident_blocks
from apitensor.pallas.mosaic.memory import Buffer
from apitensor.pallas.mosaic.outbox import Outbox
from apitensor.pallas.mosaic.product import product
from apitensor.pallas.mosaic.registers import FRAGMENT_ROWS, column_numbers, full, row_numbers
from apitensor.pallas.mosaic.tiles import DEPTH, STRIP_BYTES, Ring, Tiles
from apitensor.pallas.ragged.products import WIDEST_PIECE, piece_depth, piece_width
from apitensor.pallas.ragged.streams import Stream

# Tuned on an H100, on the benchmark's workloads.
_PROJECTING_SLOTS, _PROJECTING_ON_A_CORE = 2, 3
_SUMMING_SLOTS, _SUMMING_ON_A_CORE = (4, 3, 2), 1
_SUMMED_ROW_BYTES = 128


def project(x: jax.Array, w: jax.Array, *, precision: Any) -> jax.Array:
    """``x @ w`` for two matrices, in the dtype of x. A block keeps some columns of w, and tiles of x stream past."""
    result = jax.ShapeDtypeStruct((len(x), w.shape[1]), x.dtype)
    if not (x.size and w.size):
        return jnp.zeros_like(result)
    x, w = (array.astype(jnp.promote_types(x.dtype, w.dtype)) for array in (x, w))
    width, deepest = piece_width(w.shape[1], w.dtype), round_up(piece_depth(len(w), w.dtype), DEPTH)
    across, tiles = ceil_div(w.shape[1], width), ceil_div(len(x), FRAGMENT_ROWS)

    def scratch(depth: int, keeps: bool) -> tuple[Stream, Outbox]:
        pieces = ceil_div(len(w), depth)
        kept = Tiles.of(w, slots=pieces if keeps else _PROJECTING_SLOTS, rows=depth, width=width)
        moving = Tiles.of(x, slots=_PROJECTING_SLOTS, rows=FRAGMENT_ROWS, width=depth, may_overrun=True)
        return Stream(kept, moving, pieces, keeps), Outbox.of(result)

    memory = first_that_fits([scratch(deepest, True), scratch(STRIP_BYTES // w.dtype.itemsize, False)])
    depth = memory[0].kept.rows
    runs = max(1, min(tiles, resident_blocks(memory, _PROJECTING_ON_A_CORE) // across))

    def kernel(block: jax.Array, x: Buffer, w: Buffer, out: Buffer, stream: Stream, outbox: Outbox) -> None:
        run, part = div_rem(block, across)

        def rows(tile: jax.Array) -> tuple[jax.Array, jax.Array]:
            first = (tile * runs + run) * FRAGMENT_ROWS
            return first, len(x) - first

        stream.run(
            ceil_div(tiles - run, runs),
            (FRAGMENT_ROWS, width),
            lambda slot, piece: stream.kept.fetch(slot, w, piece * depth, len(w) - piece * depth, part),
            lambda slot, tile, piece: stream.moving.fetch(slot, x, *rows(tile), piece),
            lambda kept, moving: (moving, kept),
            precision,
            lambda tile, total, _: outbox.store_rows(out, *rows(tile), part, total),
            None,
        )

    return launch("match_projection", kernel, (x, w), result, blocks=runs * across, scratch=memory)


def w_gradient(x: jax.Array, gradient: jax.Array, count: jax.Array, *, precision: Any) -> jax.Array:
    """``x[:count].T @ gradient[:count]`` in float32.

    A block owns a tile of w and a run of rows, and writes a partial sum; XLA adds those up in a fixed order.
    """
    if not (x.size and gradient.size):
        return jnp.zeros((x.shape[1], gradient.shape[1]), jnp.float32)
    height, width = min(WIDEST_PIECE, round_up(x.shape[1], FRAGMENT_ROWS)), piece_width(gradient.shape[1], x.dtype)
    down, across, step = (
        ceil_div(x.shape[1], height),
        ceil_div(gradient.shape[1], width),
        _SUMMED_ROW_BYTES // x.dtype.itemsize,
    )
    options = ([Tiles.of(x, slots=n, rows=step, width=side) for side in (height, width)] for n in _SUMMING_SLOTS)
    scratch = first_that_fits(options, _SUMMING_ON_A_CORE)
    runs = max(1, min(resident_blocks(scratch, _SUMMING_ON_A_CORE) // (down * across), ceil_div(len(x), 4 * step)))

    def kernel(block: jax.Array, x: Buffer, gradient: Buffer, count: Buffer, sums: Buffer, *tiles: Tiles) -> None:
        run, tile = div_rem(block, down * across)
        pieces, real_rows = div_rem(tile, across), jnp.clip(count.load(0), 0, len(x))

        def fetch(index: jax.Array, slot: jax.Array) -> None:
            first = (index * runs + run) * step
            for side, source, piece in zip(tiles, (x, gradient), pieces, strict=True):
                side.fetch(slot, source, first, real_rows - first, piece)

        def add(index: jax.Array, total: jax.Array) -> jax.Array:
            slot = ring.take(index)
            return product(tiles[0][slot].T, tiles[1][slot], total, precision=precision)

        steps = ceil_div(jnp.maximum(ceil_div(real_rows, step) - run, 0), runs)
        ring = Ring(steps, fetch, tiles)
        total = lax.fori_loop(0, steps, add, full((height, width), 0, jnp.float32))
        at = pieces[0] * height + row_numbers(total.shape), pieces[1] * width + column_numbers(total.shape)
        sums.store(run, *at, value=total, length=2)

    sums = jax.ShapeDtypeStruct((runs, down * height, across * width), jnp.float32)
    operands = (x, gradient.astype(x.dtype), count[None])
    sums = launch("match_w_gradient", kernel, operands, sums, blocks=runs * down * across, scratch=scratch)
    return sums[:, : x.shape[1], : gradient.shape[1]].sum(0)
