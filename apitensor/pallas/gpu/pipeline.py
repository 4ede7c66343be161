"""A software pipeline, which copies tiles into shared memory ahead of their use."""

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
    """Runs ``fetch(step, slot)`` for the steps in order, ahead of their use. Each step must be taken, once.

    ``filled`` is the `Tiles` and `Patches` that a step fills. ``first`` fetches whatever else the first step needs. A
    ring that may be ``late`` leaves each later fetch to `overlap`, if two others are then in flight.

    Late rings can follow each other with no pause. ``link`` is then the number of steps that the earlier ones
    took, and that of the next, whose first steps this one fetches as if they were its own. It needs one step at least.
    """

    def __init__(
        self,
        steps: Index,
        fetch: Callable[[Any, Any], None],
        filled: Sequence[Any],
        first: Callable[[], None] | None = None,
        *,
        late: bool = False,
        link: tuple[Index, Index] | None = None,
    ) -> None:
        self._steps, self._stages, (self._before, self._further) = steps, filled[0].stages, link or (0, 0)
        self._by_tma = [x for x in filled if isinstance(x, Tiles) and x.barriers is not None]
        self._has_plain_copies = len(self._by_tma) < len(filled)
        self._is_late = late and self._stages >= FEWEST_STAGES_TO_OVERLAP
        self._fetch = fetch

        @pl.when(self._before == 0)
        def _() -> None:
            sync_threads()  # The last user of the slots may still be reading.
            if first is not None:
                pl.when(steps > 0)(first)
            if self._is_late:
                self._fetch_from(0, self._stages - 1, steps)
            if self._is_late and first is not None and not self._has_plain_copies:
                wait_for_copies(0)

    def _stage(self, step: Index) -> Index:
        return div_rem(self._before + step, self._stages)[1]

    def _fetch_from(self, first: Index, end: Index, steps: Index) -> None:
        """A group of copies for each, even if it is past the ``steps``."""

        @pl.loop(first, end)
        def _(step: jax.Array) -> None:
            no_unroll()
            pl.when(step < steps)(lambda: self._fetch(step, self._stage(step)))
            commit_copies()

    def wait(self, step: Any) -> Any:
        """The slot that holds this step's data. That of the step before is given up."""
        if not self._is_late:
            # The first step fills every slot, and each later one the slot that all threads have now left.
            pl.when(step > 0)(lambda: wait_for_copies(self._stages - 2) if self._has_plain_copies else sync_threads())
            self._fetch_from(jnp.where(step > 0, step + (self._stages - 1), 0), step + self._stages, self._steps)
            pl.when(step == 0)(lambda: wait_for_copies(self._stages - 1))
        elif self._has_plain_copies:
            wait_for_copies(self._stages - 2)
        for tiles in self._by_tma:
            tiles.wait_for_tma(self._stage(step))
        return self._stage(step)

    def overlap(self, step: Any) -> Callable[[], None] | None:
        """For the step's product."""

        def refill() -> None:
            if not self._has_plain_copies:
                sync_threads()
            first = step + (self._stages - 1)
            if not isinstance(self._further, int):  # The ring before went no further than this one's last step.
                first = jnp.where(step > 0, first, jnp.minimum(first, self._steps))
            self._fetch_from(first, step + self._stages, self._steps + self._further)

        return refill if self._is_late else None
