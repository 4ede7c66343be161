"""The match matrices as JAX primitives.

With p the projection ``x @ w``, the sum of ``g * (p @ y.T)`` over all pairs is linear in each of g, p and y, and its
partial derivatives are the matrices and their two gradients. `match` adds the projection and the activation.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax

from apitensor._array.dtypes import working_dtype
from apitensor._descriptions.pairs import PairShape
from apitensor._formula.scalar_function import ScalarFunction
from apitensor._primitive.definition import Rules, Shape, define_primitive, jvp_through
from apitensor.ragged._match import xla
from apitensor.ragged._match.projection import project, project_real_rows, projection_for_kernel
from apitensor.ragged._match.xla import activate
from apitensor.ragged._trilinear import TrilinearForm, bilinear_tangent, why_no_product_kernel


def _match_projected_kernel(*operands: jax.Array, **params: Any) -> Any:
    from apitensor.pallas.ragged.match.forward import match_projected

    return match_projected(*operands, **params)


def _gradients_kernel(*operands: Any, result: Shape | None = None, **params: Any) -> list[jax.Array]:
    from apitensor.pallas.ragged.match.backward import gradients

    return gradients(*operands, **params)


_form = TrilinearForm()
_match_projected = _form.define("match_projected", "py->g", xla=xla.matrices, kernel=_match_projected_kernel)
_form.define(
    "match_projection_gradient",
    "gy->p",
    xla=xla.projection_gradient,
    kernel=lambda g, y, *offsets, **params: _gradients_kernel(g, None, y, *offsets, **params)[0],
)
_form.define(
    "match_y_gradient",
    "gp->y",
    xla=xla.y_gradient,
    kernel=lambda g, p, *offsets, **params: _gradients_kernel(g, p, None, *offsets, **params)[0],
)
_matrices_tangent = _form.define_tangent("match", "g", gradients_kernel=_gradients_kernel)


def _unrounded(result: Shape) -> Shape:
    return Shape(result.shape, working_dtype(result.dtype))


def _finish(
    scores: jax.Array, offsets: Any, captured: Any, activation: ScalarFunction | None, result: Shape, shape: PairShape
) -> jax.Array:
    activated = scores if activation is None else activate(activation, scores, offsets, shape, captured)
    return activated.astype(result.dtype)


def _match_xla(
    x: jax.Array,
    w: jax.Array,
    y: jax.Array,
    x_offsets: jax.Array,
    y_offsets: jax.Array,
    *captured: jax.Array,
    activation: ScalarFunction | None,
    result: Shape,
    shape: PairShape,
    precision: Any,
) -> jax.Array:
    projection, offsets = project(x, w, precision), (x_offsets, y_offsets)
    scores = xla.matrices(projection, y, *offsets, result=_unrounded(result), shape=shape, precision=precision)
    return _finish(scores, offsets, captured, activation, result, shape)


def _match_kernel(
    x: jax.Array,
    w: jax.Array,
    y: jax.Array,
    x_offsets: jax.Array,
    y_offsets: jax.Array,
    *captured: jax.Array,
    activation: ScalarFunction | None,
    result: Shape,
    shape: PairShape,
    precision: Any,
) -> jax.Array:
    from apitensor.pallas.gpu.ptx import elementwise
    from apitensor.pallas.ragged.match import forward
    from apitensor.pallas.ragged.projecting import can_project

    offsets, pairs = (x_offsets, y_offsets), len(x_offsets) - 1
    if activation is not None and elementwise.why_not_in_kernel(activation):
        scores = _match_kernel(
            x, w, y, *offsets, activation=None, result=_unrounded(result), shape=shape, precision=precision
        )
        return _finish(scores, offsets, captured, activation, result, shape)
    params: dict[str, Any] = {"activation": activation, "result": result, "shape": shape}
    if result.size and can_project(x, w, y, shape, pairs):
        return forward.match_channels(x, w, y, *offsets, *captured, **params)
    if forward.projects_well(x, w, shape, pairs, precision):
        return forward.match_one_channel(x, w, y, *offsets, *captured, precision=precision, **params)
    projection = projection_for_kernel(x, w, precision)
    return forward.match_projected(projection, y, *offsets, *captured, precision=precision, **params)


def _match_jvp(
    operands: Sequence[jax.Array],
    tangents: Sequence[Any],
    *,
    activation: ScalarFunction | None,
    result: Shape,
    **params: Any,
) -> tuple[jax.Array, jax.Array]:
    (x, w, y, *offsets), (dx, dw, dy) = operands[:5], tangents[:3]
    projected = functools.partial(project_real_rows, x_offsets=offsets[0], precision=params["precision"])
    projection, projection_tangent = projected(x, w), bilinear_tangent(projected, (x, w), (dx, dw))
    params["result"] = result if activation is None else _unrounded(result)
    if params["shape"].has_long_x(len(offsets[0]) - 1):  # To project again in the kernel costs less than to read it.
        scores = match(x, w, y, *offsets, activation=None, **params)
    else:
        scores = _match_projected(projection, y, *offsets, **params)
    tangent = _matrices_tangent((projection, y, *offsets), (projection_tangent, dy), **params)
    if activation is None:
        return scores, tangent

    def finish(scores: jax.Array, *captured: jax.Array) -> jax.Array:
        return _finish(scores, offsets, captured, activation, result, params["shape"])

    return jvp_through(finish, (scores, *operands[5:]), (tangent, *tangents[5:]))


# (x, w, y, x's offsets, y's offsets, *what the activation captured)
match = define_primitive(
    "match_matrix",
    Rules(
        shape=lambda *operands, result, **params: result,
        xla=_match_xla,
        kernel=_match_kernel,
        jvp=_match_jvp,
        unsupported=why_no_product_kernel,
    ),
)
