"""The one primitive behind every slice operation."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from apitensor._array.dtypes import DType
from apitensor._descriptions.windows import Placement, Plan, Run
from apitensor._formula.correct_rounding import rounding_correctly
from apitensor._formula.scalar_function import ScalarFunction
from apitensor._primitive.definition import XLA_VECTOR, Rules, Shape, define_primitive, jvp_through
from apitensor._primitive.sharding import Axes, resized
from apitensor.slices import _xla

# Below this a launch costs more than the work, and XLA can fuse the work into a neighbour. Tuned on an H200.
_FEWEST_ELEMENTS = 2**17


def _shape(*operands: Shape, plan: Plan, function: ScalarFunction, dtype: DType) -> Shape:
    return Shape(plan.shape if plan.target is None else operands[0].shape, dtype)


def _unsupported(*operands: Shape, members: int, **params: Any) -> str | None:
    from apitensor.pallas.gpu.ptx import elementwise

    return elementwise.why_not_in_kernel(params["function"], *operands, _shape(*operands, **params))


def _kernel(*operands: jax.Array, function: ScalarFunction, **params: Any) -> jax.Array:
    from apitensor.pallas.slices.apply import apply

    return apply(*operands, function=rounding_correctly(function), **params)


def _slower(*_: Shape, plan: Plan, members: int, **params: Any) -> str | None:
    is_scattered = _xla.has_traced_span(plan) or (members > 1 and plan.may_leave and plan.target is not None)
    if members * math.prod(plan.shape) < _FEWEST_ELEMENTS and not is_scattered:
        return "the window is so small that XLA, which can fuse it, is faster"
    # XLA is slow to fill, and copies an array of which it reads one window and writes another, or reads several.
    arrays = [window.array for window in plan.placements if any(run.along is not None for run in window.runs)]
    is_plain = len(set(arrays)) == len(arrays) > 1 and not plan.may_leave and math.prod(plan.shape) % XLA_VECTOR == 0
    if not is_scattered and (plan.target is None or is_plain):
        return "XLA is about as fast, and can fuse the work with its neighbours"
    return None


def _jvp(operands: Sequence[jax.Array], tangents: Sequence[Any], **params: Any) -> tuple[jax.Array, jax.Array | None]:
    result = apply(*operands, **params)
    if not jnp.issubdtype(result.dtype, jnp.inexact):
        return result, None
    return result, jvp_through(_xla.apply, operands, tangents, **params)[1]


def _transpose(cotangent: jax.Array, operands: Sequence[Any], **params: Any) -> list[jax.Array | None]:
    """For a linear function, such as the matrix-vector product of an iterative solver."""
    linear = {place: x for place, x in enumerate(operands) if isinstance(x, Shape)}

    def of_linear(values: dict[int, jax.Array]) -> jax.Array:
        return _xla.apply(*(values.get(place, x) for place, x in enumerate(operands)), **params)

    (cotangents,) = jax.linear_transpose(of_linear, linear)(cotangent)
    return [cotangents.get(place) for place in range(len(operands))]


def _axes(*operands: Shape, plan: Plan, **_: Any) -> Axes:
    """An axis of the space can be cut if every window that moves along it takes its array's axis whole."""
    runs: dict[tuple[int, int], set[Run]] = {}
    for window in plan.placements:
        for axis, run in enumerate(window.runs):
            runs.setdefault((window.array, axis), set()).add(run)
    wanted_whole = {
        run.along
        for (array, axis), taken in runs.items()
        for run in taken
        if taken != {Run("fixed", 0, operands[array].shape[axis], 1, run.along)}
    }
    labels = {place: run.along for place, (run, *_) in runs.items() if run.along not in wanted_whole}
    given = [tuple(labels.get((array, axis)) for axis in range(x.ndim)) for array, x in enumerate(operands)]
    space = tuple(axis if axis in labels.values() else None for axis in range(-len(plan.shape), 0))
    return Axes(given, [space if plan.target is None else given[0]])


def _resized(sizes: Mapping[Hashable, int], *_: Shape, plan: Plan, **params: Any) -> dict[str, Any]:
    def of_run(run: Run) -> Run:
        size = sizes.get(run.along, run.size)
        return run._replace(size=size, along=None if size == 1 else run.along)

    def shard(window: Placement) -> Placement:
        return window._replace(runs=tuple(map(of_run, window.runs)))

    shape = resized(plan.shape, tuple(range(-len(plan.shape), 0)), sizes)
    target = plan.target and shard(plan.target)
    return {"plan": plan._replace(shape=shape, sources=tuple(map(shard, plan.sources)), target=target)}


apply = define_primitive(
    "slices_apply",
    Rules(
        shape=_shape,
        xla=_xla.apply_quickly,
        kernel=_kernel,
        jvp=_jvp,
        transpose=_transpose,
        axes=_axes,
        resized=_resized,
        unsupported=_unsupported,
        slower=_slower,
        counts_members=True,
    ),
)
