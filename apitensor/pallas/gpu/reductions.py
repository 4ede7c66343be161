"""Reductions, prefix sums and broadcasts across the threads of a warp or a block, on strided arrays."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from apitensor._formula.approximation import approximately
from apitensor.pallas.gpu.devices import interpreting
from apitensor.pallas.gpu.ptx.barriers import sync_threads
from apitensor.pallas.gpu.ptx.buffer import Buffer, Shared
from apitensor.pallas.gpu.ptx.elementwise import convert, map_elements
from apitensor.pallas.gpu.ptx.registers import WARP, WARPS, split, thread_index, where
from apitensor.pallas.gpu.ptx.shuffles import shuffle, warp_scan

_MOST_VALUES = 4

SCAN_SCRATCH = Shared((_MOST_VALUES, WARPS), jnp.int32)
REDUCTION_SCRATCH = Shared((_MOST_VALUES, WARPS), jnp.float32)


def thread_reduce(operation: Callable[..., jax.Array], values: jax.Array, mask: jax.Array | None = None) -> jax.Array:
    """The sum or the maximum of the floats that each thread holds, in those vectors that ``mask`` allows."""
    fold = approximately(lambda *terms: functools.reduce(operation, terms))  # so a product and its sum are one FMA
    totals = map_elements(fold, *split(values, 2))
    if mask is not None:
        identity = -jnp.inf if operation is lax.max else 0
        totals = map_elements(lambda x, is_allowed: jnp.where(is_allowed, x, identity), totals, mask)
    return map_elements(fold, *split(totals, 0))


def warp_reduce(operation: Callable[..., jax.Array], values: jax.Array, threads: int) -> jax.Array:
    """For each step, reduce the vectors of every ``threads`` adjacent lanes to one element, which they all get."""
    total = functools.reduce(functools.partial(map_elements, operation), split(values, 2))
    for bit in range(threads.bit_length() - 1):
        total = map_elements(operation, total, shuffle(total, "bfly", 1 << bit))
    return total


warp_sum = functools.partial(warp_reduce, lax.add)


def reduce_across(
    operation: Callable[..., jax.Array], values: Sequence[jax.Array], threads: int, scratch: Buffer
) -> list[jax.Array]:
    """Reduce each of ``values``, one float32 in a thread, over every ``threads`` adjacent threads, which all get it.

    ``scratch`` is a `REDUCTION_SCRATCH`.
    """
    totals, warps = [warp_reduce(operation, x, min(threads, WARP)) for x in values], threads // WARP
    if warps <= 1:
        return totals
    warp = thread_index() >> 5
    _publish(totals, warp, thread_index() & (WARP - 1) == 0, scratch)
    return [warp_reduce(operation, scratch.load(row, warp & -warps, length=warps), 1) for row in range(len(totals))]


def block_reduce(
    operation: Callable[..., jax.Array], values: jax.Array, across: int, rows: int, scratch: Buffer
) -> jax.Array:
    """Reduce a strided array of one step down its columns, where the threads lie in rows of ``across``.

    Every ``rows`` rows give one result, which all their threads get. ``scratch`` has a row for each thread's vector.
    """
    length, dtype = values.shape[2], values.dtype
    values = convert(values, jnp.float32) if length * dtype.itemsize < 4 else values
    distances = [across << bit for bit in range(rows.bit_length() - 1)]
    for distance in (x for x in distances if x < WARP):
        values = map_elements(operation, values, shuffle(values, "bfly", distance))
    values, first = convert(values, dtype), max(across, WARP)
    if across * rows <= first:
        return values
    own = thread_index() & ~(first - across)  # Lanes that now hold equal values use one row of the scratch.
    sync_threads()  # Some threads may still be reading the last result.
    scratch.store(own, 0, value=values, mask=own == thread_index(), length=length)
    sync_threads()
    parts = [values, *(scratch.load(own ^ other, 0, length=length) for other in range(first, across * rows, first))]
    while len(parts) > 1:  # In pairs, so that every thread gets the same bits.
        parts = [map_elements(operation, *pair) for pair in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def _publish(values: Sequence[jax.Array], column: jax.Array | int, mask: jax.Array, scratch: Buffer) -> None:
    sync_threads()  # Some threads may still be reading the last values.
    for row, x in enumerate(values):
        scratch.store(row, column, value=lax.bitcast_convert_type(x, scratch.dtype), mask=mask)
    sync_threads()


def block_scan(values: Sequence[jax.Array], scratch: Buffer) -> list[tuple[jax.Array, jax.Array]]:
    """For each of ``values``, its exclusive prefix sum over the block's threads, and its total as a scalar.

    Each is a strided array with one int32 or float32 in a thread. ``scratch`` is a `SCAN_SCRATCH`.
    """
    if interpreting():
        return [(sums - x, sums[0, -1, 0]) for x in values for sums in [lax.cumsum(x, axis=1)]]
    warp, within, results = thread_index() >> 5, [*map(warp_scan, values)], []
    _publish(within, warp, thread_index() & (WARP - 1) == WARP - 1, scratch)
    for row, (x, sums) in enumerate(zip(values, within, strict=True)):
        totals = [lax.bitcast_convert_type(scratch.load(row, other), x.dtype) for other in range(WARPS)]
        before = sum((where(warp > other, totals[other], 0) for other in range(WARPS - 1)), start=sums - x)
        results.append((before, sum(totals[1:], start=totals[0])))
    return results
