"""The products that the main namespace and `linalg` share."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from apitensor._array.arguments.checks import as_count, as_int, as_ints, check_ndim, resolve_axes, resolve_axis
from apitensor._array.array import never_scalar
from apitensor._array.boundary import ArrayLike, view_like
from apitensor._array.eager.changing_sizes import summed
from apitensor._array.eager.dispatch import apply, apply_promoted, binary
from apitensor._array.execution import Formula
from apitensor._standard.manipulation import as_view, permuted


def _matmul(x1: jax.Array, x2: jax.Array) -> jax.Array:
    check_ndim("matmul", "x1", x1.shape, 1)
    check_ndim("matmul", "x2", x2.shape, 1)
    if x1.shape[-1] != x2.shape[-min(x2.ndim, 2)]:
        raise ValueError(f"matmul: x1 has shape {x1.shape} and x2 {x2.shape}; x1 needs as many columns as x2 has rows")
    return jnp.matmul(x1, x2)


def matmul(x1: ArrayLike, x2: ArrayLike, /) -> ArrayLike:
    """``x1 @ x2``. As in JAX, a GPU multiplies float32 in TF32 unless `jax.default_matmul_precision` says otherwise."""
    return binary(_matmul, x1, x2, careful=_product_of_views)


def _product_of_views(formula: Formula, operands: Sequence[Any]) -> Any:
    return apply(formula, *operands) if (result := summed(formula, operands)) is None else result


def matrix_transpose(x: ArrayLike, /) -> ArrayLike:
    """A view of `x` with its last two axes swapped."""
    view = as_view("matrix_transpose", x)
    check_ndim("matrix_transpose", "x", view.shape, 2)
    last = len(view.shape) - 1
    return view_like(permuted(view, (*range(last - 1), last, last - 1)), x)


def _tensordot(x1: jax.Array, x2: jax.Array, *, first: tuple[int, ...], second: tuple[int, ...]) -> jax.Array:
    first, second = (
        resolve_axes("tensordot", first, x1.ndim, "axes"),
        resolve_axes("tensordot", second, x2.ndim, "axes"),
    )
    sizes = [x1.shape[axis] for axis in first], [x2.shape[axis] for axis in second]
    if sizes[0] != sizes[1]:
        raise ValueError(f"tensordot: axes picks sizes {sizes[0]} of x1 and {sizes[1]} of x2; they must be equal")
    return jnp.tensordot(x1, x2, (first, second))


def tensordot(x1: ArrayLike, x2: ArrayLike, /, axes: int | tuple[Sequence[int], Sequence[int]] = 2) -> ArrayLike:
    """The sum of products over paired axes: the last `axes` of `x1` with the first of `x2`, or two lists of them."""
    if isinstance(axes, tuple | list):
        if len(axes) != 2:
            raise ValueError(f"tensordot: axes is {axes}; it must be an integer or a pair of sequences")
        first, second = (as_ints("tensordot", "axes", side) for side in axes)
    else:
        count = as_count("tensordot", "axes", axes)
        first, second = tuple(range(-count, 0)), tuple(range(count))
    return never_scalar(contract(x1, x2, first, second))


def contract(x1: Any, x2: Any, first: tuple[int, ...], second: tuple[int, ...]) -> ArrayLike:
    """The sum of products over the axes `first` of `x1` and `second` of `x2`."""
    is_like_matmul = first == (-1,) and second == (-getattr(x2, "ndim", 0),)
    if is_like_matmul and (result := summed(_matmul, (x1, x2))) is not None:
        return result
    return apply_promoted(_tensordot, x1, x2, first=first, second=second)


def vector_axis(function: str, x1: jax.Array, x2: jax.Array, axis: int) -> int:
    """`axis` counted from the end, where both operands must have it with the same size."""
    if axis >= 0:
        axis = resolve_axis(function, axis, max(x1.ndim, x2.ndim)) - max(x1.ndim, x2.ndim)
    resolve_axis(function, axis, min(x1.ndim, x2.ndim))
    if x1.shape[axis] != x2.shape[axis]:
        raise ValueError(f"{function}: x1 has shape {x1.shape} and x2 {x2.shape}; they must agree along axis {axis}")
    return axis


def _vecdot(x1: jax.Array, x2: jax.Array, *, axis: int) -> jax.Array:
    return jnp.vecdot(x1, x2, axis=vector_axis("vecdot", x1, x2, axis), precision=lax.Precision.HIGHEST)


def vecdot(x1: ArrayLike, x2: ArrayLike, /, *, axis: int = -1) -> ArrayLike:
    """``sum(conj(x1) * x2)`` along `axis`; the other axes broadcast."""
    axis, are_vectors = as_int("vecdot", "axis", axis), getattr(x1, "ndim", 0) == getattr(x2, "ndim", 0) == 1
    if are_vectors and (result := summed(_vecdot, (x1, x2), axis=axis)) is not None:
        return result
    return apply_promoted(_vecdot, x1, x2, axis=axis)
