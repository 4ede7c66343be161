"""The loop that attention's three kernels share.

A block keeps 64 rows for each warpgroup, of one or two *resident* matrices, for a few heads. Past them it streams the
rows of two other matrices that they can see. Every matrix is ``[rows, heads * width]``.

    load the resident tiles of all the block's heads
    for each head:
        for each streamed head that belongs to it, and each tile of rows that the block can see:    # pipelined
            the kernel's step, masked only where some row does not see the whole tile
        store the result through the resident tile

Sequences share tiles, and 0 × NaN would carry a NaN from one into the others. So a block whose results are not finite
runs a second time, and then *sanitises* each streamed tile: it sets to 0 what is not finite.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from apitensor._arithmetic import Index, ceil_div, div_rem, quotient
from apitensor.pallas.gpu.launch import WARPGROUP, launch
from apitensor.pallas.gpu.plain import tiles
from apitensor.pallas.gpu.plain.masks import keep_columns
from apitensor.pallas.gpu.plain.pipeline import Pipeline, PipelineScratch
from apitensor.pallas.gpu.plain.scheduler import Schedule
from apitensor.pallas.gpu.plain.tiles import WARPGROUP_ROWS, Tile, Window
from apitensor.pallas.ragged.attention.heads import Heads
from apitensor.pallas.ragged.attention.tiling import Tiling

_State = TypeVar("_State")

_ALIGNMENT = 2  # of a step's first row, so that values for each of its rows can be loaded in pairs


class _Scratch(NamedTuple):
    resident: Any  # tiles, by warpgroup, head and matrix
    resident_is_full: Any  # a barrier for each warpgroup
    pipeline: PipelineScratch
    row_totals: Any  # the sum of each row's results, which shows what is not finite
    all_are_here: Any  # a barrier for the whole block


@dataclasses.dataclass(frozen=True)
class _Block:
    """What one warpgroup knows about its block."""

    tiling: Tiling
    scratch: _Scratch
    row: jax.Array  # this warpgroup's first
    first: jax.Array  # each of its rows sees the streamed rows from `first` up to `end`
    end: jax.Array
    unmasked: tuple[jax.Array, jax.Array]  # the streamed rows that all of them see
    start: jax.Array  # the first streamed row
    steps: jax.Array  # for each streamed head
    own_steps: tuple[jax.Array, jax.Array]  # those that hold a row which this warpgroup sees
    column_mask: Any  # None, or for each streamed row whether any row may see it

    def synchronize(self) -> None:
        if self.tiling.warpgroups > 1:
            plgpu.barrier_arrive(self.scratch.all_are_here)
            plgpu.barrier_wait(self.scratch.all_are_here)


@dataclasses.dataclass(frozen=True)
class Step:
    """One tile of each streamed matrix. A kernel waits for both and releases both, in order."""

    block: _Block
    pipeline: Pipeline
    number: jax.Array
    head: jax.Array  # of the streamed matrices
    row: jax.Array
    is_second_run: jax.Array

    def wait(self) -> list[Tile]:
        return self.pipeline.wait(self.number)

    def release(self, matrix: int) -> None:
        self.pipeline.release(self.number, matrix)

    def sanitise(self, *streamed: Tile) -> None:
        self.block.synchronize()

        @pl.when(lax.axis_index(WARPGROUP) == 0)
        def _() -> None:
            for tile in streamed:
                tile.update(lambda x: jnp.where(_is_finite(x.astype(jnp.float32)), x, 0))

        self.block.synchronize()

    def per_column(self, values: Any) -> jax.Array:
        """From a vector in global memory that has a value for each streamed row, and a tile of spare ones."""
        own = values.at[pl.ds(pl.multiple_of(self.row, _ALIGNMENT), self.block.tiling.streamed_rows)]
        return plgpu.load(own, layout=tiles.COLUMN_LAYOUT, optimized=False)

    def masked(self, scores: jax.Array, fill: float) -> jax.Array:
        block = self.block

        def mask(scores: jax.Array) -> jax.Array:
            if block.column_mask is not None:
                scores = jnp.where(tiles.in_each_row(self.per_column(block.column_mask), scores) != 0, scores, fill)
            return keep_columns(scores, block.first - self.row, block.end - self.row, fill)

        if block.column_mask is not None:
            return mask(scores)
        is_whole = (self.row >= block.unmasked[0]) & (self.row + scores.shape[1] <= block.unmasked[1])
        return lax.cond(is_whole, lambda scores: scores, mask, scores)


@dataclasses.dataclass(frozen=True)
class Head:
    """The work of one warpgroup on one head of the resident matrices."""

    block: _Block
    pipeline: Pipeline
    number: jax.Array
    part: Index  # of the results' columns
    resident: Sequence[Tile]
    first_step: jax.Array
    streamed_heads: tuple[jax.Array, int]  # the first, and how many
    is_second_run: jax.Array

    @property
    def rows(self) -> Any:
        return _rows_from(self.block.row)

    def per_row(self, values: Any) -> jax.Array:
        """From ``[heads, rows]`` in global memory."""
        return _per_row(values.at[self.number], self.block.row)

    def own_part(self, tile: Tile) -> Tile:
        strips = tile.tiled.shape[0] // self.block.tiling.parts
        return tile if self.block.tiling.parts == 1 else tile.some_strips(self.part * strips, strips)

    def zeros(self) -> jax.Array:
        strips, _, columns = self.own_part(self.resident[0]).tiled.shape
        return tiles.full((WARPGROUP_ROWS, strips * columns), 0)

    def loop(self, body: Callable[[Step, _State], _State], state: _State) -> _State:
        block, (first_head, heads) = self.block, self.streamed_heads
        # Sanitising takes all warpgroups, so on a second run none skips a step.
        begin = jnp.where(self.is_second_run, 0, block.own_steps[0])
        end = jnp.where(self.is_second_run, block.steps, block.own_steps[1])

        def over_tiles(turn: Index, state: _State) -> _State:
            def step(i: jax.Array) -> Step:
                number, row = self.first_step + turn * block.steps + i, block.start + i * block.tiling.streamed_rows
                return Step(block, self.pipeline, number, first_head + turn, row, self.is_second_run)

            def skip(i: jax.Array) -> None:
                for matrix in range(len(step(i).wait())):
                    step(i).release(matrix)

            if block.tiling.warpgroups == 1:
                return lax.fori_loop(0, block.steps, lambda i, state: body(step(i), state), state)
            pl.loop(0, begin)(skip)
            state = lax.fori_loop(begin, end, lambda i, state: body(step(i), state), state)
            pl.loop(end, block.steps)(skip)
            return state

        return over_tiles(0, state) if heads == 1 else lax.fori_loop(0, heads, over_tiles, state)


def _rows_from(row: jax.Array) -> Any:
    return pl.ds(pl.multiple_of(row, WARPGROUP_ROWS), WARPGROUP_ROWS)


def _per_row(values: Any, row: jax.Array) -> jax.Array:
    return plgpu.load(values.at[_rows_from(row)], layout=tiles.ROW_LAYOUT, optimized=False)


def _is_finite(x: jax.Array) -> jax.Array:
    return jnp.abs(x) < jnp.inf


def run_mainloop(
    name: str,
    kernel: Callable[..., Sequence[jax.Array]],
    *,
    resident: Sequence[Heads],
    streamed: Sequence[Heads],
    schedule: Schedule,
    column_mask: jax.Array | None,
    operands: Sequence[Any],
    results: Sequence[Heads],
    other_results: Sequence[jax.ShapeDtypeStruct] = (),
    tiling: Tiling,
) -> tuple[list[Heads], list[jax.Array]]:
    """``kernel(head, *operands, *other_results)`` gives an accumulator for each of ``results``.

    A result's matrix is a shape or `InPlace`. One that is None lies in the first result's matrix.
    """
    heads, width, dtype = resident[0].count, resident[0].width, resident[0].matrix.dtype
    warpgroups, per_block, runs = tiling.warpgroups, tiling.heads, len(schedule.any_first) // tiling.warpgroups
    group, turns = max(1, heads // streamed[0].count), max(1, streamed[0].count // heads)
    scratch = _Scratch(
        tiles.allocate_tiles(warpgroups * per_block * len(resident), WARPGROUP_ROWS, width, dtype),
        tiles.allocate_copy_barriers(warpgroups, per_block * len(resident), width),
        PipelineScratch.of(tiling.stages, tiling.streamed_rows, width, dtype, warpgroups),
        plgpu.SMEM((warpgroups, WARPGROUP_ROWS), jnp.float32),
        plgpu.Barrier(num_arrivals=warpgroups) if warpgroups > 1 else None,
    )

    def body(
        number: jax.Array,
        resident: Sequence[Heads],
        streamed: Sequence[Heads],
        schedule: Schedule,
        column_mask: Any,
        operands: Sequence[Any],
        results: Sequence[Heads],
        other_results: Sequence[Any],
        scratch: _Scratch,
    ) -> None:
        number, part = div_rem(number, tiling.parts) if tiling.parts > 1 else (number, 0)
        run, first_head = div_rem(number, heads // per_block)
        run, first_head = run if schedule.order is None else schedule.order[run], first_head * per_block
        warpgroup = lax.axis_index(WARPGROUP) if warpgroups > 1 else 0
        block = _describe_block(tiling, scratch, schedule, column_mask, run, warpgroup)

        def resident_tiles(head: Index) -> list[Tile]:
            first = (warpgroup * per_block + head) * len(resident)
            return [Tile.at(scratch.resident, first + matrix) for matrix in range(len(resident))]

        def streamed_head(turn: Index) -> jax.Array:
            return quotient(first_head * turns + turn, group)

        def streamed_window(x: Heads, step: Index) -> Window:
            turn, i = div_rem(step, block.steps) if per_block * turns > 1 else (0, step)
            return Window(x.matrix, block.start + i * tiling.streamed_rows, x.column_of(streamed_head(turn)))

        sources = [functools.partial(streamed_window, x) for x in streamed]
        steps = per_block * turns * block.steps
        pipeline = Pipeline(scratch.pipeline, tiling.stages, warpgroups, steps, sources)

        def run_block(is_second_run: jax.Array) -> jax.Array:
            """Gives whether any result is not finite."""
            for head in range(per_block):
                for tile, x in zip(resident_tiles(head), resident, strict=True):
                    window = Window(x.matrix, block.row, x.column_of(first_head + head))
                    tile.start_load(window, scratch.resident_is_full, warpgroup)
            tiles.commit_loads()
            pipeline.start()
            tiles.wait_for_loads(scratch.resident_is_full, warpgroup, later_groups=tiling.stages)

            def run_head(i: Index, total: jax.Array) -> jax.Array:
                among_streamed = streamed_head(i * turns), turns
                place = first_head + i, part, resident_tiles(i), i * turns * block.steps, among_streamed
                head = Head(block, pipeline, *place, is_second_run)
                for acc, tile, result in zip(
                    kernel(head, *operands, *other_results), head.resident, results, strict=False
                ):
                    matrix = results[0].matrix if result.matrix is None else result.matrix
                    column = result.column_of(head.number) + part * (width // tiling.parts)
                    head.own_part(tile).start_store(acc, Window(matrix, block.row, column))
                    total += acc.sum(1)
                return total

            total = tiles.full((WARPGROUP_ROWS,), 0)
            total = run_head(0, total) if per_block == 1 else lax.fori_loop(0, per_block, run_head, total)
            has_failed = _any_is_not_finite(block, warpgroup, total)
            tiles.wait_for_stores()
            return has_failed

        lax.while_loop(lambda run: run < 2, lambda run: jnp.where(run_block(run == 1), run + 1, 2), jnp.int32(0))

    return launch(
        name,
        body,
        [list(resident), list(streamed), schedule, column_mask, list(operands)],
        [list(results), list(other_results)],
        blocks=runs * (heads // per_block) * tiling.parts,
        scratch=[scratch],
        warpgroups=warpgroups,
        approx_math=True,
        lowering_semantics=plgpu.LoweringSemantics.Lane,
        reduction_scratch_bytes=0,
    )


def _describe_block(
    tiling: Tiling, scratch: _Scratch, schedule: Schedule, column_mask: Any, run: jax.Array, warpgroup: Index
) -> _Block:
    first_tile = run * tiling.warpgroups
    own, everyone = first_tile + warpgroup, [first_tile + other for other in range(tiling.warpgroups)]
    start = functools.reduce(jnp.minimum, [schedule.any_first[tile] for tile in everyone]) & -_ALIGNMENT
    end = functools.reduce(jnp.maximum, [schedule.any_end[tile] for tile in everyone])

    def steps_to(row: jax.Array) -> jax.Array:
        return ceil_div(jnp.maximum(row - start, 0), tiling.streamed_rows)

    own_end = steps_to(schedule.any_end[own])
    own_steps = jnp.minimum(quotient(schedule.any_first[own] - start, tiling.streamed_rows), own_end), own_end
    row, unmasked = own * WARPGROUP_ROWS, (schedule.all_first[own], schedule.all_end[own])
    ranges = _per_row(schedule.first, row), _per_row(schedule.end, row)
    return _Block(tiling, scratch, row, *ranges, unmasked, start, steps_to(end), own_steps, column_mask)


def _any_is_not_finite(block: _Block, warpgroup: Index, per_row: jax.Array) -> jax.Array:
    """In the whole block. Every warp reads all values, since Pallas's own sum across warps races between warpgroups."""
    totals = block.scratch.row_totals
    totals[warpgroup] = per_row
    block.synchronize()
    loaded = (plgpu.load(totals.at[i], layout=tiles.COLUMN_LAYOUT, optimized=False) for i in range(totals.shape[0]))
    found = ~_is_finite(functools.reduce(jnp.add, loaded).sum())
    pl.when(found)(block.synchronize)  # before the second run overwrites them
    return found
