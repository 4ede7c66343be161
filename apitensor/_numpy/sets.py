"""NumPy's set routines. But for `isin`, the shape of the result depends on the data, so they are eager."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from apitensor._array.arguments.checks import check_choice, resolve_axis
from apitensor._array.boundary import ArrayLike
from apitensor._array.dtypes import DType, index_dtype
from apitensor._array.eager.dispatch import apply
from apitensor._numpy.lists import listed_as_arrays
from apitensor._numpy.manipulation import ravel
from apitensor._numpy.wrapping import Data, on_arrays
from apitensor._standard import sets
from apitensor._standard.manipulation import concat, moveaxis
from apitensor._standard.searching import concrete_count, searchsorted
from apitensor._standard.sorting import sort


def isin(
    x1: Data, x2: Data, /, assume_unique: bool = False, invert: bool = False, *, kind: str | None = None
) -> ArrayLike:
    """True where an element of `x1` equals some element of `x2`, or with `invert` none. The rest are only hints."""
    check_choice("isin", "kind", kind, (None, "sort", "table"))
    return sets.isin(*listed_as_arrays(x1, x2), invert=invert)


def _unique(x: jax.Array, *, equal_nan: bool, dtype: DType) -> tuple[jax.Array, ...]:
    """As for `unique_all`, but of the entries along the first axis."""
    rows = x.reshape(len(x), math.prod(x.shape[1:]))
    order = jnp.lexsort(rows.T[::-1]).astype(dtype) if rows.size else jnp.arange(len(x), dtype=dtype)
    earlier, later = rows[order[:-1]], rows[order[1:]]
    differs = (earlier != later) & ~(equal_nan & jnp.isnan(earlier) & jnp.isnan(later))
    opens_group = jnp.concatenate([jnp.ones(min(len(x), 1), bool), differs.any(1)])
    return x[order], order, jnp.cumsum(opens_group, dtype=dtype) - 1, jnp.sum(opens_group, dtype=dtype)


@on_arrays
def unique(
    ar: Data,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    """The distinct elements, or entries along `axis`, ascending; and on request the other parts of `unique_all`."""
    x = ravel(ar) if axis is None else moveaxis(ar, resolve_axis("unique", axis, ar.ndim), 0)
    *sorted_parts, count = apply(_unique, x, equal_nan=bool(equal_nan) and x.ndim == 1, dtype=index_dtype())
    count = concrete_count("unique", count, "use jnp.unique(x, size=...)")
    wanted = zip(sets.UniqueAllResult._fields, (True, return_index, return_inverse, return_counts), strict=True)
    fields, shape = tuple(field for field, is_wanted in wanted if is_wanted), ar.shape if axis is None else x.shape[:1]
    values, *others = apply(sets.unique_parts, *sorted_parts, count=count, fields=fields, shape=shape)
    values = moveaxis(values, 0, axis) if axis else values
    return (values, *others) if others else values


@on_arrays
def union1d(ar1: Data, ar2: Data) -> Any:
    """The distinct elements that are in either array."""
    return unique(concat((ar1, ar2), axis=None))


@on_arrays
def intersect1d(ar1: Data, ar2: Data, assume_unique: bool = False, return_indices: bool = False) -> Any:
    """The distinct elements that are in both arrays, and on request where each first comes in both."""
    (first, first_places), (second, second_places) = unique(ar1, True), unique(ar2, True)
    is_common = isin(first, second)
    common = concat((first[is_common], second[:0]))
    return (common, first_places[is_common], second_places[searchsorted(second, common)]) if return_indices else common


@on_arrays
def setdiff1d(ar1: Data, ar2: Data, assume_unique: bool = False) -> Any:
    """The distinct elements of `ar1` that are not in `ar2`: ascending, or with `assume_unique` in their order."""
    first = ravel(ar1) if assume_unique else unique(ar1)
    return first[isin(first, ar2, invert=True)]


@on_arrays
def setxor1d(ar1: Data, ar2: Data, assume_unique: bool = False) -> Any:
    """The distinct elements that are in just one of the arrays."""
    return sort(concat((setdiff1d(ar1, ar2), setdiff1d(ar2, ar1))))
