"""The gradients of pooled matches and of MaxSim, from the positions of the winners alone.

    winners[k, r]: the row of y that was row r's k-th best match, or -1    weights[k, r]: that match's cotangent
    rows: [count, width]    y: [y_rows, width]

    `row_gradient` is a gather, which the caches limit. A block owns a few rows
        for each k: acc += weights[k, r] * y[winners[k, r]]

    `y_gradient` would be a scatter. Instead a tile is 64 rows of y
        for each k-tile of the rows that were matched with this y:    # cp.async, some stages ahead
            one_hot[j, r] = weights[k, r] where winners[k, r] == j, and 0 elsewhere
            acc += one_hot @ rows[k-tile]

Neither needs atomics, so every run gives the same bits.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from apitensor._arithmetic import Index, ceil_div, div_rem, power_of_two_from, round_up
from apitensor._descriptions.codes import WORD_BITS
from apitensor._descriptions.pairs import PairShape
from apitensor._descriptions.search import Mentions
from apitensor.pallas.gpu.epilogue import Epilogue
from apitensor.pallas.gpu.gathered_matmul import unpack_codes
from apitensor.pallas.gpu.mainloop import piece_width
from apitensor.pallas.gpu.matmul import matmul
from apitensor.pallas.gpu.persistent import Tiling, launch_persistent
from apitensor.pallas.gpu.pipeline import Pipeline
from apitensor.pallas.gpu.ptx.assembly import THREADS
from apitensor.pallas.gpu.ptx.buffer import Buffer, Shared
from apitensor.pallas.gpu.ptx.launch import launch
from apitensor.pallas.gpu.ptx.registers import (
    VECTOR_BYTES,
    broadcast,
    broadcast_row,
    column_iota,
    full,
    row_iota,
    strided_grid,
    strided_iota,
    where,
)
from apitensor.pallas.gpu.ptx.tiles import Tiles
from apitensor.pallas.gpu.tile_scheduler import Cut, PairTile, Schedule

# Tuned on an H100, on the benchmark's workloads.
_GATHERED_AT_ONCE = 4  # ranks, so that their loads overlap
_FEWEST_BLOCKS, _FEWEST_RANKS_PER_BLOCK = 4096, 32
_TO_Y = Tiling(64, 32, stages=3, blocks_per_sm=3)


def row_gradient(
    weights: jax.Array, y: jax.Array, winners: jax.Array, *, dtype: jnp.dtype, bits: int | None
) -> jax.Array:
    """``sum over k of weights[k, r] * y[winners[k, r]]``. With ``bits``, y holds words of packed codes."""
    (ranks, count), (capacity, width), codes_per_word = weights.shape, y.shape, WORD_BITS // bits if bits else 1
    if not (weights.size and y.size):
        return jnp.zeros((count, width * codes_per_word), dtype)
    length = 1 if bits else min(VECTOR_BYTES // y.dtype.itemsize, width & -width)
    across = min(power_of_two_from(width // length), THREADS)
    rows, pieces, at_once = THREADS // across, ceil_div(width, across * length), min(ranks, _GATHERED_AT_ONCE)
    tiles = ceil_div(count, rows) * pieces
    # Few rows with many winners each would leave the GPU idle, so the ranks are split, and XLA adds the splits up.
    ranks_per_split = round_up(max(_FEWEST_RANKS_PER_BLOCK, ceil_div(ranks, ceil_div(_FEWEST_BLOCKS, tiles))), at_once)
    splits = ceil_div(ranks, ranks_per_split)

    def decoded(values: jax.Array) -> jax.Array:
        return (unpack_codes(values, bits) if bits else values).astype(jnp.float32)

    def kernel(block: jax.Array, weights: Buffer, y: Buffer, winners: Buffer, sums: Buffer) -> None:
        split, tile = div_rem(block, tiles)
        (down, piece), (row, vector) = div_rem(tile, pieces), strided_grid(rows, across)
        row, column = down * rows + row, (piece * across + vector) * length
        real, first = (row < count) & (column < width), split * ranks_per_split

        def load_winners(turn: Index) -> list[tuple[jax.Array, jax.Array]]:
            asked = [(rank, real & (rank < ranks)) for rank in (first + turn * at_once + i for i in range(at_once))]
            return [(winners.load(rank, row, mask=on, fill=-1), weights.load(rank, row, mask=on)) for rank, on in asked]

        def add_ranks(turn: jax.Array, state: Any) -> Any:
            acc, terms = state[0], []
            for source, weight in state[1]:
                on = (source >= 0) & (source < capacity)
                terms.append((where(on, weight, 0), y.load(source, column, mask=on, length=length)))
            following = load_winners(turn + 1) if ranks > at_once else state[1]
            products = (broadcast(a.astype(jnp.float32), length * codes_per_word) * decoded(b) for a, b in terms)
            return sum(products, start=acc), following

        turns = ceil_div(jnp.minimum(ranks_per_split, ranks - first), at_once)
        acc = full((1, THREADS, length * codes_per_word), 0, jnp.float32)
        acc = lax.fori_loop(0, turns, add_ranks, (acc, load_winners(0)))[0]
        sums.store(split, row, column * codes_per_word, value=acc, mask=real, length=length * codes_per_word)

    sums = jax.ShapeDtypeStruct((splits, count, width * codes_per_word), dtype if splits == 1 else jnp.float32)
    sums = launch("winners_row_gradient", kernel, (weights, y, winners), sums, blocks=splits * tiles)
    return sums[0] if splits == 1 else sums.sum(0).astype(dtype)


class _Scratch(NamedTuple):
    lists: list[Any]  # the weights and the winners of each stage
    tiles: Tiles
    epilogue: Epilogue


def y_gradient(
    weights: jax.Array,
    rows: jax.Array,
    winners: jax.Array,
    x_offsets: jax.Array,
    y_offsets: jax.Array,
    mentions: Mentions | None,
    *,
    result: jax.ShapeDtypeStruct,
    shape: PairShape,
    precision: Any,
) -> jax.Array:
    """``weights[k, r] * rows[r]`` added to row ``winners[k, r]``, for all k and r.

    The winners of a pair's rows lie in its y. With ``mentions``, a query's ``winners[k]`` lie in its k-th candidate
    instead, and ``x_offsets`` is ``[0, ..., 0, the number of real rows]``.
    """
    tiling = _TO_Y
    width = piece_width(rows.shape[1], rows.dtype)
    ranks, depth = 1 if mentions else len(weights), tiling.columns
    list_length = round_up(ranks * depth, THREADS)  # of the winners, or the weights, in one stage

    def sum_over_rows(pair: PairTile, piece: jax.Array, inputs: Any, outs: list[Buffer], scratch: _Scratch) -> None:
        lists, rows, mentions = inputs

        def add_rows(start: Index, count: Index, first_rank: Index, acc: jax.Array) -> jax.Array:
            def fetch(step: jax.Array, stage: jax.Array) -> None:
                scratch.tiles.fetch(stage, rows, start + step * depth, count - step * depth, piece)
                rank, row = div_rem(strided_iota(list_length), depth)
                real = where((rank < ranks) & (step * depth + row < count), 1, 0)
                for to, source in zip(scratch.lists, lists, strict=True):
                    at = first_rank + rank, start + step * depth + row
                    to.copy(stage * list_length + strided_iota(list_length), source, *at, count=real, length=1)

            def add(step: jax.Array, acc: jax.Array) -> jax.Array:
                stage, targets = pipeline.wait(step), pair.y_start + pair.first + row_iota((tiling.rows, depth))

                def add_rank(rank: Any, one_hot: jax.Array) -> jax.Array:
                    at = stage * list_length + rank * depth + column_iota((depth,))
                    weight, winner = (broadcast_row(x.load(at, length=2), tiling.rows) for x in scratch.lists)
                    return where(winner == targets, weight, one_hot)

                one_hot = full(targets.shape, 0, jnp.float32)
                one_hot = lax.fori_loop(0, ranks, add_rank, one_hot) if ranks > 1 else add_rank(0, one_hot)
                return matmul(one_hot, scratch.tiles[stage], acc, precision=precision)

            steps = ceil_div(count, depth)
            pipeline = Pipeline(steps, fetch, [scratch.tiles])
            return lax.fori_loop(0, steps, add, acc)

        def add_query(mention: jax.Array, acc: jax.Array) -> jax.Array:
            query, rank = div_rem(mentions.places.load(mention), max(len(weights), 1))
            start, end = (jnp.clip(mentions.query_offsets.load(query + i), 0, len(rows)) for i in (0, 1))
            return add_rows(start, jnp.maximum(end - start, 0), rank, acc)

        acc = full((tiling.rows, width), 0, jnp.float32)
        if mentions is not None:
            first, end = (mentions.offsets.load(pair.number + i) for i in (0, 1))
            acc = lax.fori_loop(first, end, add_query, acc)
        else:
            acc = add_rows(pair.x_start * shape.channels, pair.x_length * shape.channels, 0, acc)
        scratch.epilogue.store_rows(outs[0], pair.y_start + pair.first, pair.y_length - pair.first, piece, acc)

    lists = weights.astype(jnp.float32), winners
    shared_lists = [Shared((tiling.stages * list_length,), x.dtype) for x in lists]
    tiles = Tiles.of(rows, stages=tiling.stages, rows=depth, width=width)
    return launch_persistent(
        "winners_y_gradient",
        sum_over_rows,
        (lists, rows, mentions),
        [result],
        (x_offsets, y_offsets),
        Schedule(shape, len(x_offsets) - 1, [Cut("y_rows", tiling.rows, depth, "y_rows")]),
        tiling,
        scratch=_Scratch(shared_lists, tiles, Epilogue.of(result)),
        pieces=ceil_div(rows.shape[1], width),
    )[0]
