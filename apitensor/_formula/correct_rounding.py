"""Division and the square root, rounded as IEEE 754 demands. XLA's own are not, for two reasons.

It rewrites them: ``a / 41`` becomes ``a * (1 / 41)``, ``a / sqrt(b)`` becomes ``a * rsqrt(b)``, and ``(a / b) / c``
becomes ``a / (b * c)``. And on an NVIDIA GPU it computes float32 with instructions that are off by up to two places.

The primitive here takes JAX's own result and then the operands. Its type and its derivatives are those of that result,
and its value comes from the operands alone, so XLA drops the first computation.
"""

import functools
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, Var
from jax.interpreters import ad, batching, mlir

from apitensor._array.dtypes import COMPLEX, HALF, WIDE, complex64, complex128, float32, float64, rank_of, working_dtype
from apitensor._compat import CPU_INVERTS_BROADCASTS
from apitensor._formula.approximation import is_approximate
from apitensor._formula.calls import callee, calling
from apitensor._formula.scalar_function import ScalarFunction, types_in, without_mesh

Operation: TypeAlias = Literal["div", "rcp", "sqrt"]  # as CUDA names them

_CACHED_FUNCTIONS = 512
_NEGLIGIBLE = 2.0**-300  # in a float64 sum with any float32 but 0
_ROUNDED_DTYPES = HALF | {float32, float64}
_PLAIN: dict[str, Callable[..., jax.Array]] = {"div": jnp.divide, "rcp": jnp.reciprocal, "sqrt": jnp.sqrt}

rounded_p = Primitive("apitensor_rounded")


def divide(x1: Any, x2: Any) -> jax.Array:
    """`jnp.divide`, correctly rounded if it is real."""
    return _rounded("div", x1, x2)


def reciprocal(x: jax.Array) -> jax.Array:
    """`jnp.reciprocal`, correctly rounded if it is real."""
    return _rounded("rcp", x)


def sqrt(x: jax.Array) -> jax.Array:
    """`jnp.sqrt`, correctly rounded if it is real."""
    return _rounded("sqrt", x)


def _rounded(operation: Operation, *operands: Any) -> jax.Array:
    plain = _PLAIN[operation](*operands)
    if plain.dtype not in _ROUNDED_DTYPES and (rank_of(plain.dtype), operation) != (COMPLEX, "div"):
        return plain
    arrays = [jnp.asarray(x, plain.dtype) for x in operands]
    return rounded_p.bind(plain, *(lax.broadcast_to_rank(x, plain.ndim) for x in arrays), operation=operation)


@functools.lru_cache(maxsize=_CACHED_FUNCTIONS)
def rounding_correctly(function: ScalarFunction) -> ScalarFunction:
    """``function`` with every quotient and root correctly rounded, but for those within `approximately`.

    It loses its custom derivatives, so it is for lowering only.
    """
    return ScalarFunction(_with_rounding(function.jaxpr), (function, "rounded"), function.name)


def _with_rounding(jaxpr: Jaxpr) -> Jaxpr:
    equations = []
    for equation in jaxpr.eqns:
        if operation := _operation_of(equation):
            plain = Var(equation.outvars[0].aval)
            rounded = {"primitive": rounded_p, "invars": [plain, *equation.invars], "params": {"operation": operation}}
            equations += [equation.replace(outvars=[plain]), equation.replace(**rounded)]  # type: ignore[arg-type]
        elif (body := callee(equation)) and not is_approximate(body.jaxpr):
            equations.append(calling(equation, _with_rounding(body.jaxpr), body.consts))
        else:
            equations.append(equation)
    return jaxpr.replace(eqns=equations)


def _operation_of(equation: JaxprEqn) -> str | None:
    name = equation.primitive.name
    name = "rcp" if name == "integer_pow" and equation.params["y"] == -1 else name
    return name if name in _PLAIN and types_in(equation)[0].dtype in _ROUNDED_DTYPES else None


