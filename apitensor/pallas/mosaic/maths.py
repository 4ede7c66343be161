"""A caller's elementwise function on a block's values, with the operations that Mosaic lacks."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from apitensor._formula.scalar_function import ScalarFunction, equations, types_in
from apitensor.pallas import elementwise
from apitensor.pallas.mosaic.assembly import Shape, as_registers, call_library, elements, inline
from apitensor.pallas.mosaic.cards import interpreting
from apitensor.pallas.mosaic.registers import full

_DTYPES = frozenset(map(jnp.dtype, ("bool", "int32", "uint32", "bfloat16", "float16", "float32")))
# CUDA's own library computes these, as it does for XLA.
_NAMED_ALIKE = "acos acosh asin asinh atan atan2 atanh cbrt ceil cosh erf erfc expm1 floor log1p pow sinh tan"
_IN_LIBRARY = {name: f"__nv_{name}f" for name in _NAMED_ALIKE.split()} | {"rem": "__nv_fmodf"}
_NATIVE_FOR_FLOATS = frozenset({"max", "min", "round"})  # and as XLA means them


def _power(x: jax.Array, y: int) -> jax.Array:
    if y < 0:
        return 1 / _power(x, -y)
    return lax.integer_pow(x, y) if y > 1 else x if y else jnp.ones_like(x)


_COMPOSED: dict[str, Callable[..., jax.Array]] = {
    "add_any": lax.add,
    "integer_pow": _power,
    "is_finite": lambda x: jnp.abs(x) < jnp.inf,
    "logistic": lambda x, **_: 1 / (1 + lax.exp(-x)),
}


def can_evaluate(function: ScalarFunction) -> bool:
    dtypes = {x.dtype for equation in equations(function.jaxpr) for x in types_in(equation)}
    return dtypes <= _DTYPES and elementwise.why_not_in_kernel(function, also=_IN_LIBRARY) is None


def evaluate(function: ScalarFunction, *arguments: jax.Array) -> list[jax.Array]:
    """Its results. The arguments are scalars, and arrays of one shape; what it captured comes first."""
    return [full(x.shape, x, x.dtype) for x in elementwise.evaluate_all(function, arguments, _apply)]


def _rightly_signed(x: jax.Array) -> jax.Array:
    """For the reason that `registers.where` gives."""
    return (
        x if interpreting() or x.dtype.kind != "i" else inline(lambda same: [same], [x], [Shape(x.shape, x.dtype)])[0]
    )


def _apply(equation: JaxprEqn, operands: list[jax.Array], approximate: bool) -> jax.Array:
    name, first = equation.primitive.name, operands[0]
    if name in _COMPOSED:
        return _COMPOSED[name](*operands, **equation.params)
    if not (jnp.issubdtype(first.dtype, jnp.floating) and (name in _IN_LIBRARY or name in _NATIVE_FOR_FLOATS)):
        return _rightly_signed(elementwise.apply_plainly(equation, operands))
    if interpreting() or name in _NATIVE_FOR_FLOATS:
        return equation.primitive.bind(*operands, **equation.params)

    def on_each(*registers: Sequence[Any]) -> list[Any]:
        return [
            as_registers(
                list(map(functools.partial(call_library, _IN_LIBRARY[name]), *map(elements, registers))), first.shape
            )
        ]

    return inline(on_each, [x.astype(first.dtype) for x in operands], [Shape(first.shape, first.dtype)])[0]
