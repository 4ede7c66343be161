"""An elementwise function that takes an exponential, rewritten so that XLA makes quick loops of it on a CPU."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from apitensor._array.dtypes import float32
from apitensor._formula.polynomials import exp2
from apitensor._formula.scalar_function import ScalarFunction, equations, replay, trace_scalars, types_in

_CACHED_FUNCTIONS = 512
# On a CPU these cost more to repeat than to pass through memory.
_COSTLY = frozenset({"cos", "erf", "erfc", "exp", "exp2", "expm1", "log", "log1p", "logistic", "pow", "sin"})


def results_through_xla(function: ScalarFunction, arguments: Sequence[jax.Array]) -> list[jax.Array]:
    """``function.results(*arguments)``. Only a CPU gets the rewritten function."""
    if not any(map(_is_exp2, equations(function.jaxpr))):
        return function.results(*arguments)
    return lax.platform_dependent(*arguments, cpu=_tuned_for_cpu(function).results, default=function.results)


def _is_exp2(equation: JaxprEqn) -> bool:
    return equation.primitive.name == "exp2" and types_in(equation)[0].dtype == float32


def _on_cpu(equation: JaxprEqn, operands: list[Any]) -> Any:
    return exp2(*operands) if _is_exp2(equation) else equation.primitive.bind(*operands, **equation.params)


def _sealed(x: jax.Array) -> jax.Array:
    """``x`` through a rounding that changes nothing but where XLA ends a loop on a CPU."""
    return lax.reduce_precision(x, 8, 23) if jnp.result_type(x) == float32 else x


def _in_one_loop(equation: JaxprEqn, operands: list[Any]) -> Any:
    """Unsealed, an exponential that has several uses would be stored in an array."""
    result = _on_cpu(equation, operands)
    return _sealed(result) if _is_exp2(equation) else result


def _reusing(costly: Iterator[Any], equation: JaxprEqn, operands: list[Any]) -> Any:
    return next(costly) if equation.primitive.name in _COSTLY else _on_cpu(equation, operands)


def _results_on_cpu(function: ScalarFunction, *arguments: jax.Array) -> list[jax.Array]:
    """XLA gives each result a loop of its own, and each quotient that two of them share another loop and an array.

    So each result gets its own copy of the arithmetic, and only the costly values are shared. It is sealed, or a sum
    would hand some steps of the formula to a library, and leave a loop and an array for each of the others.
    """
    costly: list[Any] = []
    used: list[Any] = []

    def recording(equation: JaxprEqn, operands: list[Any]) -> Any:
        used.extend(operands)
        result = _on_cpu(equation, operands)
        if equation.primitive.name in _COSTLY:
            costly.append(result)
        return result

    first = replay(function.jaxpr, arguments, recording)
    # The distinct results that the function does not go on to use, each with one of its places.
    ends = {id(x): place for place, x in enumerate(first) if all(x is not operand for operand in used)}
    results, finished = replay(function.jaxpr, arguments, _in_one_loop), {}
    for end, place in ends.items():
        if len(ends) > 1:
            costly = lax.optimization_barrier(costly)  # or XLA would merge the copies
            results = replay(function.jaxpr, arguments, functools.partial(_reusing, iter(costly)))
        finished[end] = _sealed(results[place])
    return [finished.get(id(x), result) for x, result in zip(first, results, strict=True)]


@functools.lru_cache(maxsize=_CACHED_FUNCTIONS)
def _tuned_for_cpu(function: ScalarFunction) -> ScalarFunction:
    """The function with a faster `exp2`. It must not be differentiated."""
    with function.at_full_width():
        tuned = functools.partial(_results_on_cpu, function)
        return trace_scalars(tuned, function.argument_dtypes, function.name, (function, "cpu"))
