"""Functions of one element at a time. Two operands broadcast and promote, and either may be a Python number."""

import jax.numpy as jnp
import numpy as np

from apitensor._array import extremes
from apitensor._array.arguments.intake import is_tracer, peek_array
from apitensor._array.array import Array, wrap_view
from apitensor._array.boundary import ArrayLike
from apitensor._array.dtypes import COMPLEX, INTEGER, SCALAR_RANKS, rank_of
from apitensor._array.eager.dispatch import Operand, apply, binary, unary, with_constants
from apitensor._array.indexing.access import view_of
from apitensor._array.indexing.views import part_of, read_only
from apitensor._array.masked import Masked, under_mask
from apitensor._formula import correct_rounding
from apitensor._standard import elementwise_formulas as formulas
from apitensor._standard import mixed_integers

# Up to here a power is a few multiplications, which is faster and exact. Each such exponent compiles once.
LARGEST_UNROLLED_POWER = 4

_NUMBER_OR_NONE = frozenset({*SCALAR_RANKS, type(None)})


def abs(x: ArrayLike, /) -> ArrayLike:
    """The magnitude of each element; real for complex input."""
    return unary(formulas.abs, x)


def acos(x: ArrayLike, /) -> ArrayLike:
    """The inverse cosine of each element, in radians."""
    return unary(formulas.acos, x)


def acosh(x: ArrayLike, /) -> ArrayLike:
    """The inverse hyperbolic cosine of each element."""
    return unary(formulas.acosh, x)


def add(x1: Operand, x2: Operand, /) -> ArrayLike:
    """``x1 + x2``"""
    return binary(jnp.add, x1, x2, mixed_integers.summing)


def asin(x: ArrayLike, /) -> ArrayLike:
    """The inverse sine of each element, in radians."""
    return unary(formulas.asin, x)


def asinh(x: ArrayLike, /) -> ArrayLike:
    """The inverse hyperbolic sine of each element."""
    return unary(formulas.asinh, x)


def atan(x: ArrayLike, /) -> ArrayLike:
    """The inverse tangent of each element, in radians."""
    return unary(formulas.atan, x)


def atan2(x1: Operand, x2: Operand, /) -> ArrayLike:
    """The angle of the point ``(x2, x1)``, from -pi to pi."""
    return binary(formulas.atan2, x1, x2, mixed_integers.scaling)


def atanh(x: ArrayLike, /) -> ArrayLike:
    """The inverse hyperbolic tangent of each element."""
    return unary(formulas.atanh, x)


def bitwise_and(x1: Operand, x2: Operand, /) -> ArrayLike:
    """``x1 & x2``"""
    return binary(jnp.bitwise_and, x1, x2)


def bitwise_invert(x: ArrayLike, /) -> ArrayLike:
    """``~x``"""
    return unary(jnp.bitwise_invert, x)


def bitwise_left_shift(x1: Operand, x2: Operand, /) -> ArrayLike:
    """``x1 << x2``"""
    return binary(jnp.bitwise_left_shift, x1, x2)


def bitwise_or(x1: Operand, x2: Operand, /) -> ArrayLike:
    """``x1 | x2``"""
    return binary(jnp.bitwise_or, x1, x2)


def bitwise_right_shift(x1: Operand, x2: Operand, /) -> ArrayLike:
    """``x1 >> x2``, which keeps the sign."""
    return binary(jnp.bitwise_right_shift, x1, x2)


def bitwise_xor(x1: Operand, x2: Operand, /) -> ArrayLike:
    """``x1 ^ x2``"""
    return binary(jnp.bitwise_xor, x1, x2)


def ceil(x: ArrayLike, /) -> ArrayLike:
    """Each element rounded up."""
    return unary(jnp.ceil, x)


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


def conj(x: ArrayLike, /) -> ArrayLike:
    """The complex conjugate of each element."""
    return unary(jnp.conj, x)


def copysign(x1: Operand, x2: Operand, /) -> ArrayLike:
    """The magnitude of `x1` with the sign bit of `x2`."""
    return binary(jnp.copysign, x1, x2)


def cos(x: ArrayLike, /) -> ArrayLike:
    """The cosine of each angle in radians."""
    return unary(formulas.cos, x)


def cosh(x: ArrayLike, /) -> ArrayLike:
    """The hyperbolic cosine of each element."""
    return unary(formulas.cosh, x)


