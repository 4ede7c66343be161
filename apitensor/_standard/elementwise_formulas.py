"""The elementwise functions whose `jax.numpy` form misses a special case of the standard, or rounds twice."""

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from apitensor._array import extremes
from apitensor._array.arguments.intake import peek
from apitensor._array.dtypes import (
    COMPLEX,
    INTEGER,
    REAL,
    SCALAR_RANKS,
    DType,
    check_same_kind,
    exact_range,
    floating_dtype,
    rank_of,
    scalar_as,
)
from apitensor._array.execution import Formula, compiled, named
from apitensor._array.integer_parts import is_rounded_by, split
from apitensor._formula import correct_rounding
from apitensor._standard import complex_limits as limits
from apitensor._standard.precision import rounded_once


def _corrected(plain: Formula, correction: Formula, rank: int) -> Formula:
    """`plain`, then `correction(result, *operands)` for dtypes of `rank`. The derivative stays that of `plain`."""

    @jax.custom_jvp
    def exact(*operands: jax.Array) -> jax.Array:
        return correction(plain(*operands), *operands)

    exact.defjvp(lambda operands, tangents: (exact(*operands), jax.jvp(plain, operands, tangents)[1]))

    def formula(*operands: jax.Array) -> jax.Array:
        return exact(*operands) if rank_of(operands[0].dtype) == rank else plain(*operands)

    return named(formula, plain.__name__)


def _with_terms(plain: Formula, *terms: Formula) -> Formula:
    """`plain`, whose tangent is the sum of a ``term(tangent, result, *operands)`` for each operand.

    For functions that JAX differentiates through a square, which leaves the range long before the slope does.
    """
    function = jax.custom_jvp(plain)

    def jvp(operands: tuple[jax.Array, ...], tangents: tuple[Any, ...]) -> tuple[jax.Array, jax.Array]:
        result, moving = function(*operands), zip(terms, tangents, strict=True)
        parts = [term(dx, result, *operands) for term, dx in moving if not isinstance(dx, SymbolicZero)]
        return result, functools.reduce(jnp.add, parts) if parts else jnp.zeros_like(result)

    function.defjvp(jvp, symbolic_zeros=True)
    return function


def _share(x: jax.Array, length: jax.Array) -> jax.Array:
    """``x / length``, where `x` is one side of a vector of that length, and 0 where that has no direction."""
    has_direction = (length != 0) & ~jnp.isinf(length)
    return jnp.where(has_direction, x, 0) / jnp.where(has_direction, length, 1)


def _angle_term(tangent: jax.Array, across: jax.Array, along: jax.Array) -> jax.Array:
    length = _hypot(across, along)
    return tangent * (_share(across, length) * (1 / length))  # XLA would join two divisions into one by a square.


_hypot = _with_terms(
    jnp.hypot, lambda dx, length, x, y: dx * _share(x, length), lambda dy, length, x, y: dy * _share(y, length)
)
_real_asinh = _with_terms(jnp.asinh, lambda dx, _, x: dx / _hypot(x, jnp.ones_like(x)))
atan2 = _with_terms(jnp.atan2, lambda dy, _, y, x: _angle_term(dy, x, y), lambda dx, _, y, x: _angle_term(dx, -y, x))
divide = _with_terms(correct_rounding.divide, lambda dx, _, x, y: dx / y, lambda dy, ratio, x, y: -(dy / y) * ratio)


def _floored_quotient(_: jax.Array, x1: jax.Array, x2: jax.Array) -> jax.Array:
    """What is left of `x1` without its remainder divides to a whole number, but for rounding."""
    quotient, left = correct_rounding.divide(x1, x2), jnp.fmod(x1, x2)
    nearly = correct_rounding.divide(x1 - left, x2) - ((left != 0) & ((left < 0) != (x2 < 0))).astype(x1.dtype)
    result = jnp.floor(nearly) + (nearly - jnp.floor(nearly) > 0.5).astype(x1.dtype)
    at_limit = jnp.isinf(x1) | jnp.isinf(x2) | (x1 == 0) | (x2 == 0)
    return jnp.where(at_limit, quotient, jnp.copysign(result, quotient))


def _remainder_zero_sign(result: jax.Array, x1: jax.Array, x2: jax.Array) -> jax.Array:
    return jnp.copysign(result, x2)


def _symmetric(plain: Formula, limit: limits.Limit, parity: Literal["odd", "even"] | None = None) -> Formula:
    """`plain` with `limit` for complex numbers that are not finite, and with its symmetries made exact.

    XLA takes -0 for +0, and so lands on the wrong side of a branch cut. Hence the function is evaluated in the upper
    half plane, or with a parity in the first quadrant, and the result is reflected back.
    """

    def correction(_: jax.Array, x: jax.Array) -> jax.Array:
        left, below = jnp.signbit(x.real), jnp.signbit(x.imag)
        a, b = jnp.abs(x.real) if parity else x.real, jnp.abs(x.imag)
        folded = jnp.where(jnp.isfinite(x), plain(lax.complex(a, b)), lax.complex(*limit(a, b)))
        real = jnp.where(left, -folded.real, folded.real) if parity == "odd" else folded.real
        return lax.complex(real, jnp.where(below ^ left if parity == "even" else below, -folded.imag, folded.imag))

    return _corrected(plain, correction, COMPLEX)


