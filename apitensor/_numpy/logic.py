"""NumPy's logic functions."""

import jax
import jax.numpy as jnp

from apitensor._array.arguments.intake import as_operand, promoted_dtype
from apitensor._array.boundary import ArrayLike
from apitensor._array.dtypes import (
    REAL,
    WIDE,
    DType,
    float32,
    float64,
    floating_dtype,
    rank_of,
    working_dtype,
)
from apitensor._array.eager.dispatch import Operand, apply
from apitensor._numpy.lists import listed_as_arrays
from apitensor._numpy.wrapping import Data, by_element
from apitensor._standard.elementwise import add, multiply, subtract
from apitensor._standard.mixed_integers import loses_digits, searching


def _isclose(
    a: jax.Array, b: jax.Array, rtol: jax.Array, atol: jax.Array, *, equal_nan: bool, dtype: DType
) -> jax.Array:
    a, b = a.astype(dtype), b.astype(dtype)
    working = working_dtype(floating_dtype(dtype))
    if rank_of(a.dtype) >= REAL or a.dtype == bool:
        return jnp.isclose(a.astype(working), b.astype(working), rtol, atol, equal_nan)
    # Subtract before converting, since float32 cannot tell large integers apart.
    distance = (jnp.maximum(a, b) - jnp.minimum(a, b)).astype(f"uint{8 * a.dtype.itemsize}")
    return distance.astype(working) <= atol + rtol * jnp.abs(b.astype(working))


@by_element
def isclose(a: Data, b: Data, rtol: Operand = 1e-05, atol: Operand = 1e-08, equal_nan: bool = False) -> ArrayLike:
    """True where ``abs(a - b) <= atol + rtol * abs(b)``, or where both are the same infinity."""
    a, b = listed_as_arrays(a, b)
    if loses_digits("isclose", a, b):
        return isclose(subtract(a, b), 0, 0, add(atol, multiply(rtol, abs(b))))
    dtype = promoted_dtype("isclose", a, b)
    real = float64 if dtype in WIDE else float32
    values = as_operand("isclose", a, dtype), as_operand("isclose", b, dtype)
    tolerances = as_operand("isclose", rtol, real), as_operand("isclose", atol, real)
    return apply(_isclose, *values, *tolerances, equal_nan=bool(equal_nan), dtype=dtype)


def allclose(a: Data, b: Data, rtol: Operand = 1e-05, atol: Operand = 1e-08, equal_nan: bool = False) -> ArrayLike:
    """Whether `isclose` holds everywhere, as a 0-d boolean array."""
    return apply(jnp.all, isclose(a, b, rtol, atol, equal_nan))


def array_equal(a1: Data, a2: Data, equal_nan: bool = False) -> ArrayLike:
    """Whether two arrays have the same shape and elements, as a 0-d boolean array."""
    return searching(jnp.array_equal, *listed_as_arrays(a1, a2), equal_nan=bool(equal_nan))


def _array_equiv(a1: jax.Array, a2: jax.Array) -> jax.Array:
    fits = all(1 in sides or sides[0] == sides[1] for sides in zip(a1.shape[::-1], a2.shape[::-1], strict=False))
    return jnp.all(a1 == a2) if fits else jnp.asarray(False)


def array_equiv(a1: Data, a2: Data) -> ArrayLike:
    """Whether two arrays broadcast to one shape, and then have the same elements, as a 0-d boolean array."""
    return searching(_array_equiv, *listed_as_arrays(a1, a2))
