"""Derivatives as functions of their own, for backward passes written by hand, and the squared error."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from apitensor._array.arguments.checks import Axes, as_axes, resolve_axes
from apitensor._array.boundary import ArrayLike
from apitensor._array.dtypes import HALF, INTEGER, SCALAR_RANKS, common_dtype, exact_range, rank_of
from apitensor._array.integer_parts import compare, is_rounded_by, parts_dtype, split
from apitensor.nn import _formulas
from apitensor.nn._call import Destination, Input, call, checked, elementwise
from apitensor.slices._plan import common_shape


def dsigmoid(x: Input, *, out: Destination | None = None) -> ArrayLike:
    """The derivative of the sigmoid at ``x``.

    >>> dsigmoid(jnp.zeros(1)).tolist()
    [0.25]
    """
    return call("dsigmoid", elementwise(_formulas.dsigmoid), [checked("dsigmoid", "x", x)], out=out)


def dtanh(x: Input, *, out: Destination | None = None) -> ArrayLike:
    """The derivative of tanh at ``x``.

    >>> dtanh(jnp.zeros(1)).tolist()
    [1.0]
    """
    return call("dtanh", elementwise(_formulas.dtanh), [checked("dtanh", "x", x)], out=out)


def dmax(x: Input, threshold: Input) -> ArrayLike:
    """The derivative of ``max(x, threshold)``: 1 where ``x > threshold``, else 0, in x's dtype.

    >>> dmax(jnp.array([1, 2, 3]), 2).tolist()
    [0, 0, 1]
    """
    return call("dmax", _above, _compared("dmax", x, threshold, math.floor))


def dmin(x: Input, threshold: Input) -> ArrayLike:
    """The derivative of ``min(x, threshold)``: 1 where ``x < threshold``, else 0, in x's dtype.

    >>> dmin(jnp.array([1, 2, 3]), 2).tolist()
    [1, 0, 0]
    """
    return call("dmin", _below, _compared("dmin", x, threshold, math.ceil))


def mse(prediction: Input, target: Input, *, axis: Axes = 0) -> ArrayLike:
    """HALF the mean of ``(prediction - target) ** 2`` along ``axis``, which may also be a tuple, or None for all.

    >>> mse(jnp.array([1.0, 3.0]), jnp.zeros(2)).item()
    2.5
    """
    inputs, shape = _sides("mse", prediction, target)
    axes = resolve_axes("mse", as_axes("mse", axis), len(shape))
    count = math.prod(shape[axis] for axis in axes)
    weight = 0.5 / count if count else math.nan
    total = functools.partial(call, "mse", elementwise(_weighted_square, inputs=2), summed=axes)
    # A 16-bit sum is rounded, so it must be weighted before. Weighting a wider one after saves a CPU a fifth.
    if count and any(x.dtype in HALF for x in inputs):
        return total((*inputs, weight))
    return total((*inputs, 1.0)) * weight


def dmse(prediction: Input, target: Input) -> ArrayLike:
    """``prediction - target``: the derivative of half the squared error.

    >>> dmse(jnp.array([1.0, 3.0]), jnp.ones(2)).tolist()
    [0.0, 2.0]
    """
    return call("dmse", elementwise(operator.sub, inputs=2), _sides("dmse", prediction, target)[0])


def _sides(name: str, prediction: Any, target: Any) -> tuple[tuple[Any, Any], tuple[int, ...]]:
    """The two sides of a loss and its shape. One side may broadcast to the other, but not each to a third shape."""
    sides = checked(name, "prediction", prediction), checked(name, "target", target, integers=True)
    shape = common_shape(name, sides, None)
    if all((1,) * (len(shape) - len(x.shape)) + x.shape != shape for x in sides):
        raise ValueError(
            f"{name}: prediction has shape {sides[0].shape} and target {sides[1].shape}, which would both be stretched "
            f"to {shape}; one must broadcast to the shape of the other, so squeeze or reshape it"
        )
    return sides, shape


def _weighted_square(prediction: jax.Array, target: jax.Array, weight: jax.Array) -> jax.Array:
    return weight * jnp.square(prediction - target)


def _step(operation: Callable[..., jax.Array], x: jax.Array, threshold: jax.Array) -> jax.Array:
    common = common_dtype(x, threshold)
    if not (is_rounded_by(x.dtype, common) or (is_rounded_by(threshold.dtype, common) and not threshold.weak_type)):
        return operation(x, threshold).astype(x.dtype)
    dtype = parts_dtype(x.dtype, threshold.dtype)
    return compare(operation, split(x, dtype), split(threshold, dtype)).astype(x.dtype)


def _above(x: jax.Array, threshold: jax.Array) -> jax.Array:
    return _step(operator.gt, x, threshold)


def _below(x: jax.Array, threshold: jax.Array) -> jax.Array:
    return _step(operator.lt, x, threshold)


def _compared(name: str, x: Any, threshold: Any, to_whole: Callable[[float], int]) -> tuple[Any, Any]:
    """A Python number is rounded as in ``x > threshold``, so that an x made from it is at the threshold."""
    x = checked(name, "x", x, integers=True)
    lowest, highest = exact_range(x.dtype)
    if rank_of(x.dtype) == INTEGER and isinstance(threshold, float) and lowest <= threshold <= highest:
        return x, to_whole(threshold)
    if type(threshold) not in SCALAR_RANKS or isinstance(threshold, complex):
        threshold = checked(name, "threshold", threshold, integers=True)
    if x.dtype in HALF and (type(threshold) in SCALAR_RANKS or getattr(threshold, "weak_type", False)):
        threshold = jnp.asarray(threshold).astype(x.dtype)
    return x, threshold
