"""Sorting. In both directions NaN comes last, and 0 and -0 tie."""

import jax
from jax import lax

from apitensor._array.arguments import as_int, resolve_axis
from apitensor._array.boundary import ArrayLike
from apitensor._array.dispatch import apply
from apitensor._array.dtypes import REAL, DType, index_dtype, rank_of


def _mirror(x: jax.Array) -> jax.Array:
    """Reverses the order of values and undoes itself. Negation would overflow for integers, and leaves NaN last."""
    return -x if rank_of(x.dtype) >= REAL else ~x


def _argsort(x: jax.Array, *, axis: int, descending: bool, stable: bool, dtype: DType) -> jax.Array:
    axis = resolve_axis("argsort", axis, x.ndim)
    positions = lax.broadcasted_iota(dtype, x.shape, axis)
    return lax.sort_key_val(_mirror(x) if descending else x, positions, axis, is_stable=stable)[1]


def argsort(x: ArrayLike, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> ArrayLike:
    """The indices that sort `x` along `axis`. If `stable`, equal elements keep their order in either direction."""
    axis = as_int("argsort", "axis", axis)
    return apply(_argsort, x, axis=axis, descending=descending, stable=bool(stable), dtype=index_dtype())


def _sort(x: jax.Array, *, axis: int, descending: bool, stable: bool) -> jax.Array:
    axis = resolve_axis("sort", axis, x.ndim)
    return _mirror(lax.sort(_mirror(x), axis, stable)) if descending else lax.sort(x, axis, stable)


def sort(x: ArrayLike, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> ArrayLike:
    """`x` sorted along `axis`."""
    return apply(_sort, x, axis=as_int("sort", "axis", axis), descending=descending, stable=bool(stable))
