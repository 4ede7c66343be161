"""The numbers in a traced function as values that it captured, so that one program serves whatever they are."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

# XLA makes multiplications, a root or a quotient of these powers, which are many times quicker.
_PLAIN_EXPONENTS = (-1, -0.5, 0.5, 2, 3)


def capturing_literals(traced: ClosedJaxpr) -> ClosedJaxpr:
    """The numbers come after what it had captured, as 0-d NumPy arrays. Those inside a jitted helper stay."""
    numbers: dict[Var, np.ndarray] = {}

    def captured(x: Any) -> Any:
        if isinstance(x, Var) or x.aval.shape or not jnp.issubdtype(x.aval.dtype, jnp.number):
            return x
        numbers[variable := Var(x.aval)] = np.array(x.val, x.aval.dtype)
        return variable

    def rewritten(equation: JaxprEqn) -> JaxprEqn:
        return equation if _is_plain_power(equation) else equation.replace(invars=[*map(captured, equation.invars)])

    jaxpr = traced.jaxpr
    equations, results = [*map(rewritten, jaxpr.eqns)], [*map(captured, jaxpr.outvars)]
    jaxpr = jaxpr.replace(constvars=[*jaxpr.constvars, *numbers], eqns=equations, outvars=results)
    return ClosedJaxpr(jaxpr, [*traced.consts, *numbers.values()])


def _is_plain_power(equation: JaxprEqn) -> bool:
    return equation.primitive.name == "pow" and getattr(equation.invars[1], "val", None) in _PLAIN_EXPONENTS
