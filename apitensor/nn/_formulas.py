"""The mathematics of the activations, for float32 and float64.

Each has an explicit slope, since differentiating a formula that is right in the tails seldom gives one that is.

A tail such as ``x * exp(x)`` is a normal number even where its exponential alone is subnormal, and so flushed to zero.
Hence the formulas take the square root of the exponential, called ``root``, and multiply by it twice.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from apitensor._array.dtypes import HALF, float64
from apitensor._array.extremes import maximum, minimum
from apitensor._formula.approximation import approximately
from apitensor._formula.polynomials import polynomial

ScalarFormula = Callable[..., jax.Array]

_LOG2_E = math.log2(math.e)


def _with_slopes(*slopes: ScalarFormula) -> Callable[[ScalarFormula], ScalarFormula]:
    """Give a formula its partial derivative with respect to each argument."""

    def decorate(value: ScalarFormula) -> ScalarFormula:
        def rule(slope: ScalarFormula) -> ScalarFormula:
            fast = approximately(slope)
            return lambda tangent, _, *arguments: tangent * fast(*arguments)

        formula = jax.custom_jvp(approximately(value))
        formula.defjvps(*map(rule, slopes))
        return formula

    return decorate


def _decay(rate: float, x: jax.Array) -> jax.Array:
    """``exp(-rate * x)``. The GPU's exponential is in base 2, so this takes a single multiplication."""
    return lax.exp2(x * (-rate * _LOG2_E))


def _far(x: jax.Array) -> float:
    """Beyond this, ``x * exp(-x)`` is 0 in x's dtype. Stopping there keeps ``inf * 0`` out."""
    return 800.0 if x.dtype == float64 else 120.0


def _is_positive(x: jax.Array) -> jax.Array:
    """By the bits, since a CPU compares a subnormal number as 0."""
    return lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}") > 0


def _step(x: jax.Array) -> jax.Array:
    return jnp.where(_is_positive(x), jnp.ones_like(x), 0)


@_with_slopes(_step)
def relu(x: jax.Array) -> jax.Array:
    return maximum(x, 0)


@_with_slopes(lambda x: jnp.where(x < 6, _step(x), 0))
def relu6(x: jax.Array) -> jax.Array:
    return minimum(maximum(x, 0), 6)


@_with_slopes(lambda x, alpha: jnp.where(_is_positive(x), 1, alpha), lambda x, alpha: jnp.minimum(x, 0))
def leaky_relu(x: jax.Array, alpha: jax.Array) -> jax.Array:
    return jnp.where(x < 0, jnp.where(alpha == 0, 0, alpha * x), x)


@_with_slopes(lambda x: 2 * relu(x))
def squared_relu(x: jax.Array) -> jax.Array:
    return jnp.square(maximum(x, 0))


def _elu_slope(x: jax.Array, alpha: jax.Array) -> jax.Array:
    positive = _is_positive(x)
    return jnp.where(positive, 1, alpha * lax.exp(jnp.where(positive, 0, x)))


@_with_slopes(_elu_slope, lambda x, alpha: lax.expm1(jnp.minimum(x, 0)))
def elu(x: jax.Array, alpha: jax.Array) -> jax.Array:
    return jnp.where(x > 0, x, alpha * lax.expm1(x))


@_with_slopes(lambda x, gate: dtanh(x), lambda x, gate: jnp.zeros_like(x))
def _tanh_given(x: jax.Array, gate: jax.Array) -> jax.Array:
    """``tanh(x)`` for a slope that has ``gate = sigmoid(2 * x)`` at hand. Near 0 that would cancel."""
    if x.dtype == float64:
        return tanh(x)
    return jnp.where(jnp.abs(x) < 1 / 16, x * polynomial(x * x, (1, -1 / 3)), 2 * gate - 1)


def _dsigmoid_slope(x: jax.Array) -> jax.Array:
    return -dsigmoid(x) * _tanh_given(0.5 * x, sigmoid(x))


@_with_slopes(_dsigmoid_slope)
def dsigmoid(x: jax.Array) -> jax.Array:
    odds = _decay(1, x)
    value = jnp.reciprocal(1 + odds)  # A gradient that also needs the sigmoid computes it once.
    return jnp.minimum(odds, jnp.finfo(x.dtype).max) * value * value


@_with_slopes(dsigmoid)
def sigmoid(x: jax.Array) -> jax.Array:
    return jnp.reciprocal(1 + _decay(1, x))


