"""A tile scheduler for pairs of sequences: it lists the tiles of all the pairs' matrices, the longest first.

The lengths are known only on the GPU, so a small launch makes the list. Each of its blocks takes some pairs:

    count the tiles of all pairs by class of length, and check the offsets    # bad offsets leave the list empty
    write its own pairs' tiles, after those of longer classes and of earlier pairs

That check is what keeps the kernels inside their arrays. `persistent` and `plain.specialised` run them over the list.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from apitensor._arithmetic import Index, ceil_div, div_rem
from apitensor._descriptions.pairs import PairShape
from apitensor.pallas.gpu.devices import current_gpu
from apitensor.pallas.gpu.grid import InPlace, Shape
from apitensor.pallas.gpu.ptx.assembly import THREADS
from apitensor.pallas.gpu.ptx.barriers import sync_threads
from apitensor.pallas.gpu.ptx.buffer import Buffer, Shared
from apitensor.pallas.gpu.ptx.launch import Job, launch_together
from apitensor.pallas.gpu.ptx.registers import WARPS, full, split, strided_iota, thread_index, where
from apitensor.pallas.gpu.reductions import block_scan
from apitensor.pallas.gpu.spare_rows import blocks_to_fill, fill_spare

# Tuned on an H200, on the benchmark's workloads.
_MOST_PAIRS_IN_A_THREAD = 8
_MOST_BLOCKS_BESIDE_OTHERS = 16
_CLASSES = (2, 1, 0.5)  # The classes of length meet at these multiples of the mean.
_MOST_SORTED = 2048  # pairs. With more, one long tile at the end costs less than the order of memory gains.

# The rows of x, the rows of the matrices (one for each row of x and channel), the rows of y, the matrices' entries.
Extent = Literal["x_rows", "rows", "y_rows", "entries"]


class Cut(NamedTuple):
    """Each pair's extent ``over`` is cut into tiles. A tile's mainloop takes steps along the pair's other side."""

    over: Extent
    tile: int
    step: int
    fills: Extent  # how far the pairs write the first axis of this cut's result
    span: int | None = None  # the most rows of y for one tile, so that several blocks can share a long y


class PairTile(NamedTuple):
    """One unit of work: a tile of a pair's matrix, and where that pair's sequences lie."""

    cut: jax.Array  # which of the schedule's cuts it belongs to
    number: jax.Array
    x_start: jax.Array
    x_length: jax.Array
    y_start: jax.Array
    y_length: jax.Array
    entry_start: jax.Array  # where the pair's matrix begins among all the entries
    first: jax.Array  # the tile's first row or column, within the pair
    span_start: jax.Array  # the rows of the pair's y that the tile covers
    span_length: jax.Array  # -1 past the end of the list
    following: "PairTile | None" = None  # the block's next tile
    steps_before: Any = None  # the pipeline steps of the block's earlier tiles

    def or_end(self, is_past_end: jax.Array) -> "PairTile":
        """This tile, or the mark of the list's end."""
        return self._replace(span_length=jnp.where(is_past_end, -1, self.span_length))


_LISTED = PairTile._fields.index("following")
_COUNT, _IS_VALID, _WRITTEN = range(3)  # the totals, of which the last is one for each cut


class TileList(NamedTuple):
    """Its methods take it as `Buffer`s."""

    tiles: Any  # [most tiles, the fields of a `PairTile`]
    totals: Any
    claimed: Any  # 128 zeros, in which groups of blocks can count the tiles that they take

    def load_count(self, mask: jax.Array | None = None) -> jax.Array:
        return self.totals.load(_COUNT, mask=mask)

    def start_load(self, number: jax.Array) -> PairTile:
        """No instruction needs these loads before `PairTile.or_end`, so other work can hide their latency."""
        return PairTile(*(self.tiles.load(jnp.minimum(number, len(self.tiles) - 1), i) for i in range(_LISTED)))

    def load(self, number: jax.Array) -> PairTile:
        return self.start_load(number).or_end(number >= self.load_count())

    def fill_spare(self, results: Sequence[Buffer], part: jax.Array, parts: int) -> None:
        """Do one part of setting the spare rows of each cut's result to 0, or all to NaN if the offsets are bad."""
        for total, out in zip(range(_WRITTEN, len(self.totals)), results, strict=False):
            fill_spare(out, self.totals.load(total), self.totals.load(_IS_VALID) != 0, part, parts)


