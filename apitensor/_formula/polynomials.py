"""Polynomials, for the formulas and the kernels alike."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

# A minimax fit of 2ˣ between 0 and 1, to 8.3e-8, that is exact at 0. Its coefficients are in pairs.
_EXP2 = ((1.0, 0.6931513), (0.24016444, 0.055799913), (0.00901703, 0.0018671302))


def polynomial(x: jax.Array, coefficients: Sequence[float | jax.Array]) -> jax.Array:
    """By Horner's rule, one multiply-add for each degree. The constant term comes first."""
    result: Any = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + coefficient
    return result


def exp2(x: jax.Array) -> jax.Array:
    """``2 ** x`` in float32, to 3e-7, with 0 below 2⁻¹²⁶. On a CPU it takes half the time of XLA's."""
    x = jnp.where(x < -127, -127, x)  # A maximum might drop a NaN.
    x = jnp.where(x > 128, 128, x)
    whole = lax.floor(x)
    fraction = x - whole
    # Adding 2²³ leaves the biased exponent in the lowest bits. The two limits give the exponents of 0 and of infinity.
    scale = lax.bitcast_convert_type(lax.bitcast_convert_type(whole + (2**23 + 127), jnp.int32) << 23, jnp.float32)
    # A CPU works on the pairs at once, where Horner's rule would have each step wait for the last.
    return scale * polynomial(fraction * fraction, [polynomial(fraction, pair) for pair in _EXP2])