def divide(x1: Operand, x2: Operand, /) -> ArrayLike:
    """``x1 / x2``, correctly rounded."""
    return binary(formulas.divide, x1, x2, mixed_integers.scaling)


def equal(x1: Operand, x2: Operand, /) -> ArrayLike:
    """``x1 == x2``"""
    return binary(jnp.equal, x1, x2, mixed_integers.comparing)


def exp(x: ArrayLike, /) -> ArrayLike:
    """``e ** x``"""
    return unary(formulas.exp, x)


def expm1(x: ArrayLike, /) -> ArrayLike:
    """``exp(x) - 1``, accurate near 0."""
    return unary(formulas.expm1, x)


def floor(x: ArrayLike, /) -> ArrayLike:
    """Each element rounded down."""
    return unary(jnp.floor, x)


def floor_divide(x1: Operand, x2: Operand, /) -> ArrayLike:
    """``x1 // x2``: the quotient rounded down."""
    return binary(formulas.floor_divide, x1, x2, mixed_integers.dividing)


def greater(x1: Operand, x2: Operand, /) -> ArrayLike:
    """``x1 > x2``"""
    return binary(jnp.greater, x1, x2, mixed_integers.comparing)


def greater_equal(x1: Operand, x2: Operand, /) -> ArrayLike:
    """``x1 >= x2``"""
    return binary(jnp.greater_equal, x1, x2, mixed_integers.comparing)


def hypot(x1: Operand, x2: Operand, /) -> ArrayLike:
    """``sqrt(x1**2 + x2**2)``, without overflow on the way."""
    return binary(formulas.hypot, x1, x2, mixed_integers.scaling)


def imag(x: ArrayLike, /) -> ArrayLike:
    """A view of the imaginary part of each element. For real `x`, zeros that cannot be written to."""
    if type(x) is not Array:
        return unary(jnp.imag, x)
    if rank_of(x.dtype) == COMPLEX:
        return wrap_view(part_of(view_of(x), "imag"))
    return wrap_view(read_only(view_of(unary(jnp.imag, x)), "it is the imaginary part of a real array"))


def isfinite(x: ArrayLike, /) -> ArrayLike:
    """True where an element is neither infinite nor NaN."""
    return unary(jnp.isfinite, x)


def isinf(x: ArrayLike, /) -> ArrayLike:
    """True where an element, or either part of a complex one, is infinite."""
    return unary(jnp.isinf, x)


def isnan(x: ArrayLike, /) -> ArrayLike:
    """True where an element, or either part of a complex one, is NaN."""
    return unary(jnp.isnan, x)


def less(x1: Operand, x2: Operand, /) -> ArrayLike:
    """``x1 < x2``"""
    return binary(jnp.less, x1, x2, mixed_integers.comparing)


def less_equal(x1: Operand, x2: Operand, /) -> ArrayLike:
    """``x1 <= x2``"""
    return binary(jnp.less_equal, x1, x2, mixed_integers.comparing)


def log(x: ArrayLike, /) -> ArrayLike:
    """The natural logarithm of each element."""
    return unary(formulas.log, x)


def log10(x: ArrayLike, /) -> ArrayLike:
    """The base-10 logarithm of each element."""
    return unary(formulas.log10, x)


def log1p(x: ArrayLike, /) -> ArrayLike:
    """``log(1 + x)``, accurate near 0."""
    return unary(formulas.log1p, x)


def log2(x: ArrayLike, /) -> ArrayLike:
    """The base-2 logarithm of each element."""
    return unary(formulas.log2, x)


def logaddexp(x1: Operand, x2: Operand, /) -> ArrayLike:
    """``log(exp(x1) + exp(x2))``, without overflow on the way."""
    return binary(formulas.logaddexp, x1, x2, mixed_integers.scaling)


def logical_and(x1: Operand, x2: Operand, /) -> ArrayLike:
    """True where both are true."""
    return binary(jnp.logical_and, x1, x2)


def logical_not(x: ArrayLike, /) -> ArrayLike:
    """True where `x` is false."""
    return unary(jnp.logical_not, x)


def logical_or(x1: Operand, x2: Operand, /) -> ArrayLike:
    """True where either is true."""
    return binary(jnp.logical_or, x1, x2)


