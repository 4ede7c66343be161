"""Where windows lie in their arrays: what the slice operations share with their kernel.

An operation runs over a *space*, the shape that its windows broadcast to. Each axis of each array either stays at one
position or moves along one axis of the space. A position is a number in the plan or, if it may change, an operand.
"""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from apitensor._array.dtypes import DType, int32, int64

# Positions are clamped to an axis and its reach on either side, so sums of a few of them still fit in int32.
_LARGEST_NARROW_REACH = 2**29

# "fixed": `start` is the position. Otherwise `start` numbers an operand, which is "checked" to be in range, or is the
# traced start of a "span", or a traced "index", which counts from the end when negative.
Origin = Literal["fixed", "checked", "span", "index"]


class Run(NamedTuple):
    """The positions that a window takes on one axis of its array."""

    origin: Origin
    start: int
    size: int = 1
    step: int = 1
    along: int | None = None  # the axis of the space, counted from the end, if `size` is not 1

    @property
    def may_leave(self) -> bool:
        return self.origin in ("span", "index")

    @property
    def reach(self) -> int:
        """From the first position to the last."""
        return (self.size - 1) * self.step


class Placement(NamedTuple):
    """A window: the number of its array among the operands, and a run for each of that array's axes."""

    array: int
    runs: tuple[Run, ...]

    @property
    def is_transposed(self) -> bool:
        """Whether it has the axes of the space in another order, which a target never has."""
        axes = [run.along for run in self.runs if run.along is not None]
        return axes != sorted(axes)


class Plan(NamedTuple):
    """An operation's operands are `arrays` arrays, then the starts. The target, if any, is in array 0."""

    shape: tuple[int, ...]
    arrays: int
    sources: tuple[Placement, ...]
    target: Placement | None
    overlaps: bool  # an element of the target may be a source of another one

    @property
    def placements(self) -> tuple[Placement, ...]:
        return self.sources if self.target is None else (*self.sources, self.target)

    @property
    def may_leave(self) -> bool:
        return any(run.may_leave for placement in self.placements for run in placement.runs)


class Bounds(NamedTuple):
    """The box of the space in which every window is inside its array."""

    limits: dict[int, tuple[jax.Array, jax.Array]]  # the first position and the end, for axes that have any
    exists: jax.Array | None  # whether the runs that do not move are inside; None if that is certain


def whole(array: int, shape: tuple[int, ...]) -> Placement:
    """All of an array, broadcast as usual."""
    runs = (Run("fixed", 0, size, 1, None if size == 1 else axis - len(shape)) for axis, size in enumerate(shape))
    return Placement(array, tuple(runs))


def position_dtype(plan: Plan, arrays: Sequence[Any]) -> DType:
    """A dtype that holds every position, within an axis and within a flattened array."""
    reaches = [abs(run.reach) for placement in plan.placements for run in placement.runs]
    sides = [side for x in arrays for side in x.shape]
    sizes = [math.prod(x.shape) // 2 for x in arrays]
    return int32 if max(math.prod(plan.shape) // 2, *reaches, *sides, *sizes) <= _LARGEST_NARROW_REACH else int64


def first_position(run: Run, side: int, starts: Sequence[jax.Array], dtype: DType) -> Any:
    """Where a run starts on an axis of ``side``. A start that is far outside is brought nearer, but stays outside."""
    if run.origin == "fixed":
        return run.start
    start = starts[run.start]
    if run.may_leave:
        far, held = side + abs(run.reach) + 1, jnp.iinfo(start.dtype)
        low, high = (np.asarray(bound, start.dtype) for bound in (max(-far, held.min), min(far, held.max)))
        start = lax.min(lax.max(start, low), high)
    start = start.astype(dtype)
    return lax.select(start < 0, start + side, start) if run.origin == "index" else start


def bounds(plan: Plan, shapes: Sequence[tuple[int, ...]], starts: Sequence[jax.Array], dtype: DType) -> Bounds:
    limits: dict[int, tuple[Any, Any]] = {}
    exists = None
    for placement in plan.placements:
        for run, side in zip(placement.runs, shapes[placement.array], strict=False):
            if not run.may_leave:
                continue
            start = first_position(run, side, starts, dtype)
            if run.along is None:
                inside = (start >= 0) & (start < side)
                exists = inside if exists is None else exists & inside
                continue
            start = start if run.step > 0 else side - 1 - start  # as seen from the other end
            low, high = limits.get(run.along, (0, run.size))
            low = jnp.maximum(low, _steps_to_cover(-start, abs(run.step)))
            limits[run.along] = low, jnp.minimum(high, _steps_to_cover(side - start, abs(run.step)))
    return Bounds(limits, exists)


def _steps_to_cover(distance: jax.Array, step: int) -> jax.Array:
    """Exact where it is positive, and at most 0 elsewhere."""
    return distance if step == 1 else lax.div(distance + (step - 1), np.asarray(step, distance.dtype))
