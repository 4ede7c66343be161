"""A caller's elementwise function inside a kernel, with the results that XLA would give.

The function's operations are replayed on whole tiles. What a back end lacks, or means otherwise, is rewritten.
"""

import functools
from collections.abc import Callable, Container, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from apitensor._array.dtypes import HALF, KINDS, bool_, float32, working_dtype
from apitensor._array.extremes import apitensor_keep_nan
from apitensor._formula.scalar_function import APPROXIMATE_SCOPE, ScalarFunction, called_jaxpr, equations, types_in

# A back end's (equation, operands, whether it may approximate) -> result
Apply = Callable[[JaxprEqn, list[jax.Array], bool], jax.Array]

DTYPES = frozenset((bool_, *KINDS["integral"], *KINDS["real floating"]))


def _is_float(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def _full(x: jax.Array, value: Any) -> jax.Array:
    return jnp.broadcast_to(np.asarray(value, x.dtype), x.shape)


def convert(x: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """``x.astype(dtype)``. As in XLA, a float saturates on its way to an integer, and NaN becomes 0."""
    if x.dtype == dtype:
        return x
    if x.dtype in HALF or dtype in HALF:
        x = x.astype(float32)
    if not (_is_float(x) and jnp.issubdtype(dtype, jnp.integer)):
        return x.astype(dtype)
    too_large = x >= float(jnp.iinfo(dtype).max)
    integers = lax.select(too_large | (x != x), _full(x, 0), x).astype(dtype)
    return lax.select(too_large, _full(integers, jnp.iinfo(dtype).max), integers)


def _extremum(operation: Callable[..., jax.Array], a: jax.Array, b: jax.Array) -> jax.Array:
    """Triton's maximum and minimum drop a NaN."""
    if a.dtype == bool_:
        return a | b if operation is lax.max else a & b
    return lax.select((a != a) | (b != b), a + b, operation(a, b)) if _is_float(a) else operation(a, b)


def _round(x: jax.Array, *, rounding_method: lax.RoundingMethod) -> jax.Array:
    size = jnp.abs(x)
    whole = lax.floor(size)
    up = size - whole >= 0.5
    if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN:
        up &= (size - whole > 0.5) | (lax.floor(whole * 0.5) * 2 != whole)
    return lax.select(up, whole + 1, whole) * _sign(x)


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


_UNCHANGING = ("broadcast_in_dim", "copy", "reduce_sum", "reshape", "stop_gradient")  # from one scalar to another
_REWRITTEN: dict[str, Callable[..., jax.Array]] = {
    "clamp": lambda low, x, high: _extremum(lax.min, _extremum(lax.max, x, low), high),
    "convert_element_type": lambda x, new_dtype, **_: convert(x, new_dtype),
    "div": functools.partial(_divide, lax.div),
    "max": functools.partial(_extremum, lax.max),
    "min": functools.partial(_extremum, lax.min),
    "neg": lambda x: x * -1 if _is_float(x) else -x,  # Triton's 0 - x loses the sign of zero.
    "pow": lambda x, y: lax.pow(x, y.astype(x.dtype)),
    "rem": functools.partial(_divide, lax.rem),
    "round": _round,
    "shift_left": functools.partial(_shift, lax.shift_left),
    "shift_right_arithmetic": functools.partial(_shift, lax.shift_right_arithmetic),
    "shift_right_logical": functools.partial(_shift, lax.shift_right_logical),
    "sign": _sign,
    **dict.fromkeys(_UNCHANGING, lambda x, **_: x),
}
_OTHERS = frozenset(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh bitcast_convert_type cbrt ceil cos cosh eq exp
    exp2 expm1 floor ge gt integer_pow is_finite le log log1p log2 logistic lt mul ne not one_minus_square or
    rsqrt select_n sin sinh sqrt square sub tan tanh xor""".split()  # noqa: SIM905
)
_EXACT_IN_16_BITS = frozenset({"bitcast_convert_type", "convert_element_type", "select_n", *_UNCHANGING})


def why_not_in_kernel(function: ScalarFunction, *arrays: Any, also: Container[str] = ()) -> str | None:
    """What keeps the function, or one of the arrays that it reads or writes, out of a kernel."""
    for x in arrays:
        if x.dtype not in DTYPES:
            return f"the kernel takes bool, integer and real dtypes, not {x.dtype}"
    if any(x.aval.shape for x in function.jaxpr.constvars):  # type: ignore[attr-defined]
        return f"{function.name} captures an array that is no scalar"
    for equation in equations(function.jaxpr):
        if not _is_known(equation, also):
            return f"{function.name} uses {equation.primitive.name}, which the kernel cannot lower"
    return None


def _is_known(equation: JaxprEqn, also: Container[str]) -> bool:
    name, types = equation.primitive.name, types_in(equation)
    if any(x.shape or x.dtype not in DTYPES for x in types):
        return False
    if name == "select_n":
        return types[0].dtype == bool_ and len(equation.invars) == 3
    return name in _OTHERS or name in _REWRITTEN or name in also


def evaluate_all(function: ScalarFunction, tiles: Sequence[jax.Array], apply: Apply) -> list[jax.Array]:
    """The results of a function that `why_not_in_kernel` has nothing against."""
    jaxpr = function.jaxpr
    shape = jnp.broadcast_shapes(*(tile.shape for tile in tiles))
    with function.at_full_width():
        variables: Any = (*jaxpr.constvars, *jaxpr.invars)
        arguments = [jnp.broadcast_to(convert(x, v.aval.dtype), shape) for x, v in zip(tiles, variables, strict=True)]
        return replay(jaxpr, arguments, shape, apply, approximate=False)


def replay(
    jaxpr: Jaxpr, arguments: Sequence[jax.Array], shape: tuple[int, ...], apply: Apply, approximate: bool
) -> list[jax.Array]:
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), arguments, strict=True))

    def read(x: Any) -> jax.Array:
        return jnp.broadcast_to(np.asarray(x.val, x.aval.dtype), shape) if isinstance(x, Literal) else values[x]  # type: ignore[attr-defined]

    for equation in jaxpr.eqns:
        operands = [read(x) for x in equation.invars]
        if equation.params.get("name") == apitensor_keep_nan.__name__:
            results = operands[:1]
        elif (body := called_jaxpr(equation)) is not None:
            in_scope = approximate or equation.params.get("name") == APPROXIMATE_SCOPE
            results = replay(body, operands, shape, apply, in_scope)
        elif equation.primitive.name in _EXACT_IN_16_BITS:
            results = [apply(equation, operands, approximate)]
        else:
            widened = [convert(x, working_dtype(x.dtype)) for x in operands]
            results = [convert(apply(equation, widened, approximate), types_in(equation)[-1].dtype)]
        values.update(zip(equation.outvars, results, strict=True))
    return [read(x) for x in jaxpr.outvars]


def apply_plainly(equation: JaxprEqn, operands: list[jax.Array]) -> jax.Array:
    name, params = equation.primitive.name, equation.params
    if name in _REWRITTEN:
        return _REWRITTEN[name](*operands, **params)
    return equation.primitive.bind(*operands, **params)
