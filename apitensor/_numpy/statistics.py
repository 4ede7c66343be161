"""NumPy's statistics."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from apitensor._array.arguments.checks import Axes, as_axes, as_count, resolve_axes
from apitensor._array.arguments.intake import peek_array
from apitensor._array.boundary import ArrayLike
from apitensor._array.dtypes import (
    INTEGER,
    REAL,
    DType,
    float64,
    floating_dtype,
    index_dtype,
    promote_types,
    promote_with_scalar,
    rank_of,
)
from apitensor._array.eager.dispatch import apply
from apitensor._array.execution import Formula
from apitensor._numpy.lists import listed_as_array
from apitensor._primitive.definition import Rules, Shape, define_primitive
from apitensor._standard import statistics
from apitensor._standard.precision import rounded_once
from apitensor._standard.searching import concrete_count


def _midpoint(low: jax.Array, high: jax.Array) -> jax.Array:
    """Halfway between two numbers, though their sum may not fit, nor integers be told apart as floats."""
    dtype = floating_dtype(low.dtype)
    if rank_of(low.dtype) == INTEGER:
        return ((low & high) + ((low ^ high) >> 1)).astype(dtype) + ((low ^ high) & 1).astype(dtype) / 2
    low, high = low.astype(dtype), high.astype(dtype)
    return jnp.where(jnp.isfinite(low + high), (low + high) / 2, low / 2 + high / 2)


@rounded_once
def _median(x: jax.Array, *, axes: tuple[int, ...] | None, keepdims: bool) -> jax.Array:
    axes = resolve_axes("median", axes, x.ndim)
    kept, count = [axis for axis in range(x.ndim) if axis not in axes], math.prod(x.shape[axis] for axis in axes)
    shape = [x.shape[axis] for axis in kept]
    if count == 0:
        middle = jnp.full(shape, jnp.nan, floating_dtype(x.dtype))
    else:
        ascending = lax.sort(x.transpose(*kept, *axes).reshape(*shape, count))
        middle = _midpoint(ascending[..., (count - 1) // 2], ascending[..., count // 2])
        middle = jnp.where(jnp.isnan(x).any(axes), jnp.nan, middle)
    return lax.expand_dims(middle, axes) if keepdims else middle


def median(a: ArrayLike, axis: Axes = None, *, keepdims: bool = False) -> ArrayLike:
    """The middle element along `axis`, or the mean of the middle two; NaN if there is a NaN, or no element."""
    return apply(_median, listed_as_array(a), axes=as_axes("median", axis), keepdims=bool(keepdims))


def _sum_into_bins(weights: jax.Array, bins: jax.Array, *, length: int) -> jax.Array:
    """In 64 bits, as NumPy does: a scatter adds one term at a time, so in float32 a full bin would lose its digits."""
    with jax.enable_x64(True):
        wide = weights.astype(promote_types(weights.dtype, float64))
        return jnp.zeros(length, wide.dtype).at[bins].add(wide).astype(weights.dtype)


# As a primitive it hides its 64 bits from the transformations, which would narrow them while x64 is off.
_weigh_bins: Formula = define_primitive(
    "bincount",
    Rules(
        shape=lambda weights, bins, *, length: Shape((length,), weights.dtype),
        xla=_sum_into_bins,
        kernel=None,
        jvp=lambda given, tangents, **params: [_weigh_bins(x, given[1], **params) for x in (given[0], tangents[0])],
        transpose=lambda cotangent, given, **_: [cotangent[given[1]], None],
    ),
)


def _bincount(x: jax.Array, *weights: jax.Array, length: int, dtype: DType) -> jax.Array:
    bins = x.astype(index_dtype())
    if weights:
        return _weigh_bins(weights[0].astype(dtype), bins, length=length)
    return jnp.zeros(length, dtype).at[bins].add(1)


def bincount(x: ArrayLike, /, weights: ArrayLike | None = None, minlength: int = 0) -> ArrayLike:
    """How often each of 0, 1, 2, ... comes in `x`, or the sum of its `weights`. Not available for a traced `x`.

    >>> bincount(xp.asarray([0, 2, 2]), minlength=4).tolist()
    [1, 0, 2, 0]
    """
    x, length = listed_as_array(x), as_count("bincount", "minlength", minlength)
    model, dtype = peek_array("bincount", x), index_dtype()
    if rank_of(model.dtype) > INTEGER and model.size:
        raise TypeError(f"bincount: x has dtype {model.dtype}; it must have an integer dtype")
    if model.ndim != 1:
        raise ValueError(f"bincount: x has shape {model.shape}; it must have one axis")
    operands = [x] if weights is None else [x, listed_as_array(weights)]
    if weights is not None:
        given = peek_array("bincount", operands[1])
        if given.shape != model.shape:
            raise ValueError(f"bincount: weights has shape {given.shape} and x {model.shape}; they must be equal")
        dtype = promote_with_scalar(given.dtype, REAL)
    if model.size:
        with jax.ensure_compile_time_eval():
            ends = statistics.min(x), statistics.max(x)
        lowest, highest = (concrete_count("bincount", end, "use jnp.bincount(x, length=...)") for end in ends)
        if lowest < 0 or highest >= np.iinfo(index_dtype()).max:
            raise ValueError(f"bincount: x holds {lowest} to {highest}; each must be an index from 0 up")
        length = max(length, highest + 1)
    return apply(_bincount, *operands, length=length, dtype=dtype)
