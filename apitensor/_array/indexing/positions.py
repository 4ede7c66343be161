"""Index arrays and masks as positions, checked where they are concrete."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from apitensor._array.dtypes import WIDE, DType, int32, int64

# Larger index arrays and masks are examined on their device rather than fetched.
_HOST_LIMIT = 1 << 16
# Up to this many positions, a Python loop checks them faster than NumPy finds their extremes.
_FEW_POSITIONS = 32


def position_dtype(shape: tuple[int, ...]) -> DType:
    """The narrowest dtype that XLA can address `shape` with."""
    return int64 if shape and max(shape) >= 2**31 else int32


def out_of_range(position: int, size: int, axis: int) -> IndexError:
    return IndexError(f"index {position} is out of range for axis {axis}, which has size {size}")


def saturated(positions: jax.Array, dtype: DType) -> jax.Array:
    """Traced integers of any width in `dtype`. One that does not fit stays out of range for every array."""
    given, wanted = jnp.iinfo(positions.dtype), jnp.iinfo(dtype)
    with jax.enable_x64(jax.enable_x64.value or positions.dtype in WIDE):
        if given.max > wanted.max:
            low, high = np.array([max(given.min, wanted.min), wanted.max], positions.dtype)
            positions = jax.lax.clamp(low, positions, high)
        return positions.astype(dtype)


def checked_positions(positions: Any, size: int, axis: int, dtype: DType) -> Any:
    """An index array in `dtype`. Concrete positions out of range raise, and traced ones stay out of range."""
    if isinstance(positions, Tracer):
        return saturated(positions, dtype)
    if positions.size > _HOST_LIMIT:
        with jax.ensure_compile_time_eval(), jax.enable_x64(True):
            checked = positions.astype(dtype)
            suspects = list(map(int, jax.device_get([positions.min(), positions.max()])))  # one wait for both
    else:
        # NumPy data is copied, since its owner may change it before XLA has read it.
        is_numpy = isinstance(positions, np.ndarray)
        on_host = positions.copy() if is_numpy else np.asarray(positions)
        if on_host.size <= _FEW_POSITIONS:
            suspects = on_host.ravel().tolist()
        else:  # `min` and `max` take four times as long to start
            suspects = [on_host.item(on_host.argmin()), on_host.item(on_host.argmax())]
        checked = on_host.astype(dtype) if on_host.dtype is not dtype else on_host if is_numpy else positions
    for position in suspects:
        if not -size <= position < size:
            raise out_of_range(position, size, axis)
    return checked


def true_positions(mask: Any, dtype: DType) -> tuple[Any, ...]:
    """The coordinates of a mask's true elements."""
    if mask.size <= _HOST_LIMIT or isinstance(mask, np.ndarray):
        return tuple(positions.astype(dtype) for positions in np.nonzero(np.asarray(mask)))
    with jax.ensure_compile_time_eval(), jax.enable_x64(True):
        return jax.block_until_ready(tuple(positions.astype(dtype) for positions in jnp.nonzero(mask)))
