"""What the threads of a warp or a block work out together."""

import functools
from collections.abc import Callable, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax

from apitensor.pallas.mosaic.assembly import THREADS, Shape, assemble
from apitensor.pallas.mosaic.cards import interpreting
from apitensor.pallas.mosaic.maths import convert, on_each
from apitensor.pallas.mosaic.memory import Buffer, Shared, synchronise
from apitensor.pallas.mosaic.registers import WARP, lanes, split, where

_WARPS = THREADS // WARP
_MOST_VALUES = 4

SCRATCH = Shared((_MOST_VALUES, _WARPS), jnp.int32)


def from_thread(values: jax.Array, mode: Literal["down", "bfly"], distance: int) -> jax.Array:
    """The lanes of the thread that is ``distance`` further on in the warp, or whose number differs by that bit.

    A thread that has no such partner keeps its own. Each must hold whole words of 32 bits.
    """
    if values.dtype == jnp.bool_:
        return convert(from_thread(convert(values, jnp.uint8), mode, distance), jnp.bool_)
    if interpreting():
        own = jnp.arange(THREADS)
        return values[:, own ^ distance if mode == "bfly" else own + distance * (own % WARP + distance < WARP)]

    def shuffle(to: str, source: str) -> str:
        if values.dtype.itemsize < 8:
            return f"shfl.sync.{mode}.b32 {to}, {source}, {distance}, 31, -1;"
        halves = " ".join(f"shfl.sync.{mode}.b32 {half}, {half}, {distance}, 31, -1;" for half in ("low", "high"))
        return f"mov.b64 {{low, high}}, {source}; {halves} mov.b64 {to}, {{low, high}};"

    def text(out: list[str], words: list[str]) -> str:
        return " ".join([".reg .b32 low, high;", *map(shuffle, out, words)])

    return assemble(text, [values], [Shape(values.shape, values.dtype)])[0]


def across_neighbours(operation: Callable[..., jax.Array], values: jax.Array, threads: int) -> jax.Array:
    """For each step, the sum or maximum of the vectors of each ``threads`` threads of a warp, in all of those."""
    total = functools.reduce(functools.partial(on_each, operation), split(values, 2))
    for bit in range(threads.bit_length() - 1):
        total = on_each(operation, total, from_thread(total, "bfly", 1 << bit))
    return total


sum_of_neighbours = functools.partial(across_neighbours, lax.add)


def of_rows(
    operation: Callable[..., jax.Array], values: jax.Array, across: int, rows: int, scratch: Buffer
) -> jax.Array:
    """For one step of lanes that lie in rows of ``across`` threads: each ``rows`` rows reduced, in all of them.

    ``scratch`` has a row for each thread's vector.
    """
    length, dtype = values.shape[2], values.dtype
    values = convert(values, jnp.float32) if length * dtype.itemsize < 4 else values
    distances = [across << bit for bit in range(rows.bit_length() - 1)]
    for distance in (x for x in distances if x < WARP):
        values = on_each(operation, values, from_thread(values, "bfly", distance))
    values, first = convert(values, dtype), max(across, WARP)
    if across * rows <= first:
        return values
    own = lanes() & ~(first - across)  # The threads of a warp that hold the same share a place.
    synchronise()  # Some threads may still be reading the last result.
    scratch.store(own, 0, value=values, mask=own == lanes(), length=length)
    synchronise()
    parts = [values, *(scratch.load(own ^ other, 0, length=length) for other in range(first, across * rows, first))]
    while len(parts) > 1:  # In pairs, so that every thread gets the same bits.
        parts = [on_each(operation, *pair) for pair in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def largest(counts: jax.Array) -> jax.Array:
    """As a scalar, the largest of lanes of int32 in this warp, or perhaps in the block: the end for a loop."""
    if interpreting():
        return counts.max()

    def text(out: list[str], own: list[str]) -> str:
        steps = "".join(f"max.s32 {out[0]}, {out[0]}, {other}; " for other in own[1:])
        return f"mov.b32 {out[0]}, {own[0]}; {steps}redux.sync.max.s32 {out[0]}, {out[0]}, -1;"

    return assemble(text, [counts], [Shape((), jnp.int32)])[0]


def running_sums_in_thread(values: jax.Array) -> jax.Array:
    """For lanes of single int32: the sum of each step and those before it."""
    if interpreting():
        return lax.cumsum(values, axis=0)

    def text(sums: list[str], terms: list[str]) -> str:
        return " ".join(map("add.s32 {}, {}, {};".format, sums, terms, ["0", *sums]))

    return assemble(text, [values], [Shape(values.shape, values.dtype)], pure=True)[0]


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
    """For each of some single 32-bit values: the sums over the threads before each thread, and the sum over all."""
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
