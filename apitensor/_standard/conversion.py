"""The creation functions that take existing data: `asarray` and `from_dlpack`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from apitensor._array import dtypes
from apitensor._array.array import Array, wrap
from apitensor._array.boundary import unwrap
from apitensor._array.devices import Device, check_device, default_device
from apitensor._array.dispatch import apply, apply_promoted
from apitensor._array.dtypes import INTEGER, SCALAR_RANKS, DType, DTypeLike, as_dtype, rank_of
from apitensor._array.execution import put, strong
from apitensor._array.host_memory import mark_lent, snapshot
from apitensor._array.intake import is_on, is_tracer, peek
from apitensor._array.ownership import glimpse
from apitensor._standard.data_types import check_keeps_imaginary, convert

# Up to this size a compiled identity is the quickest way onto a device; beyond it, its extra copy costs more.
_SMALL_BYTES = 1 << 16
_DLPACK_CPU = 1


def integer_dtype(function: str, low: int, high: int) -> DType:
    """The default integer dtype, or a 64-bit one if only that holds `low` and `high`."""
    for dtype in (dtypes.default_dtype(INTEGER), dtypes.int64, dtypes.uint64):
        if np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max:
            return dtype
    shown = f"the integer {low}" if low == high else f"integers from {low} to {high}"
    raise OverflowError(f"{function}: no integer dtype holds {shown}; pass a floating dtype= to round")


def _from_numbers(obj: Any, leaves: list[Any], types: set[type], dtype: DType | None) -> np.ndarray:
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


def _asarray_of_rows(*rows: jax.Array) -> jax.Array:
    return jnp.stack(rows)


def _from_nested_arrays(obj: Any, dtype: DType | None) -> jax.Array:
    rows = [row if dtype is None and type(row) in SCALAR_RANKS else unwrap(asarray(row, dtype=dtype)) for row in obj]
    return apply_promoted(_asarray_of_rows, *rows)


def _host_view(obj: Any) -> np.ndarray:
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


def _share(function: str, view: np.ndarray, device: Device) -> jax.Array | None:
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


def _needs_copy(function: str, reason: str) -> ValueError:
    return ValueError(f"{function}: copy is False, but {reason}; pass copy=None to allow a copy")


_UNSHAREABLE = "XLA shares only host memory that is row-major, aligned to 64 bytes and stays on the CPU"
_NOT_ROW_MAJOR = "XLA shares only memory that is row-major, with no gaps"
_GPU_ALIGNMENT = 16
_NOT_ALIGNED = f"XLA shares only GPU memory that is aligned to {_GPU_ALIGNMENT} bytes"


def _from_jax(function: str, obj: Any, dtype: DType | None, device: Device, copy: bool | None) -> Array:
    value = peek(function, obj)
    converts, moves = dtype is not None and dtype != value.dtype, not is_on(obj, device)
    if copy is False and converts:
        raise _needs_copy(function, f"the data is {value.dtype} and dtype is {dtype}")
    if copy is False and moves and not is_tracer(obj):
        raise _needs_copy(function, f"the data is on {obj.device} and device is {device}")
    weak = getattr(value, "weak_type", False)
    if isinstance(obj, Array) and not (converts or moves or copy or weak):
        return obj
    if dtype is not None and converts:
        value, copy = unwrap(convert(obj, dtype)), False
    elif copy and isinstance(obj, Array) and not (weak or moves):
        return obj.copy()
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
    obj: Any, /, *, dtype: DTypeLike | None = None, device: Device | None = None, copy: bool | None = None
) -> Array:
    """An `Array` from an array, a Python number, nested sequences or a buffer.

    An `Array` that needs no change is returned itself, and a JAX array is not copied. Host data is copied, unless
    ``copy=False``. Data that has a 64-bit dtype keeps it, whatever JAX's x64 flag says.

    >>> asarray([[1, 2], [3, 4]], dtype="int8").shape
    (2, 2)
    """
    dtype = None if dtype is None else as_dtype("asarray", dtype)
    check_device("asarray", device)
    if isinstance(obj, Array) and not isinstance(glimpse(obj), jax.Array):
        obj = unwrap(obj)  # `jax.device_get` leaves a NumPy array inside
    if isinstance(obj, Array | jax.Array):
        return _from_jax("asarray", obj, dtype, device, copy)
    if hasattr(obj, "__jax_array__"):
        return _from_jax("asarray", obj.__jax_array__(), dtype, device, copy)
    if type(obj) in SCALAR_RANKS or isinstance(obj, list | tuple | range):
        if copy is False:
            raise _needs_copy("asarray", f"obj is of type {type(obj).__name__}, which has no buffer to share")
        leaves = list(obj) if isinstance(obj, range) else jax.tree.leaves(obj)
        types = set(map(type, leaves))
        if types <= SCALAR_RANKS.keys():
            return wrap(_upload(_from_numbers(obj, leaves, types, dtype), device))
        if any(isinstance(leaf, jax.Array) for leaf in leaves):
            return _from_jax("asarray", _from_nested_arrays(obj, dtype), dtype, device, None)
    view = _host_view(obj)
    dtype = view.dtype.newbyteorder("=") if dtype is None else dtype
    if copy is False:
        shared = _share("asarray", view, device or default_device()) if dtype == view.dtype else None
        if shared is None:
            raise _needs_copy("asarray", _UNSHAREABLE if dtype == view.dtype else f"{view.dtype} must become {dtype}")
        return wrap(shared)
    check_keeps_imaginary("asarray", view.dtype, dtype)
    return wrap(_upload(snapshot(view, dtype), device))


def _from_host_dlpack(view: np.ndarray, device: Device, copy: bool | None) -> Array:
    device = device or jax.local_devices(backend="cpu")[0]
    shared = None if copy else _share("from_dlpack", view, device)
    if shared is None and copy is False:
        raise _needs_copy("from_dlpack", _UNSHAREABLE)
    return asarray(view, device=device) if shared is None else wrap(shared)


class _Compacted:
    """Another library's array, which that library copies on export."""

    def __init__(self, x: Any) -> None:
        self._x, self.__dlpack_device__ = x, x.__dlpack_device__

    def __dlpack__(self, *, stream: int | None = None) -> Any:
        capsule = self._x.__dlpack__(stream=stream, copy=True)
        self._x.__dlpack__(stream=stream)  # PyTorch syncs `stream` before it copies; a second export waits for the copy
        return capsule


