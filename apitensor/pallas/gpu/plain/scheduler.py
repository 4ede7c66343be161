"""A tile scheduler for work in which each row of one matrix meets a range of rows of another.

A block keeps consecutive rows of the first, wherever their sequences start, so short sequences share a block. It
streams the rows of the second that any of them meets, a tile for each step. XLA works out the schedule, so that a
program computes it once for all the launches that have the same ranges.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from apitensor._arithmetic import round_up
from apitensor.pallas.gpu.plain.tiles import WARPGROUP_ROWS

_NO_ROW = 2**31 - 1


class Schedule(NamedTuple):
    first: jax.Array  # [rows]: each row meets the streamed rows from `first` up to `end`
    end: jax.Array
    # For each warpgroup's rows: what any of them meets, and what all of them meet, each from a start up to an end.
    any_first: jax.Array
    any_end: jax.Array
    all_first: jax.Array
    all_end: jax.Array
    order: jax.Array | None  # the runs of a block's rows, in the order in which they are to start


def padded_rows(rows: int, warpgroups: int) -> int:
    """How many ranges a schedule needs."""
    return round_up(rows, warpgroups * WARPGROUP_ROWS)


def make_schedule(first: jax.Array, end: jax.Array, priority: jax.Array | None, warpgroups: int) -> Schedule:
    """An empty range has ``first >= end``. Blocks start in descending order of their rows' highest ``priority``."""
    is_empty = first >= end
    firsts, ends = (
        x.reshape(-1, WARPGROUP_ROWS) for x in (jnp.where(is_empty, _NO_ROW, first), jnp.where(is_empty, 0, end))
    )
    order = None
    if priority is not None:
        order = jnp.argsort(priority.reshape(-1, warpgroups * WARPGROUP_ROWS).max(1), descending=True).astype(jnp.int32)
    return Schedule(first, end, firsts.min(1), ends.max(1), firsts.max(1), ends.min(1), order)
