"""Distinct elements and membership. The unique functions give ascending values, count each NaN apart, and are eager."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from apitensor._array.boundary import ArrayLike
from apitensor._array.dtypes import DType, index_dtype
from apitensor._array.eager.dispatch import Operand, apply
from apitensor._standard.mixed_integers import searching
from apitensor._standard.searching import concrete_count

# With more candidates than this, sorting them beats comparing with each.
_FEW_CANDIDATES = 64


class UniqueAllResult(NamedTuple):
    values: ArrayLike
    indices: ArrayLike
    inverse_indices: ArrayLike
    counts: ArrayLike


class UniqueCountsResult(NamedTuple):
    values: ArrayLike
    counts: ArrayLike


class UniqueInverseResult(NamedTuple):
    values: ArrayLike
    inverse_indices: ArrayLike


def _isin(x1: jax.Array, x2: jax.Array, *, invert: bool) -> jax.Array:
    return jnp.isin(x1, x2, invert=invert, method="compare_all" if x2.size <= _FEW_CANDIDATES else "binary_search")


def isin(x1: Operand, x2: Operand, /, *, invert: bool = False) -> ArrayLike:
    """True where an element of `x1` equals some element of `x2`, or with `invert` none."""
    return searching(_isin, x1, x2, invert=bool(invert))


def _unique(x: jax.Array, *, dtype: DType) -> tuple[jax.Array, ...]:
    """The sorted elements, where each came from, which group of equals it is in, and the number of groups."""
    ascending, order = lax.sort_key_val(x.ravel(), lax.iota(dtype, x.size))
    opens_group = jnp.concatenate([jnp.ones(min(x.size, 1), bool), ascending[1:] != ascending[:-1]])
    return ascending, order, jnp.cumsum(opens_group, dtype=dtype) - 1, jnp.sum(opens_group, dtype=dtype)


def unique_parts(
    ascending: jax.Array, order: jax.Array, groups: jax.Array, *, count: int, fields: tuple[str, ...], shape: tuple
) -> tuple[jax.Array, ...]:
    counts = jnp.zeros(count, groups.dtype).at[groups].add(1, indices_are_sorted=True) if count else groups
    firsts = jnp.cumsum(counts, dtype=counts.dtype) - counts
    parts = {
        "values": ascending[firsts],
        "indices": order[firsts],
        "inverse_indices": jnp.zeros_like(groups).at[order].set(groups, unique_indices=True).reshape(shape),
        "counts": counts,
    }
    return tuple(parts[field] for field in fields)


def _unique_fields(function: str, x: Any, fields: tuple[str, ...]) -> tuple[ArrayLike, ...]:
    *sorted_parts, count = apply(_unique, x, dtype=index_dtype())
    count = concrete_count(function, count, "use jnp.unique(x, size=...)")
    return apply(unique_parts, *sorted_parts, count=count, fields=fields, shape=jnp.shape(x))


def unique_all(x: ArrayLike, /) -> UniqueAllResult:
    """The distinct values, where each first comes in the flat `x`, the indices that rebuild `x`, and the counts."""
    return UniqueAllResult(*_unique_fields("unique_all", x, UniqueAllResult._fields))


def unique_counts(x: ArrayLike, /) -> UniqueCountsResult:
    """The distinct values, and how often each comes."""
    return UniqueCountsResult(*_unique_fields("unique_counts", x, UniqueCountsResult._fields))


def unique_inverse(x: ArrayLike, /) -> UniqueInverseResult:
    """The distinct values, and the indices into them that rebuild `x`."""
    return UniqueInverseResult(*_unique_fields("unique_inverse", x, UniqueInverseResult._fields))


def unique_values(x: ArrayLike, /) -> ArrayLike:
    """The distinct values, ascending."""
    return _unique_fields("unique_values", x, ("values",))[0]
