"""The gradients of pooled matches, from the winners' positions alone.

``winners[k, r]`` is a row of y that row r was matched with, or -1, and ``weights[k, r]`` is that match's cotangent.

`row_gradient` gathers: a block owns some rows and adds up their winners, so the caches limit it. `y_gradient` would be
a scatter; a tile is instead some rows of y, and its block builds the sparse matrix that leads to them, and multiplies.
That needs no atomics, so every run gives the same bits.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from apitensor.pallas.arithmetic import Index, ceil_div, div_rem, power_of_two_from, round_up
from apitensor.pallas.codes import WORD_BITS, code_at
from apitensor.pallas.mosaic.assembly import THREADS
from apitensor.pallas.mosaic.launch import launch
from apitensor.pallas.mosaic.memory import Buffer, Shared
from apitensor.pallas.mosaic.outbox import Outbox
from apitensor.pallas.mosaic.product import product
from apitensor.pallas.mosaic.registers import (
    VECTOR_BYTES,
    column_numbers,
    full,
    in_every_row,
    lanes,
    lanes_over,
    places_in_vectors,
    repeated,
    row_numbers,
    where,
)
from apitensor.pallas.mosaic.tiles import Ring, Tiles
from apitensor.pallas.ragged.pairs import PairShape
from apitensor.pallas.ragged.products import piece_width
from apitensor.pallas.ragged.schedule import Pair, Plan, Tiling, launch_tiles

# Tuned on an H100, on the benchmark's workloads.
_GATHERED_AT_ONCE = 4  # ranks, so that their loads overlap
_FEWEST_BLOCKS, _FEWEST_RANKS_PER_BLOCK = 4096, 32
_TO_Y = Tiling(32, 64, slots=3, on_a_core=3)


def row_gradient(
    weights: jax.Array, y: jax.Array, winners: jax.Array, *, dtype: jnp.dtype, bits: int | None
) -> jax.Array:
    """``sum over k of weights[k, r] * y[winners[k, r]]``. With ``bits``, of the codes that y's words hold."""
    (ranks, count), (capacity, width), each = weights.shape, y.shape, WORD_BITS // bits if bits else 1
    if not (weights.size and y.size):
        return jnp.zeros((count, width * each), dtype)
    length = 1 if bits else min(VECTOR_BYTES // y.dtype.itemsize, width & -width)
    across = min(power_of_two_from(width // length), THREADS)
    rows, pieces, together = THREADS // across, ceil_div(width, across * length), min(ranks, _GATHERED_AT_ONCE)
    tiles = ceil_div(count, rows) * pieces
    # Few rows with many winners each would leave the GPU idle, so the winners are shared out and summed afterwards.
    run_length = round_up(max(_FEWEST_RANKS_PER_BLOCK, ceil_div(ranks, ceil_div(_FEWEST_BLOCKS, tiles))), together)
    runs = ceil_div(ranks, run_length)

    def widened(values: jax.Array) -> jax.Array:
        if bits:
            values = code_at(repeated(values, each), places_in_vectors((1, THREADS, each)), bits)
        return values.astype(jnp.float32)

    def kernel(block: jax.Array, weights: Buffer, y: Buffer, winners: Buffer, sums: Buffer) -> None:
        run, tile = div_rem(block, tiles)
        (down, piece), (row, vector) = div_rem(tile, pieces), lanes_over(rows, across)
        row, column = down * rows + row, (piece * across + vector) * length
        real, first = (row < count) & (column < width), run * run_length

        def listed(turn: Index) -> list[tuple[jax.Array, jax.Array]]:
            asked = [(rank, real & (rank < ranks)) for rank in (first + turn * together + i for i in range(together))]
            return [(winners.load(rank, row, mask=on, fill=-1), weights.load(rank, row, mask=on)) for rank, on in asked]

        def add_ranks(turn: jax.Array, state: Any) -> Any:
            total, terms = state[0], []
            for source, weight in state[1]:
                on = (source >= 0) & (source < capacity)
                terms.append((where(on, weight, 0), y.load(source, column, mask=on, length=length)))
            following = listed(turn + 1) if ranks > together else state[1]
            return sum(
                (repeated(a.astype(jnp.float32), length * each) * widened(b) for a, b in terms), start=total
            ), following

        turns = ceil_div(jnp.minimum(run_length, ranks - first), together)
        total = lax.fori_loop(0, turns, add_ranks, (full((1, THREADS, length * each), 0, jnp.float32), listed(0)))[0]
        sums.store(run, row, column * each, value=total, mask=real, length=length * each)

    sums = jax.ShapeDtypeStruct((runs, count, width * each), dtype if runs == 1 else jnp.float32)
    sums = launch("winners_row_gradient", kernel, (weights, y, winners), sums, blocks=runs * tiles)
    return sums[0] if runs == 1 else sums.sum(0).astype(dtype)


class Mentions(NamedTuple):
    """Where each document is named among the candidates."""

    query_offsets: Any
    places: Any  # in the flattened candidates, by document
    offsets: Any  # of each document's places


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
    ranks, depth = 1 if mentions else len(weights), tiling.rows
    listed = round_up(ranks * depth, THREADS)  # winners or weights, in a slot

    def sum_over_rows(pair: Pair, piece: jax.Array, sources: Any, mentions: Any, *rest: Any) -> None:
        (out, *scratch, outbox), total = rest, full((tiling.columns, width), 0, jnp.float32)
        add = functools.partial(add_rows, pair, piece, *sources, *scratch)

        def add_query(mention: jax.Array, total: jax.Array) -> jax.Array:
            query, rank = div_rem(mentions.places.load(mention), max(len(weights), 1))
            start, end = (jnp.clip(mentions.query_offsets.load(query + i), 0, len(rows)) for i in (0, 1))
            return add(start, jnp.maximum(end - start, 0), rank, total)

        if mentions is not None:
            first, end = (mentions.offsets.load(pair.number + i) for i in (0, 1))
            total = lax.fori_loop(first, end, add_query, total)
        else:
            total = add(pair.x_start * shape.channels, pair.x_length * shape.channels, 0, total)
        outbox.store_rows(out, pair.y_start + pair.first, pair.y_length - pair.first, piece, total)

    def add_rows(pair: Pair, piece: jax.Array, lists: Any, rows: Buffer, shared_lists: Any, *rest: Any) -> jax.Array:
        tiles, start, count, first_rank, total = rest

        def fetch(step: jax.Array, slot: jax.Array) -> None:
            tiles.fetch(slot, rows, start + step * depth, count - step * depth, piece)
            rank, row = div_rem(lanes(listed), depth)
            real = where((rank < ranks) & (step * depth + row < count), 1, 0)
            for to, source in zip(shared_lists, lists, strict=True):
                at = first_rank + rank, start + step * depth + row
                to.copy(slot * listed + lanes(listed), source, *at, count=real, length=1)

        def add(step: jax.Array, total: jax.Array) -> jax.Array:
            slot, targets = ring.take(step), pair.y_start + pair.first + row_numbers((tiling.columns, depth))

            def add_rank(rank: Any, spread: jax.Array) -> jax.Array:
                at = slot * listed + rank * depth + column_numbers((depth,))
                weight, winner = (in_every_row(x.load(at, length=2), tiling.columns) for x in shared_lists)
                return where(winner == targets, weight, spread)

            spread = full(targets.shape, 0, jnp.float32)
            spread = lax.fori_loop(0, ranks, add_rank, spread) if ranks > 1 else add_rank(0, spread)
            return product(spread, tiles[slot], total, precision=precision)

        steps = ceil_div(count, depth)
        ring = Ring(steps, fetch, [tiles])
        return lax.fori_loop(0, steps, add, total)

    lists = weights.astype(jnp.float32), winners
    tiles = Tiles.of(rows, slots=tiling.slots, rows=depth, width=width)
    return launch_tiles(
        "winners_y_gradient",
        sum_over_rows,
        ((lists, rows), mentions),
        result,
        (x_offsets, y_offsets),
        Plan(shape, len(x_offsets) - 1, tiling, "y_rows", takes_equal_steps=bool(mentions)),
        scratch=([Shared((tiling.slots * listed,), x.dtype) for x in lists], tiles, Outbox.of(result)),
        fills="y_rows",
        parts=ceil_div(rows.shape[1], width),
    )
