"""Keeping the accuracy that a direct lowering would lose."""

from typing import Any

import jax
import jax.numpy as jnp

from apitensor._array.dtypes import HALF, REAL, float32, rank_of
from apitensor._array.execution import Formula


def rounded_once(formula: Formula) -> Formula:
    """`formula` with 16-bit floats computed in float32. Its first operand decides."""

    def widened(*operands: jax.Array, **options: Any) -> Any:
        dtype = operands[0].dtype
        if dtype not in HALF:
            return formula(*operands, **options)
        result = formula(*[x.astype(float32) if x.dtype in HALF else x for x in operands], **options)
        return jax.tree.map(lambda part: part.astype(dtype) if part.dtype == float32 else part, result)

    widened.__name__ = formula.__name__
    return widened


def true_divisor(dividend: jax.Array, divisor: Any) -> jax.Array:
    """`divisor` in a form that XLA really divides by.

    XLA multiplies by the reciprocal of a constant or broadcast divisor, so that 49 / 49 is not 1 and 3e38 / 3e38 is 0.
    A divisor that depends on the dividend is neither, and where the dividend is NaN the quotient is NaN anyway.
    """
    return jnp.where(jnp.isnan(dividend), dividend, divisor) if rank_of(dividend.dtype) >= REAL else divisor
