"""A persistent launch over the tile scheduler's list, for kernels of one warpgroup on `Buffer`s."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from apitensor._arithmetic import Index, div_rem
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
    waves: int = 1  # of blocks. With several, the GPU evens out tiles of unequal length, but more pipelines drain.


@dataclasses.dataclass(frozen=True)
class Pending:
    """An operand that is still to be computed, by a job that runs while the tiles are listed."""

    job: Job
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
    listed, made = list_tiles(schedule, offsets, *(x.job for x in jax.tree.leaves(operands) if isinstance(x, Pending)))
    operands = jax.tree.map(lambda x: made.pop(0)[0].reshape(x.shape) if isinstance(x, Pending) else x, operands)
    most_blocks = tiling.waves * resident_blocks(scratch, tiling.blocks_per_sm)
    workers = max(1, min(schedule.useful_blocks(results), most_blocks // pieces))

    def kernel(block: jax.Array, operands: Any, listed: TileList, results: Any, scratch: Any) -> None:
        worker, piece = div_rem(block, pieces)

        def tile_of(turn: Index) -> PairTile:
            """Every other round goes backwards, which evens out a list that is sorted."""
            return listed.load(turn * workers + worker + (turn & 1) * (workers - 1 - 2 * worker))

        def visit(state: tuple[jax.Array, PairTile]) -> tuple[jax.Array, PairTile]:
            (turn, pair), following = state, tile_of(state[0] + 1)
            steps = work(pair._replace(following=following), piece, operands, results, scratch)
            return turn + 1, following._replace(steps_before=pair.steps_before + (0 if steps is None else steps))

        wait_for_last_launch()
        first = tile_of(0)._replace(steps_before=jnp.int32(0))
        if prologue is not None:
            prologue(piece, operands, scratch)
            commit_copies()
            wait_for_copies(0)
        lax.while_loop(lambda state: state[1].span_length >= 0, visit, (jnp.int32(0), first))
        listed.fill_spare(results, block, workers * pieces)

    return launch(name, kernel, [operands], [listed, list(results)], blocks=workers * pieces, scratch=[scratch])[1]
