"""The part of the `linalg` extension that needs no factorisation of its own: products, diagonals and norms."""

import functools
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp

from apitensor._array.arguments.checks import Axes, as_axes, as_int, check_choice, check_ndim, resolve_axes
from apitensor._array.boundary import ArrayLike, view_like
from apitensor._array.dtypes import DType, DTypeLike, floating_dtype, working_dtype
from apitensor._array.eager.dispatch import apply, apply_promoted
from apitensor._array.extremes import restore_nan
from apitensor._array.indexing import views
from apitensor._array.indexing.read_write import read
from apitensor._standard.decompositions import on_matrices
from apitensor._standard.linear_algebra import vector_axis
from apitensor._standard.manipulation import as_view
from apitensor._standard.precision import rounded_once
from apitensor._standard.scaling import is_too_small, mended, ratio, root_in_range, with_gradient
from apitensor._standard.statistics import kept_if, terms, total_dtype


@rounded_once
def _cross(x1: jax.Array, x2: jax.Array, *, axis: int) -> jax.Array:
    axis = vector_axis("cross", x1, x2, axis)
    if x1.shape[axis] != 3:
        raise ValueError(f"cross: the vectors have {x1.shape[axis]} components; they must have 3")
    return jnp.linalg.cross(x1, x2, axis=axis)


def cross(x1: ArrayLike, x2: ArrayLike, /, *, axis: int = -1) -> ArrayLike:
    """The cross product of the 3-vectors along `axis`; the other axes broadcast."""
    return apply_promoted(_cross, x1, x2, axis=as_int("cross", "axis", axis))


def diagonal(x: ArrayLike, /, *, offset: int = 0) -> ArrayLike:
    """A read-only view of the diagonal of each matrix, `offset` places above the main one."""
    view = as_view("diagonal", x)
    check_ndim("diagonal", "x", view.shape, 2)
    view = views.diagonal(view, as_int("diagonal", "offset", offset))
    remedy = 'write into its copy(), or into the matrix through xp.einsum("...ii->...i", x)'
    return view_like(views.read_only(view, "it is a diagonal", remedy), x)


def _trace(x: jax.Array, *, offset: int, dtype: DType) -> jax.Array:
    check_ndim("trace", "x", x.shape, 2)
    return jnp.sum(terms("trace", read(views.diagonal(views.View(x), offset)), dtype), -1, working_dtype(dtype)).astype(
        dtype
    )


def trace(x: ArrayLike, /, *, offset: int = 0, dtype: DTypeLike | None = None) -> ArrayLike:
    """The sum of `diagonal`."""
    return apply(_trace, x, offset=as_int("trace", "offset", offset), dtype=total_dtype("trace", x, dtype))


def _outer(x1: jax.Array, x2: jax.Array) -> jax.Array:
    if x1.ndim != 1 or x2.ndim != 1:
        raise ValueError(f"outer: x1 has shape {x1.shape} and x2 {x2.shape}; each must have one axis")
    return x1[:, None] * x2[None, :]


def outer(x1: ArrayLike, x2: ArrayLike, /) -> ArrayLike:
    """The matrix of every ``x1[i] * x2[j]``."""
    return apply_promoted(_outer, x1, x2)


def _length(x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """The Euclidean norm along `axes`, which it keeps."""
    root = functools.partial(jnp.linalg.vector_norm, axis=axes, keepdims=True)  # type: ignore[arg-type]
    return with_gradient(functools.partial(root_in_range, root), ratio, axes)(x)


def _power_norm(x: jax.Array, axes: tuple[int, ...], ord: float) -> jax.Array:
    """The norm along `axes`, which it keeps."""

    def total(x: jax.Array) -> jax.Array:
        return (jnp.abs(x) ** ord).sum(axes, keepdims=True)

    def rescaled(sizes: jax.Array) -> jax.Array:
        # No one scale serves every power, so the element that counts most is made 1.
        unit = sizes.max(axes, keepdims=True, initial=0) if ord > 0 else sizes.min(axes, keepdims=True, initial=jnp.inf)
        unit = jnp.where((unit > 0) & (unit < jnp.inf), unit, 1)
        return unit * total(ratio(sizes, unit)) ** (1 / ord)

    def norm(x: jax.Array) -> jax.Array:
        plain = total(x)
        return mended(plain ** (1 / ord), is_too_small(plain) | jnp.isinf(plain), lambda: rescaled(jnp.abs(x)))

    return with_gradient(norm, lambda x, result: jnp.sign(x) * ratio(jnp.abs(x), result) ** (ord - 1), axes)(x)


@on_matrices
def _matrix_norm(x: jax.Array, *, keepdims: bool, ord: Any) -> jax.Array:
    if ord == "fro":
        return kept_if(keepdims, _length(x, axes := (x.ndim - 2, x.ndim - 1)), axes)
    norm = jnp.linalg.matrix_norm(x, keepdims=keepdims, ord=ord)
    return restore_nan(norm, jnp.abs(x), (-2, -1)) if ord in (1, -1, math.inf, -math.inf) else norm


def matrix_norm(
    x: ArrayLike, /, *, keepdims: bool = False, ord: int | float | Literal["fro", "nuc"] | None = "fro"
) -> ArrayLike:
    """The norm of each matrix: Frobenius, nuclear, or by column sums (±1), singular values (±2) or row sums (±inf)."""
    ord = "fro" if ord is None else ord
    check_choice("matrix_norm", "ord", ord, ("fro", "nuc", 1, -1, 2, -2, math.inf, -math.inf))
    return apply(_matrix_norm, x, keepdims=keepdims, ord=ord)


@rounded_once
def _vector_norm(x: jax.Array, *, axes: tuple[int, ...] | None, keepdims: bool, ord: float) -> jax.Array:
    x, axes = x.astype(floating_dtype(x.dtype)), resolve_axes("vector_norm", axes, x.ndim)
    if ord not in (0, 1, math.inf, -math.inf):
        return kept_if(keepdims, _length(x, axes) if ord == 2 else _power_norm(x, axes, ord), axes)
    norm = jnp.linalg.vector_norm(x, axis=axes, keepdims=keepdims, ord=ord)  # type: ignore[arg-type]
    return restore_nan(norm, jnp.abs(x), axes) if math.isinf(ord) else norm


def vector_norm(x: ArrayLike, /, *, axis: Axes = None, keepdims: bool = False, ord: int | float = 2) -> ArrayLike:
    """``sum(abs(x) ** ord) ** (1 / ord)`` along `axis`. 0 counts nonzero elements, and ±inf takes an extreme."""
    if isinstance(ord, str) or ord is None:
        raise TypeError(f"vector_norm: ord is {ord!r}; it must be a number, or ±xp.inf")
    return apply(_vector_norm, x, axes=as_axes("vector_norm", axis), keepdims=keepdims, ord=float(ord))
