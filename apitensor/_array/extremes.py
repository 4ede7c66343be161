"""Maxima and minima that keep a NaN.

XLA's own are meant to, but on a CPU some versions hand large reductions, with the elementwise steps that feed them,
to a library that drops it.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from apitensor._array.dtypes import HALF
from apitensor._compat import CPU_DROPS_NAN

# From this length on, that library sums a row sooner than XLA searches it. Tuned on an AMD EPYC.
_LONG_ROW = 64


def _needs_repair(result: jax.Array) -> bool:
    return CPU_DROPS_NAN and jnp.issubdtype(result.dtype, jnp.floating)


def _meets_nan(x: jax.Array, axes: Sequence[int]) -> jax.Array:
    along_rows = any(axis in (-1, x.ndim - 1) for axis in axes)
    if along_rows and x.shape[-1] >= _LONG_ROW and x.dtype not in HALF:  # 16 bits would have to be widened first
        return jnp.isnan(jnp.square(lax.stop_gradient(x)).sum(axes))  # Squares, since inf - inf would be NaN too.
    return jnp.isnan(x).any(axes)


def restore_nan(extreme: jax.Array, x: jax.Array, axes: Sequence[int]) -> jax.Array:
    """``extreme``, which was taken along ``axes`` of ``x``, with NaN wherever that met one."""
    if not _needs_repair(extreme):
        return extreme
    on_cpu = lax.platform_dependent(cpu=lambda: True, default=lambda: False)  # Elsewhere the second pass folds away.
    return jnp.where(on_cpu & _meets_nan(x, axes).reshape(extreme.shape), jnp.nan, extreme)


@jax.custom_jvp
def _clamp(extreme: jax.Array, low: ArrayLike, x: ArrayLike, high: ArrayLike) -> jax.Array:
    """``extreme`` computed anew as a clamp, which that library does not take. Only the derivative uses the original."""
    # The selection folds away, and leaves each operand with the shape, type and sharding of `extreme`.
    return lax.clamp(*(jnp.where(True, operand, extreme) for operand in (low, x, high)))


_clamp.defjvp(lambda operands, tangents: (_clamp(*operands), tangents[0]))


def _repaired(extreme: jax.Array, low: ArrayLike, x: ArrayLike, high: ArrayLike) -> jax.Array:
    return jax.jit(_clamp)(extreme, low, x, high) if _needs_repair(extreme) else extreme


def maximum(x1: ArrayLike, x2: ArrayLike) -> jax.Array:
    return _repaired(jnp.maximum(x1, x2), x2, x1, jnp.inf)


def minimum(x1: ArrayLike, x2: ArrayLike) -> jax.Array:
    return _repaired(jnp.minimum(x1, x2), -jnp.inf, x1, x2)
