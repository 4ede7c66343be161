"""Functions of one element at a time. Two operands broadcast and promote, and either may be a Python number."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from apitensor._array import extremes
from apitensor._array.arguments.intake import is_tracer, peek_array
from apitensor._array.array import Array, wrap_view
from apitensor._array.boundary import ArrayLike
from apitensor._array.dtypes import COMPLEX, INTEGER, SCALAR_RANKS, rank_of
from apitensor._array.eager.dispatch import Operand, apply, apply_promoted, binary, unary, with_constants
from apitensor._array.execution import Formula, name_of, named
from apitensor._array.indexing.access import view_of
from apitensor._array.indexing.views import part_of, read_only
from apitensor._array.masked import Masked, under_mask
from apitensor._formula import correct_rounding
from apitensor._standard import elementwise_formulas as formulas
from apitensor._standard.mixed_integers import comparing, dividing, scaling, summing

# Up to here a power is a few multiplications, which is faster and exact. Each such exponent compiles once.
LARGEST_UNROLLED_POWER = 4

_NUMBER_OR_NONE = frozenset({*SCALAR_RANKS, type(None)})


def unary_function(formula: Formula, doc: str) -> Callable[[Any], ArrayLike]:
    """The public function of a formula, whose name it takes."""
    return named(lambda x: unary(formula, x), name_of(formula), doc)


def binary_function(formula: Formula, doc: str, mixing: Formula = apply_promoted) -> Callable[[Any, Any], ArrayLike]:
    """Like `unary_function`. `mixing` runs it on integers beside floats."""
    return named(lambda x1, x2: binary(formula, x1, x2, mixing), name_of(formula), doc)


abs = unary_function(formulas.abs, "The magnitude of each element; real for complex input.")
acos = unary_function(formulas.acos, "The inverse cosine of each element, in radians.")
acosh = unary_function(formulas.acosh, "The inverse hyperbolic cosine of each element.")
add = binary_function(jnp.add, "``x1 + x2``", summing)
asin = unary_function(formulas.asin, "The inverse sine of each element, in radians.")
asinh = unary_function(formulas.asinh, "The inverse hyperbolic sine of each element.")
atan = unary_function(formulas.atan, "The inverse tangent of each element, in radians.")
atan2 = binary_function(formulas.atan2, "The angle of the point ``(x2, x1)``, from -pi to pi.", scaling)
atanh = unary_function(formulas.atanh, "The inverse hyperbolic tangent of each element.")
bitwise_and = binary_function(jnp.bitwise_and, "``x1 & x2``")
bitwise_invert = unary_function(jnp.bitwise_invert, "``~x``")
bitwise_left_shift = binary_function(jnp.bitwise_left_shift, "``x1 << x2``")
bitwise_or = binary_function(jnp.bitwise_or, "``x1 | x2``")
bitwise_right_shift = binary_function(jnp.bitwise_right_shift, "``x1 >> x2``, which keeps the sign.")
bitwise_xor = binary_function(jnp.bitwise_xor, "``x1 ^ x2``")
ceil = unary_function(jnp.ceil, "Each element rounded up.")
conj = unary_function(jnp.conj, "The complex conjugate of each element.")
copysign = binary_function(jnp.copysign, "The magnitude of `x1` with the sign bit of `x2`.")
cos = unary_function(formulas.cos, "The cosine of each angle in radians.")
cosh = unary_function(formulas.cosh, "The hyperbolic cosine of each element.")
divide = binary_function(formulas.divide, "``x1 / x2``, correctly rounded.", scaling)
equal = binary_function(jnp.equal, "``x1 == x2``", comparing)
exp = unary_function(formulas.exp, "``e ** x``")
expm1 = unary_function(formulas.expm1, "``exp(x) - 1``, accurate near 0.")
floor = unary_function(jnp.floor, "Each element rounded down.")
floor_divide = binary_function(formulas.floor_divide, "``x1 // x2``: the quotient rounded down.", dividing)
greater = binary_function(jnp.greater, "``x1 > x2``", comparing)
greater_equal = binary_function(jnp.greater_equal, "``x1 >= x2``", comparing)
hypot = binary_function(formulas.hypot, "``sqrt(x1**2 + x2**2)``, without overflow on the way.", scaling)
isfinite = unary_function(jnp.isfinite, "True where an element is neither infinite nor NaN.")
isinf = unary_function(jnp.isinf, "True where an element, or either part of a complex one, is infinite.")
isnan = unary_function(jnp.isnan, "True where an element, or either part of a complex one, is NaN.")
less = binary_function(jnp.less, "``x1 < x2``", comparing)
less_equal = binary_function(jnp.less_equal, "``x1 <= x2``", comparing)
log = unary_function(formulas.log, "The natural logarithm of each element.")
log10 = unary_function(formulas.log10, "The base-10 logarithm of each element.")
log1p = unary_function(formulas.log1p, "``log(1 + x)``, accurate near 0.")
log2 = unary_function(formulas.log2, "The base-2 logarithm of each element.")
logaddexp = binary_function(formulas.logaddexp, "``log(exp(x1) + exp(x2))``, without overflow on the way.", scaling)
logical_and = binary_function(jnp.logical_and, "True where both are true.")
logical_not = unary_function(jnp.logical_not, "True where `x` is false.")
logical_or = binary_function(jnp.logical_or, "True where either is true.")
logical_xor = binary_function(jnp.logical_xor, "True where exactly one is true.")
maximum = binary_function(extremes.maximum, "The larger of each pair, or NaN if either is NaN.")
minimum = binary_function(extremes.minimum, "The smaller of each pair, or NaN if either is NaN.")
multiply = binary_function(jnp.multiply, "``x1 * x2``", scaling)
negative = unary_function(jnp.negative, "``-x``")
nextafter = binary_function(jnp.nextafter, "The float next to `x1` on the way to `x2`.")
not_equal = binary_function(jnp.not_equal, "``x1 != x2``", comparing)
positive = unary_function(jnp.positive, "``+x``")
reciprocal = unary_function(correct_rounding.reciprocal, "``1 / x``")
remainder = binary_function(formulas.remainder, "``x1 % x2``, which has the sign of `x2`.", dividing)
round = unary_function(jnp.round, "Each element rounded to the nearest whole number, and to the even one on a tie.")
sign = unary_function(formulas.sign, "``x / abs(x)``, or 0 where `x` is 0.")
signbit = unary_function(jnp.signbit, "True where the sign bit is set, as it is in -0.0.")
sin = unary_function(formulas.sin, "The sine of each angle in radians.")
sinh = unary_function(formulas.sinh, "The hyperbolic sine of each element.")
sqrt = unary_function(formulas.sqrt, "The principal square root of each element.")
square = unary_function(jnp.square, "``x * x``")
subtract = binary_function(jnp.subtract, "``x1 - x2``", summing)
tan = unary_function(formulas.tan, "The tangent of each angle in radians.")
tanh = unary_function(formulas.tanh, "The hyperbolic tangent of each element.")
trunc = unary_function(jnp.trunc, "Each element rounded towards 0.")


def clip(x: ArrayLike, /, min: Operand | None = None, max: Operand | None = None) -> ArrayLike:
    """Each element brought into the range from `min` to `max`. The result keeps the dtype of `x`."""
    if type(x) is Masked or type(min) is Masked or type(max) is Masked:
        return under_mask(clip, x, min, max)
    value = peek_array("clip", x)
    dtype, has_min, has_max = value.dtype, min is not None, max is not None
    bounds = [formulas.clip_bound(min, dtype, is_min=True)] if has_min else []
    bounds += [formulas.clip_bound(max, dtype, is_min=False)] if has_max else []
    if type(min) not in _NUMBER_OR_NONE or type(max) not in _NUMBER_OR_NONE:
        return apply(formulas.clip, x, *bounds, has_min=has_min, has_max=has_max)
    # Two numbers reach the device in one transfer. An elementwise function may capture only scalars, though.
    if has_min and has_max and value.shape and not is_tracer(value):
        bounds = [np.array(bounds)]
    return with_constants(formulas.clip_program(has_min, has_max), x, *bounds)


def imag(x: ArrayLike, /) -> ArrayLike:
    """A view of the imaginary part of each element. For real `x`, zeros that cannot be written to."""
    if type(x) is not Array:
        return unary(jnp.imag, x)
    if rank_of(x.dtype) == COMPLEX:
        return wrap_view(part_of(view_of(x), "imag"))
    return wrap_view(read_only(view_of(unary(jnp.imag, x)), "it is the imaginary part of a real array"))


def pow(x1: Operand, x2: Operand, /) -> ArrayLike:
    """``x1 ** x2``"""
    if type(x1) is Masked:
        return under_mask(pow, x1, x2)
    if type(x2) is int:
        if 0 <= x2 <= LARGEST_UNROLLED_POWER and rank_of(peek_array("pow", x1).dtype) >= INTEGER:
            return unary(formulas.integer_power(x2), x1)
        if x2 < 0 and rank_of(peek_array("pow", x1).dtype) <= INTEGER:
            raise ValueError(f"pow: x2 is {x2}, but x1 holds integers; convert x1 to a floating dtype first")
    return binary(jnp.pow, x1, x2, scaling)


def real(x: ArrayLike, /) -> ArrayLike:
    """A view of the real part of each element."""
    if type(x) is not Array:
        return unary(jnp.real, x)
    return wrap_view(part_of(view_of(x), "real")) if rank_of(x.dtype) == COMPLEX else x[...]
