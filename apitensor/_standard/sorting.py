"""Sorting. In both directions NaN comes last, and 0 and -0 tie."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from apitensor._array.arguments.checks import as_count, as_int, check_choice, resolve_axis
from apitensor._array.boundary import ArrayLike
from apitensor._array.dtypes import COMPLEX, REAL, DType, index_dtype, rank_of
from apitensor._array.eager.dispatch import apply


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


class TopKResult(NamedTuple):
    values: ArrayLike
    indices: ArrayLike


def _top_k(x: jax.Array, *, k: int, axis: int, largest: bool, dtype: DType) -> tuple[jax.Array, jax.Array]:
    axis = resolve_axis("top_k", axis, x.ndim)
    if rank_of(x.dtype) == COMPLEX:
        raise TypeError(f"top_k: x has dtype {x.dtype}, which has no order; it must be real")
    if k > x.shape[axis]:
        raise ValueError(f"top_k: k is {k}; it must be at most {x.shape[axis]}, the size of axis {axis}")
    keys = jnp.moveaxis(lax.stop_gradient(x if largest else _mirror(x)), axis, -1)

    def by_selecting(keys: jax.Array) -> jax.Array:
        return lax.top_k(jnp.where(keys == 0, jnp.zeros_like(keys), keys), k)[1].astype(dtype)

    def by_sorting(keys: jax.Array) -> jax.Array:
        return _argsort(keys, axis=-1, descending=True, stable=True, dtype=dtype)[..., :k]

    # XLA's selection is much quicker, but it puts 0 before -0, and NaN wherever its sign says.
    may_hold_nan = rank_of(x.dtype) == REAL
    indices = lax.cond(jnp.isnan(keys).any(), by_sorting, by_selecting, keys) if may_hold_nan else by_selecting(keys)
    indices = jnp.moveaxis(indices, -1, axis)
    return jnp.take_along_axis(x, indices, axis, mode="promise_in_bounds"), indices


def top_k(x: ArrayLike, k: int, /, *, axis: int = -1, mode: Literal["largest", "smallest"] = "largest") -> TopKResult:
    """The `k` largest or smallest elements along `axis`, best first, and their indices.

    Ties go to the lower index, and NaN comes last.

    >>> [part.tolist() for part in top_k(xp.asarray([3, 7, 5, 7]), 3)]
    [[7, 7, 5], [1, 3, 2]]
    """
    check_choice("top_k", "mode", mode, ("largest", "smallest"))
    k, axis = as_count("top_k", "k", k), as_int("top_k", "axis", axis)
    return TopKResult(*apply(_top_k, x, k=k, axis=axis, largest=mode == "largest", dtype=index_dtype()))
