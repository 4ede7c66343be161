"""Running maxima in strided arrays, with their argmax if it is wanted. `update_max` folds in new values."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from apitensor._descriptions.ranking import ranks_before
from apitensor.pallas.gpu.ptx.assembly import THREADS
from apitensor.pallas.gpu.ptx.predicated_max import RunningMax
from apitensor.pallas.gpu.ptx.registers import as_steps, broadcast, full, permute_registers, thread_index, where
from apitensor.pallas.gpu.ptx.shuffles import shuffle


def initial_max(shape: tuple[int, ...], *, with_positions: bool) -> RunningMax:
    return [full(shape, -jnp.inf, jnp.float32), full(shape, 2**31 - 1, jnp.int32)][: 1 + with_positions]


def select_max(condition: jax.Array, chosen: RunningMax, other: RunningMax) -> RunningMax:
    return [where(condition, *both) for both in zip(chosen, other, strict=True)]


def merge_max(old: RunningMax, new: RunningMax) -> RunningMax:
    """The larger of the two. Of equal values the lower position wins, and beside a NaN the new position does."""
    positions = [where(ranks_before(old, new), old[1], new[1])] if len(old) > 1 else []
    return [lax.max(old[0], new[0]), *positions]


def warp_merge_max(best: RunningMax, distances: Sequence[int]) -> RunningMax:
    """Merge the maxima of the lanes whose numbers differ by the bits in ``distances``, which go from the highest down.

    This is a reduce-scatter. While a vector has several elements, each shuffle halves it, and the lane with the bit
    set keeps the second half. The result has a step for each element that is left.
    """
    for distance in distances:
        own = given = best
        if half := best[0].shape[2] // 2:
            shape = 1, THREADS, half
            low, high = ([permute_registers(x, shape, np.arange(half) + at) for x in best] for at in (0, half))
            is_high = broadcast(thread_index() & distance, half) != 0
            own, given = select_max(is_high, high, low), select_max(is_high, low, high)
        best = merge_max(own, [shuffle(x, "bfly", distance) for x in given])
    return [as_steps(x) for x in best]
