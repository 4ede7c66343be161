"""JAX's elementwise primitives in terms of the basic ones that `instructions` emits, with the results of XLA's.

Mosaic lacks many of these primitives, and LLVM leaves cases undefined that XLA defines.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Primitive

from apitensor._array.dtypes import HALF, bool_, float32, working_dtype
from apitensor._formula.polynomials import polynomial
from apitensor._formula.scalar_function import types_in

_LOG2_E = math.log2(math.e)


def _is_float(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def _full(x: jax.Array, value: Any) -> jax.Array:
    return jnp.asarray(np.asarray(value, x.dtype))


def _convert(x: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """``x.astype(dtype)``. As in XLA, a float saturates on its way to an integer, and NaN becomes 0."""
    if x.dtype == dtype:
        return x
    if dtype == bool_:
        return _convert(x, working_dtype(x.dtype)) != 0
    if x.dtype in HALF or dtype in HALF:
        x = x.astype(float32)
    if not (_is_float(x) and jnp.issubdtype(dtype, jnp.integer)):
        return x.astype(dtype)
    too_large = x >= float(jnp.iinfo(dtype).max)
    fitting = lax.max(x, _full(x, jnp.iinfo(dtype).min))
    integers = lax.select(too_large | (x != x), _full(x, 0), fitting).astype(dtype)
    return lax.select(too_large, _full(integers, jnp.iinfo(dtype).max), integers)


def _sign(x: jax.Array) -> jax.Array:
    positive = lax.select(x > 0, _full(x, 1), x)
    return positive if x.dtype.kind == "u" else lax.select(x < 0, _full(x, -1), positive)


def _divide(operation: Callable[..., jax.Array], a: jax.Array, b: jax.Array) -> jax.Array:
    """LLVM leaves an integer division by 0, and one that overflows, undefined."""
    if _is_float(a):
        return operation(a, b)
    undefined = b == 0
    if a.dtype.kind == "i":
        undefined |= (a == jnp.iinfo(a.dtype).min) & (b == -1)
    result = operation(a, lax.select(undefined, _full(b, 1), b))
    return lax.select(b == 0, ~_full(a, 0) if operation is lax.div else a, result)


def _shift(operation: Callable[..., jax.Array], x: jax.Array, count: jax.Array) -> jax.Array:
    """LLVM leaves a shift by the whole width or more undefined."""
    bits = 8 * x.dtype.itemsize
    defined = (count >= 0) & (count < bits)
    shifted = operation(x, lax.select(defined, count, _full(count, bits - 1)))
    return shifted if operation is lax.shift_right_arithmetic else lax.select(defined, shifted, _full(x, 0))


def _power(x: jax.Array, y: int) -> jax.Array:
    if y < 0:
        return jnp.reciprocal(_power(x, -y))
    if y <= 1:
        return x if y else _full(x, 1)
    root = _power(x, y // 2)
    return root * root * x if y % 2 else root * root


_UNCHANGING = ("broadcast_in_dim", "copy", "reduce_sum", "reshape", "stop_gradient")  # from one scalar to another
_EXACT_IN_16_BITS = frozenset({"bitcast_convert_type", "convert_element_type", "max", "min", "select_n", *_UNCHANGING})
DECOMPOSITIONS: dict[str, Callable[..., jax.Array]] = {
    "add_any": lax.add,
    "clamp": lambda low, x, high: lax.min(lax.max(x, low), high),
    "convert_element_type": lambda x, new_dtype, **_: _convert(x, new_dtype),
    "div": functools.partial(_divide, lax.div),
    "integer_pow": _power,
    "is_finite": lambda x: lax.abs(x) < jnp.inf,
    "logistic": lambda x, **_: 1 / (1 + lax.exp(-x)),
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "polynomial": lambda x, *coefficients, **_: polynomial(x, coefficients),
    "pow": lambda x, y: lax.pow(x, y.astype(x.dtype)),
    "rem": functools.partial(_divide, lax.rem),
    "shift_left": functools.partial(_shift, lax.shift_left),
    "shift_right_arithmetic": functools.partial(_shift, lax.shift_right_arithmetic),
    "shift_right_logical": functools.partial(_shift, lax.shift_right_logical),
    "sign": _sign,
    "square": lambda x: x * x,
    **dict.fromkeys(_UNCHANGING, lambda x, **_: x),
}


def _exp(x: jax.Array, **_: Any) -> jax.Array:
    return lax.exp2(x * _LOG2_E)


def _cosh(x: jax.Array, **_: Any) -> jax.Array:
    half = lax.exp2(lax.abs(x) * _LOG2_E - 1)
    return half + 0.25 * jnp.reciprocal(half)


# Near 0 the next three would lose digits to cancellation, so a few terms of their series take over there.


def _expm1(x: jax.Array, **_: Any) -> jax.Array:
    return lax.select(lax.abs(x) < 1 / 10, x * polynomial(x, (1, 1 / 2, 1 / 6, 1 / 24)), _exp(x) - 1)


def _log1p(x: jax.Array, **_: Any) -> jax.Array:
    series = x * polynomial(x, (1, -1 / 2, 1 / 3, -1 / 4))
    return lax.select(lax.abs(x) < 1 / 16, series, lax.log2(1 + x) * math.log(2))


def _tanh(x: jax.Array, **_: Any) -> jax.Array:
    decay = lax.exp2(lax.abs(x) * -_LOG2_E)  # The derivative has the same terms, so a gradient shares them.
    size = 2 * jnp.reciprocal(decay * decay + 1) - 1
    return lax.select(lax.abs(x) < 1 / 16, x * polynomial(x * x, (1, -1 / 3)), lax.select(x < 0, -size, size))


# For float32, in terms of exp2, log2 and the reciprocal, of which the GPU has fast forms.
_APPROXIMATED: dict[str, Callable[..., jax.Array]] = {
    "apitensor_rounded": lambda plain, *_, operation: plain,
    "cosh": _cosh,
    "div": lambda a, b: a * jnp.reciprocal(b),
    "exp": _exp,
    "expm1": _expm1,
    "log1p": _log1p,
    "logistic": lambda x, **_: jnp.reciprocal(1 + lax.exp2(x * -_LOG2_E)),
    "tanh": _tanh,
}


def decompose(equation: JaxprEqn, *, approximate: bool) -> Jaxpr:
    """The equation in basic operations. The only ``integer_pow`` that is left in them is the reciprocal."""
    dtypes = tuple(x.dtype for x in types_in(equation))
    return _traced(equation.primitive, tuple(equation.params.items()), dtypes, approximate)


@functools.lru_cache(maxsize=2048)
def _traced(primitive: Primitive, params: Any, dtypes: tuple[jnp.dtype, ...], approximate: bool) -> Jaxpr:
    name, (*operand_dtypes, result_dtype) = primitive.name, dtypes

    def compute(*operands: jax.Array) -> jax.Array:
        if name not in _EXACT_IN_16_BITS:
            operands = tuple(_convert(x, working_dtype(x.dtype)) for x in operands)
        rules = DECOMPOSITIONS | _APPROXIMATED if approximate and operands[0].dtype == float32 else DECOMPOSITIONS
        return _convert(rules.get(name, primitive.bind)(*operands, **dict(params)), result_dtype)

    with jax.enable_x64(True):
        return jax.make_jaxpr(compute)(*(jax.ShapeDtypeStruct((), dtype) for dtype in operand_dtypes)).jaxpr
