"""Which block works on which pairs of sequences.

The grid is persistent. Every block sums the work of all pairs, finds where its own equal share begins, and walks on
from there. That also checks the offsets: bad ones leave no block any work, which is what keeps every kernel inside its
arrays. Many pairs would take each block too long to sum, so a small launch sums them in 128 groups first.

The blocks of a team walk the same share and take its tiles in turn, so that they find a pair's rows in the L2 cache.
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
_SUMS = (jnp.int32, jnp.int32, jnp.float32)  # of the cost, of the entries, and roughly of the entries

# The rows of x, the rows of the matrices (one for each row of x and channel), the rows of y, the matrices' entries.
Extent = Literal["x_rows", "rows", "y_rows", "entries"]


@dataclasses.dataclass(frozen=True)
class Tiling:
    """How a kernel cuts up a pair's matrix."""

    rows: int
    columns: int
    stages: int = 2  # of copies in flight
    blocks_per_sm: int = 4  # the most blocks that its registers allow
    team: int = 4  # at most
    span: int | None = None  # the most columns for one tile, which shares a long y among blocks
    overhead: int = 2  # of a tile, in steps along the other side of its pair


class PairTile(NamedTuple):
    """The pair that a tile belongs to."""

    number: jax.Array
    x_start: jax.Array
    x_length: jax.Array
    y_start: jax.Array
    y_length: jax.Array
    entry_start: jax.Array
    first: jax.Array  # the tile's first row or column, within the pair
    span_start: jax.Array
    span_length: jax.Array
    following: "PairTile | None" = None  # the block's next tile, with a span of -1 if there is none
    steps_before: Index = 0  # the sum of what the work on its earlier tiles gave


