"""The inner loop of a running maximum and argmax.

Pallas has no argmax and no predicated instruction. Its selects would run on the same unit as the maxima, which is
the busiest. A predicated multiply-add moves a position on another unit.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from apitensor.pallas.gpu.devices import interpreting
from apitensor.pallas.gpu.grid import Shape
from apitensor.pallas.gpu.ptx.assembly import batched, inline_ptx
from apitensor.pallas.gpu.ptx.registers import split

# Strided arrays: [maxima] in float32, or [maxima, their int32 positions].
RunningMax = list[jax.Array]


def update_max(best: RunningMax, values: jax.Array, positions: jax.Array, mask: jax.Array | None = None) -> RunningMax:
    """Fold each step of ``values`` into ``best``, which has one step. Of equal values, the earlier keeps its position.

    ``positions`` and ``mask`` have one element for each step. Positions are never negative.
    """

    def twin(best: RunningMax, step: Sequence[jax.Array]) -> RunningMax:
        value, position, *on = step
        value = jnp.where(on[0], value, -jnp.inf) if on else value
        return [lax.max(best[0], value), *(jnp.where(value > best[0], position, x) for x in best[1:])]

    def instructions(
        new: Sequence[list[str]], values: list[str], positions: list[str], mask: Sequence[str]
    ) -> Iterator[str]:
        for step, vector in enumerate(batched(values, len(new[0]))):
            guard, condition = (f"@{mask[step]} ", f", {mask[step]}") if mask else ("", "")
            for value, top, *place in zip(vector, *new, strict=True):
                if place:
                    yield f"setp.gt{'.and' * bool(mask)}.f32 above, {value}, {top}{condition};"
                    yield f"@above mad.lo.s32 {place[0]}, {place[0]}, zero, {positions[step]};"
                yield f"{guard}max.NaN.f32 {top}, {top}, {value};"

    def text(*registers: list[str]) -> str:
        new, old, (values, positions, *mask) = registers[:count], registers[count : 2 * count], registers[2 * count :]
        moves = map("mov.b32 {}, {};".format, itertools.chain(*new), itertools.chain(*old))
        # ptxas cannot tell that `zero` is 0, so it keeps the multiply-add and does not make a select of it.
        start = f".reg .pred above; .reg .b32 zero; shr.u32 zero, {positions[0]}, 31;" * (count > 1)
        return " ".join([start, *moves, *instructions(new, values, positions, mask[0] if mask else ())])

    operands, count = [values, positions, *([] if mask is None else [mask])], len(best)
    if interpreting():
        return functools.reduce(twin, zip(*(split(x, 0) for x in operands), strict=True), best)
    return inline_ptx(text, [*best, *operands], [Shape(x.shape, x.dtype) for x in best], pure=True)
