"""`Array`: a mutable handle on an immutable `jax.Array`."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from enum import Enum
from types import ModuleType
from typing import TYPE_CHECKING, Any, final

import jax
import numpy as np

from apitensor._array import sharing
from apitensor._array.arguments.checks import check_choice
from apitensor._array.arguments.intake import is_tracer
from apitensor._array.devices import Device, check_device, device_of
from apitensor._array.dtypes import DTypeLike, Scalar
from apitensor._array.execution import put
from apitensor._array.host_memory import LENT
from apitensor._array.indexing import items, keys
from apitensor._array.indexing.access import export, read_now, taken
from apitensor._array.indexing.views import View, permutation
from apitensor._array.missing_names import missing_from_array
from apitensor._array.operators import Operators, namespace, view_property
from apitensor._array.ownership import Handle, guard, inspecting, is_scalar, peek_buffer
from apitensor._array.staging import add_remedy, present_trace

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")


@final
class Array(Handle, Operators):
    """An array of the Array API standard, and a JAX pytree whose one leaf is its `jax.Array`.

    Make one with `asarray` or another creation function. Slices, transposes and reshapes are views, as in NumPy.

    >>> import apitensor as xp
    >>> x = xp.zeros(3)
    >>> tail = x[1:]
    >>> tail += 2
    >>> x.tolist()
    [0.0, 2.0, 2.0]
    """

    __slots__ = ("__weakref__",)
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, value: jax.Array, /) -> None:
        if not isinstance(value, jax.Array):
            raise TypeError(
                f"Array: value is of type {type(value).__name__}; it must be a jax.Array, or use xp.asarray"
            )
        self._value, self._view, self._state, self._trace = value, None, None, present_trace()
        self._is_result = False
        guard(self)

    if not TYPE_CHECKING:  # A type checker would then let any name pass.
        __getattr__ = missing_from_array

    def __getitem__(self, key: Any, /) -> Array:
        """The selected elements, by NumPy's rules: a view, unless `key` holds arrays or names one element."""
        selection = keys.select(key, self.shape)
        view = taken(self, selection.layer)
        if selection.mask is not None:
            return items.read_masked(view, selection)  # type: ignore[return-value]
        is_copy = selection.is_element or selection.picking
        return wrap_result(items.read(view, selection)) if is_copy else wrap_view(view)

    def __setitem__(self, key: Any, value: Any, /) -> None:
        """Write `value`, broadcast, into the selected elements."""
        items.assign(self, key, value)

    @property
    def nbytes(self) -> int:
        """The number of bytes that the elements take."""
        return self.size * self.dtype.itemsize

    @property
    def device(self) -> Device:
        """The device that holds the data, its sharding if there are several, or None while it is traced."""
        if is_tracer(self):
            return None
        device = inspecting(self, device_of)
        return device if self._view is None or isinstance(device, jax.Device) else device_of(export(self))

    @view_property
    def T(self) -> Array:
        """The transpose of a matrix."""
        value = self._value
        if len(shape := (self if value is None else value).shape) != 2:
            raise ValueError(f"T: the array has shape {shape}; it must have 2 axes, or use mT or xp.permute_dims")
        return wrap_view(taken(self, permutation(shape, (1, 0))))

    def to_device(self, device: Device, /, *, stream: int | Any | None = None) -> Array:
        """The same elements on `device`: this array itself, if it is there already."""
        check_device("to_device", device)
        check_choice("to_device", "stream", stream, (None,))
        return self if self.device == device else wrap(put("to_device", export(self), device))

    def copy(self, order: str = "C") -> Array:
        """The same elements in a buffer of their own."""
        if order != "C":
            return namespace.copy(self, order)
        value = put("copy", export(self), copy=True) if self._view is None else read_now(self._view)
        return wrap_result(value) if is_scalar(self) else wrap(value)

    def block_until_ready(self) -> Array:
        """Wait until the elements have been computed, and return this array."""
        inspecting(self, jax.block_until_ready)
        return self

    def item(self, *index: Any) -> Scalar:
        """The only element, or the one at an index, which may be flat, as a Python number."""
        if index:
            key = index if len(index) > 1 else index[0]
            return (self[key] if isinstance(key, tuple) else self.flat[key]).item()
        return export(self).item()

    def tolist(self) -> Any:
        """The elements as nested lists of Python numbers."""
        return export(self).tolist()

    def __len__(self) -> int:
        if self.ndim == 0:
            raise TypeError("a 0-d array has no length and cannot be iterated over")
        return self.shape[0]

    def __iter__(self) -> Iterator[Array]:
        return map(self.__getitem__, range(len(self)))

    def __bool__(self, /) -> bool:
        return _as_python(bool, self)

    def __int__(self, /) -> int:
        return _as_python(int, self)

    def __float__(self, /) -> float:
        return float(export(self))

    def __complex__(self, /) -> complex:
        return complex(export(self))

    def __index__(self, /) -> int:
        return _as_python(operator.index, self)

    def __bytes__(self) -> bytes:
        """The elements' bytes, row by row."""
        return np.asarray(self).tobytes()

    def __repr__(self) -> str:
        return namespace.array_repr(self)

    def __format__(self, format_spec: str) -> str:
        if format_spec or (isinstance(peek_buffer(self), jax.Array) and self.ndim == 0 and not is_tracer(self)):
            return format(export(self), format_spec)  # as a number
        return repr(self)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        """The `apitensor` module, which serves every revision of the standard up to its own."""
        check_choice("__array_namespace__", "api_version", api_version, (None, *API_VERSIONS))
        return namespace.module

    def __jax_array__(self) -> jax.Array:
        return export(self)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return sharing.to_numpy(self, dtype, copy)

    def __dlpack__(
        self,
        /,
        *,
        stream: int | Any | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[Enum, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """A DLPack capsule of the present elements, which later writes to this array leave alone.

        From version 1 on, it is marked read-only, unless ``copy=True``. A view is copied, unless ``copy=False``.
        """
        own_device = self.__dlpack_device__()
        if copy is False and dl_device is not None and tuple(dl_device) != own_device:
            raise BufferError(f"__dlpack__: copy is False, but the data is on {self.device} and must go to {dl_device}")
        try:
            with jax.enable_x64(True), jax.core.eval_context():  # A copy must not narrow 64-bit data.
                return sharing.to_dlpack(self, stream, max_version, dl_device, copy)
        except (RuntimeError, ValueError) as error:
            raise BufferError(f"__dlpack__: this {self.dtype} array cannot be exported as asked: {error}") from error

    def __dlpack_device__(self, /) -> tuple[Enum, int]:
        """The DLPack type and number of the device."""
        if is_tracer(self):
            raise BufferError("a traced array has no memory for DLPack; export it outside the transformation")
        return inspecting(self, _dlpack_device)

    def __copy__(self) -> Array:
        return self.copy()

    def __deepcopy__(self, memo: dict[int, Any]) -> Array:
        return self.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        return namespace.asarray, (np.asarray(self),)


def _as_python(convert: Callable[[Any], Any], x: Array) -> Any:
    try:
        return convert(export(x))
    except TypeError as error:
        add_remedy(error)
        raise


def _dlpack_device(value: Any) -> tuple[Enum, int]:
    if isinstance(value, jax.Array) and value.is_deleted():
        raise BufferError("this array was donated or deleted, so it has no memory for DLPack")
    return value.__dlpack_device__()


def wrap_result(value: Any) -> Array:
    """A new handle on a computed `value`, unchecked. With no axes, it acts as one of NumPy's scalars."""
    array = _new(Array)
    array._value, array._is_result = value, True
    array._view = array._state = None
    array._trace = present_trace()
    if LENT:
        guard(array)
    return array


def wrap(value: Any) -> Array:
    """`wrap_result` for a value that was created or converted, which is an array even if it has no axes."""
    array = wrap_result(value)
    array._is_result = False
    return array


def never_scalar(result: Any) -> Any:
    """The new `result` of a function for which NumPy gives an array even if it has no axes."""
    if type(result) is Array:
        result._is_result = False
    return result


def is_array(x: Any) -> bool:
    return isinstance(x, Array)


def is_window(x: Any) -> bool:
    """Whether `x` is a view of only some elements of its base. Any other is its base, at most in another order."""
    return type(x) is Array and x._view is not None and x.size < x._view.base.size


def wrap_view(view: View) -> Array:
    """An `Array` for a view whose base is one."""
    array = _new(Array)
    array._view, array._trace = view, present_trace()
    array._value = array._state = array._exported = None
    return array


_new = object.__new__


def _unflatten(_: None, leaves: Any) -> Array:
    (leaf,) = leaves
    # `jax.tree.map(xp.zeros_like, tree)` gives an `Array` for a leaf; nesting it would change the tree's structure.
    array = wrap(export(leaf) if type(leaf) is Array else leaf)
    if type(leaf) is np.ndarray:
        guard(array)
    return array


def _flatten(array: Array) -> tuple[tuple[Any], None]:
    value = array._value
    return (export(array) if value is None else value,), None


jax.tree_util.register_pytree_node(Array, _flatten, _unflatten)