def logical_xor(x1: Operand, x2: Operand, /) -> ArrayLike:
    """True where exactly one is true."""
    return binary(jnp.logical_xor, x1, x2)


def maximum(x1: Operand, x2: Operand, /) -> ArrayLike:
    """The larger of each pair, or NaN if either is NaN."""
    return binary(extremes.maximum, x1, x2)


def minimum(x1: Operand, x2: Operand, /) -> ArrayLike:
    """The smaller of each pair, or NaN if either is NaN."""
    return binary(extremes.minimum, x1, x2)


def multiply(x1: Operand, x2: Operand, /) -> ArrayLike:
    """``x1 * x2``"""
    return binary(jnp.multiply, x1, x2, mixed_integers.scaling)


def negative(x: ArrayLike, /) -> ArrayLike:
    """``-x``"""
    return unary(jnp.negative, x)


def nextafter(x1: Operand, x2: Operand, /) -> ArrayLike:
    """The float next to `x1` on the way to `x2`."""
    return binary(jnp.nextafter, x1, x2)


def not_equal(x1: Operand, x2: Operand, /) -> ArrayLike:
    """``x1 != x2``"""
    return binary(jnp.not_equal, x1, x2, mixed_integers.comparing)


def positive(x: ArrayLike, /) -> ArrayLike:
    """``+x``"""
    return unary(jnp.positive, x)


def pow(x1: Operand, x2: Operand, /) -> ArrayLike:
    """``x1 ** x2``"""
    if type(x1) is Masked:
        return under_mask(pow, x1, x2)
    if type(x2) is int:
        if 0 <= x2 <= LARGEST_UNROLLED_POWER and rank_of(peek_array("pow", x1).dtype) >= INTEGER:
            return unary(formulas.integer_power(x2), x1)
        if x2 < 0 and rank_of(peek_array("pow", x1).dtype) <= INTEGER:
            raise ValueError(f"pow: x2 is {x2}, but x1 holds integers; convert x1 to a floating dtype first")
    return binary(jnp.pow, x1, x2, mixed_integers.scaling)


def real(x: ArrayLike, /) -> ArrayLike:
    """A view of the real part of each element."""
    if type(x) is not Array:
        return unary(jnp.real, x)
    return wrap_view(part_of(view_of(x), "real")) if rank_of(x.dtype) == COMPLEX else x[...]


def reciprocal(x: ArrayLike, /) -> ArrayLike:
    """``1 / x``"""
    return unary(correct_rounding.reciprocal, x)


def remainder(x1: Operand, x2: Operand, /) -> ArrayLike:
    """``x1 % x2``, which has the sign of `x2`."""
    return binary(formulas.remainder, x1, x2, mixed_integers.dividing)


def round(x: ArrayLike, /) -> ArrayLike:
    """Each element rounded to the nearest whole number, and to the even one on a tie."""
    return unary(jnp.round, x)


def sign(x: ArrayLike, /) -> ArrayLike:
    """``x / abs(x)``, or 0 where `x` is 0."""
    return unary(formulas.sign, x)


def signbit(x: ArrayLike, /) -> ArrayLike:
    """True where the sign bit is set, as it is in -0.0."""
    return unary(jnp.signbit, x)


def sin(x: ArrayLike, /) -> ArrayLike:
    """The sine of each angle in radians."""
    return unary(formulas.sin, x)


def sinh(x: ArrayLike, /) -> ArrayLike:
    """The hyperbolic sine of each element."""
    return unary(formulas.sinh, x)


def sqrt(x: ArrayLike, /) -> ArrayLike:
    """The principal square root of each element."""
    return unary(formulas.sqrt, x)


def square(x: ArrayLike, /) -> ArrayLike:
    """``x * x``"""
    return unary(jnp.square, x)


def subtract(x1: Operand, x2: Operand, /) -> ArrayLike:
    """``x1 - x2``"""
    return binary(jnp.subtract, x1, x2, mixed_integers.summing)


def tan(x: ArrayLike, /) -> ArrayLike:
    """The tangent of each angle in radians."""
    return unary(formulas.tan, x)


def tanh(x: ArrayLike, /) -> ArrayLike:
    """The hyperbolic tangent of each element."""
    return unary(formulas.tanh, x)


def trunc(x: ArrayLike, /) -> ArrayLike:
    """Each element rounded towards 0."""
    return unary(jnp.trunc, x)
