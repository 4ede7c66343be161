"""From windows to the static plan of an operation and its operands."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.core import Tracer

from apitensor.pallas.slices.windows import Placement, Plan, Run, whole
from apitensor.slices._window import Cut, Window


def common_shape(function: str, operands: Sequence[Any], out: Any) -> tuple[int, ...]:
    """The shape that the operands broadcast to: that of ``out`` if there is one."""
    shapes = [x.shape for x in operands]
    if out is None:
        try:
            return np.broadcast_shapes(*shapes)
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


def make_plan(
    shape: tuple[int, ...], captured: Sequence[Any], sources: Sequence[Any], out: Any, *, eager: bool
) -> tuple[Plan, list[Any], list[Any]]:
    """The plan, its arrays and its starts. Sources and ``out`` are windows or arrays.

    An array that comes several times is one operand: XLA would copy the destination if it came twice. In ``eager``
    code concrete starts are operands too, so that a new position compiles nothing.
    """
    arrays: list[Any] = []
    starts: list[Any] = []

    def place(x: Any) -> Placement:
        if not isinstance(x, Window):
            return whole(_number(arrays, x), x.shape)
        return Placement(_number(arrays, x._array), tuple(_run(cut, x.ndim, starts) for cut in x._cuts))

    def with_operands(window: Placement) -> Placement:
        runs = list(window.runs)
        for axis, (run, side) in enumerate(zip(runs, arrays[window.array].shape, strict=False)):
            if abs(run.reach) + 1 < side:
                runs[axis] = run._replace(origin="checked", start=len(starts))
                starts.append(run.start)
        return window._replace(runs=tuple(runs))

    target = None if out is None else place(out)
    windows = [Placement(_number(arrays, x), ()) for x in captured] + [place(x) for x in sources]
    overlaps = target is not None and any(_may_overlap(window, target) for window in windows)
    if eager:
        given, target = target, target and with_operands(target)
        windows = [target if target and window == given else with_operands(window) for window in windows]
    return Plan(shape, len(arrays), tuple(windows), target, overlaps), arrays, starts


def _run(cut: Cut, rank: int, starts: list[Any]) -> Run:
    along = None if cut.axis is None or cut.size == 1 else cut.axis - rank
    if isinstance(cut.start, Tracer):
        return Run("index" if cut.axis is None else "span", _number(starts, cut.start), cut.size, cut.step, along)
    return Run("fixed", cut.start, cut.size, cut.step, along)


def _number(objects: list[Any], x: Any) -> int:
    """The place of that very object in the list, to which it is added if need be."""
    for place, other in enumerate(objects):
        if other is x:
            return place
    objects.append(x)
    return len(objects) - 1


def _may_overlap(source: Placement, target: Placement) -> bool:
    """Whether the target may hold an element that is the source of another one."""
    return source.array == target.array and source != target and not any(map(_are_disjoint, source.runs, target.runs))


def _are_disjoint(a: Run, b: Run) -> bool:
    if a.origin != "fixed" or b.origin != "fixed":
        return False
    (a_low, a_high), (b_low, b_high) = (sorted((run.start, run.start + run.reach)) for run in (a, b))
    period = math.gcd(*(run.step for run in (a, b) if run.size > 1)) or 1
    return a_high < b_low or b_high < a_low or (a.start - b.start) % period != 0
