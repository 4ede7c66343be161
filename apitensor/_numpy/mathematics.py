"""NumPy's mathematical functions."""

import jax
import jax.numpy as jnp
from jax import lax

from apitensor._array.arguments.intake import peek_array, storable
from apitensor._array.array import Array
from apitensor._array.boundary import ArrayLike
from apitensor._array.dtypes import (
    COMPLEX,
    REAL,
    DTypeLike,
    rank_of,
)
from apitensor._array.eager.dispatch import Operand, apply
from apitensor._numpy.lists import listed_as_array
from apitensor._standard.manipulation import reshape
from apitensor._standard.statistics import cumulative_prod, cumulative_sum


def cumsum(a: ArrayLike, axis: int | None = None, dtype: DTypeLike | None = None) -> ArrayLike:
    """`cumulative_sum`, of the flattened array if there is no `axis`."""
    a = listed_as_array(a)
    return cumulative_sum(reshape(a, (-1,)) if axis is None else a, axis=axis, dtype=dtype)


def cumprod(a: ArrayLike, axis: int | None = None, dtype: DTypeLike | None = None) -> ArrayLike:
    """`cumulative_prod`, of the flattened array if there is no `axis`."""
    a = listed_as_array(a)
    return cumulative_prod(reshape(a, (-1,)) if axis is None else a, axis=axis, dtype=dtype)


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
