"""`Array`: a mutable handle on an immutable `jax.Array`."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from enum import Enum
from types import ModuleType
from typing import Any, final

import jax
import numpy as np
from jax.core import Tracer
from jax.extend.core import get_opaque_trace_state

from apitensor._array import indexing
from apitensor._array.arguments import check_choice
from apitensor._array.devices import Device, check_device, device_of
from apitensor._array.dtypes import DType, DTypeLike, Scalar
from apitensor._array.execution import Formula, execute, is_traced, name_of, put
from apitensor._array.operators import Operators, namespace
from apitensor._array.temporaries import TEMPORARY_REFERENCES, warn_of_lost_write

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")


@final
class Array(Operators):
    """An array of the Array API standard, and a JAX pytree whose one leaf is its `jax.Array`.

    Make one with `asarray` or another creation function. A write changes this array and nothing else.

    >>> import apitensor as xp
    >>> x = xp.zeros(3)
    >>> x[1:] = 2
    >>> x.tolist()
    [0.0, 2.0, 2.0]
    """

    __slots__ = ("__weakref__", "_owned", "_trace", "_value")
    __hash__ = None  # type: ignore[assignment]

    _value: Any  # a `jax.Array`, except that `jax.tree.map` may put anything here
    _owned: bool  # nothing else can see the buffer, so a write may reuse it
    _trace: object  # the transformation that this handle was made in

    def __init__(self, value: jax.Array, /) -> None:
        if not isinstance(value, jax.Array):
            raise TypeError(
                f"Array: value is of type {type(value).__name__}; it must be a jax.Array, or use xp.asarray"
            )
        self._value, self._owned, self._trace = value, False, get_opaque_trace_state()

    def _export(self) -> Any:
        """The value, for someone who may keep it."""
        self._owned = False
        return self._value

    def _was_read(self, result: Any) -> None:
        """Note that a formula read the value. Only a program that has been run is sure to keep no hold on it."""
        if self._owned and (is_traced(result) or _jit_is_disabled()):
            self._owned = False

    def _update(self, formula: Formula, /, *operands: Any, **options: Any) -> None:
        """Replace the value by `formula(value, *operands, **options)`, reusing the buffer if it is owned.

        The formula must keep shape and dtype. Operands that come from an `Array` must have been exported from it.
        """
        if is_traced((self._value, operands)) or _jit_is_disabled():
            return self._rebind(execute(formula, (self._export(), *operands), options))
        # Copying first lets the first write and the later ones share one program.
        value = self._export() if self._owned else put(name_of(formula), self._value, copy=True)
        result = execute(formula, (value, *operands), options, donate=True)
        if isinstance(result, Tracer):  # concrete operands, but inside `jit`
            return self._rebind(result)
        if result.sharding != value.sharding:  # XLA replicates a result that keeps none of the old elements
            result = put(name_of(formula), result, value.sharding)
        self._value, self._owned = result, True

    def _rebind(self, value: jax.Array) -> None:
        if isinstance(value, Tracer) and self._trace != get_opaque_trace_state():
            raise RuntimeError(
                "a traced value cannot be written into an Array from outside the transformed function; "
                "pass the Array in as an argument and return it, or write into a copy made inside"
            )
        self._value, self._owned = value, False

    def _assign(self, operation: str, result: Array) -> None:
        """Take over the result of an in-place operator."""
        if result.shape != self.shape:
            raise ValueError(f"{operation}: the result has shape {result.shape}; it must keep the shape {self.shape}")
        if result.dtype != self.dtype:
            indexing.storable(operation, result._value, self.dtype)
            result = result.astype(self.dtype)
        self._rebind(result._value)

    def __getitem__(self, key: Any, /) -> Array:
        """A copy of the selected elements, by NumPy's rules."""
        result = indexing.read(self._value, _plain_key(key))
        self._was_read(result)
        return wrap(result)

    def __setitem__(self, key: Any, value: Any, /) -> None:
        """Write `value`, broadcast, into the selected elements."""
        formula, operands, options = indexing.plan_write(self._value, _plain_key(key), _plain(value))
        self._update(formula, *operands, **options)
        if sys.getrefcount(self) <= TEMPORARY_REFERENCES:
            warn_of_lost_write(self)

    @property
    def dtype(self) -> DType:
        """The data type of the elements."""
        return self._value.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each axis."""
        return self._value.shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self._value.ndim

    @property
    def size(self) -> int:
        """The number of elements."""
        return self._value.size

    @property
    def nbytes(self) -> int:
        """The number of bytes that the elements take."""
        return self.size * self.dtype.itemsize

    @property
    def device(self) -> Device:
        """The device that holds the data, its sharding if there are several, or None while it is traced."""
        return device_of(self._value)

    @property
    def T(self) -> Array:
        """The transpose of a matrix."""
        if self.ndim != 2:
            raise ValueError(f"T: the array has shape {self.shape}; it must have 2 axes, or use mT or xp.permute_dims")
        return self.mT

    def to_device(self, device: Device, /, *, stream: int | Any | None = None) -> Array:
        """The same elements on `device`."""
        check_device("to_device", device)
        check_choice("to_device", "stream", stream, (None,))
        return wrap(put("to_device", self._export(), device))

    def copy(self) -> Array:
        """The same elements in a buffer of their own."""
        return wrap(put("copy", self._export(), copy=True))

    def block_until_ready(self) -> Array:
        """Wait until the elements have been computed, and return this array."""
        jax.block_until_ready(self._value)
        return self

    def item(self) -> Scalar:
        """The only element, as a Python number."""
        return self._export().item()

    def tolist(self) -> Any:
        """The elements as nested lists of Python numbers."""
        return self._export().tolist()

    def __len__(self) -> int:
        if self.ndim == 0:
            raise TypeError("a 0-d array has no length and cannot be iterated over")
        return self.shape[0]

    def __iter__(self) -> Iterator[Array]:
        return map(self.__getitem__, range(len(self)))

    def __bool__(self, /) -> bool:
        return bool(self._export())

    def __int__(self, /) -> int:
        return int(self._export())

    def __float__(self, /) -> float:
        return float(self._export())

    def __complex__(self, /) -> complex:
        return complex(self._export())

    def __index__(self, /) -> int:
        return self._export().__index__()

    def __repr__(self) -> str:
        return namespace._array_repr(self)

    def __format__(self, format_spec: str) -> str:
        if format_spec or (isinstance(self._value, jax.Array) and self.ndim == 0 and not is_traced(self._value)):
            return format(self._export(), format_spec)  # as a number
        return repr(self)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        """The `apitensor` module, which serves every revision of the standard up to its own."""
        check_choice("__array_namespace__", "api_version", api_version, (None, *API_VERSIONS))
        return namespace

    def __jax_array__(self) -> jax.Array:
        return self._export()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self._export(), dtype=dtype, copy=copy)

    def __dlpack__(
        self,
        /,
        *,
        stream: int | Any | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[Enum, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """A DLPack capsule of the present elements, which later writes to this array leave alone."""
        if copy is False and dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            raise BufferError(f"__dlpack__: copy is False, but the data is on {self.device} and must go to {dl_device}")
        # XLA makes only the unversioned capsule, which suits every `max_version`. A copy must not narrow 64-bit data.
        with jax.enable_x64(True):
            return self._export().__dlpack__(stream=stream, dl_device=dl_device, copy=copy)

    def __dlpack_device__(self, /) -> tuple[Enum, int]:
        """The DLPack type and number of the device."""
        return self._value.__dlpack_device__()

    def __copy__(self) -> Array:
        return wrap(self._export())

    def __deepcopy__(self, memo: dict[int, Any]) -> Array:
        return self.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        return namespace.asarray, (np.asarray(self),)


def wrap(value: Any) -> Array:
    """A new handle on `value`, unchecked."""
    array = _new(Array)
    array._value = value
    array._owned = False
    array._trace = get_opaque_trace_state()
    return array


_new = object.__new__


def _jit_is_disabled() -> bool:
    return jax.config.jax_disable_jit  # type: ignore[attr-defined]


def _plain(entry: Any) -> Any:
    """`entry` with every `Array` in it exported."""
    if entry is None or type(entry) is int:
        return entry
    if isinstance(entry, Array):
        return entry._export()
    if isinstance(entry, list | tuple):
        return [_plain(part) for part in entry]
    if isinstance(entry, slice):
        return slice(_plain(entry.start), _plain(entry.stop), _plain(entry.step))
    return entry


def _plain_key(key: Any) -> tuple[Any, ...]:
    return tuple(map(_plain, key)) if isinstance(key, tuple) else (_plain(key),)


def _unflatten(_: None, leaves: Any) -> Array:
    (leaf,) = leaves
    # `jax.tree.map(xp.zeros_like, tree)` gives an `Array` for a leaf; nesting it would change the tree's structure.
    return wrap(leaf._export() if isinstance(leaf, Array) else leaf)


jax.tree_util.register_pytree_node(Array, lambda array: ((array._export(),), None), _unflatten)
