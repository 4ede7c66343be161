"""Some tokens' maxima in each of a run of documents, from tiles of scores in which documents end anywhere."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from apitensor._arithmetic import ceil_div
from apitensor.pallas.gpu.ptx.assembly import THREADS
from apitensor.pallas.gpu.ptx.buffer import Buffer
from apitensor.pallas.gpu.ptx.predicated_max import RunningMax, update_max
from apitensor.pallas.gpu.ptx.registers import WARP, full, steps_and_threads, thread_rows
from apitensor.pallas.gpu.running_max import warp_merge_max

_NEVER = 2**31 - 1  # the end row of the document after a run's last


class Progress(NamedTuple):
    """The document that a walk has reached."""

    best: RunningMax  # of each of a thread's tokens, within this document
    document: jax.Array
    first: jax.Array
    end: jax.Array
    next_end: jax.Array  # loaded a document early, and not yet clipped


@dataclasses.dataclass(frozen=True)
class Walk:
    """One warpgroup's. Bad offsets give nonsense, but are clipped to the documents' ``capacity``."""

    offsets: Buffer
    capacity: int
    last: jax.Array  # the document after the run
    first_token: jax.Array
    tokens: int
    real_tokens: jax.Array
    results: Sequence[Buffer]  # the maxima, and if wanted the winners, ``[documents, tokens]``

    def offset(self, document: jax.Array) -> jax.Array:
        return jnp.clip(self._load_offset(document), 0, self.capacity)

    def start(self, document: jax.Array) -> Progress:
        return self._begin(document, self.offset(document), self._load_offset(document + 1))

    def add_tile(self, origin: jax.Array, scores: jax.Array, progress: Progress) -> Progress:
        """``scores`` is ``[tokens, rows]``, for the rows from ``origin`` on. Tiles must follow each other."""

        def finish(at: Progress) -> Progress:
            self._store(at.document, warp_merge_max(at.best, (2, 1)))
            return self._begin(at.document + 1, at.end, at.next_end)

        def add_document(state: tuple[jax.Array, Progress]) -> tuple[jax.Array, Progress]:
            at, ends_here = state[1], state[1].end - scores.shape[1] <= origin
            at = at._replace(best=update_max(at.best, scores, origin, at.first, at.end))
            return ends_here, lax.cond(ends_here, finish, lambda at: at, at)

        return lax.while_loop(lambda state: state[0], add_document, (jnp.bool_(True), progress))[1]

    def finish(self, progress: Progress) -> None:
        """A run with no rows had no tile."""
        shape = ceil_div(self.tokens // WARP, 4), THREADS, 1
        pl.loop(progress.document, self.last)(lambda document: self._store(document, self._nothing(shape, -1)))

    def _load_offset(self, document: jax.Array) -> jax.Array:
        return self.offsets.load(jnp.minimum(document, len(self.offsets) - 1))

    def _nothing(self, shape: tuple[int, ...], winner: jax.Array | int) -> RunningMax:
        return [full(shape, -jnp.inf, jnp.float32), full(shape, winner, jnp.int32)][: len(self.results)]

    def _begin(self, document: jax.Array, first: jax.Array, end: jax.Array) -> Progress:
        end = jnp.where(document < self.last, jnp.clip(end, 0, self.capacity), _NEVER)
        best = self._nothing((1, THREADS, self.tokens // WARP), jnp.where(end > first, end - 1, -1))
        return Progress(best, document, first, end, self._load_offset(document + 2))

    def _store(self, document: jax.Array, merged: RunningMax) -> None:
        step, thread = steps_and_threads(len(merged[0]))
        tokens = self.first_token + thread_rows(((thread & 3) * (self.tokens // WARP) >> 2) + step)
        for out, value in zip(self.results, merged, strict=True):
            out.store(document, tokens, value=value, mask=tokens < self.real_tokens)
