"""The slice operations through XLA.

A window that is known to be inside its array is a slice, which XLA fuses. JAX would shift one that is not, so a window
that may leave its array is gathered and scattered, with the elements outside dropped.
"""

import functools
import math
import operator
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from apitensor._array.dtypes import DType, int64, missing_value
from apitensor._array.indexing.barriers import hidden, kept_apart
from apitensor._descriptions.windows import Bounds, Placement, Plan, Run, bounds, first_position, position_dtype
from apitensor._formula.correct_rounding import rounding_correctly
from apitensor._formula.scalar_function import ScalarFunction


class _Operands:
    """The arrays and starts of one call, read and written through its windows."""

    def __init__(self, plan: Plan, arrays: Sequence[jax.Array], starts: Sequence[jax.Array], inside: bool) -> None:
        self.plan, self.arrays, self.starts = plan, arrays, starts
        self.dtype = position_dtype(plan, arrays)
        box = Bounds({}, None) if inside else bounds(plan, [x.shape for x in arrays], starts, self.dtype)
        self.limits, self.exists = box.limits, box.exists

    def _first_positions(self, window: Placement) -> list[Any]:
        sides = self.arrays[window.array].shape
        return [first_position(*pair, self.starts, self.dtype) for pair in zip(window.runs, sides, strict=True)]

    def _corner(self, window: Placement) -> list[Any]:
        firsts = self._first_positions(window)
        return [first + min(run.reach, 0) for first, run in zip(firsts, window.runs, strict=True)]

    def _spread(self, runs: Sequence[Run]) -> list[int]:
        """A window's shape as it broadcasts to the space."""
        sizes = {run.along: run.size for run in runs}
        return [sizes.get(axis, 1) for axis in range(-len(self.plan.shape), 0)]

    def _points(self, window: Placement, listed: Collection[int]) -> jax.Array:
        """For a gather or scatter: a corner for each combination of positions on the ``listed`` axes."""
        grid = [window.runs[axis].size for axis in listed]
        positions = [jnp.full(grid, corner, self.dtype) for corner in self._corner(window)]
        for place, axis in enumerate(listed):
            run = window.runs[axis]
            positions[axis] += run.step * lax.broadcasted_iota(self.dtype, grid, place) - min(run.reach, 0)
        return jnp.stack(positions, -1) if positions else jnp.zeros(0, self.dtype)

    def inside(self, shape: Sequence[int], axes: Sequence[Any]) -> jax.Array | None:
        """Which elements have every window inside its array, in a ``shape`` that runs along the space's ``axes``."""
        masks = [] if self.exists is None else [jnp.broadcast_to(self.exists, shape)]
        for axis, (low, high) in self.limits.items():
            position = lax.broadcasted_iota(self.dtype, shape, list(axes).index(axis))
            masks.append((position >= low) & (position < high))
        return functools.reduce(operator.and_, masks) if masks else None

    def read(self, x: jax.Array, window: Placement) -> jax.Array:
        runs = window.runs
        if not runs:
            return x
        extents = [abs(run.reach) + 1 for run in runs]
        strides = [abs(run.step) for run in runs]
        listed = [axis for axis, run in enumerate(runs) if run.may_leave and run.along in self.limits]
        if listed:
            others = [axis for axis in range(x.ndim) if axis not in listed]
            numbers = lax.GatherDimensionNumbers(tuple(others), tuple(listed), tuple(range(x.ndim)))
            sizes = [1 if axis in listed else extent for axis, extent in enumerate(extents)]
            box = lax.gather(x, self._points(window, listed), numbers, sizes, mode="clip")
            strides = [1 if axis in listed else stride for axis, stride in enumerate(strides)]
        elif all(run.origin == "fixed" for run in runs):
            box = lax.slice(x, self._corner(window), np.add(self._corner(window), extents).tolist())
        else:
            corner = [jnp.asarray(position, self.dtype) for position in self._corner(window)]
            box = lax.dynamic_slice(x, corner, extents, allow_negative_indices=False)
        box = lax.slice(box, [0] * x.ndim, box.shape, strides)
        order = sorted(range(x.ndim), key=lambda axis: runs[axis].along or 0) if window.is_transposed else range(x.ndim)
        return _turned(box, runs, listed).transpose(*order).reshape(self._spread(runs))

    def write(self, x: jax.Array, window: Placement, values: jax.Array) -> jax.Array:
        runs = window.runs
        listed = [axis for axis, run in enumerate(runs) if abs(run.step) > 1 or run.along in self.limits]
        box = _turned(values.reshape([run.size for run in runs]), runs, listed)
        inside = self.inside([runs[axis].size for axis in listed], [runs[axis].along for axis in listed])
        if not runs:
            return box if inside is None else jnp.where(inside, box, x)
        if inside is None and not listed:
            corner = [jnp.asarray(position, self.dtype) for position in self._corner(window)]
            return lax.dynamic_update_slice(x, box, corner, allow_negative_indices=False)
        points = self._points(window, listed)
        if inside is not None:
            points = jnp.where(inside[..., None], points, -1)
        others = [axis for axis in range(x.ndim) if axis not in listed]
        numbers = lax.ScatterDimensionNumbers(tuple(others), tuple(listed), tuple(range(x.ndim)))
        # Only the points that are dropped repeat.
        return lax.scatter(x, points, box, numbers, unique_indices=True, mode="drop")


