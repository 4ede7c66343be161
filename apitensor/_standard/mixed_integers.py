"""Operations between integers and floats. The result has the promoted dtype, but no integer is rounded to it first.

Each public function here stands in for `apply_promoted`, to which it leaves any other operands.
"""

import cmath
import math
from collections.abc import Callable, Container
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from apitensor._array import integer_parts
from apitensor._array.arguments.intake import peek
from apitensor._array.dtypes import COMPLEX, HALF, INTEGER, REAL, SCALAR_RANKS, DType, common_dtype, rank_of, scalar_as
from apitensor._array.eager.dispatch import already_promoted, apply, apply_promoted
from apitensor._array.execution import Formula, name_of, specialised
from apitensor._array.integer_parts import Parts, is_rounded_by, parts_dtype, split
from apitensor._standard import elementwise_formulas

_OnParts: TypeAlias = Callable[..., jax.Array]  # (formula, the parts of x1, the parts of x2, **options)


def loses_digits(function: str, x1: Any, x2: Any) -> bool:
    """Whether promotion would round an integer array, or a Python float that meets one."""
    first, second = peek(function, x1), peek(function, x2)
    if rank_of(dtype := common_dtype(first, second)) < REAL:
        return False
    return _is_at_risk(first, second, dtype) or _is_at_risk(second, first, dtype)


def _is_at_risk(x: Any, other: Any, dtype: DType) -> bool:
    if type(x) in SCALAR_RANKS or rank_of(x.dtype) != INTEGER:
        return False
    # A weakly typed integer is a Python number that went through `jit`, and takes the dtype of an array.
    return type(other) in SCALAR_RANKS or (is_rounded_by(x.dtype, dtype) and not getattr(x, "weak_type", False))


def _on_parts(formula: Formula, method: _OnParts, x1: Any, x2: Any, *rest: Any, dtype: DType, **options: Any) -> Any:
    """``rest`` is what rounding left out of the operand that was a Python number, if one was."""
    working = parts_dtype(x1.dtype, x2.dtype, dtype)
    parts = ((x, *rest) if rest and rank_of(x.dtype) >= REAL else split(x, working) for x in (x1, x2))
    result = method(formula, *parts, **options)
    return result.astype(dtype) if rank_of(result.dtype) >= REAL else result


def _stand_in(
    method: _OnParts, equivalent: Callable[[Any, DType], Any] | None = None, only: Container[DType] | None = None
) -> Formula:
    """``equivalent`` gives the number to split in place of a Python number, and ``only`` the dtypes that need care."""

    def stand_in(formula: Formula, x1: Any, x2: Any, **options: Any) -> Any:
        if ready := already_promoted(name := name_of(formula), (x1, x2)):
            return apply(formula, *ready, **options)
        operands, values = [x1, x2], [peek(name, x1), peek(name, x2)]
        dtype = common_dtype(*values)
        if (only and dtype not in only) or not loses_digits(name, x1, x2):
            return apply_promoted(formula, x1, x2, **options)
        for place, value in enumerate(values):
            if type(value) in SCALAR_RANKS:
                number = equivalent(value, dtype) if equivalent else value
                operands[place] = scalar_as(name, number, dtype)
                nearest = operands[place].item()
                operands.append(scalar_as(name, number - nearest if cmath.isfinite(nearest) else 0, dtype))
        return apply(specialised(_on_parts, formula, method), *operands, dtype=dtype, **options)

    return stand_in


def _between_the_same_integers(number: Any, dtype: DType) -> Any:
    """Two float32 do not hold every fraction, and an integer cannot tell one from another."""
    if isinstance(number, complex):
        return complex(_between_the_same_integers(number.real, dtype), bool(number.imag))
    return math.floor(number) + 0.5 if math.isfinite(number) and not number.is_integer() else number


def _rounded_unless_whole(number: Any, dtype: DType) -> Any:
    """Were a divisor such as 0.1 split, a quotient near a whole number would land on either side of it."""
    return number if isinstance(number, float) and number.is_integer() else scalar_as("", number, dtype).item()


def _sum(formula: Formula, first: Parts, second: Parts) -> jax.Array:
    rough, rest = formula(first[0], second[0]), formula(first[1], second[1])
    return jnp.where(rest == 0, rough, rough + rest)  # which keeps the sign of a zero


def _division(formula: Formula, dividend: Parts, divisor: Parts) -> jax.Array:
    """Divide the nearest floats, and then again what they left over."""
    floor_divide, remainder = elementwise_formulas.floor_divide, elementwise_formulas.remainder
    quotient = floor_divide(dividend[0], divisor[0])
    left_out = dividend[1] - quotient * divisor[1]
    again = formula(remainder(dividend[0], divisor[0]) + left_out, divisor[0])
    needed = (left_out != 0) & jnp.isfinite(left_out) & jnp.isfinite(divisor[0])
    return jnp.where(needed, quotient + again if formula is floor_divide else again, formula(dividend[0], divisor[0]))


def _nearest(formula: Formula, first: Parts, second: Parts) -> jax.Array:
    return formula(first[0], second[0])


def _as_pairs(formula: Formula, first: Parts, second: Parts, **options: Any) -> jax.Array:
    """JAX orders complex numbers by their first part, and then by the second."""
    if rank_of(first[0].dtype) == COMPLEX:
        return formula(first[0], second[0], **options)
    return formula(*(lax.complex(*jnp.broadcast_arrays(*parts)) for parts in (first, second)), **options)


comparing = _stand_in(integer_parts.compare, _between_the_same_integers)
searching = _stand_in(_as_pairs, _between_the_same_integers)
summing = _stand_in(_sum)
dividing = _stand_in(_division, _rounded_unless_whole)
# For operations in which nothing cancels, so that only 16-bit floats are too narrow.
scaling = _stand_in(_nearest, only=HALF)