def _sech_terms(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """sech(x) = 2 root r, where root = exp(-|x|) and r = sigmoid(2 |x|)."""
    root = _decay(1, jnp.abs(x))
    return root, jnp.reciprocal(root * root + 1)


def _dtanh_slope(x: jax.Array) -> jax.Array:
    root, r = _sech_terms(x)
    half_sech = root * r
    return jnp.where(x < 0, jnp.full_like(x, 8), -8) * _tanh_given(jnp.abs(x), r) * half_sech * half_sech


@_with_slopes(_dtanh_slope)
def dtanh(x: jax.Array) -> jax.Array:
    root, r = _sech_terms(x)
    return jnp.square(2 * root * r)


@_with_slopes(dtanh)
def tanh(x: jax.Array) -> jax.Array:
    return lax.tanh(x)


@_with_slopes(sigmoid)
def softplus(x: jax.Array) -> jax.Array:
    return jnp.maximum(x, 0) + lax.log1p(_decay(1, jnp.abs(x)))


_MISH_IS_LINEAR = 21.0  # From here on mish(x) rounds to x, even in float64.


def _mish_terms(x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """With e = exp(x), tanh(softplus(x)) = e (e + 2) r, where r = 1 / (e (e + 2) + 2). Gives the root of e, e and r."""
    root = _decay(-0.5, x)
    e = root * root
    return root, e, jnp.reciprocal(e * (e + 2) + 2)


def _mish_slope(x: jax.Array) -> jax.Array:
    x = jnp.minimum(jnp.maximum(x, -_far(x)), _MISH_IS_LINEAR)
    root, e, r = _mish_terms(x)
    return (root * (e + 2 + x * (4 * e + 4) * r)) * (root * r)


@_with_slopes(_mish_slope)
def mish(x: jax.Array) -> jax.Array:
    x = jnp.maximum(x, -_far(x))
    root, e, r = _mish_terms(x)
    return jnp.where(x > _MISH_IS_LINEAR, x, (x * root) * (root * r * (e + 2)))


def _self_gated(tail: ScalarFormula, tail_slope: ScalarFormula, far: Callable[[jax.Array], float]) -> ScalarFormula:
    """``x * gate(x)`` for a gate with ``gate(x) + gate(-x) = 1``, so that only its small side is ever computed.

    For a >= 0, ``tail(a)`` is ``a * gate(-a)``, and ``tail_slope(a)`` is the activation's slope at -a.
    """

    def distance(x: jax.Array) -> jax.Array:
        return jnp.minimum(jnp.abs(x), far(x))

    def slope(x: jax.Array) -> jax.Array:
        on_the_left = tail_slope(distance(x))
        return jnp.where(x < 0, on_the_left, 1 - on_the_left)

    return _with_slopes(slope)(lambda x: maximum(x, 0) - tail(distance(x)))


def _sigmoid_gated(linear: float, cubic: float, far: Callable[[jax.Array], float]) -> ScalarFormula:
    """``x * sigmoid(linear * x + cubic * x**3)``"""

    def terms(a: jax.Array) -> tuple[jax.Array, jax.Array]:
        scale = -0.5 * _LOG2_E
        root = lax.exp2(a * (polynomial(a * a, (scale * linear, scale * cubic)) if cubic else scale * linear))
        return root, jnp.reciprocal(root * root + 1)

    def tail(a: jax.Array) -> jax.Array:
        root, r = terms(a)
        return (a * root) * (root * r)

    def tail_slope(a: jax.Array) -> jax.Array:
        root, r = terms(a)
        steepness: Any = polynomial(a * a, (linear, 3 * cubic)) if cubic else linear
        return ((1 - a * steepness * r) * root) * (root * r)

    return _self_gated(tail, tail_slope, far)


def _gaussian_far(x: jax.Array) -> float:
    return 40.0 if x.dtype == float64 else 14.6


silu = _sigmoid_gated(1, 0, _far)
tanh_gelu = _sigmoid_gated(math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi), _gaussian_far)

# Minimax fits for the normal distribution's tail Φ(-a), for a up to 13.5, in t = 1 / (3.5 + a).
_FIT_CENTRE = 3.5
# Φ(-a) / exp(-a² / 2), to 1.6e-6.
_TAIL = (-0.00010275155, 0.40534213, 1.2336628, 6.6517963, -2.9667516, 91.149155, -4.1670647, -148.42587)
# GELU's slope at -a, over exp(-a² / 2) and over the distance to its zero, to 3.4e-7, and to 2.8e-5.
_SLOPE_ZERO = 0.7517915246935645
_SLOPE = (0.39894378, 0.30027556, 0.85619974, 2.7433262, 1.1739204, 32.77342, -43.67635)
_SLOPE_16_BITS = (0.3984952, 0.31355137, 0.7603725, 2.3160946, 9.142475)
# log2 Φ(-a), in a itself: Φ to 1e-4 while float16 can hold the tail, and to 2e-3 from there to 2⁻¹⁰⁰.
_LOG_TAIL_16_BITS = (
    -1.000131,
    -1.149401,
    -0.46266106,
    -0.050387814,
    0.007068959,
    -6.3604774e-4,
    3.206396e-5,
    -6.7996956e-7,
)


def _gelu_tail(a: jax.Array, *, short: bool) -> jax.Array:
    if short:
        return a * lax.exp2(polynomial(a, _LOG_TAIL_16_BITS))
    if a.dtype == float64:
        return a * lax.erfc(a * math.sqrt(0.5)) / 2
    root = _decay(0.25, a * a)
    return (a * root) * (root * polynomial(jnp.reciprocal(_FIT_CENTRE + a), _TAIL))


def _gelu_tail_slope(a: jax.Array, *, short: bool) -> jax.Array:
    root = _decay(0.25, a * a)
    if a.dtype == float64:
        return lax.erfc(a * math.sqrt(0.5)) / 2 - a / math.sqrt(2 * math.pi) * root * root
    fit = polynomial(jnp.reciprocal(_FIT_CENTRE + a), _SLOPE_16_BITS if short else _SLOPE)
    return ((_SLOPE_ZERO - a) * root) * (root * fit)


def _exact_gelu(short: bool) -> ScalarFormula:
    tail, tail_slope = (functools.partial(formula, short=short) for formula in (_gelu_tail, _gelu_tail_slope))
    return _self_gated(tail, tail_slope, _gaussian_far)


gelu = _exact_gelu(short=False)


# Under `grad` a value often has two uses. XLA then stores it, unless its cost model finds it cheap to compute twice.
# On Hopper that model charges 79 cycles for a float32 exp and 75 for rsqrt, but 19 for a division and 3 for cosh. So a
# 16-bit sigmoid that is differentiated, and the slope of a 16-bit tanh, take cosh.
_COSH_IS_EXP = 8.0  # From here on cosh(x) is exp(x) / 2, to 1.2e-7.


def _sigmoid_tail(x: jax.Array) -> jax.Array:
    """``sigmoid(-|x|)``, or 0 below 2⁻¹¹⁷."""
    return jnp.reciprocal(1 + 2 * math.exp(-_COSH_IS_EXP) * lax.cosh(jnp.abs(x) + _COSH_IS_EXP))


@_with_slopes(_dsigmoid_slope)
def _dsigmoid_by_cosh(x: jax.Array) -> jax.Array:
    tail = _sigmoid_tail(x)
    return tail * (1 - tail)


@_with_slopes(_dsigmoid_by_cosh)
def _sigmoid_by_cosh(x: jax.Array) -> jax.Array:
    tail = _sigmoid_tail(x)
    return jnp.where(x > 0, 1 - tail, tail)


@_with_slopes(_dtanh_slope)
def _dtanh_by_cosh(x: jax.Array) -> jax.Array:
    return jnp.reciprocal(jnp.square(lax.cosh(x)))


@jax.custom_jvp
@approximately
def _sigmoid_16_bits(x: jax.Array) -> jax.Array:
    return jnp.square(lax.rsqrt(1 + _decay(1, x)))  # This takes half the instructions of the form with cosh.


_sigmoid_16_bits.defjvp(functools.partial(jax.jvp, _sigmoid_by_cosh))  # the value too


def _silu_16_bits_slope(x: jax.Array) -> jax.Array:
    gate = _sigmoid_16_bits(x)
    return gate * (1 + jnp.clip(x, -_far(x), _far(x)) * (1 - gate))


@_with_slopes(_silu_16_bits_slope)
def _silu_16_bits(x: jax.Array) -> jax.Array:
    """Where the exponential overflows it gives 0, for a true size of at most 2⁻¹²¹."""
    return maximum(x, -_far(x)) * _sigmoid_16_bits(x)


_SINH = (1, 0.16676992, 0.00818202, 0.00024315)  # sinh(x) / x, in x²: a minimax fit that gives tanh to 1.4e-5
_TANH_IS_ONE = 6.0


@_with_slopes(_dtanh_by_cosh)
def _tanh_16_bits(x: jax.Array) -> jax.Array:
    x = lax.clamp(-_TANH_IS_ONE, x, _TANH_IS_ONE)
    sinh = x * polynomial(x * x, _SINH)
    return sinh * lax.rsqrt(1 + sinh * sinh)


# Memory leaves time for half as many instructions for each 16-bit element, whose rounding hides a cheaper formula.
_FOR_16_BITS: dict[ScalarFormula, ScalarFormula] = {
    gelu: _exact_gelu(short=True),
    sigmoid: _sigmoid_16_bits,
    silu: _silu_16_bits,
    tanh: _tanh_16_bits,
}


def for_inputs(formula: ScalarFormula, *inputs: Any) -> ScalarFormula:
    """The cheapest form of an activation that is accurate in the dtype of its result."""
    is_short = len({x.dtype for x in inputs}) == 1 and inputs[0].dtype in HALF
    return _FOR_16_BITS.get(formula, formula) if is_short else formula


@approximately
def lstm(i: jax.Array, f: jax.Array, g: jax.Array, o: jax.Array, c: jax.Array) -> tuple[jax.Array, jax.Array]:
    c = sigmoid(f) * c + sigmoid(i) * tanh(g)
    return sigmoid(o) * tanh(c), c
