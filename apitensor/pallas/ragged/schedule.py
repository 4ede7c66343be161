"""Which block works on which pair of sequences.

One small launch checks the offsets and takes two running sums over the pairs: of matrix entries, and of tiles. A
block of the main kernel then finds its pair by searching the second sum. Bad offsets schedule no tile at all, which
is what keeps every kernel inside its arrays. Latency is the only cost: a few dependent loads for each tile.

The sum of tiles goes over the pairs twice, first counting those whose tiles take long and then the others, so that no
long tile starts last and runs on alone.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from apitensor.pallas.ragged.pairs import PairShape
from apitensor.pallas.ragged.spare import blocks_to_fill, fill_spare
from apitensor.pallas.triton.launch import Buffer, block_position, ceil_div, div_rem, lanes, launch

_MOST_PAIRS_PER_STEP = 4096
_SEARCH_WAYS = 32  # One warp, so that a round of the search needs no barrier.
_LONG = 1.5  # times the mean length

# The rows of x, the rows of the matrices (one for each row of x and channel), the rows of y, the matrices' entries.
Extent = Literal["x_rows", "rows", "y_rows", "entries"]
_TOTALS = ("valid", "long_tiles", "tiles", *get_args(Extent))


@dataclasses.dataclass(frozen=True)
class Tiling:
    """How a kernel cuts up a pair's matrix."""

    rows: int
    columns: int
    warps: int = 4
    stages: int = 2  # of loads in flight
    span: int | None = None  # the most columns for one tile, which shares a long y among blocks


class Pair(NamedTuple):
    """The pair that a tile belongs to."""

    number: jax.Array
    x_start: jax.Array
    x_length: jax.Array
    y_start: jax.Array
    y_length: jax.Array
    entry_start: jax.Array
    tile: jax.Array  # counted within the pair
    span: jax.Array  # likewise


class _Schedule(NamedTuple):
    x_offsets: Any
    y_offsets: Any
    entry_offsets: Any  # [B], where each pair's matrix starts
    tile_offsets: Any  # [2, B], each pair's first tile among those of the long pairs, and among the others
    totals: Any  # in the order of _TOTALS; all 0 when the offsets are bad


def launch_tiles(
    name: str,
    work: Callable[..., None],
    operands: Sequence[jax.Array],
    result: Any,
    offsets: Sequence[jax.Array],
    *,
    shape: PairShape,
    tiling: Tiling,
    over: Extent,
    parts: int = 1,
    fills: Extent,
    interpret: bool,
) -> Any:
    """Run ``work(pair, part, *operands, *results)`` in ``parts`` blocks for each tile of each pair's ``over``.

    The pairs write the first result's first axis as far as their ``fills`` reach. The rest is set to 0, or the whole
    to NaN when the offsets are bad.
    """
    results = jax.tree.leaves(result)
    if not results[0].size:
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), result)
    most_tiles = _most_tiles(shape, len(offsets[0]) - 1, tiling, over)
    blocks = max(most_tiles * parts, blocks_to_fill(results[0]))

    def kernel(schedule: _Schedule, *buffers: Buffer) -> None:
        totals = {
            total: schedule.totals.load(_TOTALS.index(total)) for total in ("valid", "long_tiles", "tiles", fills)
        }
        tile, part = block_position(parts)
        if most_tiles:
            pair = _find_pair(schedule, tile, totals["long_tiles"], tiling.span)
            pl.when(tile < totals["tiles"])(lambda: work(pair, part, *buffers))
        fill_spare(buffers[-len(results)], totals[fills], totals["valid"] == 1, blocks)

    schedule = _make_schedule(offsets[0], offsets[1], shape, tiling, over, interpret)
    options: dict[str, Any] = {"blocks": blocks, "warps": tiling.warps, "stages": tiling.stages}
    return launch(name, kernel, (schedule, *operands), result, interpret=interpret, **options)


def _extents(shape: PairShape, x_rows: Any, y_rows: Any) -> dict[str, Any]:
    return {"x_rows": x_rows, "rows": x_rows * shape.channels, "y_rows": y_rows}


def _tile_length(tiling: Tiling, over: Extent) -> int:
    return tiling.columns if over == "y_rows" else tiling.rows