def _turned(box: jax.Array, runs: Sequence[Run], listed: Collection[int]) -> jax.Array:
    return lax.rev(box, [axis for axis, run in enumerate(runs) if run.step < 0 and axis not in listed])


def _wide_enough(plan: Plan, arrays: Sequence[jax.Array]) -> Any:
    return jax.enable_x64(jax.enable_x64.value or position_dtype(plan, arrays) == int64)


def is_all_inside(plan: Plan, arrays: Sequence[jax.Array], starts: Sequence[jax.Array]) -> jax.Array:
    """Whether no element is skipped, for a plan with traced starts."""
    with _wide_enough(plan, arrays):
        limits, exists = bounds(plan, [x.shape for x in arrays], starts, position_dtype(plan, arrays))
        conditions = [(low == 0) & (high == plan.shape[axis]) for axis, (low, high) in limits.items()]
        return functools.reduce(operator.and_, conditions if exists is None else [*conditions, exists])


def apply(*operands: jax.Array, plan: Plan, function: ScalarFunction, dtype: DType, inside: bool = False) -> jax.Array:
    """The operation, in a form that JAX can differentiate. ``inside`` promises that no element is skipped."""
    from apitensor.nn._fused import evaluate  # Not at the top, since `nn` imports this package.

    with _wide_enough(plan, operands[: plan.arrays]):
        call = _Operands(plan, operands[: plan.arrays], operands[plan.arrays :], inside)
        present = call.inside(plan.shape, range(-len(plan.shape), 0))

        def compute(target: Any = None) -> jax.Array:
            values = [call.read(target if x == plan.target else operands[x.array], x) for x in plan.sources]
            if present is not None:
                # A slope may be infinite at a skipped element, and this keeps the NaN out of the gradient.
                captured = len(function.jaxpr.constvars)
                values[captured:] = [jnp.where(present, x, lax.stop_gradient(x)) for x in values[captured:]]
            return jnp.broadcast_to(evaluate(function, *values).astype(dtype), plan.shape)

        if plan.target is None:
            return compute() if present is None else jnp.where(present, compute(), missing_value(dtype))
        target, result = kept_apart(operands[0], math.prod(plan.shape), compute)
        return hidden(call.write(target, plan.target, result))


def _opaque_if_shared(plan: Plan, place: int, x: jax.Array) -> jax.Array:
    """On a CPU, hide where an array comes from if several windows read it, as those of a stencil do.

    XLA would swap a window that was just written for the formula that wrote it, and copy out each of that one's windows
    to use them twice.
    """
    return hidden(x) if len({window for window in plan.sources if window.array == place}) > 1 else x


def apply_quickly(*operands: jax.Array, plan: Plan, function: ScalarFunction, members: int, **params: Any) -> jax.Array:
    """Like `apply`, with slices in place of gathers whenever the traced starts turn out to be in range."""
    operands = tuple(_opaque_if_shared(plan, place, x) for place, x in enumerate(operands))
    general = functools.partial(apply, plan=plan, function=rounding_correctly(function), **params)
    runs = [(run, side) for x in plan.placements for run, side in zip(x.runs, operands[x.array].shape, strict=False)]
    # Under vmap both branches would run, and then whole arrays be selected.
    if members > 1 or not has_traced_span(plan) or any(abs(run.reach) >= side for run, side in runs):
        return general(*operands)
    inside = is_all_inside(plan, operands[: plan.arrays], operands[plan.arrays :])
    return lax.cond(inside, functools.partial(general, inside=True), general, *operands)


def has_traced_span(plan: Plan) -> bool:
    return any(run.may_leave and run.along is not None for window in plan.placements for run in window.runs)
