"""An `Array`'s memory for other libraries: DLPack capsules, and views that NumPy may not copy.

XLA makes only DLPack's old capsule, of a whole buffer. It has no flags, so it cannot say that the memory is read-only.
So NumPy makes a capsule of the version that was asked for, and the description in it is replaced by XLA's. NumPy's
deleter then frees XLA's capsule too, from any thread, which a callback into Python could not do safely.
"""

import ctypes
from typing import Any

import numpy as np

from apitensor._array.execution import put
from apitensor._array.host_memory import strided
from apitensor._array.indexing.access import export
from apitensor._array.indexing.strides import address
from apitensor._array.indexing.views import View, layers_of
from apitensor._array.ownership import Handle, share

_READ_ONLY, _IS_COPIED = 1, 2  # DLPack's flags


class _Tensor(ctypes.Structure):
    """DLPack's `DLTensor`, with which its old capsule begins."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("dtype", ctypes.c_uint32),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    """DLPack's `DLManagedTensorVersioned`."""

    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager_ctx", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


class _Owner(np.ndarray):
    """An empty array that keeps alive what its capsule points to."""

    kept: list[Any]


_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def is_row_major(value: Any) -> bool:
    order = [axis for axis in value.format.layout.major_to_minor if value.shape[axis] > 1]
    return value.size == 0 or order == sorted(order)


def _view_to_share(x: Handle, copy: bool | None) -> View | None:
    """Unless that is forbidden, a view is exported as a compact copy, which every consumer can take."""
    return x._view if copy is False and x.size else None


def _in_memory(view: View, error: type[Exception]) -> tuple[Any, int, list[int]]:
    """The buffer of its base, and its offset and strides there, in elements."""
    place = None if view.part or view.may_leave else address(layers_of(view))
    if place is None or not is_row_major(value := share(view.base)):
        raise error("copy is False, but no strides describe the elements of this view; pass copy=None to allow a copy")
    return value, *place


def to_numpy(x: Handle, dtype: Any, copy: bool | None) -> np.ndarray:
    """``x.__array__(dtype, copy)``"""
    if (view := _view_to_share(x, copy)) is None:
        return np.asarray(export(x), dtype=dtype, copy=copy)
    value, offset, strides = _in_memory(view, ValueError)
    shared = strided(np.asarray(value, copy=False), view.shape, offset, strides)
    return np.asarray(shared, dtype=dtype, copy=False)


def to_dlpack(x: Handle, stream: Any, max_version: tuple[int, int] | None, dl_device: Any, copy: bool | None) -> Any:
    """``x.__dlpack__(...)``. Only a copy that was asked for is the consumer's to write to."""
    if view := _view_to_share(x, copy):
        value, offset, strides = _in_memory(view, BufferError)
    else:
        value = put("__dlpack__", export(x), copy=True) if copy else export(x)
    original = value.__dlpack__(stream=stream, dl_device=dl_device)
    is_versioned = max_version is not None and max_version[0] >= 1
    if not (is_versioned or view):
        return original
    tensor = _Tensor.from_buffer_copy(_Tensor.from_address(_pointer_in(original, b"dltensor")))
    if view:
        sizes = ctypes.c_int64 * len(view.shape)
        tensor.data += offset * view.dtype.itemsize
        tensor.ndim, tensor.shape, tensor.strides = len(view.shape), sizes(*view.shape), sizes(*strides)
    owner = _Owner(0)
    owner.kept = [original, tensor]
    capsule = owner.__dlpack__(max_version=max_version)
    if is_versioned:
        managed = _Versioned.from_address(_pointer_in(capsule, b"dltensor_versioned"))
        managed.flags, managed.tensor = _IS_COPIED if copy else _READ_ONLY, tensor
    else:
        ctypes.memmove(_pointer_in(capsule, b"dltensor"), ctypes.byref(tensor), ctypes.sizeof(tensor))
    return capsule
