"""A persistent tile scheduler for pairs of sequences: which block computes which tiles of which pair's matrix.

The lengths are known only on the GPU, so each block works out the schedule by itself:

    sum the cost of all pairs, and check the offsets     # `_prepass`; bad offsets leave no block any work
    search for the pair in which its equal share begins  # `_find`
    for each tile up to the end of the share: work(tile) # `_walk`
    fill its part of the result's spare rows

That check is what keeps the kernels inside their arrays. With many pairs, a small launch first sums them in 128
groups. Several blocks may have the same share and take its tiles in turn, so that they find its rows in the L2 cache.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from apitensor._arithmetic import Index, ceil_div, div_rem, power_of_two_from
from apitensor._descriptions.pairs import PairShape
from apitensor.pallas.gpu.ptx.assembly import THREADS
from apitensor.pallas.gpu.ptx.barriers import commit_copies, wait_for_copies
from apitensor.pallas.gpu.ptx.buffer import Buffer
from apitensor.pallas.gpu.ptx.launch import launch, resident_blocks
from apitensor.pallas.gpu.ptx.registers import broadcast, full, split, steps_and_threads, thread_index, where
from apitensor.pallas.gpu.reductions import SCAN_SCRATCH, block_broadcast, block_scan
from apitensor.pallas.gpu.spare_rows import blocks_to_fill, fill_spare

_MOST_PAIRS_IN_A_THREAD = 8
_SUMS = (jnp.int32, jnp.int32, jnp.float32)  # the cost, the entries, and the entries again to show an overflow

# The rows of x, the rows of the matrices (one for each row of x and channel), the rows of y, the matrices' entries.
Extent = Literal["x_rows", "rows", "y_rows", "entries"]


@dataclasses.dataclass(frozen=True)
class Tiling:
    """How a kernel cuts up a pair's matrix."""

    rows: int
    columns: int
    stages: int = 2
    blocks_per_sm: int = 4  # the most that the kernel's registers allow
    blocks_per_share: int = 4  # at most
    span: int | None = None  # the most columns in one tile, so that several blocks can share a long y
    overhead: int = 2  # the fixed cost of a tile, in steps of its mainloop


class PairTile(NamedTuple):
    """One unit of work: a tile of a pair's matrix, and where that pair's sequences lie."""

    number: jax.Array
    x_start: jax.Array
    x_length: jax.Array
    y_start: jax.Array
    y_length: jax.Array
    entry_start: jax.Array  # where the pair's matrix begins among all the entries
    first: jax.Array  # the tile's first row or column, within the pair
    span_start: jax.Array  # the rows of the pair's y that the tile covers
    span_length: jax.Array
    following: "PairTile | None" = None  # the block's next tile, whose span_length is -1 if there is none
    steps_before: Index = 0  # the pipeline steps of the block's earlier tiles


