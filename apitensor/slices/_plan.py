"""From views to the static plan of an operation and its operands."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from apitensor._array.dtypes import DType, check_same_kind, missing_value
from apitensor._array.indexing import read_write
from apitensor._array.indexing.views import View, layers_of, number
from apitensor._descriptions.windows import Placement, Plan, Run
from apitensor._formula.scalar_function import ScalarFunction
from apitensor._primitive.report import report_unless
from apitensor.slices import _rules, _xla


def common_shape(function: str, operands: Sequence[Any], out: Any) -> tuple[int, ...]:
    """The shape that the operands broadcast to: that of ``out`` if there is one."""
    shapes = [x.shape for x in operands]
    if out is None:
        try:
            return jnp.broadcast_shapes(*shapes)
        except ValueError:
            listed = ", ".join(map(str, shapes))
            raise ValueError(f"{function}: the operands have shapes {listed}, which do not broadcast") from None
    for shape in shapes:
        # As in a NumPy assignment, leading axes of size 1 may be spare.
        sides = (1,) * (len(shape) - len(out.shape)) + out.shape
        if any(side not in (1, wanted) for side, wanted in zip(reversed(shape), reversed(sides), strict=False)):
            raise ValueError(
                f"{function}: an operand has shape {shape}, which does not broadcast to out's shape {out.shape}"
            )
    return out.shape


def operate(
    name: str, function: ScalarFunction, dtype: DType, target: View | None, sources: Sequence[View], overlaps: bool
) -> jax.Array:
    """The base of ``target`` with the function's values in it, or with no target, those values.

    The views are of JAX arrays, and the first sources are the scalars that the function captured. It gives ``dtype``.
    """
    shape = common_shape(name, sources, target)
    if target is not None:
        check_same_kind(name, dtype, target.dtype)
        dtype = target.dtype
    if math.prod(shape) == 0:
        return jnp.zeros(shape, dtype) if target is None else target.base
    if target is not None and (len(target.layers) > 1 or target.part):  # No one window holds its elements.
        return read_write.write(target, operate(name, function, dtype, View(read_write.read(target)), sources, False))
    plan, arrays, starts = _make_plan(shape, target, sources, len(function.jaxpr.constvars), overlaps)
    if plan.may_leave:
        message = f"{name}: a traced start puts part of a window outside its array"
        report_unless(_xla.is_all_inside(plan, arrays, starts), message)
    if any(arrays[x.array].size == 0 for x in plan.placements if x.runs):
        return jnp.full(shape, missing_value(dtype)) if target is None else target.base
    result = _rules.apply(*arrays, *starts, plan=plan, function=function, dtype=dtype)
    return result if target is None else result.reshape(target.base.shape)


def _as_window(source: View, target: View | None) -> View:
    """``source`` with one layer. What no window on its base can give is read first."""
    *outer, last = layers_of(source)
    # XLA would copy all of a destination that also came in another shape.
    clashes = target and source.base is target.base and last.frame.source != layers_of(target)[0].frame.source
    if source.part or last.frame.is_broadcast or clashes:
        return View(read_write.read(source))
    return View(read_write.read(View(source.base, tuple(outer))), (last,))


def _make_plan(
    shape: tuple[int, ...], target: View | None, sources: Sequence[View], captured: int, overlaps: bool
) -> tuple[Plan, list[jax.Array], list[jax.Array]]:
    """The plan, its arrays and its starts. The space has its axes in the order in which the target's array has them."""
    shaped: dict[tuple[int, tuple[int, ...]], jax.Array] = {}
    arrays: list[jax.Array] = []
    starts: list[jax.Array] = []
    cuts = layers_of(target)[0].frame.cuts if target else ()
    moving = [cut.axis - len(shape) for cut in cuts if cut.axis is not None and cut.size != 1]
    renamed = dict(zip(moving, sorted(moving), strict=True))

    def place(window: View) -> Placement:
        ((frame, given),), runs = layers_of(window), []
        for cut, start in zip(frame.cuts, given, strict=True):
            along = None if cut.axis is None or cut.size == 1 else cut.axis - len(frame.shape)
            run = Run("fixed", start, cut.size, cut.step, along and renamed.get(along, along))
            runs.append(run if type(start) is int else run._replace(origin=cut.origin, start=number(starts, start)))
        array = shaped.setdefault((id(window.base), frame.source), window.base.reshape(frame.source))
        return Placement(number(arrays, array), tuple(runs))

    destination = None if target is None else place(target)
    windows = [_as_window(x, target) for x in sources[captured:]]
    placements = [Placement(number(arrays, x.base), ()) for x in sources[:captured]] + list(map(place, windows))
    space = list(shape)
    for axis, new_axis in renamed.items():
        space[new_axis] = shape[axis]
    overlaps = overlaps and any(x.array == 0 and x != destination for x in placements)
    return Plan(tuple(space), len(arrays), tuple(placements), destination, overlaps), arrays, starts
