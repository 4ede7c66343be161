"""Arrays padded, cut and joined with nothing to compile.

Every program is for one shape, so eager code does this on the host, until a shape has come often. `resized` is a
primitive, so `grad` does the same.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from apitensor._array.arguments.intake import as_jax
from apitensor._array.dtypes import DType
from apitensor._array.eager.size_buckets import WORTH_A_COMPILATION, SizeHistory, bucket_of
from apitensor._array.execution import is_on_one_device, keeping_width, placed_like, put
from apitensor._array.host_memory import aligned
from apitensor._array.staging import is_staged, is_transformed
from apitensor.ragged._programs import execute_bounded

_MANY_PARTS = 100

# A trip through the host makes a GPU wait, and padding is quick to compile, so a few calls are enough.
_history = SizeHistory(first=0, calls=16, most=4)


def resized(x: jax.Array, *sizes: int) -> jax.Array:
    """``x`` cut, or padded with zeros, to these sizes along its leading axes."""
    shape = (*sizes, *x.shape[len(sizes) :])
    if shape == x.shape:
        return x
    return _resize_p.bind(x, shape=shape) if is_transformed() else _eagerly(x, shape=shape)  # Binding takes time.


def block(x: Any, start: int, end: int, shape: tuple[int, ...]) -> Any:
    """``x[start:end]`` in ``shape``."""
    if is_on_one_device(x) and x.nbytes <= WORTH_A_COMPILATION and not is_staged():
        return placed_like(np.array(np.asarray(x)[start:end]).reshape(shape), x)
    return x[start:end].reshape(shape)


def on_host_if_eager(function: Callable[..., Any], *offsets: jax.Array) -> jax.Array:
    """``function(namespace, *offsets)``, with NumPy for the namespace where JAX would compile for this one shape."""
    if all(map(is_on_one_device, offsets)) and not is_staged():
        return placed_like(function(np, *map(np.asarray, offsets)), offsets[0])
    return function(jnp, *offsets)


def lengths_of(offsets: jax.Array) -> jax.Array:
    return on_host_if_eager(lambda space, offsets: space.diff(offsets), offsets)


def joined(function: str, parts: Sequence[Any], capacity: int, dtype: DType) -> jax.Array:
    """JAX and NumPy arrays end to end, and then zeros. XLA is very slow to compile that for many parts."""
    arrays = [part for part in parts if isinstance(part, jax.Array)]
    rows, row = sum(map(len, parts)), parts[0].shape[1:]
    parts = [part if len(part) else np.zeros((0, *row), dtype) for part in parts]  # whatever dtype it had
    is_worthwhile = len(arrays) > _MANY_PARTS or sum(x.nbytes for x in arrays) <= WORTH_A_COMPILATION
    if not (all(map(is_on_one_device, arrays)) and is_worthwhile):
        parts = [as_jax(function, "arrays", x) for x in (*parts, np.zeros((capacity - rows, *row), dtype))]
        return keeping_width(function, lambda *parts: jnp.concatenate([x.astype(dtype) for x in parts]), *parts)
    host = aligned(np.zeros, (capacity, *row), dtype)
    np.concatenate(jax.device_get(parts), out=host[:rows], casting="unsafe")
    return placed_like(host, max(arrays, key=lambda x: x.committed)) if arrays else put(function, host)


def _resize(x: jax.Array, *, shape: tuple[int, ...]) -> jax.Array:
    return lax.pad(x, jnp.zeros((), x.dtype), [(0, new - old, 0) for new, old in zip(shape, x.shape, strict=True)])


def _eagerly(x: Any, *, shape: tuple[int, ...]) -> jax.Array:
    x = x if isinstance(x, jax.Array) else put("ragged", np.asarray(x))
    kind = tuple(map(bucket_of, shape)), shape > x.shape
    if not (is_on_one_device(x) and _history.is_rare(kind, (x.shape, shape), x.nbytes // 2)):
        return execute_bounded(_resize, (x,), {"shape": shape})
    host, shared = aligned(np.zeros, shape, x.dtype), tuple(map(slice, map(min, shape, x.shape)))
    host[shared] = np.asarray(x)[shared]
    return placed_like(host, x)


def _batch(operands: Any, axes: Any, *, shape: tuple[int, ...]) -> tuple[jax.Array, int]:
    (x,), (axis,) = operands, axes
    return resized(x, *shape[:axis], x.shape[axis], *shape[axis:]), axis


_resize_p = Primitive("apitensor_resize")
_resize_p.def_impl(_eagerly)
_resize_p.def_abstract_eval(lambda x, *, shape: x.update(shape=shape, weak_type=False))
mlir.register_lowering(_resize_p, mlir.lower_fun(_resize, multiple_results=False))
batching.primitive_batchers[_resize_p] = _batch
ad.deflinear2(_resize_p, lambda cotangent, x, *, shape: [resized(ad.instantiate_zeros(cotangent), *x.aval.shape)])