def _take_dlpack(x: Any, *, may_copy: bool) -> jax.Array:
    """A row-major JAX array on the device of `x`."""
    with jax.enable_x64(True):
        try:
            value = jax.dlpack.from_dlpack(x, copy=None if may_copy else False)
            # JAX takes a GPU's memory at any address, and fails only when a program reads it.
            obstacle = _NOT_ALIGNED if value.size and value.unsafe_buffer_pointer() % _GPU_ALIGNMENT else None
        except jax.errors.JaxRuntimeError as error:
            if "striding" not in str(error):
                raise
            obstacle = _NOT_ROW_MAJOR
        if obstacle and not may_copy:
            raise _needs_copy("from_dlpack", obstacle)
        if obstacle:
            value = jax.dlpack.from_dlpack(_Compacted(x))
    # XLA takes a transposed layout too, but a later copy of it has its elements out of order on JAX 0.10.2.
    order = [axis for axis in value.format.layout.major_to_minor if value.shape[axis] > 1]
    if value.size == 0 or order == sorted(order):
        return value
    if not may_copy:
        raise _needs_copy("from_dlpack", _NOT_ROW_MAJOR)
    return apply(_asarray, value)


def from_dlpack(x: object, /, *, device: Device | None = None, copy: bool | None = None) -> Array:
    """An `Array` on the memory of another library's array, or a copy where XLA cannot use that memory.

    Writes to the result never reach `x`. The result is on the device of `x` unless `device` is given.
    """
    check_device("from_dlpack", device)
    if isinstance(x, Array | jax.Array):
        return _from_jax("from_dlpack", unwrap(x), None, device, copy)
    if isinstance(x, np.ndarray):
        return _from_host_dlpack(_host_view(x), device, copy)
    if not (hasattr(x, "__dlpack__") and hasattr(x, "__dlpack_device__")):
        raise AttributeError(
            f"from_dlpack: x is of type {type(x).__name__}; it must have __dlpack__, or use xp.asarray"
        )
    if x.__dlpack_device__()[0] == _DLPACK_CPU:
        try:
            view = np.from_dlpack(x)
        except (BufferError, RuntimeError):
            pass  # NumPy has no bfloat16, which JAX can still take
        else:
            return _from_host_dlpack(view, device, copy)
    # JAX's own `copy=True` shares the memory anyway, so the copy is made here, and ends before `x` can change.
    result = _from_jax("from_dlpack", _take_dlpack(x, may_copy=copy is not False), None, device, copy)
    return result.block_until_ready() if copy else result
