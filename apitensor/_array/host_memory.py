"""Memory that stays the caller's. XLA runs a program after the call has returned, and by then it may have changed.

So NumPy data is copied on the way in. An array that was asked to share another library's memory is lent, and a call
that reads it waits for its result.
"""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

ALIGNMENT = 64  # at which XLA takes host memory on a CPU without a copy of its own
_WORTH_ALIGNING = 1 << 16

# The `id` of each JAX array on another library's memory. It is usually empty, which is quick to test.
LENT: set[int] = set()


def aligned(allocate: Callable[..., np.ndarray], shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """`np.empty` or `np.zeros`, in memory that XLA can take over."""
    size = math.prod(shape) * dtype.itemsize
    spare = allocate(size + ALIGNMENT, np.uint8)
    return spare[-spare.ctypes.data % ALIGNMENT :][:size].view(dtype).reshape(shape)


def snapshot(host: np.ndarray | np.generic, dtype: np.dtype | None = None) -> np.ndarray:
    """A row-major copy that nothing else refers to."""
    if host.nbytes < _WORTH_ALIGNING:
        return np.array(host, dtype, order="C")
    copy = aligned(np.empty, host.shape, host.dtype if dtype is None else dtype)
    np.copyto(copy, host, casting="unsafe")
    return copy


def strided(host: np.ndarray, shape: tuple[int, ...], offset: int, strides: Sequence[int]) -> np.ndarray:
    """A view of `host`, by an offset and strides among its elements in row-major order."""
    memory, size = host.reshape(-1).view(np.uint8), host.itemsize  # bfloat16 has no buffer of its own to give.
    return np.ndarray(shape, host.dtype, memory, offset * size, [stride * size for stride in strides])


def mark_lent(value: jax.Array) -> jax.Array:
    """Note that `value` is on memory that another library may write to."""
    LENT.add(id(value))
    weakref.finalize(value, LENT.discard, id(value))
    return value


def is_lent(value: Any) -> bool:
    return id(value) in LENT or isinstance(value, np.ndarray)


def finished_with(operands: Any, result: Any) -> Any:
    """`result`, once it no longer needs any lent memory among `operands`."""
    if LENT and any(id(leaf) in LENT for leaf in jax.tree.leaves(operands)):
        jax.block_until_ready(result)
    return result
