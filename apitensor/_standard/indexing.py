"""Taking elements by their indices along one axis."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.core import Tracer

from apitensor._core import keys
from apitensor._core.arguments import resolve_axis, resolve_only_axis
from apitensor._core.array import Array, wrap
from apitensor._core.boundary import ArrayLike
from apitensor._core.dispatch import apply, peek_array
from apitensor._core.dtypes import INTEGER, rank_of
from apitensor._core.execution import Formula


def integer_operand(function: str, argument: str, x: Any) -> Any:
    """The JAX or NumPy array behind `x`, which must hold integers."""
    value = x._export() if type(x) is Array else peek_array(function, x)
    if rank_of(value.dtype) != INTEGER:
        raise TypeError(f"{function}: {argument} has dtype {value.dtype}; it must have an integer dtype")
    return value


def _take(x: jax.Array, indices: jax.Array, *, axis: int, mode: str) -> jax.Array:
    if indices.size == 0:  # JAX refuses any gather from an empty axis
        return jnp.zeros((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.dtype)
    return x.at[(*[slice(None)] * axis, indices)].get(mode=mode)


def _gather(
    function: str, formula: Formula, x: ArrayLike, indices: ArrayLike, shape: tuple[int, ...], axis: int
) -> ArrayLike:
    given = integer_operand(function, "indices", indices)
    positions = keys.checked_positions(given, shape[axis], axis, keys.position_dtype(shape))
    if type(indices) is Array:  # which makes the result one too
        positions = indices if positions is given else wrap(positions)
    return apply(formula, x, positions, axis=axis, mode="fill" if isinstance(given, Tracer) else "promise_in_bounds")


def take(x: ArrayLike, indices: ArrayLike, /, *, axis: int | None = None) -> ArrayLike:
    """The entries of `x` at `indices` along `axis`, which only a 1-d `x` may leave out.

    A concrete index out of range raises `IndexError`; a traced one gives NaN, or JAX's fill value for other dtypes.
    """
    shape = peek_array("take", x).shape
    return _gather("take", _take, x, indices, shape, resolve_only_axis("take", axis, len(shape)))


def _take_along_axis(x: jax.Array, indices: jax.Array, *, axis: int, mode: str) -> jax.Array:
    if indices.ndim != x.ndim:
        raise ValueError(f"take_along_axis: indices has shape {indices.shape} and x {x.shape}; they need as many axes")
    return jnp.take_along_axis(x, indices, axis, mode=mode, wrap_negative_indices=True)


def take_along_axis(x: ArrayLike, indices: ArrayLike, /, *, axis: int = -1) -> ArrayLike:
    """Like `take`, with separate indices for each line along `axis`, as `argsort` gives them."""
    shape = peek_array("take_along_axis", x).shape
    axis = resolve_axis("take_along_axis", axis, len(shape))
    return _gather("take_along_axis", _take_along_axis, x, indices, shape, axis)
