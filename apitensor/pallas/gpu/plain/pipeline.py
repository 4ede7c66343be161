"""A pipeline of tiles that all warpgroups of a block read.

Each step of a mainloop takes one tile from each of several sources. The tiles follow each other through one ring of
stages, and a stage is filled again as soon as every warpgroup has released it. The last warpgroup starts the copies,
so no registers go to a producer.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from apitensor._arithmetic import Index, div_rem
from apitensor.pallas.gpu.launch import WARPGROUP
from apitensor.pallas.gpu.plain import tiles
from apitensor.pallas.gpu.plain.tiles import Tile, Window


class PipelineScratch(NamedTuple):
    tiles: Any
    is_full: Any  # a barrier for each stage
    is_released: Any  # likewise, for the warpgroups before the last; None if there are none

    @classmethod
    def of(cls, stages: int, rows: int, width: int, dtype: Any, warpgroups: int) -> "PipelineScratch":
        is_released = plgpu.Barrier(num_arrivals=warpgroups - 1, num_barriers=stages) if warpgroups > 1 else None
        is_full = tiles.allocate_copy_barriers(stages, 1, width)
        return cls(tiles.allocate_tiles(stages, rows, width, dtype), is_full, is_released)


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """Every warpgroup must `wait` for every tile and `release` it, both in order."""

    scratch: PipelineScratch
    stages: int
    warpgroups: int
    steps: jax.Array
    sources: Sequence[Callable[[Any], Window]]  # each gives the place of its tile for a step

    def start(self) -> None:
        @pl.when(self._is_last_warpgroup())
        def _() -> None:
            for stage in range(self.stages):
                self._fill(stage, 0, stage)

    def wait(self, step: jax.Array) -> list[Tile]:
        stages = [self._stage(step, source) for source in range(len(self.sources))]
        for stage in stages if self.scratch.is_full is not None else stages[-1:]:
            tiles.wait_for_loads(self.scratch.is_full, stage, later_groups=self.stages - len(stages))
        return [Tile.at(self.scratch.tiles, stage) for stage in stages]

    def release(self, step: jax.Array, source: int) -> None:
        stage = self._stage(step, source)

        def refill() -> None:
            if self.warpgroups > 1:
                plgpu.barrier_wait(self.scratch.is_released.at[stage])
            self._fill(stage, step, source + self.stages)

        if self.warpgroups == 1:
            refill()
        else:
            lax.cond(
                self._is_last_warpgroup(), refill, lambda: plgpu.barrier_arrive(self.scratch.is_released.at[stage])
            )

    def _is_last_warpgroup(self) -> Any:
        return self.warpgroups == 1 or lax.axis_index(WARPGROUP) == self.warpgroups - 1

    def _stage(self, step: jax.Array, source: int) -> jax.Array:
        return div_rem(step * len(self.sources) + source, self.stages)[1]

    def _fill(self, stage: Index, step: Index, tiles_ahead: int) -> None:
        steps_ahead, source = divmod(tiles_ahead, len(self.sources))

        @pl.when(step + steps_ahead < self.steps)
        def _() -> None:
            window = self.sources[source](step + steps_ahead)
            Tile.at(self.scratch.tiles, stage).start_load(window, self.scratch.is_full, stage)

        tiles.commit_loads()
