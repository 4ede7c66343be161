"""Running maxima in lanes, and if wanted the positions that gave them."""

import functools
import itertools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from apitensor.pallas.mosaic.assembly import THREADS, Shape, assemble, runs_of
from apitensor.pallas.mosaic.cards import interpreting
from apitensor.pallas.mosaic.exchange import from_thread
from apitensor.pallas.mosaic.registers import full, lanes, rearranged, repeated, split, where

# The maxima in float32, and perhaps their positions.
Best = list[jax.Array]


def nothing(shape: tuple[int, ...], *, with_positions: bool) -> Best:
    return [full(shape, -jnp.inf, jnp.float32), full(shape, 2**31 - 1, jnp.int32)][: 1 + with_positions]


def choose(condition: jax.Array, chosen: Best, other: Best) -> Best:
    return [where(condition, *both) for both in zip(chosen, other, strict=True)]


def better(old: Best, new: Best) -> Best:
    """Of equal values the lower position wins, and beside a NaN the new one."""
    positions = [
        where((old[0] > new[0]) | ((old[0] == new[0]) & (kept < other)), kept, other)
        for kept, other in zip(old[1:], new[1:], strict=True)
    ]
    return [lax.max(old[0], new[0]), *positions]


def raised(best: Best, values: jax.Array, positions: jax.Array, mask: jax.Array | None = None) -> Best:
    """One step of maxima, after each step of ``values``. A position is taken only for a value above the maximum."""

    def twin(best: Best, step: Sequence[jax.Array]) -> Best:
        value, position, *on = step
        value = jnp.where(on[0], value, -jnp.inf) if on else value
        return [lax.max(best[0], value), *(jnp.where(value > best[0], position, x) for x in best[1:])]

    def instructions(
        new: Sequence[list[str]], values: list[str], positions: list[str], mask: Sequence[str]
    ) -> Iterator[str]:
        """Under predicates, since a choice would take the unit that the maxima keep busy."""
        for step, run in enumerate(runs_of(values, len(new[0]))):
            guard, condition = (f"@{mask[step]} ", f", {mask[step]}") if mask else ("", "")
            for value, top, *place in zip(run, *new, strict=True):
                if place:
                    yield f"setp.gt{'.and' * bool(mask)}.f32 above, {value}, {top}{condition};"
                    yield f"@above mad.lo.s32 {place[0]}, {place[0]}, zero, {positions[step]};"
                yield f"{guard}max.NaN.f32 {top}, {top}, {value};"

    def text(*registers: list[str]) -> str:
        new, old, (values, positions, *mask) = registers[:count], registers[count : 2 * count], registers[2 * count :]
        moves = map("mov.b32 {}, {};".format, itertools.chain(*new), itertools.chain(*old))
        start = f".reg .pred above; .reg .b32 zero; shr.u32 zero, {positions[0]}, 31;" * (count > 1)
        return " ".join([start, *moves, *instructions(new, values, positions, mask[0] if mask else ())])

    operands, count = [values, positions, *([] if mask is None else [mask])], len(best)
    if interpreting():
        return functools.reduce(twin, zip(*(split(x, 0) for x in operands), strict=True), best)
    return assemble(text, [*best, *operands], [Shape(x.shape, x.dtype) for x in best], pure=True)


def across_threads(best: Best, distances: Sequence[int]) -> Best:
    """Over the threads whose numbers differ by those bits, from the highest. The result has a step for each value.

    Each exchange halves a thread's vector while it can, and the thread with the bit set keeps the second half.
    """
    for distance in distances:
        own = given = best
        if half := best[0].shape[2] // 2:
            low, high = ([rearranged(x, (1, THREADS, half), np.arange(half) + at) for x in best] for at in (0, half))
            is_high = repeated(lanes() & distance, half) != 0
            own, given = choose(is_high, high, low), choose(is_high, low, high)
        best = better(own, [from_thread(x, "bfly", distance) for x in given])
    return [rearranged(x, (x.shape[2], THREADS, 1), np.arange(x.shape[2])) for x in best]
