"""Which of JAX's transformations the caller is in."""

import weakref
from typing import Any

import jax
import numpy as np
from jax.core import Tracer
from jax.extend.core import find_top_trace


def present_trace() -> weakref.ref[Any]:
    """Tells transformations apart, and keeps none alive. It takes half the time of `get_opaque_trace_state`."""
    return weakref.ref(find_top_trace(()))


with jax.core.eval_context():
    OUTSIDE = present_trace()


def is_transformed() -> bool:
    """Whether any transformation is under way."""
    return present_trace() != OUTSIDE


def is_staged() -> bool:
    """Whether operations are being gathered into a larger program, as under `jit`. A bare `grad` runs them at once."""
    return is_transformed() and isinstance(jax.device_put(np.False_), Tracer)


_REMEDIES: dict[Any, str] = {
    jax.errors.TracerBoolConversionError: (
        "Python's if and while cannot decide on a traced value; use @xp.when(condition), xp.where or "
        "@xp.loop_while(lambda: condition), or name the argument in xp.jit's static_argnames."
    ),
    jax.errors.TracerArrayConversionError: (
        "NumPy cannot take a traced value, not even as an index; use xp's functions, and xp.asarray on a NumPy array."
    ),
    (jax.errors.TracerIntegerConversionError, jax.errors.ConcretizationTypeError): (
        "A traced value cannot become a Python number; for range(start, stop) use @xp.loop(start, stop), and for a "
        "shape name the argument in xp.jit's static_argnames."
    ),
}


def add_remedy(error: Exception) -> None:
    """If `error` is JAX's for what NumPy programs do and tracers cannot, have it open with what to use instead."""
    remedy = next((remedy for kinds, remedy in _REMEDIES.items() if isinstance(error, kinds)), None)
    if str(error).startswith("JAX arrays are immutable"):
        remedy = "Only an Array can be written to, so convert a NumPy or JAX array with xp.asarray before the call."
    if remedy and remedy not in str(error):
        error.args = (f"{remedy}\n{error}",)
