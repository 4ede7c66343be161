"""What the 128 threads of a block work out together, from a single 32-bit value each."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from apitensor.pallas.mosaic.assembly import THREADS, Shape, assemble
from apitensor.pallas.mosaic.cards import interpreting
from apitensor.pallas.mosaic.memory import Buffer, Shared, synchronise
from apitensor.pallas.mosaic.registers import WARP, lanes, where

_WARPS = THREADS // WARP
_MOST_VALUES = 4

SCRATCH = Shared((_MOST_VALUES, _WARPS), jnp.int32)


def _running_sum_in_warp(values: jax.Array) -> jax.Array:
    add = "add.f32" if values.dtype == jnp.float32 else "add.s32"

    def text(total: list[str], value: list[str]) -> str:
        step = "shfl.sync.up.b32 other|exists, {0}, {1}, 0, -1; @exists {2} {0}, {0}, other;"
        steps = " ".join(step.format(total[0], 1 << bit, add) for bit in range(5))
        return f".reg .b32 other; .reg .pred exists; mov.b32 {total[0]}, {value[0]}; {steps}"

    return assemble(text, [values], [Shape(values.shape, values.dtype)])[0]


def _announce(values: Sequence[jax.Array], column: jax.Array | int, mask: jax.Array, scratch: Buffer) -> None:
    synchronise()  # Some threads may still be reading the last announcement.
    for row, x in enumerate(values):
        scratch.store(row, column, value=lax.bitcast_convert_type(x, jnp.int32), mask=mask)
    synchronise()


def running_sums(values: Sequence[jax.Array], scratch: Buffer) -> list[tuple[jax.Array, jax.Array]]:
    """For each: the sums over the threads before each thread, and the sum over all."""
    if interpreting():
        return [(sums - x, sums[0, -1, 0]) for x in values for sums in [lax.cumsum(x, axis=1)]]
    warp, within, results = lanes() >> 5, [*map(_running_sum_in_warp, values)], []
    _announce(within, warp, lanes() & (WARP - 1) == WARP - 1, scratch)
    for row, (x, sums) in enumerate(zip(values, within, strict=True)):
        totals = [lax.bitcast_convert_type(scratch.load(row, other), x.dtype) for other in range(_WARPS)]
        before = sum((where(warp > other, totals[other], 0) for other in range(_WARPS - 1)), start=sums - x)
        results.append((before, sum(totals[1:], start=totals[0])))
    return results


def pick(values: Sequence[jax.Array], chosen: jax.Array, scratch: Buffer) -> list[jax.Array]:
    """As scalars, the values of the one thread that is chosen."""
    if interpreting():
        return [x[0, jnp.argmax(chosen), 0] for x in values]
    _announce(values, 0, chosen, scratch)
    return [lax.bitcast_convert_type(scratch.load(row, 0), x.dtype) for row, x in enumerate(values)]
