"""Taking elements by their indices along one axis."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from apitensor._array.arguments.checks import as_int, resolve_only_axis
from apitensor._array.arguments.intake import peek_array
from apitensor._array.array import Array
from apitensor._array.boundary import ArrayLike, unwrap, wrap_like
from apitensor._array.dtypes import INTEGER, DType, int32, rank_of
from apitensor._array.eager.dispatch import apply, with_constants
from apitensor._array.execution import Formula, compiled, name_of
from apitensor._array.indexing.positions import checked_positions, position_dtype
from apitensor._array.indexing.repeats import summing_repeats_in_float32

_CACHED_PLANS = 1024


def integer_operand(function: str, argument: str, x: Any) -> Any:
    """The JAX or NumPy array behind `x`, which must hold integers."""
    value = x if type(x) is np.ndarray else unwrap(x) if type(x) is Array else peek_array(function, x)
    if value.dtype.kind not in "iu" and rank_of(value.dtype) != INTEGER:
        raise TypeError(f"{function}: {argument} has dtype {value.dtype}; it must have an integer dtype")
    return value


@summing_repeats_in_float32
def _take(x: jax.Array, indices: jax.Array, *, axis: int, mode: str) -> jax.Array:
    if indices.size == 0:  # JAX refuses any gather from an empty axis
        return jnp.zeros((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.dtype)
    return x.at[(*[slice(None)] * axis, indices)].get(mode=mode)


@summing_repeats_in_float32
def _take_along_axis(x: jax.Array, indices: jax.Array, *, axis: int, mode: str) -> jax.Array:
    if indices.ndim != x.ndim:
        raise ValueError(f"take_along_axis: indices has shape {indices.shape} and x {x.shape}; they need as many axes")
    return jnp.take_along_axis(x, indices, axis, mode=mode, wrap_negative_indices=True)


@functools.lru_cache(maxsize=_CACHED_PLANS)
def _plan(formula: Formula, shape: tuple[int, ...], axis: int | None, traced: bool) -> tuple[Formula, int, DType]:
    """The program, the axis counted from the front, and the dtype of the positions."""
    axis = resolve_only_axis(name_of(formula), axis, len(shape))
    mode = "fill" if traced else "promise_in_bounds"
    return compiled(formula, axis=axis, mode=mode), axis, position_dtype(shape)


def _gather(function: str, formula: Formula, x: ArrayLike, indices: ArrayLike, axis: int | None) -> ArrayLike:
    shape = (x if type(x) is Array else peek_array(function, x)).shape
    given = integer_operand(function, "indices", indices)
    program, axis, dtype = _plan(formula, shape, axis, isinstance(given, Tracer))
    positions = checked_positions(given, shape[axis], axis, dtype)
    if type(x) is Array and dtype is int32:
        return with_constants(program, x, positions)
    return apply(program, x, wrap_like(positions, indices))


def take(x: ArrayLike, indices: ArrayLike, /, *, axis: int | None = None) -> ArrayLike:
    """The entries of `x` at `indices` along `axis`, which only a 1-d `x` may leave out.

    A concrete index out of range raises `IndexError`; a traced one gives NaN, or JAX's fill value for other dtypes.
    """
    return _gather("take", _take, x, indices, None if axis is None else as_int("take", "axis", axis))


def take_along_axis(x: ArrayLike, indices: ArrayLike, /, axis: int = -1) -> ArrayLike:
    """Like `take`, with separate indices for each line along `axis`, as `argsort` gives them."""
    return _gather("take_along_axis", _take_along_axis, x, indices, as_int("take_along_axis", "axis", axis))