@dataclasses.dataclass(frozen=True)
class Schedule:
    """Each pair's extent ``over`` is cut into tiles. A tile's mainloop takes steps along the pair's other side."""

    shape: PairShape
    pairs: int
    tiling: Tiling
    over: Extent
    takes_equal_steps: bool = False  # All tiles cost the same, whatever the length of the other side.

    def extent(self, name: Extent, x_rows: Any, y_rows: Any) -> Any:
        return y_rows if name == "y_rows" else x_rows * (self.shape.channels if name == "rows" else 1)

    @property
    def tile(self) -> int:
        return self.tiling.columns if self.over == "y_rows" else self.tiling.rows

    @property
    def most_tiles(self) -> int:
        """The most tiles that any valid offsets can give."""
        shape, span = self.shape, self.tiling.span
        rows = self.extent(self.over, shape.x_capacity, shape.y_capacity)
        if not (rows and self.pairs):
            return 0
        tiles = min(rows, (rows + self.pairs * (self.tile - 1)) // self.tile)
        cells = (shape.size or 0) // (shape.channels if self.over == "x_rows" else 1)
        return tiles + ((cells // self.tile + 1 + shape.y_capacity) // span if span else 0)

    @property
    def blocks_per_share(self) -> int:
        rows = self.extent(self.over, self.shape.x_capacity, self.shape.y_capacity)
        return min(self.tiling.blocks_per_share, power_of_two_from(rows // (self.tile * max(self.pairs, 1))))

    def tiles_of(self, x_length: jax.Array, y_length: jax.Array) -> tuple[Any, Any, Any, Any]:
        """A pair's number of tiles and of spans, and the steps and the cost of each tile."""
        tiling, tiles, spans = self.tiling, ceil_div(self.extent(self.over, x_length, y_length), self.tile), 1
        if self.over == "y_rows":
            steps = ceil_div(x_length * (0 if self.takes_equal_steps else self.shape.channels), tiling.rows)
        else:
            steps = ceil_div(y_length, tiling.columns)
        if tiling.span:
            spans = ceil_div(y_length, tiling.span)
            tiles, steps = tiles * spans, ceil_div(steps, jnp.maximum(spans, 1))
        highest_cost = max(1, (2**31 - 1 - self.pairs) // max(self.most_tiles, 1))  # so that the sum fits into int32
        return tiles, spans, steps, jnp.minimum(steps + tiling.overhead, highest_cost)

    def measure(self, offsets: Sequence[Buffer], pair: jax.Array, real: jax.Array) -> list[jax.Array]:
        """The terms of `_SUMS` for a strided array of pairs. Even a pair with no tile costs 1 to walk past."""
        x_start, x_end, y_start, y_end = (side.load(pair + end, mask=real) for side in offsets for end in (0, 1))
        x_length, y_length = x_end - x_start, y_end - y_start
        tiles, _, _, cost = self.tiles_of(x_length, y_length)
        float_entries = self.shape.entries(x_length.astype(jnp.float32), y_length.astype(jnp.float32))
        # Offsets that decrease make this sum infinite, so they need no sum of their own.
        float_entries = where((x_end < x_start) | (y_end < y_start), jnp.inf, float_entries)
        return [where(real, tiles * cost + 1, 0), self.shape.entries(x_length, y_length), float_entries]

    def sum_pairs(self, offsets: Sequence[Buffer], first: jax.Array, end: Any, count: int, stride: int = 1) -> Any:
        """Each thread's `_SUMS` over ``count`` pairs, ``stride`` apart from ``first`` on, as far as ``end``."""

        def add(turn: Index, sums: list[jax.Array]) -> list[jax.Array]:
            index = turn * at_once + steps_and_threads(at_once)[0]
            pair = broadcast(first, 1, at_once) + index * stride
            terms = self.measure(offsets, pair, (pair < jnp.minimum(end, self.pairs)) & (index < count))
            return [sum(split(x, 0), start=total) for x, total in zip(terms, sums, strict=True)]

        zeros, at_once = [full(first.shape, 0, dtype) for dtype in _SUMS], min(count, _MOST_PAIRS_IN_A_THREAD)
        return lax.fori_loop(0, ceil_div(count, at_once), add, zeros) if count > at_once else add(0, zeros)

    @property
    def groups(self) -> list[int]:
        """How many pairs a thread sums in each round of `_find`, which is a search with 128 ways."""
        sizes = [ceil_div(max(self.pairs, 1), THREADS)]
        while sizes[-1] > 1:
            sizes.append(ceil_div(sizes[-1], THREADS))
        return sizes


def launch_persistent(
    name: str,
    work: Callable[..., Index | None],
    operands: Sequence[Any],
    results: Any,
    offsets: Sequence[jax.Array],
    schedule: Schedule,
    *,
    scratch: Sequence[Any],
    fills: Extent,
    pieces: int = 1,
    prologue: Callable[..., None] | None = None,
) -> Any:
    """Run ``work(pair, piece, *operands, *results, *scratch)`` for each tile of each pair, and each of ``pieces``.

    A block keeps to one piece, and ``prologue(piece, *operands, *results, *scratch)`` may start copies for it. The
    pairs write the first result's first axis as far as their extent ``fills``. The rest of it is set to 0, or all of
    it to NaN if the offsets are bad. If ``work`` chains its pipelines, it returns the number of steps that it took.
    """
    filled = jax.tree.leaves(results)[0]
    if not filled.size:
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), results)
    resident, per_share = resident_blocks(scratch, schedule.tiling.blocks_per_sm), schedule.blocks_per_share
    wanted = max(ceil_div(schedule.most_tiles, per_share), ceil_div(blocks_to_fill(filled), per_share * pieces))
    shares = max(1, min(wanted, resident // (per_share * pieces)))
    blocks = shares * per_share * pieces

    def kernel(block: jax.Array, offsets: Any, sums: Buffer | None, inputs: Any, outputs: Any, memory: Any) -> None:
        scan_scratch, work_scratch = memory
        buffers = (*inputs, *outputs, *work_scratch)
        worker, piece = div_rem(block, pieces)
        share, turn = div_rem(worker, per_share)
        if prologue is not None:
            prologue(piece, *buffers)
            commit_copies()
        valid, totals, own, before = _prepass(schedule, offsets, sums, scan_scratch)
        if prologue is not None:
            wait_for_copies(0)
        each, left_over = div_rem(totals["cost"], shares)
        begin, end = (n * each + jnp.minimum(n, left_over) for n in (share, share + 1))

        @pl.when(begin < end)
        def _() -> None:
            start = _find(schedule, offsets, begin, own, before, scan_scratch)
            _walk(schedule, offsets, start, begin, end, turn, lambda pair: work(pair, piece, *buffers))

        fill_spare(jax.tree.leaves(outputs)[0], totals[fills], valid, block, blocks)

    sums = _sum_groups(schedule, offsets) if schedule.groups[0] > _MOST_PAIRS_IN_A_THREAD else None
    is_list, memory = isinstance(results, list), (SCAN_SCRATCH, scratch)
    arguments = (offsets, sums, operands), [results if is_list else [results]]
    (outputs,) = launch(name, kernel, *arguments, blocks=blocks, scratch=[memory])
    return outputs if is_list else outputs[0]


def _sum_groups(schedule: Schedule, offsets: Sequence[jax.Array]) -> jax.Array:
    """The `_SUMS` of each of 128 groups of pairs, as the bits of int32. A block sums one group."""
    size = schedule.groups[0]

    def kernel(block: jax.Array, offsets: Sequence[Buffer], sums: Buffer, scratch: Buffer) -> None:
        first, end = block * size + thread_index(), (block + 1) * size
        own = schedule.sum_pairs(offsets, first, end, ceil_div(size, THREADS), THREADS)
        for row, (_, total) in enumerate(block_scan(own, scratch)):
            sums.store(row, block, value=lax.bitcast_convert_type(total, jnp.int32), mask=thread_index() == 0)

    result = jax.ShapeDtypeStruct((len(_SUMS), THREADS), jnp.int32)
    return launch("schedule", kernel, [tuple(offsets)], result, blocks=THREADS, scratch=[SCAN_SCRATCH])


def _prepass(schedule: Schedule, offsets: Sequence[Buffer], sums: Buffer | None, scratch: Buffer) -> tuple[Any, ...]:
    """Whether the offsets are valid, the totals (0 if not), each thread's sums, and the prefix sums before them."""
    (x_start, x_rows), (y_start, y_rows) = ((side.load(0), side.load(schedule.pairs)) for side in offsets)
    if sums is None:
        own = schedule.sum_pairs(offsets, thread_index() * schedule.groups[0], schedule.pairs, schedule.groups[0])
    else:
        own = [lax.bitcast_convert_type(sums.load(row, thread_index()), dtype) for row, dtype in enumerate(_SUMS)]
    before, (cost, entries, float_entries) = zip(*block_scan(own, scratch), strict=True)
    shape = schedule.shape
    valid = (x_start == 0) & (y_start == 0) & (x_rows <= shape.x_capacity) & (y_rows <= shape.y_capacity)
    valid &= schedule.shape.has_room(entries, float_entries)
    totals = {"cost": cost, "entries": entries, "rows": schedule.extent("rows", x_rows, y_rows), "y_rows": y_rows}
    return valid, {name: where(valid, total, 0) for name, total in totals.items()}, own, before


def _find(
    schedule: Schedule, offsets: Sequence[Buffer], target: jax.Array, own: Any, before: Any, scratch: Buffer
) -> list[Any]:
    """The pair whose cost spans ``target``, and the cost and the entries of all the pairs before it."""
    found: list[Any] = [0, 0, 0]
    for size, outer in zip(schedule.groups, [None, *schedule.groups], strict=False):
        first = found[0] + thread_index() * size
        if outer:
            own = schedule.sum_pairs(offsets, first, found[0] + outer, size)[:2]
            before = [sums for sums, _ in block_scan(own, scratch)]
        cost, entries = found[1] + before[0], found[2] + before[1]
        found = block_broadcast([first, cost, entries], (cost <= target) & (target - cost < own[0]), scratch)
    return found


class _Cursor(NamedTuple):
    """A pair, and the next tile of it that this block takes."""

    number: jax.Array
    starts: Any  # in x and in y
    ends: Any
    next_ends: Any  # those of the next pair, loaded early to hide the latency
    entry_start: jax.Array
    position: jax.Array  # the cost up to the pair's end
    tile: jax.Array
    last: jax.Array  # the end of the pair's tiles, as far as they are in the share
    spans: Any
    steps: jax.Array

    @property
    def lengths(self) -> list[jax.Array]:
        return [end - start for start, end in zip(self.starts, self.ends, strict=True)]


def _walk(schedule: Schedule, offsets: Any, start: Any, begin: Any, end: Any, turn: Index, work: Callable) -> None:
    """Call ``work`` on every tile that is this block's ``turn``, among those whose cost starts in [begin, end)."""

    def bounds(pair: jax.Array) -> list[jax.Array]:
        return [side.load(jnp.minimum(pair, schedule.pairs)) for side in offsets]

    def enter_next(old: _Cursor) -> _Cursor:
        new = old._replace(number=old.number + 1, starts=old.ends, ends=old.next_ends, next_ends=bounds(old.number + 3))
        tiles, spans, steps, cost = schedule.tiles_of(*new.lengths)
        first, last = (jnp.minimum(ceil_div(jnp.maximum(n - old.position, 0), cost), tiles) for n in (begin, end))
        return new._replace(
            entry_start=old.entry_start + schedule.shape.entries(*old.lengths),
            position=old.position + tiles * cost + 1,
            tile=first + old.tile - old.last,
            last=last,
            spans=spans if schedule.tiling.span else None,
            steps=steps,
        )

    def settle(cursor: _Cursor) -> tuple[_Cursor, PairTile]:
        """Skip to the next pair that has a tile left. Return the cursor after that tile, and the tile."""
        at = lax.while_loop(lambda at: (at.tile >= at.last) & (at.position < end), enter_next, cursor)
        (x_start, y_start), (x_length, y_length), columns = at.starts, at.lengths, at.steps * schedule.tiling.columns
        tile, span = div_rem(at.tile, 1 if at.spans is None else jnp.maximum(at.spans, 1))
        length = where(at.tile < at.last, jnp.minimum(y_length - span * columns, columns), -1)
        place = at.number, x_start, x_length, y_start, y_length, at.entry_start
        after = at._replace(tile=at.tile + schedule.blocks_per_share)
        return after, PairTile(*place, tile * schedule.tile, span * columns, length)

    def visit(state: tuple[_Cursor, PairTile]) -> tuple[_Cursor, PairTile]:
        (cursor, following), pair = settle(state[0]), state[1]
        steps = work(pair._replace(following=following))
        return cursor, following._replace(steps_before=pair.steps_before + (0 if steps is None else steps))

    (number, position, entry_start), zero = start, jnp.int32(0)
    known = bounds(number), bounds(number), bounds(number + 1)
    before = _Cursor(number - 1, *known, entry_start, position, turn + zero, zero, schedule.tiling.span and zero, zero)
    cursor, pair = settle(before)
    lax.while_loop(lambda state: state[1].span_length >= 0, visit, (cursor, pair._replace(steps_before=zero)))