@dataclasses.dataclass(frozen=True)
class Schedule:
    """Each pair's ``over`` is cut into tiles, and each tile takes steps along the pair's other side."""

    shape: PairShape
    pairs: int
    tiling: Tiling
    over: Extent
    takes_equal_steps: bool = False  # whatever the length of the other side

    def extent(self, name: Extent, x_rows: Any, y_rows: Any) -> Any:
        return y_rows if name == "y_rows" else x_rows * (self.shape.channels if name == "rows" else 1)

    @property
    def tile(self) -> int:
        return self.tiling.columns if self.over == "y_rows" else self.tiling.rows

    @property
    def most_tiles(self) -> int:
        """That any good offsets can need."""
        shape, span = self.shape, self.tiling.span
        rows = self.extent(self.over, shape.x_capacity, shape.y_capacity)
        if not (rows and self.pairs):
            return 0
        tiles = min(rows, (rows + self.pairs * (self.tile - 1)) // self.tile)
        cells = (shape.size or 0) // (shape.channels if self.over == "x_rows" else 1)
        return tiles + ((cells // self.tile + 1 + shape.y_capacity) // span if span else 0)

    @property
    def team(self) -> int:
        rows = self.extent(self.over, self.shape.x_capacity, self.shape.y_capacity)
        return min(self.tiling.team, power_of_two_from(rows // (self.tile * max(self.pairs, 1))))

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
        dearest = max(1, (2**31 - 1 - self.pairs) // max(self.most_tiles, 1))  # so that the sum fits into int32
        return tiles, spans, steps, jnp.minimum(steps + tiling.overhead, dearest)

    def measure(self, offsets: Sequence[Buffer], pair: jax.Array, real: jax.Array) -> list[jax.Array]:
        """The terms of `_SUMS` for lanes of pairs. Even one with no tile costs something to walk past."""
        x_start, x_end, y_start, y_end = (side.load(pair + end, mask=real) for side in offsets for end in (0, 1))
        x_length, y_length = x_end - x_start, y_end - y_start
        tiles, _, _, cost = self.tiles_of(x_length, y_length)
        rough = self.shape.entries(x_length.astype(jnp.float32), y_length.astype(jnp.float32))
        rough = where((x_end < x_start) | (y_end < y_start), jnp.inf, rough)  # which saves a sum of falls
        return [where(real, tiles * cost + 1, 0), self.shape.entries(x_length, y_length), rough]

    def sum_pairs(self, offsets: Sequence[Buffer], first: jax.Array, end: Any, count: int, stride: int = 1) -> Any:
        """Each thread's `_SUMS` over ``count`` pairs from ``first``, short of ``end``."""

        def add(turn: Index, sums: list[jax.Array]) -> list[jax.Array]:
            index = turn * together + steps_and_threads(together)[0]
            pair = broadcast(first, 1, together) + index * stride
            terms = self.measure(offsets, pair, (pair < jnp.minimum(end, self.pairs)) & (index < count))
            return [sum(split(x, 0), start=total) for x, total in zip(terms, sums, strict=True)]

        zeros, together = [full(first.shape, 0, dtype) for dtype in _SUMS], min(count, _MOST_PAIRS_IN_A_THREAD)
        return lax.fori_loop(0, ceil_div(count, together), add, zeros) if count > together else add(0, zeros)

    @property
    def groups(self) -> list[int]:
        """How many pairs a thread sums in each round of the search."""
        sizes = [ceil_div(max(self.pairs, 1), THREADS)]
        while sizes[-1] > 1:
            sizes.append(ceil_div(sizes[-1], THREADS))
        return sizes


def launch_persistent(
    name: str,
    work: Callable[..., Index | None],
    operands: Sequence[Any],
    result: Any,
    offsets: Sequence[jax.Array],
    plan: Schedule,
    *,
    scratch: Sequence[Any],
    fills: Extent,
    parts: int = 1,
    prepare: Callable[..., None] | None = None,
) -> Any:
    """Run ``work(pair, part, *operands, *results, *scratch)`` for each tile of each pair, and each of ``parts``.

    A block keeps to one part, and may ``prepare(part, ...)`` by starting copies. The pairs write the first result's
    first axis as far as their ``fills`` reach. The rest is set to 0, or the whole to NaN when the offsets are bad.
    Work that links its rings gives the number of steps that it took.
    """
    results = jax.tree.leaves(result)
    if not results[0].size:
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), result)
    resident, team = resident_blocks(scratch, plan.tiling.blocks_per_sm), plan.team
    wanted = max(ceil_div(plan.most_tiles, team), ceil_div(blocks_to_fill(results[0]), team * parts))
    shares = max(1, min(wanted, resident // (team * parts)))
    blocks, arrays = shares * team * parts, len(operands) + len(results)

    def kernel(block: jax.Array, offsets: Sequence[Buffer], sums: Buffer | None, *rest: Any) -> None:
        search, buffers = rest[arrays], (*rest[:arrays], *rest[arrays + 1 :])
        worker, part = div_rem(block, parts)
        share, member = div_rem(worker, team)
        if prepare is not None:
            prepare(part, *buffers)
            commit_copies()
        valid, totals, own, before = _prepass(plan, offsets, sums, search)
        if prepare is not None:
            wait_for_copies(0)
        each, left_over = div_rem(totals["cost"], shares)
        begin, end = (n * each + jnp.minimum(n, left_over) for n in (share, share + 1))

        @pl.when(begin < end)
        def _() -> None:
            start = _find(plan, offsets, begin, own, before, search)
            _walk(plan, offsets, start, begin, end, member, lambda pair: work(pair, part, *buffers))

        fill_spare(buffers[len(operands)], totals[fills], valid, block, blocks)

    sums = _sum_groups(plan, offsets) if plan.groups[0] > _MOST_PAIRS_IN_A_THREAD else None
    return launch(
        name, kernel, (tuple(offsets), sums, *operands), result, blocks=blocks, scratch=(SCAN_SCRATCH, *scratch)
    )


def _sum_groups(plan: Schedule, offsets: Sequence[jax.Array]) -> jax.Array:
    size = plan.groups[0]

    def kernel(block: jax.Array, offsets: Sequence[Buffer], sums: Buffer, scratch: Buffer) -> None:
        own = plan.sum_pairs(
            offsets, block * size + thread_index(), (block + 1) * size, ceil_div(size, THREADS), THREADS
        )
        for row, (_, total) in enumerate(block_scan(own, scratch)):
            sums.store(row, block, value=lax.bitcast_convert_type(total, jnp.int32), mask=thread_index() == 0)

    result = jax.ShapeDtypeStruct((len(_SUMS), THREADS), jnp.int32)
    return launch("schedule", kernel, [tuple(offsets)], result, blocks=THREADS, scratch=[SCAN_SCRATCH])


def _prepass(plan: Schedule, offsets: Sequence[Buffer], sums: Buffer | None, scratch: Buffer) -> tuple[Any, ...]:
    """Whether the offsets hold; the totals, which are 0 if not; each thread's sums, and those of the threads before."""
    (x_start, x_rows), (y_start, y_rows) = ((side.load(0), side.load(plan.pairs)) for side in offsets)
    if sums is None:
        own = plan.sum_pairs(offsets, thread_index() * plan.groups[0], plan.pairs, plan.groups[0])
    else:
        own = [lax.bitcast_convert_type(sums.load(row, thread_index()), dtype) for row, dtype in enumerate(_SUMS)]
    before, (cost, entries, rough) = zip(*block_scan(own, scratch), strict=True)
    valid = (x_start == 0) & (y_start == 0) & (x_rows <= plan.shape.x_capacity) & (y_rows <= plan.shape.y_capacity)
    valid &= plan.shape.has_room(entries, rough)
    totals = {"cost": cost, "entries": entries, "rows": plan.extent("rows", x_rows, y_rows), "y_rows": y_rows}
    return valid, {name: where(valid, total, 0) for name, total in totals.items()}, own, before


def _find(
    plan: Schedule, offsets: Sequence[Buffer], target: jax.Array, own: Any, before: Any, scratch: Buffer
) -> list[Any]:
    """The pair whose cost spans ``target``, and the cost and the entries of those before it."""
    found: list[Any] = [0, 0, 0]
    for size, outer in zip(plan.groups, [None, *plan.groups], strict=False):
        first = found[0] + thread_index() * size
        if outer:
            own = plan.sum_pairs(offsets, first, found[0] + outer, size)[:2]
            before = [sums for sums, _ in block_scan(own, scratch)]
        cost, entries = found[1] + before[0], found[2] + before[1]
        found = block_broadcast([first, cost, entries], (cost <= target) & (target - cost < own[0]), scratch)
    return found


class _Cursor(NamedTuple):
    """A pair, and the next tile of it that a member of a team takes."""

    number: jax.Array
    starts: Any  # in x and in y
    ends: Any
    next_ends: Any  # loaded early, so that nothing waits for them
    entry_start: jax.Array
    position: jax.Array  # the cost up to the pair's end
    tile: jax.Array
    last: jax.Array  # the end of the pair's tiles, as far as they are in the share
    spans: Any
    steps: jax.Array

    @property
    def lengths(self) -> list[jax.Array]:
        return [end - start for start, end in zip(self.starts, self.ends, strict=True)]


def _walk(
    plan: Schedule,
    offsets: Sequence[Buffer],
    start: Any,
    begin: Any,
    end: Any,
    member: Index,
    work: Callable[[PairTile], Any],
) -> None:
    """``work`` on this member's turns among the tiles whose cost starts between ``begin`` and ``end``."""

    def bounds(pair: jax.Array) -> list[jax.Array]:
        return [side.load(jnp.minimum(pair, plan.pairs)) for side in offsets]

    def enter_next(old: _Cursor) -> _Cursor:
        new = old._replace(number=old.number + 1, starts=old.ends, ends=old.next_ends, next_ends=bounds(old.number + 3))
        tiles, spans, steps, cost = plan.tiles_of(*new.lengths)
        first, last = (jnp.minimum(ceil_div(jnp.maximum(n - old.position, 0), cost), tiles) for n in (begin, end))
        return new._replace(
            entry_start=old.entry_start + plan.shape.entries(*old.lengths),
            position=old.position + tiles * cost + 1,
            tile=first + old.tile - old.last,
            last=last,
            spans=spans if plan.tiling.span else None,
            steps=steps,
        )

    def settle(cursor: _Cursor) -> tuple[_Cursor, PairTile]:
        at = lax.while_loop(lambda at: (at.tile >= at.last) & (at.position < end), enter_next, cursor)
        (x_start, y_start), (x_length, y_length), columns = at.starts, at.lengths, at.steps * plan.tiling.columns
        tile, span = div_rem(at.tile, 1 if at.spans is None else jnp.maximum(at.spans, 1))
        length = where(at.tile < at.last, jnp.minimum(y_length - span * columns, columns), -1)
        place = at.number, x_start, x_length, y_start, y_length, at.entry_start
        return at._replace(tile=at.tile + plan.team), PairTile(*place, tile * plan.tile, span * columns, length)

    def visit(state: tuple[_Cursor, PairTile]) -> tuple[_Cursor, PairTile]:
        (cursor, following), pair = settle(state[0]), state[1]
        steps = work(pair._replace(following=following))
        return cursor, following._replace(steps_before=pair.steps_before + (0 if steps is None else steps))

    (number, position, entry_start), zero = start, jnp.int32(0)
    known = bounds(number), bounds(number), bounds(number + 1)
    before = _Cursor(number - 1, *known, entry_start, position, member + zero, zero, plan.tiling.span and zero, zero)
    cursor, pair = settle(before)
    lax.while_loop(lambda state: state[1].span_length >= 0, visit, (cursor, pair._replace(steps_before=zero)))
