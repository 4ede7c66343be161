"""What the families of the performance core ask of their arrays."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

KERNEL_FLOATS = frozenset(map(jnp.dtype, ["bfloat16", "float16", "float32"]))


def concrete(value: Any) -> np.ndarray | None:
    """The elements on the host, or None while they are traced."""
    return None if isinstance(value, Tracer) else np.asarray(value)


def check_real_floating(function: str, **arrays: jax.Array) -> None:
    for argument, array in arrays.items():
        if array.dtype not in KERNEL_FLOATS and array.dtype != jnp.float64:
            raise TypeError(
                f"{function}: {argument} has dtype {array.dtype}; it must be float16, bfloat16, float32 or float64"
            )
