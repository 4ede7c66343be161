"""The mark on a formula that a kernel may compute with the GPU's fast instructions."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Jaxpr, Primitive
from jax.interpreters import ad, batching, mlir

# An identity that marks a call as approximate. It stays among the equations of that call under every transformation.
approximate_p = Primitive("apitensor_approximate")
approximate_p.def_impl(lambda x: x)
approximate_p.def_abstract_eval(lambda x: x)
mlir.register_lowering(approximate_p, lambda context, x: [x])
ad.deflinear(approximate_p, lambda cotangent: [approximate_p.bind(cotangent)])
batching.defvectorized(approximate_p)


def approximately(formula: Callable[..., Any]) -> Callable[..., Any]:
    """``formula``, which a kernel may compute with the GPU's fast exp, log, sine and reciprocal, good to about 2e-6."""
    return jax.jit(lambda *arguments: jax.tree.map(approximate_p.bind, formula(*arguments)))


def is_approximate(body: Jaxpr) -> bool:
    """Whether this is the body of a call that `approximately` made."""
    return any(equation.primitive is approximate_p for equation in body.eqns)