def _most_tiles(shape: PairShape, pairs: int, tiling: Tiling, over: Extent) -> int:
    """The most that any good offsets can need."""
    rows, tile = _extents(shape, shape.x_capacity, shape.y_capacity)[over], _tile_length(tiling, over)
    if not (rows and pairs):
        return 0
    tiles = min(rows, (rows + pairs * (tile - 1)) // tile)
    cells = (shape.size or 0) // (shape.channels if over == "x_rows" else 1)
    return tiles + ((cells // tile + 1 + shape.y_capacity) // tiling.span if tiling.span else 0)


def _make_schedule(
    x_offsets: jax.Array, y_offsets: jax.Array, shape: PairShape, tiling: Tiling, over: Extent, interpret: bool
) -> _Schedule:
    pairs = len(x_offsets) - 1
    step = min(_MOST_PAIRS_PER_STEP, max(32, pl.next_power_of_2(pairs)))
    # A tile's time goes with the length of the pair's other side.
    long_length = min(int(_LONG * (shape.x_capacity if over == "y_rows" else shape.y_capacity) / max(pairs, 1)), 2**30)

    def kernel(x: Buffer, y: Buffer, entry_offsets: Buffer, tile_offsets: Buffer, totals: Buffer) -> None:
        def add_pairs(index: jax.Array, sums: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            pair = index * step + lanes(step)
            real = pair < pairs
            x_start, x_end, y_start, y_end = (side.load(pair + end, mask=real) for side in (x, y) for end in (0, 1))
            x_length, y_length = x_end - x_start, y_end - y_start
            entries = shape.entries(x_length, y_length)
            tiles = ceil_div(_extents(shape, x_length, y_length)[over], _tile_length(tiling, over))
            tiles *= ceil_div(y_length, tiling.span) if tiling.span else 1
            long_tiles = jnp.where((x_length if over == "y_rows" else y_length) > long_length, tiles, 0)
            counts = (entries, long_tiles, tiles - long_tiles)
            starts = [total + jnp.cumsum(count) - count for total, count in zip(sums, counts, strict=False)]
            entry_offsets.store(pair, value=starts[0], mask=real)
            for kind in (0, 1):
                tile_offsets.store(kind, pair, value=starts[1 + kind], mask=real)
            # Falling offsets ride on the rough sum, which saves a reduction.
            rough = shape.entries(x_length.astype(jnp.float32), y_length.astype(jnp.float32))
            rough = jnp.where((x_end < x_start) | (y_end < y_start), jnp.inf, rough)
            return tuple(total + count.sum() for total, count in zip(sums, (*counts, rough), strict=True))

        zero = jnp.int32(0)
        sums = lax.fori_loop(0, ceil_div(pairs, step), add_pairs, (zero, zero, zero, jnp.float32(0)))
        entries, long_tiles, other_tiles, rough = sums
        x_rows, y_rows = x.load(pairs), y.load(pairs)
        valid = (x.load(0) == 0) & (y.load(0) == 0) & (x_rows <= shape.x_capacity) & (y_rows <= shape.y_capacity)
        valid &= shape.has_room(entries, rough)
        counts = {"valid": zero + 1, "long_tiles": long_tiles, "tiles": long_tiles + other_tiles, "entries": entries}
        counts |= _extents(shape, x_rows, y_rows)
        for index, total in enumerate(_TOTALS):
            totals.store(index, value=lax.select(valid, counts[total], zero))

    results = [jax.ShapeDtypeStruct(s, jnp.int32) for s in [(max(pairs, 1),), (2, max(pairs, 1)), (len(_TOTALS),)]]
    warps = min(16, max(1, step // 128))
    tables = launch("schedule", kernel, (x_offsets, y_offsets), results, blocks=1, warps=warps, interpret=interpret)
    return _Schedule(x_offsets, y_offsets, *tables)


def _find_pair(schedule: _Schedule, tile: jax.Array, long_tiles: jax.Array, span: int | None) -> Pair:
    """The pair of a scheduled tile: the last one that starts at or before it. Any other tile gets nonsense."""
    pairs, kind = schedule.entry_offsets.shape[0], (tile >= long_tiles).astype(jnp.int32)
    tile, pair, stride = tile - kind * long_tiles, jnp.int32(0), 1
    while stride * _SEARCH_WAYS < pairs:
        stride *= _SEARCH_WAYS
    while stride:
        probes = pair + lanes(_SEARCH_WAYS) * stride
        starts = schedule.tile_offsets.load(kind, probes, mask=probes < pairs, other=jnp.iinfo(jnp.int32).max)
        before = starts <= tile
        pair = jnp.max(jnp.where(before, probes, 0))
        stride //= _SEARCH_WAYS

    def pick(table: Buffer, shift: int = 0) -> jax.Array:
        # Loading for every probe of the last round saves waiting for its outcome. No table falls.
        return jnp.max(jnp.where(before, table.load(probes + shift, mask=probes < pairs), 0))

    x_start, y_start = pick(schedule.x_offsets), pick(schedule.y_offsets)
    x_length, y_length = pick(schedule.x_offsets, 1) - x_start, pick(schedule.y_offsets, 1) - y_start
    tile -= jnp.max(jnp.where(before, starts, 0))
    spans = jnp.maximum(ceil_div(y_length, span), 1) if span else 1
    return Pair(pair, x_start, x_length, y_start, y_length, pick(schedule.entry_offsets), *div_rem(tile, spans))
