"""A multistage software pipeline, which copies tiles into shared memory some steps ahead of their use.

    pipeline = Pipeline(steps, fetch, [tiles])
    for step in range(steps):
        acc = matmul(left, tiles[pipeline.wait(step)], acc, overlap=pipeline.overlap(step))

All threads both copy and compute: there is no warp specialisation.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from apitensor._arithmetic import Index, div_rem
from apitensor.pallas.gpu.ptx.barriers import commit_copies, no_unroll, sync_threads, wait_for_copies
from apitensor.pallas.gpu.ptx.tiles import Tiles

FEWEST_STAGES_TO_OVERLAP = 3


class Pipeline:
    """Calls ``fetch(step, stage)`` for the steps in order, ahead of their use. Call `wait` once for each step.

    ``buffers`` are the `Tiles` and `UnalignedTiles` that a step fills, and ``prologue`` fetches whatever else the first
    step needs. With ``overlapped`` and three stages or more, a stage is refilled during the matmul, by `overlap`, and
    not before it, by `wait`.

    Overlapped pipelines can follow each other without draining. ``chain`` is then the number of steps that the earlier
    ones took, and the number that the next one will take. This one fetches the next one's first steps as if they came
    after its own. A chained pipeline must have at least one step.
    """

    def __init__(
        self,
        steps: Index,
        fetch: Callable[[Any, Any], None],
        buffers: Sequence[Any],
        prologue: Callable[[], None] | None = None,
        *,
        overlapped: bool = False,
        chain: tuple[Index, Index] | None = None,
    ) -> None:
        self._steps, self._stages, (self._earlier_steps, self._next_steps) = steps, buffers[0].stages, chain or (0, 0)
        self._by_tma = [x for x in buffers if isinstance(x, Tiles) and x.barriers is not None]
        self._uses_cp_async = len(self._by_tma) < len(buffers)
        self._is_overlapped = overlapped and self._stages >= FEWEST_STAGES_TO_OVERLAP
        self._fetch = fetch

        @pl.when(self._earlier_steps == 0)
        def _() -> None:
            sync_threads()  # The last user of the stages may still be reading.
            if prologue is not None:
                pl.when(steps > 0)(prologue)
            if self._is_overlapped:
                self._fetch_from(0, self._stages - 1, steps)
            if self._is_overlapped and prologue is not None and not self._uses_cp_async:
                wait_for_copies(0)

    def _stage(self, step: Index) -> Index:
        return div_rem(self._earlier_steps + step, self._stages)[1]

    def _fetch_from(self, first: Index, end: Index, steps: Index) -> None:
        """Fetch the steps in a range. Those past ``steps`` commit an empty group, so that waits can count groups."""

        @pl.loop(first, end)
        def _(step: jax.Array) -> None:
            no_unroll()
            pl.when(step < steps)(lambda: self._fetch(step, self._stage(step)))
            commit_copies()

    def wait(self, step: Any) -> Any:
        """Wait for this step's data, and return its stage. The stage of the step before is released."""
        if not self._is_overlapped:
            # The first step fills every stage, and each later one the stage that all threads have now left.
            pl.when(step > 0)(lambda: wait_for_copies(self._stages - 2) if self._uses_cp_async else sync_threads())
            self._fetch_from(jnp.where(step > 0, step + (self._stages - 1), 0), step + self._stages, self._steps)
            pl.when(step == 0)(lambda: wait_for_copies(self._stages - 1))
        elif self._uses_cp_async:
            wait_for_copies(self._stages - 2)
        for tiles in self._by_tma:
            tiles.wait_for_tma(self._stage(step))
        return self._stage(step)

    def overlap(self, step: Any) -> Callable[[], None] | None:
        """What this step's `matmul` should run while it multiplies: the refill of the stage that was released."""

        def refill() -> None:
            if not self._uses_cp_async:
                sync_threads()
            first = step + (self._stages - 1)
            if not isinstance(self._next_steps, int):  # The pipeline before fetched no further than this one's end.
                first = jnp.where(step > 0, first, jnp.minimum(first, self._steps))
            self._fetch_from(first, step + self._stages, self._steps + self._next_steps)

        return refill if self._is_overlapped else None