def _of_whole_angles(plain: Formula, of_cosine_and_sine: Formula) -> Formula:
    """`plain`, with a large integer taken as the sum of two angles, since rounding it would move it by whole turns."""

    def formula(x: jax.Array) -> jax.Array:
        if not is_rounded_by(x.dtype, dtype := floating_dtype(x.dtype)):
            return plain(x)
        (cos_a, sin_a), (cos_b, sin_b) = ((jnp.cos(part), jnp.sin(part)) for part in split(x, dtype))
        return of_cosine_and_sine(cos_a * cos_b - sin_a * sin_b, sin_a * cos_b + cos_a * sin_b)

    return named(formula, plain.__name__)


def _abs_limits(result: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.where(jnp.isinf(x), jnp.inf, result)


def _atanh_of_magnitude(_: jax.Array, x: jax.Array) -> jax.Array:
    # XLA's own form needs log1p of a negative number, which in JAX 0.10 is off by 100 ulp in float64.
    return jnp.copysign(jnp.log1p(2 * jnp.abs(x) / (1 - jnp.abs(x))) / 2, x)


def _asinh(x: jax.Array) -> jax.Array:
    return jnp.asinh(x) if jnp.iscomplexobj(x) else _real_asinh(x)


def _expm1_zero_sign(result: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.where(x == 0, lax.complex(jnp.zeros_like(x.real), x.imag), result)


floor_divide = rounded_once(_corrected(jnp.floor_divide, _floored_quotient, REAL))
remainder = rounded_once(_corrected(jnp.remainder, _remainder_zero_sign, REAL))
hypot = rounded_once(_hypot)
logaddexp = rounded_once(jnp.logaddexp)

abs = _corrected(jnp.abs, _abs_limits, COMPLEX)
exp = _symmetric(jnp.exp, limits.exp)
expm1 = _symmetric(_corrected(jnp.expm1, _expm1_zero_sign, COMPLEX), limits.expm1)
log = _symmetric(jnp.log, limits.log)
log1p = _symmetric(jnp.log1p, limits.log)
log2 = rounded_once(_symmetric(jnp.log2, limits.log_in_base(2)))
log10 = rounded_once(_symmetric(jnp.log10, limits.log_in_base(10)))
sqrt = _symmetric(correct_rounding.sqrt, limits.sqrt)
cosh = _symmetric(jnp.cosh, limits.cosh, "even")
sinh = _symmetric(jnp.sinh, limits.sinh, "odd")
tanh = _symmetric(jnp.tanh, limits.tanh, "odd")
acosh = _symmetric(jnp.acosh, limits.acosh)
asinh = _symmetric(_asinh, limits.asinh, "odd")
atanh = rounded_once(_symmetric(_corrected(jnp.atanh, _atanh_of_magnitude, REAL), limits.atanh, "odd"))
cos = _of_whole_angles(_symmetric(jnp.cos, limits.cos, "even"), lambda cosine, sine: cosine)
sin = _of_whole_angles(_symmetric(jnp.sin, limits.circular(limits.sinh), "odd"), lambda cosine, sine: sine)
tan = _of_whole_angles(_symmetric(jnp.tan, limits.circular(limits.tanh), "odd"), lambda cosine, sine: sine / cosine)
acos = _symmetric(jnp.acos, limits.acos)
asin = _symmetric(jnp.asin, limits.circular(limits.asinh), "odd")
atan = _symmetric(jnp.atan, limits.circular(limits.atanh), "odd")


def sign(x: jax.Array) -> jax.Array:
    return jnp.where(x == 0, jnp.zeros_like(x), jnp.sign(x))


@functools.cache
def integer_power(exponent: int) -> Formula:
    def pow(x: jax.Array) -> jax.Array:
        return lax.integer_pow(x, exponent)

    return rounded_once(pow)


def clip_bound(bound: Any, dtype: DType, *, is_min: bool) -> Any:
    """A bound of `clip` as an operand. It may lie outside the range of `dtype` on the side where it limits nothing."""
    value = bound if type(bound) in SCALAR_RANKS else peek("clip", bound)
    if type(value) not in SCALAR_RANKS:
        if value.dtype is not dtype:
            check_same_kind("clip", value.dtype, dtype)
        return bound
    if rank_of(dtype) == INTEGER:
        if SCALAR_RANKS[type(value)] > INTEGER and value % 1 > 0:
            raise TypeError(f"clip: a bound is {value}, but x has dtype {dtype}; give a whole number, or convert x")
        low, high = exact_range(dtype)
        value = max(value, low) if is_min else min(value, high)
    return scalar_as("clip", value, dtype)


def _saturate(bound: jax.Array, dtype: DType) -> jax.Array:
    if rank_of(dtype) == rank_of(bound.dtype) == INTEGER:
        own, target = jnp.iinfo(bound.dtype), jnp.iinfo(dtype)
        bound = lax.clamp(bound.dtype.type(max(own.min, target.min)), bound, bound.dtype.type(min(own.max, target.max)))
    return bound.astype(dtype)


def clip(x: jax.Array, *bounds: jax.Array, has_min: bool, has_max: bool) -> jax.Array:
    if rank_of(x.dtype) == COMPLEX:
        raise TypeError(f"clip: x has dtype {x.dtype}; it must be real")
    if has_min:
        x = extremes.maximum(x, _saturate(bounds[0], x.dtype))
    if has_max:
        x = extremes.minimum(x, _saturate(bounds[-1], x.dtype))
    return x


@functools.cache
def clip_program(has_min: bool, has_max: bool) -> Formula:
    """`clip` for bounds that are numbers, given one by one or in one vector."""

    def _clip(x: jax.Array, *bounds: jax.Array) -> jax.Array:
        return clip(x, *(bounds[0] if bounds and bounds[0].ndim else bounds), has_min=has_min, has_max=has_max)

    return compiled(_clip)
