"""`asarray`: an `Array` from existing data."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from apitensor._array import dtypes
from apitensor._array.arguments.intake import is_on, is_tracer, peek
from apitensor._array.array import Array, never_scalar, wrap
from apitensor._array.boundary import unwrap
from apitensor._array.devices import Device, check_device, default_device
from apitensor._array.dtypes import INTEGER, SCALAR_RANKS, DType, DTypeLike, as_dtype, rank_of
from apitensor._array.eager.dispatch import apply
from apitensor._array.execution import put, strong
from apitensor._array.host_memory import mark_lent, snapshot
from apitensor._array.ownership import is_scalar, peek_buffer
from apitensor._standard.data_types import check_keeps_imaginary, convert
from apitensor._standard.manipulation import joined

# Up to this size a compiled identity is the quickest way onto a device; beyond it, its extra copy costs more.
_SMALL_BYTES = 1 << 16


def integer_dtype(function: str, low: int, high: int) -> DType:
    """The default integer dtype, or a 64-bit one if only that holds `low` and `high`."""
    for dtype in (dtypes.default_dtype(INTEGER), dtypes.int64, dtypes.uint64):
        if np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max:
            return dtype
    shown = f"the integer {low}" if low == high else f"integers from {low} to {high}"
    raise OverflowError(f"{function}: no integer dtype holds {shown}; pass a floating dtype= to round")


def from_numbers(obj: Any, leaves: list[Any], types: set[type], dtype: DType | None) -> np.ndarray:
    if dtype is None:
        rank = max((SCALAR_RANKS[kind] for kind in types), default=dtypes.REAL)
        dtype = integer_dtype("asarray", min(leaves), max(leaves)) if rank == INTEGER else dtypes.default_dtype(rank)
        for numpy_type in types & {np.int64, np.float64, np.complex128}:  # these have their 64 bits already
            dtype = dtypes.promote_types(dtype, dtypes.promote_with_scalar(np.dtype(numpy_type), rank))
    elif rank_of(dtype) == INTEGER and np.int64 in types:  # NumPy would wrap these, unlike Python integers
        dtypes.check_fits("asarray", min(leaves), dtype)
        dtypes.check_fits("asarray", max(leaves), dtype)
    host = np.array(obj, dtype)
    if host.size != len(leaves):
        raise TypeError("asarray: obj holds None; it may hold only numbers and arrays")
    return host


def _asarray(x: jax.Array) -> jax.Array:
    return x


def _asarray_of_rows(*rows: jax.Array, axis: int) -> jax.Array:
    return jnp.stack(rows, axis)


def _from_nested_arrays(obj: Any, dtype: DType | None) -> jax.Array:
    rows = [row if dtype is None and type(row) in SCALAR_RANKS else unwrap(asarray(row, dtype=dtype)) for row in obj]
    return joined(_asarray_of_rows, rows, 0)


def host_view(obj: Any) -> np.ndarray:
    """NumPy's view of a buffer, or of whatever else NumPy can read."""
    view = np.asarray(memoryview(obj) if isinstance(obj, bytes) else obj)
    if not (jnp.issubdtype(view.dtype, jnp.number) or view.dtype == bool):
        raise TypeError(
            f"asarray: obj is of type {type(obj).__name__}, with dtype {view.dtype}; it must hold booleans or numbers"
        )
    rank_of(view.dtype)
    return view


def _upload(host: np.ndarray, device: Device) -> jax.Array:
    """Move an array that nothing else refers to onto a device."""
    if device is None and host.nbytes <= _SMALL_BYTES:
        return apply(_asarray, host)
    return put("asarray", host, device)


def on_same_memory(function: str, view: np.ndarray, device: Device) -> jax.Array | None:
    """A JAX array on the memory of `view`, if XLA can use that memory as it is."""
    if getattr(device, "platform", None) != "cpu" or not view.flags.c_contiguous or not view.dtype.isnative:
        return None
    shared = put(function, view, device)
    if isinstance(shared, Tracer):
        return None
    if view.size == 0 or shared.unsafe_buffer_pointer() == view.ctypes.data:
        return mark_lent(shared)
    shared.block_until_ready()  # JAX is making a copy after all, which must end while `view` is still there.
    return None


