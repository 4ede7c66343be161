"""A persistent launch over the tile scheduler's list, for kernels of one warpgroup on `Buffer`s.

The first wave of blocks takes most of the list, round by round. Smaller waves follow, and the GPU starts each of their
blocks where another has ended. So the tiles are taken in the order of the list, and the SMs end together.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from apitensor._arithmetic import Index, ceil_div, unravel
from apitensor.pallas.gpu.launch import wait_for_last_launch
from apitensor.pallas.gpu.ptx.barriers import commit_copies, wait_for_copies
from apitensor.pallas.gpu.ptx.launch import Job, launch, resident_blocks
from apitensor.pallas.gpu.tile_scheduler import PairTile, Schedule, TileList, list_tiles


class Tiling(NamedTuple):
    """How a kernel cuts up its work."""

    rows: int  # of a tile
    columns: int  # of a step of its mainloop
    stages: int = 2
    blocks_per_sm: int = 4  # the most that the kernel's registers allow
    # Later waves of blocks even out tiles of unequal length, but more pipelines drain.
    waves: int | None = 1  # None gives each tile a block of its own.


@dataclasses.dataclass(frozen=True)
class Pending:
    """An operand that is still to be computed, by a job that runs while the tiles are listed."""

    job_beside: Callable[[Job], Job]
    shape: tuple[int, ...]
    dtype: Any

    def __len__(self) -> int:
        return self.shape[0]


def launch_persistent(
    name: str,
    work: Callable[..., Index | None],
    operands: Any,
    results: Sequence[jax.ShapeDtypeStruct],
    offsets: Sequence[jax.Array],
    schedule: Schedule,
    tiling: Tiling,
    *,
    scratch: Any,
    pieces: int = 1,
    prologue: Callable[..., None] | None = None,
) -> list[jax.Array]:
    """Run ``work(pair, piece, operands, results, scratch)`` for each tile of each pair, and each of ``pieces``.

    The first results are those of the schedule's cuts. A block keeps to one piece, and ``prologue(piece, operands,
    scratch)`` may start copies for it. If ``work`` chains its pipelines, it returns the number of steps that it took.
    """
    if not any(x.size for x in results):
        return [jnp.zeros(x.shape, x.dtype) for x in results]
    jobs = [x.job_beside for x in jax.tree.leaves(operands) if isinstance(x, Pending)]
    listed, made = list_tiles(schedule, offsets, *jobs, ready=() if prologue is None else operands)
    operands = jax.tree.map(lambda x: made.pop(0)[0].reshape(x.shape) if isinstance(x, Pending) else x, operands)
    workers, waves = schedule.useful_blocks(results), 1
    if tiling.waves is not None:
        resident = max(1, resident_blocks(scratch, tiling.blocks_per_sm) // pieces)
        workers, waves = min(workers, resident), min(tiling.waves, ceil_div(workers, resident))
    blocks = waves * workers * pieces

    def kernel(block: jax.Array, operands: Any, listed: TileList, results: Any, scratch: Any) -> None:
        wave, worker, piece = unravel(block, (waves, workers, pieces))
        if prologue is not None:
            prologue(piece, operands, scratch)
            commit_copies()
        wait_for_last_launch()
        start, end = _share_of_wave(listed, wave, waves, workers)

        def number(turn: Index) -> jax.Array:
            """Every other round goes backwards, which evens out a list that is sorted."""
            return start + turn * workers + worker + (turn & 1) * (workers - 1 - 2 * worker)

        def visit(state: tuple[jax.Array, PairTile, PairTile]) -> tuple[jax.Array, PairTile, PairTile]:
            turn, pair, loading = state
            following, loading = loading.or_end(number(turn + 1) >= end), listed.start_load(number(turn + 2))
            steps = work(pair._replace(following=following), piece, operands, results, scratch)
            steps_before = pair.steps_before + (0 if steps is None else steps)
            return turn + 1, following._replace(steps_before=steps_before), loading

        def visit_alone() -> None:
            work(first, piece, operands, results, scratch)

        first, second = listed.start_load(number(0)).or_end(number(0) >= end), listed.start_load(number(1))
        listed.fill_spare(results, block, blocks)
        if prologue is not None:
            wait_for_copies(0)
        if tiling.waves is None:
            pl.when(first.span_length >= 0)(visit_alone)
        else:
            state = jnp.int32(0), first._replace(steps_before=jnp.int32(0)), second
            lax.while_loop(lambda state: state[1].span_length >= 0, visit, state)

    return launch(name, kernel, [operands], [listed, list(results)], blocks=blocks, scratch=[scratch])[1]


def _share_of_wave(listed: TileList, wave: jax.Array, waves: int, workers: int) -> tuple[Index, jax.Array]:
    """Each wave but the last leaves a quarter of the remaining tiles, which fill the gaps as its blocks end."""

    def start_of(wave: jax.Array, count: jax.Array) -> jax.Array:
        return jnp.maximum(count - (count >> 2 * wave), jnp.minimum(count, wave * workers))

    count = listed.load_count()
    if waves == 1:
        return 0, count
    start = start_of(wave, listed.load_count(mask=wave > 0))  # so that the first wave need not wait for this load
    return start, jnp.where(wave < waves - 1, start_of(wave + 1, count), count)
