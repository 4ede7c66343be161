"""Reports of bad traced values, which cannot raise: ``checkify`` sees them, and without it they cost nothing."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import checkify
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from apitensor import _compat


def report_unless(holds: jax.Array, message: str) -> None:
    """Under ``checkify``, fail with ``message`` unless ``holds`` is true throughout."""
    _report_p.bind(jnp.all(holds), message=message)


def _batch(operands: tuple[jax.Array], axes: Any, *, message: str) -> tuple[list[Any], list[Any]]:
    report_unless(*operands, message)
    return [], []


_report_p = Primitive("apitensor_report")
_report_p.multiple_results = True
_report_p.def_impl(lambda holds, message: [])
_report_p.def_abstract_eval(lambda holds, message: [])
mlir.register_lowering(_report_p, lambda context, holds, message: [])
batching.primitive_batchers[_report_p] = _batch
_compat.register_dead_code_rule(_report_p, lambda _, equation: equation)  # or grad would drop it; XLA still does
_compat.expand_under_checkify(_report_p, lambda holds, message: checkify.debug_check(holds, message))
