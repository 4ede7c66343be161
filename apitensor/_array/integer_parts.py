"""An integer as two floats, for where it meets a float that cannot hold it."""

import functools
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp

from apitensor._array.dtypes import INTEGER, REAL, WIDE, DType, float32, float64, promote_types, rank_of

Parts: TypeAlias = tuple[jax.Array, jax.Array]  # the nearest float, and what that leaves out


@functools.cache
def is_rounded_by(dtype: DType, target: DType) -> bool:
    """Whether `dtype` has integers that the floating `target` lacks."""
    if rank_of(dtype) != INTEGER or rank_of(target) < REAL:
        return False
    return jnp.iinfo(dtype).max > 2 ** (jnp.finfo(target).nmant + 1)


def parts_dtype(*dtypes: DType) -> DType:
    """The dtype in which two parts hold a number of any of `dtypes`."""
    floats = (dtype for dtype in dtypes if rank_of(dtype) >= REAL)
    return functools.reduce(promote_types, floats, float32 if WIDE.isdisjoint(dtypes) else float64)


def split(x: jax.Array, dtype: DType) -> Parts:
    """`x` in the `parts_dtype`, exactly."""
    nearest = x.astype(dtype)
    if not is_rounded_by(x.dtype, dtype):
        return nearest, jnp.zeros((), dtype)
    last_bits = x & 0xFFF  # Either side of the cut fits a float, and converting `nearest` back might overflow.
    return nearest, ((x - last_bits).astype(dtype) - nearest) + last_bits.astype(dtype)


def compare(operation: Callable[[jax.Array, jax.Array], jax.Array], first: Parts, second: Parts) -> jax.Array:
    """Rounding keeps the order, so what it left out matters only where it made two numbers equal."""
    return jnp.where(first[0] == second[0], operation(first[1], second[1]), operation(first[0], second[0]))


def exact_total(rough: jax.Array, wrapped: jax.Array) -> jax.Array:
    """A sum of integers as a float that is rounded once, from their sum as floats and their sum as integers.

    The second is exact but for the times that it wrapped around, which the first tells.
    """
    period, wrapped = 2.0 ** (8 * wrapped.dtype.itemsize), wrapped.astype(rough.dtype)
    return wrapped + period * jnp.round((rough - wrapped) / period)