class CopyNeeded(ValueError, BufferError):
    """`copy` is False, but a copy is needed. The standard names both errors for that."""


def needs_copy(function: str, reason: str) -> CopyNeeded:
    return CopyNeeded(f"{function}: copy is False, but {reason}; pass copy=None to allow a copy")


UNSHAREABLE = "XLA shares only host memory that is row-major, aligned to 64 bytes and stays on the CPU"


def from_jax(function: str, obj: Any, dtype: DType | None, device: Device, copy: bool | None) -> Array:
    value = peek(function, obj)
    converts, moves = dtype is not None and dtype != value.dtype, not is_on(obj, device)
    if copy is False and converts:
        raise needs_copy(function, f"the data is {value.dtype} and dtype is {dtype}")
    if copy is False and moves and not is_tracer(obj):
        raise needs_copy(function, f"the data is on {obj.device} and device is {device}")
    weak = getattr(value, "weak_type", False)
    if isinstance(obj, Array) and not (converts or moves or copy or weak):
        return wrap(unwrap(obj)) if copy is None and is_scalar(obj) else obj
    if dtype is not None and converts:
        value, copy = unwrap(convert(obj, dtype)), False
    elif copy and isinstance(obj, Array) and not (weak or moves):
        return never_scalar(obj.copy())
    else:
        value = _strong_alias(unwrap(obj)) if weak else unwrap(obj)
    return wrap(put(function, value, device, copy=bool(copy)) if moves or copy else value)


def _strong_alias(value: jax.Array) -> jax.Array:
    """`value` without its weak type, on the same buffers where that saves a real copy."""
    if isinstance(value, Tracer) or value.ndim == 0:
        return strong(value)
    shards = [shard.data for shard in value.addressable_shards]
    return jax.make_array_from_single_device_arrays(value.shape, value.sharding, shards)


def asarray(
    obj: Any, /, dtype: DTypeLike | None = None, *, device: Device | None = None, copy: bool | None = None
) -> Array:
    """An `Array` from an array, a Python number, nested sequences or a buffer.

    >>> asarray([[1, 2], [3, 4]], dtype="int8").shape
    (2, 2)
    """
    dtype = None if dtype is None else as_dtype("asarray", dtype)
    check_device("asarray", device)
    if isinstance(obj, Array) and not isinstance(peek_buffer(obj), jax.Array):
        obj = unwrap(obj)  # `jax.device_get` leaves a NumPy array inside
    if isinstance(obj, Array | jax.Array):
        return from_jax("asarray", obj, dtype, device, copy)
    if hasattr(obj, "__jax_array__"):
        return from_jax("asarray", obj.__jax_array__(), dtype, device, copy)
    if type(obj) in SCALAR_RANKS or isinstance(obj, list | tuple | range):
        if copy is False:
            raise needs_copy("asarray", f"obj is of type {type(obj).__name__}, which has no buffer to share")
        leaves = list(obj) if isinstance(obj, range) else jax.tree.leaves(obj)
        types = set(map(type, leaves))
        if types <= SCALAR_RANKS.keys():
            return wrap(_upload(from_numbers(obj, leaves, types, dtype), device))
        if any(isinstance(leaf, jax.Array) for leaf in leaves):
            return from_jax("asarray", _from_nested_arrays(obj, dtype), dtype, device, None)
    view = host_view(obj)
    dtype = view.dtype.newbyteorder("=") if dtype is None else dtype
    if copy is False:
        shared = on_same_memory("asarray", view, device or default_device()) if dtype == view.dtype else None
        if shared is None:
            raise needs_copy("asarray", UNSHAREABLE if dtype == view.dtype else f"{view.dtype} must become {dtype}")
        return wrap(shared)
    check_keeps_imaginary("asarray", view.dtype, dtype)
    return wrap(_upload(snapshot(view, dtype), device))
