"""The equations that merely call a function: `jit`, `checkpoint` and custom derivatives, in all of JAX's forms."""

import functools
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn
from jax.extend.core.primitives import closed_call_p

from apitensor._array.dtypes import WIDE
from apitensor._compat import HIGH_LEVEL_CALL, expand_high_level_call

CUSTOM_CALLS = frozenset({"custom_jvp_call", "custom_vjp_call", HIGH_LEVEL_CALL})
_CALLS = CUSTOM_CALLS | {"jit", "closed_call", "eval_jaxpr", "checkpoint", "remat2"}
_CACHED_EXPANSIONS = 512


def callee(equation: JaxprEqn) -> ClosedJaxpr | None:
    """The function that an equation calls, with what it captured, or None if it is no call."""
    if equation.primitive.name not in _CALLS:
        return None
    if equation.primitive.name == HIGH_LEVEL_CALL:
        return _expansion(equation.primitive, *equation.params.items(), tuple(x.aval for x in equation.invars))
    body = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
    return body if isinstance(body, ClosedJaxpr) else ClosedJaxpr(body, ())


@functools.lru_cache(maxsize=_CACHED_EXPANSIONS)
def _expansion(primitive: Any, parameter: tuple[str, Any], types: tuple[Any, ...]) -> ClosedJaxpr:
    with jax.enable_x64(jax.enable_x64.value or any(x.dtype in WIDE for x in types)), jax.disable_jit(False):
        return jax.make_jaxpr(functools.partial(expand_high_level_call, primitive, dict([parameter])))(*types)


def calling(equation: JaxprEqn, body: Jaxpr, captured: Any) -> JaxprEqn:
    """A plain call of ``body``, with the operands and the results of ``equation``."""
    return equation.replace(primitive=closed_call_p, params={"call_jaxpr": ClosedJaxpr(body, captured)})
