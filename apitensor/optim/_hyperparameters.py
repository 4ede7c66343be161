"""Checks of an optimiser's arguments."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from apitensor._array.boundary import unwrap
from apitensor._array.dtypes import HALF
from apitensor.optim._rules import Rule
from apitensor.optim._trees import FLOATS, TRAINABLE


def as_scalar(function: str, argument: str, value: Any) -> Any:
    """One real number: a `jax.Array` as it is, so that nothing waits for the device, and any other as a float."""
    value = unwrap(value)
    is_array = isinstance(value, jax.Array | np.ndarray | np.generic)
    if is_array and value.shape:
        raise ValueError(f"{function}: {argument} has shape {value.shape}; it must be one number")
    dtype = value.dtype if is_array else type(value)
    if not (is_array or isinstance(value, int | float)) or not (
        jnp.issubdtype(dtype, jnp.floating) or jnp.issubdtype(dtype, jnp.integer)
    ):
        raise TypeError(f"{function}: {argument} is {value!r}; it must be a real number")
    return value if isinstance(value, jax.Array) else float(value)


def as_number(function: str, argument: str, value: Any, most: float | None = None) -> Any:
    """A float from 0 to ``most`` (by default, any finite one), or a traced scalar, which cannot be checked."""
    value = as_scalar(function, argument, value)
    if isinstance(value, Tracer):
        return value
    value = float(value)
    if not (0 <= value < math.inf if most is None else 0 <= value <= most):
        allowed = "finite and at least 0" if most is None else f"from 0 to {most}"
        raise ValueError(f"{function}: {argument} is {value}; it must be {allowed}")
    return value


def as_flag(function: str, argument: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{function}: {argument} is {value!r}; it must be True or False")
    return bool(value)


def as_moment_dtype(function: str, argument: str, value: Any) -> jnp.dtype:
    try:
        dtype = jnp.dtype(value)
    except TypeError:
        dtype = None
    if dtype not in TRAINABLE:
        raise TypeError(f"{function}: {argument} is {value!r}; it must be None, {FLOATS}")
    if dtype == jnp.float64 and not jax.enable_x64.value:
        raise TypeError(f"{function}: {argument} is float64, which needs jax_enable_x64; turn that on or use float32")
    return jnp.dtype(dtype)


def as_decay(function: str, argument: str, value: Any, is_corrected: bool, of_squares: bool) -> Any:
    dtype = getattr(value, "dtype", None)
    if of_squares and dtype in HALF:
        raise ValueError(
            f"{function}: {argument} has dtype {dtype}, which is too coarse for a decay close to 1; give a Python "
            "float or a float32, or give optax.inject_hyperparams hyperparam_dtype=jnp.float32"
        )
    value = as_number(function, argument, value, most=1)
    if is_corrected and isinstance(value, float) and value == 1:
        raise ValueError(f"{function}: {argument} is 1.0; it must be below 1, or the bias correction divides by 0")
    return value


def as_moment_bits(function: str, value: Any, rule: Rule, chosen_dtypes: Sequence[str]) -> int | None:
    """8 or 32. None if it is traced, as optax.inject_hyperparams has it: a step then goes by the state."""
    if isinstance(bits := as_scalar(function, "moment_bits", value), Tracer):
        return None
    if bits not in (8, 32):
        raise ValueError(f"{function}: moment_bits is {value}; it must be 8 or 32")
    if bits == 8 and not rule.moments:
        raise ValueError(f"{function}: moment_bits is 8, but momentum is None, so there is no moment; give a momentum")
    if bits == 8 and chosen_dtypes:
        raise ValueError(f"{function}: moment_bits is 8, and {chosen_dtypes[0]} is given too; give only one of them")
    return int(bits)


def as_seed(function: str, value: Any) -> Any:
    """A uint32, or a traced integer, which cannot be checked."""
    number = as_scalar(function, "seed", value)
    if not jnp.issubdtype(getattr(value, "dtype", type(value)), jnp.integer):
        raise TypeError(f"{function}: seed is {value!r}; it must be an integer")
    if isinstance(number, Tracer):
        return number
    if not 0 <= int(number) < 2**32:
        raise ValueError(f"{function}: seed is {value}; it must be from 0 to 2**32 - 1")
    return np.uint32(int(number))


def as_mesh_axes(function: str, value: Any) -> tuple[Hashable, ...] | None:
    if value is None:
        return None
    names = tuple(value) if isinstance(value, tuple | list) else (value,)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"{function}: norm_axes is {value!r}; it must be None, a mesh axis's name or a tuple of names")
    return names
