"""What XLA prepares for attention's kernels."""

import jax
import jax.numpy as jnp

from apitensor._arithmetic import round_up
from apitensor._descriptions.attention import Ranges
from apitensor.pallas.gpu.plain.scheduler import Schedule, make_schedule, padded_rows
from apitensor.pallas.ragged.attention.tiling import Tiling

_MOST_TILE_ROWS = 256  # that a block keeps or streams at once


def as_column_values(x: jax.Array) -> jax.Array:
    """With so many zeros after its last axis that any tile of rows lies inside it."""
    spare = round_up(x.shape[-1], 64) + _MOST_TILE_ROWS - x.shape[-1]
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, spare)])


def schedule_of(ranges: Ranges, tiling: Tiling) -> Schedule:
    spare = padded_rows(len(ranges.first), tiling.warpgroups) - len(ranges.first)
    first, end, length = (jnp.pad(x, (0, spare)) for x in ranges)
    # Long sequences go first, so that short blocks fill the end. Blocks of one sequence stay together, and so share its
    # tiles in the L2 cache.
    priority = length if tiling.longest_first else None
    return make_schedule(first, end, priority, tiling.warpgroups)
