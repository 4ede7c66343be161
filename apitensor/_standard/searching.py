"""Finding positions, and choosing by a condition."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.core import Tracer

from apitensor._array.arguments.checks import Axes, as_axes, as_int, check_choice, check_ndim, resolve_axes
from apitensor._array.arguments.intake import as_operand, peek_array, promoted_dtype
from apitensor._array.array import never_scalar
from apitensor._array.boundary import ArrayLike, unwrap
from apitensor._array.dtypes import DType, index_dtype
from apitensor._array.eager.dispatch import Operand, already_promoted, apply, apply_search
from apitensor._array.execution import data_dependent_shape, specialised
from apitensor._array.masked import Masked, reduce_masked, under_mask
from apitensor._standard.indexing import take
from apitensor._standard.mixed_integers import searching
from apitensor._standard.statistics import nonempty_axes


def concrete_count(function: str, count: Any, remedy: str) -> int:
    """A count that decides a shape, as a Python integer."""
    if isinstance(unwrap(count), Tracer):
        raise data_dependent_shape(function, remedy)
    return int(count)


def _place_of_extreme(function: str, x: jax.Array, *, axis: int | None, keepdims: bool, dtype: DType) -> jax.Array:
    nonempty_axes(function, x, None if axis is None else (axis,))
    return getattr(jnp, function)(x, axis, keepdims=keepdims).astype(dtype)


def place_of_extreme(function: str, x: ArrayLike, axis: int | None, keepdims: bool) -> ArrayLike:
    """`argmax` or `argmin`, by name."""
    axis, formula = None if axis is None else as_int(function, "axis", axis), specialised(_place_of_extreme, function)
    return apply_search(formula, x, axis, axis=axis, keepdims=keepdims, dtype=index_dtype())


def _count_nonzero(x: jax.Array, *, axes: tuple[int, ...] | None, keepdims: bool, dtype: DType) -> jax.Array:
    return jnp.sum(x != 0, resolve_axes("count_nonzero", axes, x.ndim), dtype, keepdims=keepdims)


def count_nonzero(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> ArrayLike:
    """How many elements along `axis` are not zero."""
    if type(x) is Masked:
        return reduce_masked("count_nonzero", x, axis, keepdims)
    return apply(_count_nonzero, x, axes=as_axes("count_nonzero", axis), keepdims=keepdims, dtype=index_dtype())


def _nonzero(x: jax.Array, *, count: int, dtype: DType) -> tuple[jax.Array, ...]:
    return tuple(positions.astype(dtype) for positions in jnp.nonzero(x != 0, size=count))


def nonzero(x: ArrayLike, /) -> tuple[ArrayLike, ...]:
    """The coordinates of the elements that are not zero, one array for each axis. Not available under `jit`."""
    check_ndim("nonzero", "x", peek_array("nonzero", x).shape, 1)
    count = concrete_count("nonzero", count_nonzero(x), "use jnp.nonzero(x, size=...)")
    return apply(_nonzero, x, count=count, dtype=index_dtype())


def _searchsorted(x1: jax.Array, x2: jax.Array, *, side: str, index: DType) -> jax.Array:
    if x1.ndim != 1:
        raise ValueError(f"searchsorted: x1 has shape {x1.shape}; it must have one axis")
    return jnp.searchsorted(x1, x2, side).astype(index)


def searchsorted(
    x1: ArrayLike, x2: Operand, /, side: Literal["left", "right"] = "left", sorter: ArrayLike | None = None
) -> ArrayLike:
    """Where each of `x2` would go in the ascending `x1` (or ``x1[sorter]``): before its equals, or to their right."""
    check_choice("searchsorted", "side", side, ("left", "right"))
    if sorter is not None:
        shapes = peek_array("searchsorted", sorter).shape, peek_array("searchsorted", x1).shape
        if shapes[0] != shapes[1]:
            raise ValueError(f"searchsorted: sorter has shape {shapes[0]} and x1 {shapes[1]}; they must be equal")
        x1 = take(x1, sorter, axis=0)
    return searching(_searchsorted, x1, x2, side=side, index=index_dtype())


def _where(condition: jax.Array, x1: jax.Array, x2: jax.Array, *, dtype: DType) -> jax.Array:
    return jnp.where(condition, x1.astype(dtype), x2.astype(dtype))


def where(condition: ArrayLike, x1: Operand, x2: Operand, /) -> ArrayLike:
    """`x1` where `condition` is true, and `x2` elsewhere."""
    if type(condition) is Masked or type(x1) is Masked or type(x2) is Masked:
        return under_mask(where, condition, x1, x2)
    if ready := already_promoted("where", (x1, x2)):
        return never_scalar(apply(jnp.where, condition, *ready))
    dtype = promoted_dtype("where", x1, x2)
    choices = as_operand("where", x1, dtype), as_operand("where", x2, dtype)
    return never_scalar(apply(_where, condition, *choices, dtype=dtype))
