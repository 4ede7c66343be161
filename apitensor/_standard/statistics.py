"""Sums, products, extremes and moments. 16-bit floats are accumulated in float32."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from apitensor._array import dtypes
from apitensor._array.arguments.checks import Axes, as_axes, as_int, resolve_axes, resolve_only_axis
from apitensor._array.arguments.intake import is_tracer, peek_array
from apitensor._array.array import Array
from apitensor._array.boundary import ArrayLike
from apitensor._array.dtypes import (
    COMPLEX,
    INTEGER,
    REAL,
    DType,
    DTypeLike,
    as_dtype,
    floating_dtype,
    promote_types,
    rank_of,
    working_dtype,
)
from apitensor._array.eager.changing_sizes import summed
from apitensor._array.eager.dispatch import apply, apply_search
from apitensor._array.execution import specialised
from apitensor._array.extremes import restore_nan
from apitensor._array.integer_parts import exact_total
from apitensor._array.masked import Masked, reduce_masked
from apitensor._formula.correct_rounding import divide
from apitensor._standard.data_types import check_keeps_imaginary
from apitensor._standard.precision import rounded_once
from apitensor._standard.scaling import Reduction, ratio, root_in_range, with_gradient, without_overflow

_Axes = tuple[int, ...] | None


def total_dtype(function: str, x: Any, dtype: DTypeLike | None) -> DType:
    """The dtype of a sum or product: the one named, else that of `x` with integers widened to the default width."""
    if dtype is not None:
        return as_dtype(function, dtype)
    return dtypes.summed_dtype(peek_array(function, x).dtype)


def terms(function: str, x: jax.Array, dtype: DType) -> jax.Array:
    """`x` as the terms of a sum or product in `dtype`."""
    check_keeps_imaginary(function, x.dtype, dtype)
    return x.astype(dtype).astype(working_dtype(dtype))


def nonempty_axes(function: str, x: jax.Array, axes: _Axes) -> tuple[int, ...]:
    """The axes to find an extreme along, which needs ordered elements and at least one."""
    if rank_of(x.dtype) == COMPLEX:
        raise TypeError(f"{function}: x has dtype {x.dtype}, which has no order; it must be real")
    axes = resolve_axes(function, axes, x.ndim)
    if any(x.shape[axis] == 0 for axis in axes):
        raise ValueError(f"{function}: x has shape {x.shape}; it must have at least one element along axes {axes}")
    return axes


def _running(function: str, x: jax.Array, *, axis: int | None, include_initial: bool, dtype: DType) -> jax.Array:
    axis = resolve_only_axis(function, axis, x.ndim)
    scan, initial = (jnp.cumsum, 0) if function == "cumulative_sum" else (jnp.cumprod, 1)
    result = scan(terms(function, x, dtype), axis, working_dtype(dtype)).astype(dtype)
    if not include_initial:
        return result
    return lax.pad(result, dtype.type(initial), [(int(other == axis), 0, 0) for other in range(x.ndim)])


def running(function: str, x: ArrayLike, axis: int | None, dtype: DTypeLike | None, include_initial: bool) -> ArrayLike:
    """`cumulative_sum` or `cumulative_prod`, by name."""
    axis, dtype = None if axis is None else as_int(function, "axis", axis), total_dtype(function, x, dtype)
    return apply(specialised(_running, function), x, axis=axis, include_initial=include_initial, dtype=dtype)


def _sum(x: jax.Array, *, axes: _Axes, keepdims: bool, dtype: DType) -> jax.Array:
    axes = resolve_axes("sum", axes, x.ndim)
    return jnp.sum(terms("sum", x, dtype), axes, working_dtype(dtype), keepdims=keepdims).astype(dtype)


def sum(x: ArrayLike, /, *, axis: Axes = None, dtype: DTypeLike | None = None, keepdims: bool = False) -> ArrayLike:
    """The sum along `axis`. Narrow integers are summed in the default integer width."""
    if type(x) is Masked:
        return reduce_masked("sum", x, axis, keepdims, dtype)
    axes, dtype = as_axes("sum", axis), total_dtype("sum", x, dtype)
    if type(x) is Array and x._view is not None and axes != () and not keepdims:  # noqa: SIM102
        if (result := summed(_sum, (x,), axes=axes, keepdims=False, dtype=dtype)) is not None:
            return result
    return apply(_sum, x, axes=axes, keepdims=keepdims, dtype=dtype)


def _prod(x: jax.Array, *, axes: _Axes, keepdims: bool, dtype: DType) -> jax.Array:
    axes = resolve_axes("prod", axes, x.ndim)
    return jnp.prod(terms("prod", x, dtype), axes, working_dtype(dtype), keepdims=keepdims).astype(dtype)


def prod(x: ArrayLike, /, *, axis: Axes = None, dtype: DTypeLike | None = None, keepdims: bool = False) -> ArrayLike:
    """The product along `axis`. Narrow integers are multiplied in the default integer width."""
    if type(x) is Masked:
        return reduce_masked("prod", x, axis, keepdims, dtype)
    return apply(_prod, x, axes=as_axes("prod", axis), keepdims=keepdims, dtype=total_dtype("prod", x, dtype))


def _extreme(function: str, x: jax.Array, *, axes: _Axes, keepdims: bool) -> jax.Array:
    axes = nonempty_axes(function, x, axes)
    return restore_nan(getattr(jnp, function)(x, axes, keepdims=keepdims), x, axes)


def extreme(function: str, x: ArrayLike, axis: Axes = None, keepdims: bool = False) -> ArrayLike:
    """`max` or `min`, by name. It is NaN if there is one."""
    if type(x) is Masked:
        return reduce_masked(function, x, axis, keepdims)
    return apply_search(specialised(_extreme, function), x, axis, axes=as_axes(function, axis), keepdims=keepdims)


def _count(x: jax.Array, axes: tuple[int, ...], correction: float) -> float:
    count = math.prod(x.shape[axis] for axis in axes) - correction
    return float(count) if count > 0 else math.nan


def _float_total(x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """The sum as a float. Large integers of both signs cancel, so theirs must be exact before it is rounded."""
    rough = jnp.sum(x.astype(floating_dtype(x.dtype)), axes, keepdims=True)
    if x.dtype.kind != "i":
        return rough
    return exact_total(rough, jnp.sum(x, axes, promote_types(x.dtype, dtypes.int32), keepdims=True))


def _average(x: jax.Array, *, axes: tuple[int, ...], correction: float = 0) -> jax.Array:
    """The sum along `axes`, which it keeps, over the number of terms less `correction`."""
    return divide(_float_total(x, axes), _count(x, axes, correction))


def _moment(moment: Reduction, x: jax.Array, degree: int, eager: bool) -> jax.Array:
    """In a larger program, the guard would keep XLA from fusing the sum with what makes `x`, which halves its speed."""
    return without_overflow(moment, x, degree) if eager and rank_of(x.dtype) >= REAL else moment(x)


def kept_if(keepdims: bool, result: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    return result if keepdims else result.squeeze(axes)


@rounded_once
def _mean(x: jax.Array, *, axes: _Axes, keepdims: bool, eager: bool) -> jax.Array:
    axes = resolve_axes("mean", axes, x.ndim)
    return kept_if(keepdims, _moment(functools.partial(_average, axes=axes), x, 1, eager), axes)


def mean(x: ArrayLike, /, *, axis: Axes = None, keepdims: bool = False) -> ArrayLike:
    """The arithmetic mean along `axis`; NaN where there are no elements."""
    if type(x) is Masked:
        return reduce_masked("mean", x, axis, keepdims)
    return apply(_mean, x, axes=as_axes("mean", axis), keepdims=keepdims, eager=not is_tracer(x))


def _as_spread_floats(x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """Floats that lie as far apart as the elements. A float cannot tell large integers apart, but their distances."""
    if rank_of(x.dtype) == INTEGER and x.dtype.itemsize >= 4 and x.size:
        x = (x - x.min(axes, keepdims=True)).astype(f"uint{8 * x.dtype.itemsize}")
    return x.astype(floating_dtype(x.dtype))


def _variance(x: jax.Array, *, axes: tuple[int, ...], correction: float) -> jax.Array:
    deviation = x - _average(x, axes=axes)
    squares = jnp.square(deviation.real) + jnp.square(deviation.imag) if jnp.iscomplexobj(x) else jnp.square(deviation)
    return _average(squares, axes=axes, correction=correction)


@rounded_once
def _var(x: jax.Array, *, axes: _Axes, correction: float, keepdims: bool, eager: bool) -> jax.Array:
    axes = resolve_axes("var", axes, x.ndim)
    variance = functools.partial(_variance, axes=axes, correction=correction)
    return kept_if(keepdims, _moment(variance, _as_spread_floats(x, axes), 2, eager), axes)


def var(x: ArrayLike, /, *, axis: Axes = None, correction: int | float = 0.0, keepdims: bool = False) -> ArrayLike:
    """The squared deviations from the mean along `axis`, summed and divided by their number less `correction`."""
    axes = as_axes("var", axis)
    return apply(_var, x, axes=axes, correction=float(correction), keepdims=keepdims, eager=not is_tracer(x))


@rounded_once
def _std(x: jax.Array, *, axes: _Axes, correction: float, keepdims: bool) -> jax.Array:
    along = resolve_axes("std", axes, x.ndim)

    def root(x: jax.Array) -> jax.Array:
        return jnp.sqrt(_variance(x, axes=along, correction=correction))

    def gradient(x: jax.Array, result: jax.Array) -> jax.Array:
        centre = without_overflow(functools.partial(_average, axes=along), x)
        return ratio(x - centre, result) / _count(x, along, correction)

    deviation = with_gradient(functools.partial(root_in_range, root), gradient, along)
    return kept_if(keepdims, deviation(_as_spread_floats(x, along)), along)


def std(x: ArrayLike, /, *, axis: Axes = None, correction: int | float = 0.0, keepdims: bool = False) -> ArrayLike:
    """The square root of `var`."""
    axes = as_axes("std", axis)
    return apply(_std, x, axes=axes, correction=float(correction), keepdims=keepdims)
