"""The projection ``x @ w``, with a row for each row of x and each channel, and its derivatives.

It is a primitive for the sake of w's gradient, a sum over the rows of x that must leave out the spare ones.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from apitensor._array.dtypes import working_dtype
from apitensor._primitive.definition import Shape
from apitensor.ragged._trilinear import TrilinearForm

_WIDEST_FOR_KERNEL = 256


def project(x: jax.Array, w: jax.Array, precision: Any) -> jax.Array:
    hx, channels, hy = w.shape
    projection = jnp.matmul(x, w.reshape(hx, channels * hy), precision=precision)
    return projection.astype(x.dtype).reshape(len(x) * channels, hy)


def project_real_rows(x: jax.Array, w: jax.Array, x_offsets: jax.Array, *, precision: Any) -> jax.Array:
    """`project`, for derivatives. The spare rows of the result hold anything, and must get a cotangent of 0."""
    result = Shape((len(x) * w.shape[1], w.shape[2]), x.dtype)
    return _projection(x, w, x_offsets, result=result, precision=precision)


def projection_for_kernel(x: jax.Array, w: jax.Array, precision: Any) -> Any:
    """For a kernel's rule. Where our own kernel computes it, that shares a launch with the list of tiles."""
    from apitensor.pallas.ragged.match.projection import pending_projection

    by_library = _library_is_faster(x, w) or not (x.size and w.size)
    return project(x, w, precision) if by_library else pending_projection(x, w, precision)


def _projection_xla(x: jax.Array, w: jax.Array, offsets: jax.Array, *, result: Shape, precision: Any) -> jax.Array:
    return project(x, w, precision)


def _projection_kernel(x: jax.Array, w: jax.Array, offsets: jax.Array, *, result: Shape, **params: Any) -> jax.Array:
    from apitensor.pallas.ragged.match import projection

    return projection.project(x, lax.collapse(w, 1), **params).reshape(result.shape)


def _library_is_faster(x: Any, w: Any, *_: Shape, **params: Any) -> str | None:
    is_narrow_and_half = x.dtype == w.dtype != jnp.float32 and x.shape[1] <= _WIDEST_FOR_KERNEL
    return None if is_narrow_and_half else "the library's product is faster for float32 and for wide rows"


def _x_gradient(gradient: jax.Array, w: jax.Array, offsets: jax.Array, *, result: Shape, precision: Any) -> jax.Array:
    w = lax.collapse(w, 1)
    return jnp.matmul(gradient.reshape(len(result), w.shape[1]), w.T, precision=precision).astype(result.dtype)


def _by_row_of_x(gradient: jax.Array, x: jax.Array, w: Shape) -> jax.Array:
    return gradient.reshape(len(x), w.shape[1] * w.shape[2])


def _w_gradient(x: jax.Array, gradient: jax.Array, offsets: jax.Array, *, result: Shape, precision: Any) -> jax.Array:
    x = jnp.where((lax.iota(jnp.int32, len(x)) < offsets[-1])[:, None], x, 0)
    options = {"precision": precision, "preferred_element_type": working_dtype(x.dtype)}
    return jnp.matmul(x.T, _by_row_of_x(gradient, x, result), **options).astype(result.dtype).reshape(result.shape)


def _w_gradient_kernel(
    x: jax.Array, gradient: jax.Array, offsets: jax.Array, *, result: Shape, **params: Any
) -> jax.Array:
    from apitensor.pallas.ragged.match import projection

    total = projection.w_gradient(x, _by_row_of_x(gradient, x, result), offsets, **params)
    return total.astype(result.dtype).reshape(result.shape)


def _tf32_is_slow(x: Shape, *_: Shape, **params: Any) -> str | None:
    return "the library's TF32 product is faster when both operands are transposed" if x.dtype == jnp.float32 else None


_form = TrilinearForm()
_projection = _form.define(
    "match_projection", "xw->p", xla=_projection_xla, kernel=_projection_kernel, slower=_library_is_faster
)
# This is a plain dense product, which the GPU's own library does best.
_form.define("match_x_gradient", "pw->x", xla=_x_gradient, kernel=None)
_form.define("match_w_gradient", "xp->w", xla=_w_gradient, kernel=_w_gradient_kernel, slower=_tf32_is_slow)