def _unrewritten(
    operation: Operation, *operands: jax.Array, inverts_broadcasts: bool = CPU_INVERTS_BROADCASTS
) -> jax.Array:
    """The operation as it stands, which is right wherever the device's own instruction is.

    Each operand is multiplied by a 1 that XLA cannot see. Unlike a barrier on the operand itself, that stores no array.
    """
    dtype = operands[0].dtype
    if rank_of(dtype) == COMPLEX:  # A product would make NaN of an infinite part.
        return operands[0] / jnp.where(jnp.isnan(operands[0]), operands[0], operands[1])
    one = lax.optimization_barrier(jnp.ones((), working_dtype(dtype)))
    hidden = [x.astype(one.dtype) * one for x in operands]
    if operation == "sqrt":
        return lax.sqrt(*hidden).astype(dtype)
    a, b = hidden if operation == "div" else (one, *hidden)
    if inverts_broadcasts:
        b = jnp.where(a == b, a, b)  # the same numbers, but no broadcast
    return (a / b).astype(dtype)


def _to_bits(x: jax.Array, mantissa_bits: int) -> jax.Array:
    return lax.reduce_precision(x, jnp.finfo(x.dtype).nexp, mantissa_bits)


def _on_cuda(operation: Operation, *operands: jax.Array) -> jax.Array:
    """16 bits are computed in float32, and float32 in float64, where a divisor that is broadcast is inverted once.

    In float64 the result is off by a place at most. A true quotient or root is over 4 places from the middle between
    two float32, or, if subnormal, right on it. So rounding off two bits restores such a tie, and makes no false one. It
    also keeps LLVM from narrowing the operation again. The other roundings stay where XLA would drop a conversion.
    """
    dtype, bits = operands[0].dtype, jnp.finfo(operands[0].dtype).nmant
    if dtype in HALF:
        return _to_bits(_PLAIN[operation](*(x.astype(float32) for x in operands)), bits).astype(dtype)
    if dtype == complex64:
        return _unrewritten(operation, *(x.astype(complex128) for x in operands)).astype(dtype)
    if dtype != float32:
        return _unrewritten(operation, *operands, inverts_broadcasts=False)
    *dividend, x = (_to_bits(x, bits).astype(float64) for x in operands)
    if operation == "sqrt":
        wide = jnp.where(x == 0, x, lax.sqrt(x + _NEGLIGIBLE))  # The instruction takes a slow path for 0.
    else:
        wide = functools.reduce(jnp.multiply, dividend, 1 / x)
    return _to_bits(_to_bits(wide, jnp.finfo(float64).nmant - 2).astype(dtype), bits)


def _lower(formula: Any, context: mlir.LoweringRuleContext, _: Any, *operands: Any, operation: Operation) -> Any:
    types: list[Any] = [ShapedArray(x.shape, x.dtype) for x in context.avals_in[1:]]  # type: ignore[attr-defined]
    with jax.enable_x64(True), jax.disable_jit(False), without_mesh():
        lower = mlir.lower_fun(functools.partial(formula, operation), multiple_results=False)
        return lower(context.replace(avals_in=types), *operands)


_compiled = jax.jit(rounded_p.bind, static_argnames="operation")


def _run_eagerly(*operands: jax.Array, operation: Operation) -> jax.Array:
    with jax.disable_jit(False), jax.enable_x64(jax.enable_x64.value or operands[0].dtype in WIDE):
        return _compiled(*operands, operation=operation)


rounded_p.def_impl(_run_eagerly)
rounded_p.def_abstract_eval(lambda plain, *_, operation: plain)
mlir.register_lowering(rounded_p, functools.partial(_lower, _unrewritten))
mlir.register_lowering(rounded_p, functools.partial(_lower, _on_cuda), platform="cuda")
batching.defbroadcasting(rounded_p)
ad.primitive_jvps[rounded_p] = lambda operands, tangents, **params: (rounded_p.bind(*operands, **params), tangents[0])
ad.primitive_transposes[rounded_p] = lambda cotangent, _, *operands, operation: [cotangent, *[None] * len(operands)]