@dataclasses.dataclass(frozen=True)
class Schedule:
    """A pair has the tiles of each cut, one after the other."""

    shape: PairShape
    pairs: int
    cuts: Sequence[Cut]

    def extent(self, name: Extent, x_rows: Any, y_rows: Any) -> Any:
        return y_rows if name == "y_rows" else x_rows * (self.shape.channels if name == "rows" else 1)

    @property
    def most_tiles(self) -> int:
        """The most tiles that any valid offsets can give, and at least one."""
        shape, total = self.shape, 0
        for cut in self.cuts:
            rows = self.extent(cut.over, shape.x_capacity, shape.y_capacity)
            total += min(rows, (rows + self.pairs * (cut.tile - 1)) // cut.tile)
            if cut.span:
                cells = (shape.size or 0) // (shape.channels if cut.over == "x_rows" else 1)
                total += (cells // cut.tile + 1 + shape.y_capacity) // cut.span
        return max(total, 1)

    def useful_blocks(self, results: Sequence[Shape]) -> int:
        """Any more would have neither a tile nor spare rows to fill."""
        return max(self.most_tiles, *map(blocks_to_fill, results))

    def tiles_of(self, cut: Cut, x_length: Any, y_length: Any) -> tuple[Any, Any, Any]:
        """A pair's number of tiles, its number of spans, which is at least one, and the steps of each tile."""
        tiles = ceil_div(self.extent(cut.over, x_length, y_length), cut.tile)
        steps = ceil_div(self.extent("rows" if cut.over == "y_rows" else "y_rows", x_length, y_length), cut.step)
        if not cut.span:
            return tiles, 1, steps
        spans = ceil_div(y_length, cut.span)
        return tiles * spans, spans + (spans == 0), ceil_div(steps, spans + (spans == 0))

    @property
    def class_limits(self) -> list[int]:
        """In steps, descending."""
        means = [ceil_div(rows, max(self.pairs, 1)) for rows in (self.shape.x_capacity, self.shape.y_capacity)]
        steps = max(self.tiles_of(cut, *means)[2] for cut in self.cuts)
        return sorted({int(steps * x) for x in _CLASSES} - {0}, reverse=True) * (self.pairs <= _MOST_SORTED)

    def _bounds(self, offsets: Sequence[Buffer], pair: jax.Array) -> list[jax.Array]:
        return [side.load(pair + end, mask=pair < self.pairs) for side in offsets for end in (0, 1)]

    def measure(self, offsets: Sequence[Buffer], pair: jax.Array) -> list[jax.Array]:
        """Each pair's tiles in each class, its entries, and its entries in float32, which shows an overflow."""
        x_start, x_end, y_start, y_end = self._bounds(offsets, pair)
        lengths = x_end - x_start, y_end - y_start
        counts, _, steps = zip(*(self.tiles_of(cut, *lengths) for cut in self.cuts), strict=True)
        tiles, longest = sum(counts), functools.reduce(jnp.maximum, steps)
        longer: list[Any] = [0, *(where(longest > limit, tiles, 0) for limit in self.class_limits), tiles]
        float_entries = self.shape.entries(*(x.astype(jnp.float32) for x in lengths))
        # Offsets that decrease make this sum infinite, so they need no sum of their own.
        float_entries = where((x_end < x_start) | (y_end < y_start), jnp.inf, float_entries)
        return [*(b - a for a, b in itertools.pairwise(longer)), self.shape.entries(*lengths), float_entries]

    def tiles_at(
        self, offsets: Sequence[Buffer], pair: jax.Array, entry_start: jax.Array, index: jax.Array
    ) -> Iterator[tuple[jax.Array, PairTile]]:
        """For each cut: whether each pair's ``index``-th tile is of that cut, and the tile."""
        x_start, x_end, y_start, y_end = self._bounds(offsets, pair)
        x_length, y_length = x_end - x_start, y_end - y_start
        for number, cut in enumerate(self.cuts):
            count, spans, steps = self.tiles_of(cut, x_length, y_length)
            (tile, span), columns = div_rem(index, spans), steps * cut.step if cut.span else y_length
            sides = x_start, x_length, y_start, y_length
            place = tile * cut.tile, span * columns, jnp.minimum(y_length - span * columns, columns)
            yield (index >= 0) & (index < count), PairTile(jnp.int32(number), pair, *sides, entry_start, *place)
            index -= count


def list_tiles(
    schedule: Schedule, offsets: Sequence[jax.Array], *others: Callable[[Job], Job], ready: Any = ()
) -> tuple[TileList, list[Any]]:
    """The list, and the results of the jobs that ``others`` fit beside the listing's own, in the same launch.

    The next launch may start early. Before it calls `wait_for_last_launch` it may only read the arrays in ``ready``.
    It gets the list `InPlace`, since the loads of an operand may be moved before that wait.
    """
    shape, pairs, classes = schedule.shape, schedule.pairs, len(schedule.class_limits) + 1
    turns = ceil_div(max(pairs, 1), THREADS)
    most_blocks = _MOST_BLOCKS_BESIDE_OTHERS if others else current_gpu().sms
    own_turns, at_once = ceil_div(turns, most_blocks), min(turns, _MOST_PAIRS_IN_A_THREAD)
    groups = ceil_div(turns, own_turns)
    # The blocks of a group have the same pairs, and write their tiles in turn.
    writers = min(most_blocks // groups, ceil_div(2 * schedule.most_tiles, groups * THREADS))

    def kernel(block: jax.Array, offsets: Any, _ready: Any, listed: TileList, scratch: Buffer, table: Buffer) -> None:
        group, writer = div_rem(block, writers)
        first_pair = group * (own_turns * THREADS)

        def add(turn: Index, sums: list[jax.Array]) -> list[jax.Array]:
            pair = turn * (at_once * THREADS) + strided_iota(at_once * THREADS)
            terms = schedule.measure(offsets, pair)
            terms = [*(where(pair < first_pair, x, 0) for x in terms[:-1]), *terms]
            return [sum(split(x, 0), start=total) for x, total in zip(terms, sums, strict=True)]

        def write(turn: Index, starts: list[jax.Array]) -> list[jax.Array]:
            """A thread first sums for a pair. Then it writes tiles, whose pairs it looks up in the table."""
            first = first_pair + turn * THREADS
            terms = schedule.measure(offsets, first + thread_index())[:-1]
            earlier, totals = zip(*block_scan(terms, scratch), strict=True)
            *places, entry_start = map(jnp.add, starts, earlier)
            place = sum(where(own > 0, x, 0) for own, x in zip(terms, places, strict=False))
            for row, value in enumerate([sum(earlier[:-1]), place, entry_start]):
                table.store(row, thread_index(), value=value)
            sync_threads()

            @pl.loop(0, ceil_div(jnp.maximum(ceil_div(sum(totals[:-1]), THREADS) - writer, 0), writers))
            def _(step: jax.Array) -> None:
                number = (step * writers + writer) * THREADS + thread_index()
                own = full(number.shape, 0, jnp.int32)
                for distance in (THREADS >> bit for bit in range(1, THREADS.bit_length())):
                    own += where(table.load(0, own + distance) <= number, distance, 0)
                index = number - table.load(0, own)
                for exists, tile in schedule.tiles_at(offsets, first + own, table.load(2, own), index):
                    for field in range(_LISTED):
                        listed.tiles.store(table.load(1, own) + index, field, value=tile[field], mask=exists)

            return [*map(jnp.add, starts, totals)]

        (x_start, x_rows), (y_start, y_rows) = ((side.load(0), side.load(pairs)) for side in offsets)
        zeros = [full((1, THREADS, 1), 0, dtype) for dtype in [jnp.int32] * (2 * classes + 2) + [jnp.float32]]
        sums = [total for _, total in block_scan(lax.fori_loop(0, ceil_div(turns, at_once), add, zeros), scratch)]
        before, (*counts, entries, float_entries) = sums[: classes + 1], sums[classes + 1 :]
        valid = (x_start == 0) & (y_start == 0) & (x_rows <= shape.x_capacity) & (y_rows <= shape.y_capacity)
        valid &= shape.has_room(entries, float_entries)
        starts = [x + sum(counts[:rank]) * (rank < classes) for rank, x in enumerate(before)]
        lax.fori_loop(0, jnp.where(valid, own_turns, 0), write, starts)

        @pl.when(block == 0)
        def _() -> None:
            written = [
                entries if x.fills == "entries" else schedule.extent(x.fills, x_rows, y_rows) for x in schedule.cuts
            ]
            for place, total in enumerate([sum(counts), 1, *written]):
                listed.totals.store(place, value=jnp.where(valid, total, 0), mask=thread_index() == 0)
            listed.claimed.store(thread_index(), value=0)

    sides = (schedule.most_tiles, _LISTED), (_WRITTEN + len(schedule.cuts),), (THREADS,)
    results = [TileList(*(Shape(x, jnp.int32) for x in sides))]
    scratch = Shared((2 * classes + 3, WARPS), jnp.int32), Shared((3, THREADS), jnp.int32)
    job = Job("schedule", kernel, [tuple(offsets), ready], results, groups * writers, scratch)
    (listed,), *other_results = launch_together(job, *(beside(job) for beside in others))
    return TileList(*map(InPlace, listed)), other_results
