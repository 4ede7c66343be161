"""`pad`, `median`, `bincount` and `nan_to_num`, for which the standard has nothing."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from apitensor._array.arguments.checks import Axes, as_axes, as_count, check_choice, resolve_axes
from apitensor._array.arguments.intake import peek_array, storable
from apitensor._array.array import Array, never_scalar
from apitensor._array.boundary import ArrayLike
from apitensor._array.dtypes import (
    COMPLEX,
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
from apitensor._array.eager.dispatch import Operand, apply
from apitensor._array.execution import Formula
from apitensor._array.indexing.repeats import summing_repeats_in_float32
from apitensor._primitive.definition import Rules, Shape, define_primitive
from apitensor._standard import statistics
from apitensor._standard.creation import fill_operand
from apitensor._standard.numpy_spellings import listed_as_array
from apitensor._standard.precision import rounded_once
from apitensor._standard.searching import concrete_count

# Each mode of `pad`, and the option that it takes.
_PAD_MODES = {
    "constant": "constant_values",
    "linear_ramp": "end_values",
    **dict.fromkeys(("maximum", "mean", "median", "minimum"), "stat_length"),
    **dict.fromkeys(("reflect", "symmetric"), "reflect_type"),
    **dict.fromkeys(("edge", "wrap", "empty")),
}


def _pairs(argument: str, value: Any, ndim: int) -> tuple[tuple[Any, ...], ...]:
    """A number before and a number after each axis."""
    try:
        return tuple(map(tuple, np.broadcast_to(np.asarray(value), (ndim, 2)).tolist()))
    except ValueError:
        raise ValueError(f"pad: {argument} is {value!r}; it must broadcast to the shape {(ndim, 2)}") from None


def _pairs_of_counts(argument: str, value: Any, ndim: int) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(as_count("pad", argument, count) for count in pair) for pair in _pairs(argument, value, ndim))


def _pad(x: jax.Array, *constants: jax.Array, widths: Any, mode: str, **options: Any) -> jax.Array:
    if constants:
        options["constant_values"] = constants[0].astype(x.dtype)
    padded = jnp.pad if mode == "constant" else summing_repeats_in_float32(jnp.pad)
    return padded(x, pad_width=widths, mode=mode, **options) if x.ndim else x


def pad(array: ArrayLike, pad_width: Any, mode: str = "constant", **kwargs: Any) -> ArrayLike:
    """`array` with `pad_width` elements before and after each axis, by any of NumPy's modes and with its option.

    >>> pad(xp.asarray([1, 2]), (1, 2), constant_values=9).tolist()
    [9, 1, 2, 9, 9]
    """
    array = listed_as_array(array)
    model = peek_array("pad", array)
    check_choice("pad", "mode", mode, tuple(_PAD_MODES))
    if spare := kwargs.keys() - {_PAD_MODES[mode]}:
        raise ValueError(f"pad: mode {mode!r} takes {_PAD_MODES[mode] or 'no option'}, but it got {min(spare)}")
    values = []
    if (value := kwargs.pop("constant_values", None)) is not None:
        values.append(
            storable("pad", value, model.dtype) if np.ndim(value) else fill_operand("pad", value, model.dtype)
        )
    if "end_values" in kwargs:
        kwargs["end_values"] = _pairs("end_values", kwargs["end_values"], model.ndim)
    if kwargs.get("stat_length") is not None:
        kwargs["stat_length"] = _pairs_of_counts("stat_length", kwargs["stat_length"], model.ndim)
    widths = _pairs_of_counts("pad_width", pad_width, model.ndim)
    return never_scalar(apply(_pad, array, *values, widths=widths, mode=mode, **kwargs))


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


def _nan_to_num(x: jax.Array, *stand_ins: jax.Array) -> jax.Array:
    if rank_of(x.dtype) == COMPLEX:
        return lax.complex(_nan_to_num(x.real, *stand_ins), _nan_to_num(x.imag, *stand_ins))
    return jnp.select([jnp.isnan(x), x == jnp.inf, x == -jnp.inf], [value.astype(x.dtype) for value in stand_ins], x)


def nan_to_num(
    x: Operand, copy: bool = True, nan: Operand = 0.0, posinf: Operand | None = None, neginf: Operand | None = None
) -> ArrayLike:
    """`x` with NaN and the infinities replaced, by default by 0 and the largest finite numbers.

    With ``copy=False``, `x` must be an `Array`, and is changed in place.
    """
    if not copy and not isinstance(x, Array):
        raise TypeError(f"nan_to_num: copy is False, but x is of type {type(x).__name__}; only an Array can be changed")
    x = listed_as_array(x)
    dtype = peek_array("nan_to_num", x).dtype
    if rank_of(dtype) < REAL:
        return apply(jnp.copy, x) if copy else x  # type: ignore[return-value]
    limits = jnp.finfo(dtype)
    stand_ins = nan, float(limits.max) if posinf is None else posinf, float(limits.min) if neginf is None else neginf
    result = apply(_nan_to_num, x, *[storable("nan_to_num", value, limits.dtype) for value in stand_ins])
    if copy or not isinstance(x, Array):
        return result
    x[...] = result
    return x
