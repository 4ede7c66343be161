"""The default print style. Of a large array only the corners leave the device."""

import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from apitensor._array.execution import execute

# NumPy's defaults: arrays are shortened above this size, to this many elements at each end of an axis.
_MOST_ELEMENTS = 1000
_EDGES = (3, 2, 1)
_LINE_WIDTH = 100


def summary(name: str, value: Any, precision: int) -> str:
    """The elements as NumPy lays them out, then shape, dtype and device."""
    fitting = (edge for edge in _EDGES if math.prod(min(n, 2 * edge) for n in value.shape) <= _MOST_ELEMENTS)
    if (edge := next(fitting, None)) is None:  # ten axes or more
        return without_elements(name, value, "...")
    if value.size <= _MOST_ELEMENTS:
        shown, threshold = np.asarray(value), _MOST_ELEMENTS
    else:
        # A new thread is outside the caller's trace and mesh, which would capture or refuse the work on one shard.
        with ThreadPoolExecutor(1) as thread:
            shown, threshold = thread.submit(_corners, value, edge).result(), 0
    if shown.dtype.isbuiltin == 2:  # NumPy neither rounds nor aligns bfloat16 and JAX's other small types.
        shown = shown.astype(np.float32 if jnp.issubdtype(shown.dtype, jnp.floating) else np.int8)
    elements = np.array2string(
        shown, _LINE_WIDTH, precision, separator=", ", prefix=f"{name}(", threshold=threshold, edgeitems=edge
    )
    return without_elements(name, value, elements)


def without_elements(name: str, value: Any, stand_in: str) -> str:
    """Shape, dtype and device, after ``stand_in``."""
    facts = f"shape={value.shape}, dtype={value.dtype}"
    if isinstance(value, np.ndarray | np.generic):
        facts += ", device=cpu"
    elif stand_in not in ("<deleted>", "<traced>") and (device := value.device) is not None:
        facts += f", device={device.platform}:{device.id}" if isinstance(device, jax.Device) else f", device={device}"
    start = f"{name}({stand_in},"
    fits = len(start.rpartition("\n")[2]) + len(facts) + 2 <= _LINE_WIDTH
    return f"{start} {facts})" if fits else f"{start}\n{' ' * len(name)} {facts})"


def _corners(value: Any, edge: int) -> np.ndarray:
    """Both ends of each long axis, around one unused element that NumPy prints as ``...``."""
    kept = [np.r_[:n] if n <= 2 * edge else np.r_[: edge + 1, n - edge : n] for n in value.shape]
    if isinstance(value, np.ndarray):
        return np.asarray(value)[np.ix_(*kept)]
    corners = np.zeros([len(positions) for positions in kept], value.dtype)
    # Shard by shard, since indexing the whole array could gather it onto every device.
    for shard in {str(shard.index): shard for shard in value.addressable_shards}.values():
        bounds = [part.indices(n)[:2] for part, n in zip(shard.index, value.shape, strict=True)]
        held = [(low <= positions) & (positions < high) for positions, (low, high) in zip(kept, bounds, strict=True)]
        if all(mask.any() for mask in held):
            local = tuple(tuple((p[mask] - low).tolist()) for p, mask, (low, _) in zip(kept, held, bounds, strict=True))
            corners[np.ix_(*held)] = execute(_pick, (shard.data,), {"positions": local})
    return corners


def _pick(x: jax.Array, *, positions: tuple[tuple[int, ...], ...]) -> jax.Array:
    """The elements at ``positions`` along each axis. Static slices, unlike index arrays, reach past 2**31."""
    for axis in sorted(range(x.ndim), key=lambda axis: -x.shape[axis]):
        if len(positions[axis]) < x.shape[axis]:
            x = lax.concatenate([lax.index_in_dim(x, i, axis) for i in positions[axis]], axis)
    return x
