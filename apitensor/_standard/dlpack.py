"""`from_dlpack`: an `Array` on another library's memory."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from apitensor._array.array import Array, wrap, wrap_view
from apitensor._array.boundary import unwrap
from apitensor._array.devices import Device, check_device
from apitensor._array.eager.dispatch import apply
from apitensor._array.host_memory import mark_lent
from apitensor._array.indexing.views import View
from apitensor._array.sharing import is_row_major
from apitensor._standard.conversion import UNSHAREABLE, asarray, from_jax, host_view, needs_copy, on_same_memory

_HOST = (1, 0)  # DLPack's type and number of the CPU
_PINNED_TYPES = (3, 11)  # host memory that CUDA or ROCm has pinned
_XLA_ALIGNMENT = 16  # On a GPU, XLA's own programs can read such memory,
_GPU_ALIGNMENT = 256  # but a Mosaic kernel only this.
_NOT_ROW_MAJOR = "XLA shares only memory that is row-major, with no gaps"
_NOT_ALIGNED = f"XLA shares only GPU memory that is aligned to {_GPU_ALIGNMENT} bytes"


def _from_host_dlpack(view: np.ndarray, device: Device, copy: bool | None) -> Array:
    device = device or jax.local_devices(backend="cpu")[0]
    shared = None if copy else on_same_memory("from_dlpack", view, device)
    if shared is None and copy is False:
        raise needs_copy("from_dlpack", UNSHAREABLE)
    return asarray(view, device=device) if shared is None else wrap(shared)


class _Compacted:
    """Another library's array, which that library copies on export."""

    def __init__(self, x: Any) -> None:
        self._x, self.__dlpack_device__ = x, x.__dlpack_device__

    def __dlpack__(self, *, stream: int | None = None) -> Any:
        capsule = self._x.__dlpack__(stream=stream, copy=True)
        self._x.__dlpack__(stream=stream)  # PyTorch syncs `stream` before it copies; a second export waits for the copy
        return capsule


class _OnHost:
    """Another library's array on any device, which that library copies to the host on export."""

    def __init__(self, x: Any, copy: bool | None) -> None:
        self._x, self._copy = x, copy

    def __dlpack_device__(self) -> tuple[int, int]:
        return _HOST

    def __dlpack__(self, *, max_version: tuple[int, int] | None = None, **_: Any) -> Any:
        return self._x.__dlpack__(max_version=max_version, dl_device=_HOST, copy=self._copy)


class _Pinned:
    """Another library's array in pinned host memory, which JAX would take for a GPU's that no program can read."""

    def __init__(self, x: Any) -> None:
        self.__dlpack__ = x.__dlpack__

    def __dlpack_device__(self) -> tuple[int, int]:
        return _HOST


def _address_on_gpu(value: Any) -> int:
    """0 where the address does not matter. JAX itself sees to the alignment of host memory."""
    return value.unsafe_buffer_pointer() if value.size and value.device.platform != "cpu" else 0


def _take_dlpack(x: Any, *, may_copy: bool) -> jax.Array:
    """A row-major JAX array on the device of `x`."""
    value: Any
    with jax.enable_x64(True), jax.core.eval_context():
        try:
            value = jax.dlpack.from_dlpack(x, copy=None if may_copy else False)
            # JAX takes a GPU's memory at any address, and fails only when a program reads it.
            obstacle = _NOT_ALIGNED if _address_on_gpu(value) % _XLA_ALIGNMENT else None
        except jax.errors.JaxRuntimeError as error:
            if "striding" not in str(error):
                raise
            obstacle = _NOT_ROW_MAJOR
        if obstacle and not may_copy:
            raise needs_copy("from_dlpack", obstacle)
        value = jax.dlpack.from_dlpack(_Compacted(x)) if obstacle else mark_lent(value)
        # XLA takes a transposed layout too, but a later copy of it has its elements out of order on JAX 0.10.2.
        if is_row_major(value) and not _address_on_gpu(value) % _GPU_ALIGNMENT:
            return value
        if not may_copy:
            raise needs_copy("from_dlpack", _NOT_ALIGNED if is_row_major(value) else _NOT_ROW_MAJOR)
        return apply(jnp.copy, value)


def from_dlpack(x: object, /, *, device: Device | None = None, copy: bool | None = None) -> Array:
    """An `Array` on the memory of another library's array, or a copy where XLA cannot use that memory.

    Writes to the result never reach `x`. The result is on the device of `x` unless `device` is given.
    """
    check_device("from_dlpack", device)
    if isinstance(x, Array) and (view := x._view) is not None and copy is False:
        base = from_dlpack(view.base, device=device, copy=False)
        return wrap_view(View(base, view.layers, view.part, view.refusal))
    if isinstance(x, Array | jax.Array):
        return from_jax("from_dlpack", unwrap(x), None, device, copy)
    if isinstance(x, np.ndarray):
        return _from_host_dlpack(host_view(x), device, copy)
    if not (hasattr(x, "__dlpack__") and hasattr(x, "__dlpack_device__")):
        raise AttributeError(
            f"from_dlpack: x is of type {type(x).__name__}; it must have __dlpack__, or use xp.asarray"
        )
    if x.__dlpack_device__()[0] in _PINNED_TYPES:
        x = _Pinned(x)
    if x.__dlpack_device__()[0] == _HOST[0] or getattr(device, "platform", None) != "cpu":
        return _from_producer(x, device, copy)
    if copy is False:
        raise needs_copy(
            "from_dlpack", f"the data is on the DLPack device {x.__dlpack_device__()} and device is {device}"
        )
    try:
        return _from_producer(_OnHost(x, copy), device, True)
    except (TypeError, NotImplementedError, BufferError):  # It cannot move its data, but JAX may know its device.
        return _from_producer(x, device, copy)


def _from_producer(x: Any, device: Device, copy: bool | None) -> Array:
    if x.__dlpack_device__()[0] == _HOST[0]:
        try:
            view = np.from_dlpack(x)
        except (BufferError, RuntimeError):
            pass  # NumPy has no bfloat16, which JAX can still take
        else:
            return _from_host_dlpack(view, device, copy)
    # JAX's own `copy=True` shares the memory anyway, so the copy is made here.
    return from_jax("from_dlpack", _take_dlpack(x, may_copy=copy is not False), None, device, copy)
