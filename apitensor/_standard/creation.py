"""The creation functions that make their own data. All of them give an `Array`."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import Tracer

from apitensor._array import dtypes
from apitensor._array.arguments.checks import Shape, as_count, as_int, as_shape, check_ndim
from apitensor._array.arguments.intake import as_operand, is_tracer, peek, peek_array, promoted_dtype, storable
from apitensor._array.array import Array, wrap
from apitensor._array.boundary import ArrayLike, unwrap
from apitensor._array.devices import Device, check_device, committed_device
from apitensor._array.dtypes import (
    BOOLEAN,
    INTEGER,
    REAL,
    SCALAR_RANKS,
    DType,
    DTypeLike,
    Scalar,
    as_dtype,
    dtype_or_default,
    rank_of,
    scalar_as,
    working_dtype,
)
from apitensor._array.eager.dispatch import apply
from apitensor._array.execution import Formula, execute, name_of, put
from apitensor._array.ownership import inspecting
from apitensor._formula.correct_rounding import divide
from apitensor._standard.conversion import integer_dtype


def create(formula: Formula, *operands: Any, device: Device, **options: Any) -> Array:
    """Run a formula that makes an array, on `device`."""
    if device is None:
        return wrap(execute(formula, operands, options))
    check_device(name_of(formula), device)
    with jax.default_device(device if isinstance(device, jax.Device) else None):
        return wrap(put(name_of(formula), execute(formula, operands, options), device))


def _full(fill: jax.Array, *, shape: tuple[int, ...], dtype: DType) -> jax.Array:
    return jnp.broadcast_to(fill.astype(dtype), shape)


def _zeros(*, shape: tuple[int, ...], dtype: DType) -> jax.Array:
    return jnp.zeros(shape, dtype)


def _ones(*, shape: tuple[int, ...], dtype: DType) -> jax.Array:
    return jnp.ones(shape, dtype)


def _full_like(x: jax.Array, fill: jax.Array, *, dtype: DType) -> jax.Array:
    return jnp.full_like(x, fill.astype(dtype), dtype)


def fill_operand(function: str, fill_value: Any, dtype: DType) -> Any:
    """A number of a higher kind than `dtype` is taken where nothing is lost, as 0.0 is by an integer."""
    value = peek(function, unwrap(fill_value))
    if type(value) in SCALAR_RANKS and rank_of(dtype) <= INTEGER and not isinstance(value, complex):
        if value in (0, 1):
            value = bool(value)
        elif rank_of(dtype) == INTEGER and value % 1 == 0:
            value = int(value)
    return storable(function, value, dtype)


def filled_like(function: str, x: Any, fill_value: Any, dtype: DTypeLike | None, device: Device) -> Array:
    """`full_like` and its kin, by name."""
    model = peek_array(function, x)
    dtype = model.dtype if dtype is None else as_dtype(function, dtype)
    fill = fill_operand(function, fill_value, dtype)
    if is_tracer(model):  # JAX then carries over what it knows of the sharding
        return create(_full_like, unwrap(model), fill, dtype=dtype, device=device)
    if device is None and (device := inspecting(model, committed_device)) and isinstance(model, Array):
        device = model.device  # A view has a sharding of its own.
    return create(_full, fill, shape=model.shape, dtype=dtype, device=device)


def blank(function: str, shape: Shape, dtype: DTypeLike | None, device: Device) -> Array:
    """`empty`, `zeros` or `ones`, by name."""
    formula = _ones if function == "ones" else _zeros
    return create(formula, shape=as_shape(function, shape), dtype=dtype_or_default(function, dtype), device=device)


def full(shape: Shape, fill_value: Scalar, *, dtype: DTypeLike | None = None, device: Device | None = None) -> Array:
    """An array with `fill_value` in every element."""
    if dtype is None and type(fill_value) is int:
        dtype = integer_dtype("full", fill_value, fill_value)
    dtype = promoted_dtype("full", fill_value) if dtype is None else as_dtype("full", dtype)
    fill = fill_operand("full", fill_value, dtype)
    return create(_full, fill, shape=as_shape("full", shape), dtype=dtype, device=device)


def _arange(first_and_step: jax.Array, *, size: int, dtype: DType) -> jax.Array:
    first, step = first_and_step
    counted = lax.iota(first.dtype, size)
    values = first + step * counted
    if rank_of(dtype) >= REAL:  # a step that has overflowed must not turn the first element into NaN
        values = jnp.where(counted == 0, first, values)
    return values.astype(dtype)


def _arange_number(argument: str, value: Any) -> int | float:
    value = peek("arange", unwrap(value))
    if isinstance(value, Tracer):
        raise TypeError(f"arange: {argument} is traced, so the length is unknown; write start + xp.arange(size)")
    number = value.item() if hasattr(value, "item") else value
    if isinstance(number, complex) or not math.isfinite(number):
        raise ValueError(f"arange: {argument} is {number}; it must be real and finite")
    return number


def arange(
    start: int | float,
    stop: int | float | None = None,
    step: int | float = 1,
    dtype: DTypeLike | None = None,
    *,
    device: Device | None = None,
) -> Array:
    """The numbers from `start` up to but without `stop`, `step` apart. With one argument, from 0 up to that."""
    start, stop = (0, start) if stop is None else (start, stop)
    start, stop, step = _arange_number("start", start), _arange_number("stop", stop), _arange_number("step", step)
    if step == 0:
        raise ValueError("arange: step is 0; it must be positive or negative")
    whole = isinstance(start, int) and isinstance(stop, int) and isinstance(step, int)
    size = int(max(-((start - stop) // step), 0)) if whole else math.ceil(max((stop - start) / step, 0))
    ends = sorted((start, start + (size - 1) * step)) if size else [0, 0]
    if dtype is None and whole:
        dtype = integer_dtype("arange", int(ends[0]), int(ends[1]))
    dtype = dtype_or_default("arange", dtype)
    if rank_of(dtype) >= REAL:
        terms = np.stack([scalar_as("arange", term, working_dtype(dtype)) for term in (start, step)])
    elif rank_of(dtype) == BOOLEAN or start % 1 or step % 1:
        raise TypeError(f"arange: dtype is {dtype}, which cannot count from {start} in steps of {step}")
    else:
        for end in ends:
            dtypes.check_fits("arange", end, dtype)
        # The ends fit, so arithmetic that wraps gives every element exactly, even if the step does not fit.
        terms = np.array([int(start) % 2**64, int(step) % 2**64], np.uint64).astype(dtype)
    return create(_arange, terms, size=size, dtype=dtype, device=device)


def _eye(*, shape: tuple[int, int], k: int, dtype: DType) -> jax.Array:
    return jnp.eye(*shape, k=_within(k, shape), dtype=dtype)


def _within(k: int, shape: tuple[int, ...]) -> int:
    """An equivalent of diagonal `k` that fits 32 bits: all diagonals outside the matrix are alike."""
    return max(-shape[-2] - 1, min(k, shape[-1] + 1))


def eye(
    N: int, M: int | None = None, k: int = 0, dtype: DTypeLike | None = None, *, device: Device | None = None
) -> Array:
    """A matrix with ones on diagonal `k`, counted upwards from the main one, and zeros elsewhere."""
    shape = as_count("eye", "N", N), as_count("eye", "M", N if M is None else M)
    return create(_eye, shape=shape, k=as_int("eye", "k", k), dtype=dtype_or_default("eye", dtype), device=device)


def _linspace(
    start: jax.Array, stop: jax.Array, *, num: int, endpoint: bool, working: DType, dtype: DType
) -> jax.Array:
    start, stop = jnp.broadcast_arrays(start.astype(working), stop.astype(working))
    intervals = float(max(num - endpoint, 1))
    counted = lax.broadcasted_iota(dtypes.int32, (num, *start.shape), 0)
    steps = counted.astype(working)
    points = jnp.where(
        jnp.isfinite(stop - start),
        start + steps * divide(stop - start, intervals),
        start * (1 - divide(steps, intervals)) + stop * divide(steps, intervals),
    )
    if endpoint:
        points = jnp.where(counted == num - 1, stop, points)
    points = jnp.where(counted == 0, start, points)
    return (jnp.floor(points) if rank_of(dtype) < REAL else points).astype(dtype)


def linspace(
    start: int | float | complex,
    stop: int | float | complex,
    /,
    num: int,
    *,
    dtype: DTypeLike | None = None,
    device: Device | None = None,
    endpoint: bool = True,
) -> Array:
    """`num` evenly spaced numbers from `start` to `stop`, which is left out if `endpoint` is false."""
    num = as_count("linspace", "num", num)
    natural = promoted_dtype("linspace", start, stop, 0.0)
    dtype = natural if dtype is None else as_dtype("linspace", dtype)
    if rank_of(natural) > max(rank_of(dtype), REAL):
        dtypes.check_same_kind("linspace", natural, dtype)
    working = working_dtype(dtype) if rank_of(dtype) >= REAL else dtypes.promote_with_scalar(dtype, REAL)
    for end in (start, stop):
        if rank_of(dtype) == INTEGER and isinstance(end, int | float):
            dtypes.check_fits("linspace", end, dtype)
    ends = [unwrap(as_operand("linspace", end, working)) for end in (start, stop)]
    return create(_linspace, *ends, num=num, endpoint=bool(endpoint), working=working, dtype=dtype, device=device)


def _as_array(result: Any) -> Array:
    return result if isinstance(result, Array) else wrap(result)


def _meshgrid(*lines: jax.Array, indexing: str) -> tuple[jax.Array, ...]:
    return tuple(jnp.meshgrid(*lines, indexing=indexing))


def meshgrid(*lines: ArrayLike, indexing: str) -> tuple[Array, ...]:
    """Full grids from coordinate vectors."""
    return tuple(map(_as_array, apply(_meshgrid, *lines, indexing=indexing)))


def _tril(x: jax.Array, *, k: int) -> jax.Array:
    check_ndim("tril", "x", x.shape, 2)
    return jnp.tril(x, _within(k, x.shape))


def _triu(x: jax.Array, *, k: int) -> jax.Array:
    check_ndim("triu", "x", x.shape, 2)
    return jnp.triu(x, _within(k, x.shape))


def tril(x: ArrayLike, /, k: int = 0) -> Array:
    """Each matrix with zeros above diagonal `k`."""
    return _as_array(apply(_tril, x, k=as_int("tril", "k", k)))


def triu(x: ArrayLike, /, k: int = 0) -> Array:
    """Each matrix with zeros below diagonal `k`."""
    return _as_array(apply(_triu, x, k=as_int("triu", "k", k)))
