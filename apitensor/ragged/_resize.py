"""Arrays padded, cut and joined with nothing to compile.

Every program is for one shape, so eager code does this on the host. `resized` is a primitive, so `grad` does too.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import Tracer
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from apitensor._array.dtypes import DType
from apitensor._array.execution import keeping_width, put
from apitensor._array.host_memory import aligned
from apitensor._array.intake import as_jax
from apitensor._array.staging import is_staged
from apitensor.ragged._programs import execute_bounded

# Moving this many bytes through the host takes about as long as compiling a program.
WORTH_A_COMPILATION = 2**28
_MANY_PARTS = 100


def resized(x: jax.Array, *sizes: int) -> jax.Array:
    """``x`` cut, or padded with zeros, to these sizes along its leading axes."""
    shape = (*sizes, *x.shape[len(sizes) :])
    return x if shape == x.shape else _resize_p.bind(x, shape=shape)


def block(x: Any, start: int, end: int, shape: tuple[int, ...]) -> Any:
    """``x[start:end]`` in ``shape``."""
    if is_on_one_device(x) and x.nbytes <= WORTH_A_COMPILATION and not is_staged():
        return placed_like(np.array(np.asarray(x)[start:end]).reshape(shape), x)
    return x[start:end].reshape(shape)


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


def is_on_one_device(x: Any) -> bool:
    return isinstance(x, jax.Array) and not isinstance(x, Tracer) and len(x.sharding.device_set) == 1


def placed_like(host: np.ndarray, model: jax.Array) -> jax.Array:
    """Memory that nothing else refers to, on the one device of ``model``, and committed to it only if that is."""
    (device,) = model.sharding.device_set
    with jax.default_device(device):
        return put("ragged", host, model.sharding if model.committed else None)


def _resize(x: jax.Array, *, shape: tuple[int, ...]) -> jax.Array:
    return lax.pad(x, jnp.zeros((), x.dtype), [(0, new - old, 0) for new, old in zip(shape, x.shape, strict=True)])


def _eagerly(x: Any, *, shape: tuple[int, ...]) -> jax.Array:
    x = x if isinstance(x, jax.Array) else put("ragged", np.asarray(x))
    if not is_on_one_device(x) or x.nbytes > 2 * WORTH_A_COMPILATION:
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
