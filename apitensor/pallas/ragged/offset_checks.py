"""Checking a search's offsets inside its kernel, so that the check takes no launch of its own."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from apitensor.pallas.arithmetic import Index, ceil_div
from apitensor.pallas.mosaic.assembly import THREADS
from apitensor.pallas.mosaic.memory import Buffer, synchronise
from apitensor.pallas.mosaic.registers import FRAGMENT_ROWS, across_rows, column_numbers, full, lanes
from apitensor.pallas.ragged.pairs import PairShape
from apitensor.pallas.ragged.search import Search

MOST_VERDICTS = 32
_CHECKED_AT_ONCE = 1024


def check_share(search: Search, shape: PairShape, share: Index, verdicts: Buffer) -> None:
    """Write 1 into ``verdicts[share]`` if that share of the offsets is bad, else 0."""
    faults = _faults(search.query_offsets, shape.x_capacity, share, len(verdicts))
    faults |= _faults(search.document_offsets, shape.y_capacity, share, len(verdicts))
    verdicts.store(share, value=0, mask=lanes() == 0)
    synchronise()
    verdicts.store(share, value=1, mask=faults)


def all_hold(verdicts: Buffer) -> Any:
    """A scalar, or a strip of a fragment."""
    if len(verdicts) == 1:
        return verdicts.load(0) == 0
    shares = column_numbers((FRAGMENT_ROWS, MOST_VERDICTS))
    return across_rows(jnp.max, verdicts.load(shares, mask=shares < len(verdicts))) == 0


def _faults(offsets: Buffer, capacity: int, share: Index, shares: int) -> jax.Array:
    """Lanes, of which one at least is true unless the offsets hold."""
    count = len(offsets) - 1

    def add_falls(step: jax.Array, faults: jax.Array) -> jax.Array:
        base = (step * shares + share) * _CHECKED_AT_ONCE
        places = [base + first + lanes() for first in range(0, min(count, _CHECKED_AT_ONCE), THREADS)]
        for start, end in [[offsets.load(at + side, mask=at < count) for side in (0, 1)] for at in places]:
            faults |= end < start
        return faults

    at_the_ends = full((1, THREADS, 1), (offsets.load(0) != 0) | (offsets.load(count) > capacity), bool)
    return lax.fori_loop(0, ceil_div(count, _CHECKED_AT_ONCE * shares), add_falls, at_the_ends)
