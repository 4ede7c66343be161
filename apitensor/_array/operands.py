"""How the families of the performance core take their arguments."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from apitensor._array.boundary import unwrap
from apitensor._array.dtypes import WIDE
from apitensor._array.execution import call_wide

KERNEL_FLOATS = frozenset(map(jnp.dtype, ["bfloat16", "float16", "float32"]))


def as_jax(function: str, argument: str, value: Any) -> jax.Array:
    """The `jax.Array` of an array of any kind. NumPy data is narrowed as `jit` would, so that both ways agree."""
    value = unwrap(value)
    if isinstance(value, jax.Array):
        return value
    if isinstance(value, np.ndarray | np.generic):
        return jnp.asarray(value)
    raise TypeError(f"{function}: {argument} is of type {type(value).__name__}; it must be an array")


def keeping_width(name: str, function: Callable[..., Any], *operands: jax.Array) -> Any:
    """``function(*operands)``, in 64 bits if an operand has them, for work that cannot be compiled ahead."""
    if not jax.enable_x64.value and any(operand.dtype in WIDE for operand in operands):
        return call_wide(name, function, *operands)
    return function(*operands)


def concrete(value: Any) -> np.ndarray | None:
    """The elements on the host, or None while they are traced."""
    return None if isinstance(value, Tracer) else np.asarray(value)


def check_real_floating(function: str, **arrays: jax.Array) -> None:
    for argument, array in arrays.items():
        if array.dtype not in KERNEL_FLOATS and array.dtype != jnp.float64:
            raise TypeError(
                f"{function}: {argument} has dtype {array.dtype}; it must be float16, bfloat16, float32 or float64"
            )


def missing_value(dtype: jnp.dtype) -> Any:
    """What stands for an element that cannot be given, as in JAX's own gathers: NaN where the dtype has it."""
    if jnp.issubdtype(dtype, jnp.inexact):
        return np.asarray(np.nan, dtype)
    if jnp.issubdtype(dtype, jnp.integer):
        return np.asarray(jnp.iinfo(dtype).min or jnp.iinfo(dtype).max, dtype)
    return np.True_


def saturate_to_int32(indices: jax.Array) -> jax.Array:
    """Traced integers of any width as int32. One that does not fit stays out of range for every array."""
    given, wanted = jnp.iinfo(indices.dtype), jnp.iinfo(jnp.int32)
    if given.max > wanted.max:
        low, high = (np.asarray(bound, indices.dtype) for bound in (max(given.min, wanted.min), wanted.max))
        indices = jax.lax.clamp(low, indices, high)
    return indices.astype(jnp.int32)
