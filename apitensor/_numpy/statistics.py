"""NumPy's statistics."""

import math
from typing import Any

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
    DTypeLike,
    float64,
    floating_dtype,
    index_dtype,
    promote_types,
    promote_with_scalar,
    rank_of,
)
from apitensor._array.eager.dispatch import apply
from apitensor._array.execution import Formula
from apitensor._formula.correct_rounding import divide, sqrt
from apitensor._numpy.creation import full_like
from apitensor._numpy.lists import listed_as_array
from apitensor._numpy.wrapping import Data, Floating, Out, is_known, on_arrays, one_program, stored
from apitensor._primitive.definition import Rules, Shape, define_primitive
from apitensor._standard import statistics
from apitensor._standard.precision import rounded_once
from apitensor._standard.scaling import ratio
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


def median(a: Data, axis: Axes = None, out: Out = None, overwrite_input: bool = False, keepdims: bool = False) -> Any:
    """The middle element along `axis`, or the mean of the middle two; NaN if there is a NaN, or no element."""
    result = apply(_median, listed_as_array(a), axes=as_axes("median", axis), keepdims=bool(keepdims))
    return stored("median", result, out)


def _sum_into_bins(weights: jax.Array, bins: jax.Array, *, length: int) -> jax.Array:
    """In 64 bits, as NumPy does: a scatter adds one term at a time, so in float32 a full bin would lose its digits."""
    with jax.enable_x64(True):
        wide = weights.astype(promote_types(weights.dtype, float64))
        return jnp.zeros(length, wide.dtype).at[bins].add(wide).astype(weights.dtype)


# As a primitive it hides its 64 bits from the transformations, which would narrow them while x64 is off.
weigh_bins: Formula = define_primitive(
    "bincount",
    Rules(
        shape=lambda weights, bins, *, length: Shape((length,), weights.dtype),
        xla=_sum_into_bins,
        kernel=None,
        jvp=lambda given, tangents, **params: [weigh_bins(x, given[1], **params) for x in (given[0], tangents[0])],
        transpose=lambda cotangent, given, **_: [cotangent[given[1]], None],
    ),
)


def count_bins(x: jax.Array, *weights: jax.Array, length: int, dtype: DType) -> jax.Array:
    bins = x.astype(index_dtype())
    if rank_of(dtype) >= REAL:
        return weigh_bins(weights[0].astype(dtype), bins, length=length)
    return jnp.zeros(length, dtype).at[bins].add(weights[0].astype(dtype) if weights else 1)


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
            ends = statistics.extreme("min", x), statistics.extreme("max", x)
        lowest, highest = (concrete_count("bincount", end, "use jnp.bincount(x, length=...)") for end in ends)
        if lowest < 0 or highest >= np.iinfo(index_dtype()).max:
            raise ValueError(f"bincount: x holds {lowest} to {highest}; each must be an index from 0 up")
        length = max(length, highest + 1)
    return apply(count_bins, *operands, length=length, dtype=dtype)


@one_program
def _average(a: Floating, weights: Floating, axes: tuple[int, ...], keepdims: bool) -> Any:
    if weights.shape != a.shape:
        if weights.shape != tuple(a.shape[axis] for axis in axes):
            raise ValueError(f"average: weights has shape {weights.shape}; it must be {a.shape}, or that along axis")
        weights = lax.expand_dims(weights, range(weights.ndim, a.ndim))
        weights = jnp.moveaxis(weights, range(len(axes)), axes)
    total = (a * weights).sum(axes, keepdims=keepdims)
    weight = jnp.broadcast_to(weights.sum(axes, keepdims=keepdims), total.shape)
    return divide(total, weight), weight


@on_arrays
def average(a: Data, axis: Axes = None, weights: Data = None, returned: bool = False, *, keepdims: bool = False) -> Any:
    """The weighted mean along `axis`, and if `returned` the sum of the weights."""
    axes = resolve_axes("average", as_axes("average", axis), a.ndim)
    if weights is None:
        mean = statistics.mean(a, axis=axes, keepdims=keepdims)
        return (mean, full_like(mean, float(math.prod(a.shape[axis] for axis in axes)))) if returned else mean
    mean, weight = _average(a, weights, axes, keepdims)
    if is_known((weight == 0).any()):
        raise ZeroDivisionError("average: weights sum to zero; they must not")
    return (mean, weight) if returned else mean


@one_program
def _cov(
    m: Floating, y: Floating = None, fweights: Data = None, aweights: Data = None, *, rowvar: bool, ddof: int
) -> Any:
    if max(m.ndim, 0 if y is None else y.ndim) > 2:
        raise ValueError("cov: m or y has more than 2 axes; each must be a vector or a matrix")
    x = jnp.concatenate([jnp.atleast_2d(part if rowvar else part.T) for part in (m, y) if part is not None])
    frequency, trust = (
        jnp.ones(x.shape[1], x.real.dtype) if w is None else w.astype(x.real.dtype) for w in (fweights, aweights)
    )
    if not frequency.shape == trust.shape == x.shape[1:]:
        raise ValueError(
            f"cov: the weights have shapes {frequency.shape} and {trust.shape}; each must be {x.shape[1:]}"
        )
    total = (weights := frequency * trust).sum()
    x = x - ratio((x * weights).sum(1, keepdims=True), total)
    freedom = total - ddof * divide((weights * trust).sum(), total)
    return ratio(x @ (x * weights).T.conj(), jnp.maximum(freedom, 0)).squeeze()


@on_arrays
def cov(
    m: Data,
    y: Data = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: Data = None,
    aweights: Data = None,
    *,
    dtype: DTypeLike | None = None,
) -> Any:
    """The covariance matrix of the rows of `m` and `y`, or without `rowvar` of their columns."""
    if fweights is not None and is_known(((fweights < 0) | (fweights % 1 != 0)).any()):
        raise ValueError("cov: fweights holds a negative number or a fraction; it must hold counts")
    if aweights is not None and is_known((aweights < 0).any()):
        raise ValueError("cov: aweights holds a negative number; none may be")
    m, y = (x if x is None or dtype is None else x.astype(dtype) for x in (m, y))
    return _cov(m, y, fweights, aweights, rowvar=rowvar, ddof=int(not bias) if ddof is None else ddof)


@one_program
def _corrcoef(c: Floating) -> Any:
    deviations = sqrt(jnp.diagonal(jnp.atleast_2d(c)).real)
    c = ratio(ratio(c, deviations[:, None]), deviations).reshape(c.shape)
    return lax.complex(c.real.clip(-1, 1), c.imag.clip(-1, 1)) if jnp.iscomplexobj(c) else c.clip(-1, 1)


def corrcoef(x: Data, y: Data = None, rowvar: bool = True, *, dtype: DTypeLike | None = None) -> Any:
    """`cov`, divided by the deviations of both variables."""
    return _corrcoef(cov(x, y, rowvar, dtype=dtype))
