"""The elementwise functions as `ufunc`s: the standard's, NumPy's names for those, and the ones that only NumPy has."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from apitensor._array.arguments.intake import as_operand, promoted_dtype
from apitensor._array.dtypes import REAL, default_dtype, floating_dtype, promote_types
from apitensor._array.eager.dispatch import apply, unary
from apitensor._array.execution import Formula, name_of, named
from apitensor._numpy.lists import as_arrays
from apitensor._numpy.ufuncs import Binary, Unary
from apitensor._numpy.wrapping import by_element
from apitensor._standard import elementwise as standard
from apitensor._standard.data_types import astype
from apitensor._standard.precision import rounded_once

abs = Unary(standard.abs)
acos = Unary(standard.acos)
acosh = Unary(standard.acosh)
add = Binary(standard.add)
asin = Unary(standard.asin)
asinh = Unary(standard.asinh)
atan = Unary(standard.atan)
atan2 = Binary(standard.atan2)
atanh = Unary(standard.atanh)
bitwise_and = Binary(standard.bitwise_and)
bitwise_invert = Unary(standard.bitwise_invert)
bitwise_left_shift = Binary(standard.bitwise_left_shift)
bitwise_or = Binary(standard.bitwise_or)
bitwise_right_shift = Binary(standard.bitwise_right_shift)
bitwise_xor = Binary(standard.bitwise_xor)
ceil = Unary(standard.ceil)
conj = Unary(standard.conj)
copysign = Binary(standard.copysign)
cos = Unary(standard.cos)
cosh = Unary(standard.cosh)
divide = Binary(standard.divide)
equal = Binary(standard.equal)
exp = Unary(standard.exp)
expm1 = Unary(standard.expm1)
floor = Unary(standard.floor)
floor_divide = Binary(standard.floor_divide)
greater = Binary(standard.greater)
greater_equal = Binary(standard.greater_equal)
hypot = Binary(standard.hypot)
isfinite = Unary(standard.isfinite)
isinf = Unary(standard.isinf)
isnan = Unary(standard.isnan)
less = Binary(standard.less)
less_equal = Binary(standard.less_equal)
log = Unary(standard.log)
log10 = Unary(standard.log10)
log1p = Unary(standard.log1p)
log2 = Unary(standard.log2)
logaddexp = Binary(standard.logaddexp)
logical_and = Binary(standard.logical_and)
logical_not = Unary(standard.logical_not)
logical_or = Binary(standard.logical_or)
logical_xor = Binary(standard.logical_xor)
maximum = Binary(standard.maximum)
minimum = Binary(standard.minimum)
multiply = Binary(standard.multiply)
negative = Unary(standard.negative)
nextafter = Binary(standard.nextafter)
not_equal = Binary(standard.not_equal)
positive = Unary(standard.positive)
pow = Binary(standard.pow)
reciprocal = Unary(standard.reciprocal)
remainder = Binary(standard.remainder)
sign = Unary(standard.sign)
signbit = Unary(standard.signbit)
sin = Unary(standard.sin)
sinh = Unary(standard.sinh)
sqrt = Unary(standard.sqrt)
square = Unary(standard.square)
subtract = Binary(standard.subtract)
tan = Unary(standard.tan)
tanh = Unary(standard.tanh)
trunc = Unary(standard.trunc)

absolute, conjugate, mod, power, true_divide = abs, conj, remainder, pow, divide
arccos, arccosh, arcsin, arcsinh, arctan, arctan2, arctanh = acos, acosh, asin, asinh, atan, atan2, atanh
bitwise_not, invert, left_shift, right_shift = bitwise_invert, bitwise_invert, bitwise_left_shift, bitwise_right_shift


def _documented(function: Callable[..., Any], formula: Formula) -> Callable[..., Any]:
    return named(function, name_of(formula), f"NumPy's `{name_of(formula)}`.")


def _unary(formula: Formula) -> Unary:
    return Unary(standard.unary_function(rounded_once(formula), f"NumPy's `{name_of(formula)}`."))


def _binary(formula: Formula) -> Binary:
    return Binary(standard.binary_function(rounded_once(formula), f"NumPy's `{name_of(formula)}`."))


def _cbrt(x: jax.Array) -> jax.Array:
    """One step of Newton's method, since XLA's own misses the roots of whole cubes."""
    rough = jax.lax.stop_gradient(root := jnp.cbrt(x))
    step = (jax.lax.stop_gradient(x) / (rough * rough) - rough) / 3
    return jnp.where(jnp.isfinite(step), root + step, root)


def _exp2(x: jax.Array) -> jax.Array:
    """XLA's own is ``exp(x * log(2))``, which misses the powers of two."""
    x = x.astype(floating_dtype(x.dtype))
    return jnp.pow(jax.lax.optimization_barrier(jnp.asarray(2, x.dtype)), x)


def _heaviside(x1: jax.Array, x2: jax.Array) -> jax.Array:
    return jnp.where(jnp.isnan(x1), jnp.nan, jnp.heaviside(x1, x2)).astype(floating_dtype(x1.dtype))


def _modf(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    whole = jnp.trunc(x := x.astype(floating_dtype(x.dtype)))
    return jnp.copysign(jnp.where(jnp.isinf(x), 0, x - whole), x), whole


@by_element
def _float_power(x1: Any, x2: Any) -> Any:
    dtype = promote_types(promoted_dtype("float_power", x1, x2, 0.0), default_dtype(REAL))
    return standard.pow(*(astype(as_operand("float_power", x, dtype), dtype) for x in (x1, x2)))


def _divmod(x1: Any, x2: Any) -> tuple[Any, Any]:
    return standard.floor_divide(x1, x2), standard.remainder(x1, x2)


_ldexp = rounded_once(jnp.ldexp)

bitwise_count = _unary(jnp.bitwise_count)
cbrt = _unary(_cbrt)
deg2rad = radians = _unary(jnp.deg2rad)
exp2 = _unary(_exp2)
fabs = _unary(jnp.fabs)
rad2deg = degrees = _unary(jnp.rad2deg)
rint = _unary(jnp.rint)
spacing = Unary(_documented(lambda x: unary(jnp.spacing, x), jnp.spacing))
frexp = Unary(_documented(lambda x: apply(jnp.frexp, x), jnp.frexp), nout=2)
modf = Unary(_documented(lambda x: apply(_modf, x), _modf), nout=2)

fmax = _binary(jnp.fmax)
fmin = _binary(jnp.fmin)
fmod = _binary(jnp.fmod)
gcd = _binary(jnp.gcd)
heaviside = _binary(_heaviside)
lcm = _binary(jnp.lcm)
logaddexp2 = _binary(jnp.logaddexp2)
divmod = Binary(_documented(_divmod, _divmod), nout=2)
float_power = Binary(_documented(_float_power, _float_power))
ldexp = Binary(_documented(by_element(lambda x1, x2: apply(_ldexp, *as_arrays("ldexp", x1, x2))), _ldexp))
