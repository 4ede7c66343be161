"""The inner loop of a running maximum and argmax.

Pallas has no argmax, no predicated instruction and no jump into straight code. Its selects would run on the same unit
as the maxima, which is the busiest. A predicated multiply-add moves a position on another unit.
"""

import functools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from apitensor.pallas.gpu.devices import interpreting
from apitensor.pallas.gpu.grid import Shape
from apitensor.pallas.gpu.ptx.assembly import inline_ptx
from apitensor.pallas.gpu.ptx.registers import MMA_N, by_column, split, thread_index

# Strided arrays: [maxima] in float32, or [maxima, their int32 positions].
RunningMax = list[jax.Array]

_GROUP = 16  # columns. Only the groups in which a range begins or ends need a mask.


def update_max(best: RunningMax, scores: jax.Array, origin: jax.Array, first: jax.Array, end: jax.Array) -> RunningMax:
    """Fold some columns of a fragment into ``best``, whose vectors hold each thread's rows.

    Column j has the position ``origin + j``, which is never negative. Those from ``first`` up to ``end`` count, and of
    equal values the earlier keeps its position.
    """
    count, columns = len(best), scores.shape[1]
    groups = range(0, columns, _GROUP)

    def twin(best: RunningMax, step: Sequence[jax.Array]) -> RunningMax:
        position = origin + step[1]
        value = jnp.where((position >= first) & (position < end), step[0], -jnp.inf)
        return [lax.max(best[0], value), *(jnp.where(value > best[0], position, x) for x in best[1:])]

    def fold(new: Sequence[list[str]], values: list[str], group: int, *, masked: bool) -> Iterator[str]:
        guard, condition = ("@on ", ", on") if masked else ("", "")
        for column in (left + side for left in range(group, group + _GROUP, MMA_N) for side in (0, 1)):
            yield f"setp.le.s32 on, low, {column}; setp.gt.and.s32 on, high, {column}, on;" * masked
            for row, (top, *place) in enumerate(zip(*new, strict=True)):
                value = values[(row // 2 * columns + column) // MMA_N * 4 + row % 2 * 2 + column % 2]
                if place:
                    yield f"setp.gt{'.and' * masked}.f32 above, {value}, {top}{condition};"
                    yield f"@above mad.lo.s32 {place[0]}, {place[0]}, zero, {column};"
                yield f"{guard}max.NaN.f32 {top}, {top}, {value};"

    def jump(first: str, groups: range) -> str:
        """By bisection, to the group that holds the column ``first``."""
        if not (half := len(groups) // 2):
            return f"bra.uni part{groups[0]};"
        test = f"setp.ge.s32 on, {first}, {groups[half]}; @on bra.uni from{groups[half]};"
        return f"{test} {jump(first, groups[:half])} from{groups[half]}: {jump(first, groups[half:])}"

    def lines(*registers: list[str]) -> Iterator[str]:
        new, old = registers[:count], registers[count : 2 * count]
        values, (lane,), (own,), (first,), (end,) = registers[2 * count :]
        # ptxas cannot tell that `zero` is 0, so it keeps the multiply-add and does not make a select of it.
        yield f".reg .pred on, above; .reg .b32 zero, low, high; shr.u32 zero, {own}, 31;"
        yield f"sub.s32 low, {first}, {lane}; sub.s32 high, {end}, {lane};"
        yield from map("mov.b32 {}, {};".format, new[0], old[0])
        # Counted from the thread's first column, a position is a constant.
        places = [*zip(new[1], old[1], strict=True)] if count > 1 else []
        yield from (f"sub.s32 {place}, {before}, {own};" for place, before in places)
        yield f"setp.gt.s32 on, {first}, 0; @on bra.uni inside;"
        for group in groups:
            yield f"whole{group}: setp.lt.s32 on, {end}, {group + _GROUP}; @on bra.uni part{group};"
            yield from fold(new, values, group, masked=False)
        yield f"whole{columns}: bra.uni done; inside: {jump(first, groups)}"
        for group in groups:
            yield f"part{group}:"
            yield from fold(new, values, group, masked=True)
            yield f"setp.gt.s32 on, {end}, {group + _GROUP}; @on bra.uni whole{group + _GROUP}; bra.uni done;"
        yield "done:"
        yield from (f"add.s32 {place}, {place}, {own};" for place, _ in places)

    if interpreting():
        return functools.reduce(twin, zip(*(split(x, 0) for x in by_column(scores)), strict=True), best)
    lane = 2 * (thread_index() & 3)
    operands = [*best, scores, lane, origin + lane, first - origin, end - origin]
    return inline_ptx(lambda *names: " ".join(lines(*names)), operands, [Shape(x.shape, x.dtype) for x in best])
