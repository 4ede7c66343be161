"""Single GPU instructions that Triton does not emit by itself, and fast functions made of them, all for float32."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr

from apitensor._compat import triton
from apitensor._formula.polynomials import polynomial

_LOG2_E = math.log2(math.e)

EXACT = {"max": "max.NaN", "min": "min.NaN"}
# The first three flush subnormal numbers to 0. Triton gives the others a rounding mode, and then the assembler may not
# fuse a product and a sum into one instruction.
_APPROXIMATE = {
    "exp2": "ex2.approx.ftz",
    "log2": "lg2.approx.ftz",
    "reciprocal": "rcp.approx.ftz",
    "add": "add",
    "add_any": "add",
    "mul": "mul",
    "sub": "sub",
}


def assemble(text: str, constraints: Sequence[str], operands: Sequence[Any], dtype: Any, pack: int = 1) -> jax.Array:
    """PTX with one result, run on ``pack`` elements at a time. The interpreter cannot run it."""
    result = jax.ShapeDtypeStruct(operands[0].shape, dtype)
    return triton().elementwise_inline_asm(
        text, args=operands, constraints=",".join(constraints), pack=pack, result_shape_dtypes=[result]
    )[0]


def emit(instruction: str, *operands: jax.Array) -> jax.Array:
    """One instruction on each element."""
    text = f"{instruction}.f32 {', '.join(f'${place}' for place in range(len(operands) + 1))};"
    return assemble(text, ["=f"] + ["f"] * len(operands), operands, jnp.float32)


def approximate_instruction(operation: str, params: dict[str, Any]) -> str | None:
    """The instruction that approximates a JAX primitive, if there is one."""
    return _APPROXIMATE.get("reciprocal" if operation == "integer_pow" and params["y"] == -1 else operation)


def _exp(x: jax.Array) -> jax.Array:
    return lax.exp2(x * _LOG2_E)


# Near 0 the next three would cancel, so there a few terms of the series take over.


def _expm1(x: jax.Array) -> jax.Array:
    return lax.select(lax.abs(x) < 1 / 10, x * polynomial(x, (1, 1 / 2, 1 / 6, 1 / 24)), _exp(x) - 1)


def _log1p(x: jax.Array) -> jax.Array:
    series = x * polynomial(x, (1, -1 / 2, 1 / 3, -1 / 4))
    return lax.select(lax.abs(x) < 1 / 16, series, lax.log2(1 + x) * math.log(2))


def _tanh(x: jax.Array) -> jax.Array:
    decay = lax.exp2(lax.abs(x) * -_LOG2_E)  # As in its slope, so that a gradient computes these two once.
    size = 2 * jnp.reciprocal(decay * decay + 1) - 1
    return lax.select(lax.abs(x) < 1 / 16, x * polynomial(x * x, (1, -1 / 3)), lax.select(x < 0, -size, size))


_COMPOSED: dict[str, Callable[..., jax.Array]] = {
    "div": lambda a, b: a * jnp.reciprocal(b),
    "exp": _exp,
    "expm1": _expm1,
    "log1p": _log1p,
    "logistic": lambda x: jnp.reciprocal(1 + lax.exp2(x * -_LOG2_E)),
    "tanh": _tanh,
}


@functools.cache
def approximate_formula(operation: str, operands: int) -> Jaxpr | None:
    """A JAX primitive in terms of those that have an instruction, if that is faster."""
    if operation not in _COMPOSED:
        return None
    return jax.make_jaxpr(_COMPOSED[operation])(*[jax.ShapeDtypeStruct((), jnp.float32)] * operands).jaxpr
