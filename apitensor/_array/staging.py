"""Which of JAX's transformations the caller is in."""

import jax
import numpy as np
from jax.core import Tracer
from jax.extend.core import get_opaque_trace_state

with jax.core.eval_context():
    OUTSIDE = get_opaque_trace_state()


def is_transformed() -> bool:
    """Whether any transformation is under way."""
    return get_opaque_trace_state() != OUTSIDE


def is_staged() -> bool:
    """Whether operations are being gathered into a larger program, as under `jit`. A bare `grad` runs them at once."""
    return is_transformed() and isinstance(jax.device_put(np.False_), Tracer)
