"""The gradients of pooled matches, from the winners' positions alone.

``winners[k, r]`` is a row of y that row r was matched with, or -1, and ``weights[k, r]`` is that match's cotangent.

`row_gradient` gathers: a block owns some rows and adds up their winners, so the caches limit it. `y_gradient` would be
a scatter; a block instead owns some rows of y, builds the sparse matrix that leads to them, and multiplies.
That needs no atomics, so every run gives the same bits.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from apitensor.pallas.ragged.match_tiles import load_rows, pieces_of, product, store_rows, tile_width, zeros_for_product
from apitensor.pallas.ragged.pairs import PairShape
from apitensor.pallas.ragged.schedule import Pair, Tiling, launch_tiles
from apitensor.pallas.triton.launch import Buffer, block_position, ceil_div, div_rem, lanes, launch

# Tuned on an H100 and an H200, on the benchmark's workloads.
_GATHERED_ROWS = 8  # for one warp, which is a whole block: more would exchange the winners through shared memory
_FEWEST_BLOCKS, _FEWEST_RANKS_PER_BLOCK = 4096, 32
_WITHIN_PAIRS, _ALL_AGAINST_ALL = Tiling(32, 64, stages=3), Tiling(64, 64, stages=3)


def row_gradient(
    weights: jax.Array, y: jax.Array, winners: jax.Array, *, dtype: jnp.dtype, interpret: bool
) -> jax.Array:
    """``sum over k of weights[k, r] * y[winners[k, r]]``."""
    (ranks, count), (capacity, width) = weights.shape, y.shape
    if not (weights.size and y.size):
        return jnp.zeros((count, width), dtype)
    tiles = ceil_div(count, _GATHERED_ROWS) * pieces_of(width)
    # Few rows with many winners each would leave the GPU idle, so the winners are shared out and summed afterwards.
    run_length = max(_FEWEST_RANKS_PER_BLOCK, ceil_div(ranks, ceil_div(_FEWEST_BLOCKS, tiles)))
    runs = ceil_div(ranks, run_length)

    def kernel(weights: Buffer, y: Buffer, winners: Buffer, sums: Buffer) -> None:
        run, index = block_position(tiles)
        row_tile, piece = div_rem(index, pieces_of(width))
        rows = row_tile * _GATHERED_ROWS + lanes(_GATHERED_ROWS)
        real = rows < count

        def add_rank(rank: jax.Array, total: jax.Array) -> jax.Array:
            sources = winners.load(rank, rows, mask=real, other=-1)
            present = (sources >= 0) & (sources < capacity)
            weight = jnp.where(present, weights.load(rank, rows, mask=real).astype(jnp.float32), 0)
            return total + weight[:, None] * load_rows(y, sources, present, piece).astype(jnp.float32)

        total = jnp.zeros((_GATHERED_ROWS, tile_width(width)), jnp.float32)
        total = lax.fori_loop(run * run_length, jnp.minimum((run + 1) * run_length, ranks), add_rank, total)
        store_rows(sums, run * count + rows, real, piece, total)

    sums = jax.ShapeDtypeStruct((runs * count, width), dtype if runs == 1 else jnp.float32)
    options: dict[str, Any] = {"blocks": runs * tiles, "warps": 1, "stages": 3}
    sums = launch("winners_row_gradient", kernel, (weights, y, winners), sums, interpret=interpret, **options)
    return sums if runs == 1 else sums.reshape(runs, count, width).sum(0).astype(dtype)


def y_gradient(
    weights: jax.Array,
    rows: jax.Array,
    winners: jax.Array,
    x_offsets: jax.Array,
    y_offsets: jax.Array,
    *,
    result: jax.ShapeDtypeStruct,
    shape: PairShape,
    all_against_all: bool,
    precision: Any,
    interpret: bool,
) -> jax.Array:
    """``weights[k, r] * rows[r]`` added to row ``winners[k, r]``, for all k and r.

    Within pairs, the winners of a pair's rows lie in its y. All against all, ``winners[k]`` lie in sequence k of y,
    and ``x_offsets`` is ``[0, ..., 0, the number of real rows]``.
    """
    tiling, width = (_ALL_AGAINST_ALL if all_against_all else _WITHIN_PAIRS), rows.shape[1]

    def sum_over_rows(
        pair: Pair, piece: jax.Array, weights: Buffer, rows: Buffer, winners: Buffer, x_offsets: Buffer, out: Buffer
    ) -> None:
        columns = pair.tile * tiling.columns + lanes(tiling.columns)
        targets = pair.y_start + columns
        start, count, ranks = pair.x_start * shape.channels, pair.x_length * shape.channels, range(weights.shape[0])
        if all_against_all:
            start, count, ranks = 0, x_offsets.load(x_offsets.shape[0] - 1), [pair.number]  # type: ignore[assignment]

        nothing = zeros_for_product(tiling.columns, tiling.rows)

        def add_tile(step: jax.Array, total: jax.Array) -> jax.Array:
            within = step * tiling.rows + lanes(tiling.rows)
            sources, real = start + within, within < count
            # A mask that is the same for every array keeps these loads wide.
            inside = sources < weights.shape[1]
            spread = nothing
            for rank in ranks:
                leads_here = winners.load(rank, sources, mask=inside)[None, :] == targets[:, None]
                spread = jnp.where(leads_here, weights.load(rank, sources, mask=inside).astype(jnp.float32), spread)
            return total + product(spread.astype(rows.dtype), load_rows(rows, sources, real, piece), (1, 0), precision)

        total = jnp.zeros((tiling.columns, tile_width(width)), jnp.float32)
        total = lax.fori_loop(0, ceil_div(count, tiling.rows), add_tile, total)
        store_rows(out, targets, columns < pair.y_length, piece, total)

    return launch_tiles(
        "winners_y_gradient",
        sum_over_rows,
        (weights, rows, winners, x_offsets),
        result,
        (x_offsets, y_offsets),
        shape=shape,
        tiling=tiling,
        over="y_rows",
        parts=pieces_of(width),
        fills="y_rows",
        interpret=interpret,
    )
