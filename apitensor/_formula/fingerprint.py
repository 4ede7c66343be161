"""What a traced function computes, as a value that two functions share only if one program serves both.

The text of a jaxpr will not do: it leaves out what a jitted helper captured, and the rules of custom derivatives.
"""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxpr_as_fun

from apitensor._formula.approximation import is_approximate
from apitensor._formula.calls import CUSTOM_CALLS, callee

_MOST_RULES = 32  # The rules of rules may never repeat.


def fingerprint(jaxpr: Jaxpr, *, with_derivatives: bool) -> Hashable:
    """What the function captured itself is left out, since it becomes an operand."""
    custom: list[JaxprEqn] = []
    values = _of_jaxpr(jaxpr, custom)
    return values, _of_rules(custom) if with_derivatives or not custom else None


def _of_jaxpr(jaxpr: Jaxpr, custom: list[JaxprEqn]) -> Hashable:
    """``custom`` gains the calls that have a derivative of their own."""
    numbers: dict[Var, int] = {}

    def of_atom(x: Any) -> Hashable:
        if isinstance(x, Literal):
            return _of_constant(x.val), x.aval
        return numbers[x] if x in numbers else (numbers.setdefault(x, len(numbers)), x.aval)

    def of_equation(x: JaxprEqn) -> Hashable:
        return *map(of_atom, (*x.invars, *x.outvars)), _of_operation(x, custom)

    parts = (of_atom, jaxpr.constvars), (of_atom, jaxpr.invars), (of_equation, jaxpr.eqns), (of_atom, jaxpr.outvars)
    return tuple(tuple(map(describe, items)) for describe, items in parts)  # type: ignore[arg-type]


def _of_operation(equation: JaxprEqn, custom: list[JaxprEqn]) -> Hashable:
    if equation.primitive.name not in CUSTOM_CALLS:
        return equation.primitive, *((name, _of_parameter(value, custom)) for name, value in equation.params.items())
    if not _is_formula_of_nn(equation):
        custom.append(equation)
    return equation.primitive, _of_parameter(callee(equation), [])


def _is_formula_of_nn(equation: JaxprEqn) -> bool:
    """These are known by their mark. Their rules never change, and would take long to trace."""
    if (body := callee(equation)) is None:
        return False
    return is_approximate(body.jaxpr) or (
        [x.primitive.name for x in body.eqns] == ["jit"] and _is_formula_of_nn(*body.eqns)
    )


def _of_parameter(value: Any, custom: list[JaxprEqn]) -> Hashable:
    if isinstance(value, ClosedJaxpr):
        return _of_jaxpr(value.jaxpr, custom), *map(_of_constant, value.consts)
    if isinstance(value, Jaxpr):
        return _of_jaxpr(value, custom)
    if isinstance(value, tuple | list):
        return tuple(_of_parameter(item, custom) for item in value)
    return value


def _of_constant(value: Any) -> Hashable:
    if isinstance(value, Tracer):
        return object()
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    return np.asarray(value).tobytes()


def _of_rules(calls: list[JaxprEqn]) -> Hashable:
    """The pullback of each call, then those of the calls in the pullbacks, until nothing new turns up."""
    seen: dict[Hashable, int] = {}
    order = []
    for call in calls:  # which grows
        nested: list[JaxprEqn] = []
        try:
            pullback = _trace_pullback(call)
        except Exception:  # A rule need not work where it is not used. Such a function is equal to no other.
            return object()
        rule = _of_operation(call, []), _of_parameter(pullback, nested)
        if rule not in seen:
            calls += nested
        order.append(seen.setdefault(rule, len(seen)))
        if len(seen) > _MOST_RULES:
            return object()
    return tuple(seen), tuple(order)


def _trace_pullback(call: JaxprEqn) -> ClosedJaxpr:
    operands: list[Any] = [Var(x.aval) for x in call.invars]
    results = [Var(x.aval) for x in call.outvars]
    body = callee(call).jaxpr  # type: ignore[union-attr]
    alone = body.replace(
        constvars=[], invars=operands, outvars=results, eqns=[call.replace(invars=operands, outvars=results)]
    )
    function, captured = jaxpr_as_fun(ClosedJaxpr(alone, ())), call.params.get("num_consts", 0)

    def inexact(values: Any) -> list[Any]:
        return [x for x in values if jnp.issubdtype(x.dtype, jnp.inexact)]

    def pullback(values: list[jax.Array], cotangents: list[jax.Array]) -> Any:
        outputs, pull = jax.vjp(lambda *x: inexact(function(*values[:captured], *x)), *values[captured:])
        return outputs, pull(cotangents)

    return jax.make_jaxpr(pullback)([x.aval for x in operands], inexact(x.aval for x in results))
