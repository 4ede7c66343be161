"""The operators and methods of `Array`. Each one is the namespace's function of the same meaning."""

import sys
from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np

from apitensor._array.arguments import Axes
from apitensor._array.dtypes import DTypeLike

# The namespace is built on `Array`, so it cannot be imported here. Python has registered it by now, and it is complete
# before any array exists.
namespace: Any = sys.modules["apitensor"]


def _is_operand(other: object) -> bool:
    return isinstance(other, (int, float, complex, Operators, jax.Array, np.ndarray, np.generic))


def _forward(name: str) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any, /) -> Any:
        if type(other) is type(self) or _is_operand(other):
            return getattr(namespace, name)(self, other)
        return NotImplemented

    method.__doc__ = f"``{name}(self, other)``"
    return method


def _reflected(name: str) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any, /) -> Any:
        return getattr(namespace, name)(other, self) if _is_operand(other) else NotImplemented

    method.__doc__ = f"``{name}(other, self)``"
    return method


def _in_place(name: str) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any, /) -> Any:
        if not (type(other) is type(self) or _is_operand(other)):
            return NotImplemented
        namespace._in_place(name, self, other)
        return self

    method.__doc__ = f"Store ``{name}(self, other)`` in this array, whose shape and dtype stay as they are."
    return method


def _arithmetic(name: str) -> tuple[Callable[[Any, Any], Any], Callable[[Any, Any], Any], Callable[[Any, Any], Any]]:
    return _forward(name), _reflected(name), _in_place(name)


def _reduce(name: str, x: Any, out: None, **options: Any) -> Any:
    if out is not None:
        raise TypeError(f"{name}: out is of type {type(out).__name__}; it must be None, so write out[...] = x.{name}()")
    return getattr(namespace, name)(x, **options)


class Operators:
    """The part of `Array` that only forwards to the namespace."""

    __slots__ = ()
    __array_priority__ = 100  # so that `numpy_array + x` is left to `x`

    __add__, __radd__, __iadd__ = _arithmetic("add")
    __sub__, __rsub__, __isub__ = _arithmetic("subtract")
    __mul__, __rmul__, __imul__ = _arithmetic("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _arithmetic("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _arithmetic("floor_divide")
    __mod__, __rmod__, __imod__ = _arithmetic("remainder")
    __pow__, __rpow__, __ipow__ = _arithmetic("pow")
    __matmul__, __rmatmul__, __imatmul__ = _arithmetic("matmul")
    __and__, __rand__, __iand__ = _arithmetic("bitwise_and")
    __or__, __ror__, __ior__ = _arithmetic("bitwise_or")
    __xor__, __rxor__, __ixor__ = _arithmetic("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _arithmetic("bitwise_left_shift")
    __rshift__, __rrshift__, __irshift__ = _arithmetic("bitwise_right_shift")

    __eq__ = _forward("equal")
    __ne__ = _forward("not_equal")
    __lt__ = _forward("less")
    __le__ = _forward("less_equal")
    __gt__ = _forward("greater")
    __ge__ = _forward("greater_equal")

    def __abs__(self, /) -> Self:
        return namespace.abs(self)

    def __neg__(self, /) -> Self:
        return namespace.negative(self)

    def __pos__(self, /) -> Self:
        return namespace.positive(self)

    def __invert__(self, /) -> Self:
        return namespace.bitwise_invert(self)

    @property
    def mT(self) -> Self:
        """The array with its last two axes swapped."""
        return namespace.matrix_transpose(self)

    def astype(self, dtype: DTypeLike, /, *, copy: bool = True) -> Self:
        """``astype(self, dtype)``"""
        return namespace.astype(self, dtype, copy=copy)

    def reshape(self, *shape: Any) -> Self:
        """``reshape(self, shape)``, with the shape as one tuple or as separate integers."""
        return namespace.reshape(self, shape[0] if len(shape) == 1 else shape)

    # `np.sum(x)` and its kin call these methods, and pass `out=None`.

    def sum(
        self, axis: Axes = None, *, dtype: DTypeLike | None = None, keepdims: bool = False, out: None = None
    ) -> Self:
        """``sum(self, axis=axis)``"""
        return _reduce("sum", self, out, axis=axis, dtype=dtype, keepdims=keepdims)

    def mean(
        self, axis: Axes = None, *, dtype: DTypeLike | None = None, keepdims: bool = False, out: None = None
    ) -> Self:
        """``mean(self, axis=axis)``, after conversion to `dtype` if there is one."""
        return _reduce("mean", self if dtype is None else self.astype(dtype), out, axis=axis, keepdims=keepdims)

    def min(self, axis: Axes = None, *, keepdims: bool = False, out: None = None) -> Self:
        """``min(self, axis=axis)``"""
        return _reduce("min", self, out, axis=axis, keepdims=keepdims)

    def max(self, axis: Axes = None, *, keepdims: bool = False, out: None = None) -> Self:
        """``max(self, axis=axis)``"""
        return _reduce("max", self, out, axis=axis, keepdims=keepdims)

    def any(self, axis: Axes = None, *, keepdims: bool = False, out: None = None) -> Self:
        """``any(self, axis=axis)``"""
        return _reduce("any", self, out, axis=axis, keepdims=keepdims)

    def all(self, axis: Axes = None, *, keepdims: bool = False, out: None = None) -> Self:
        """``all(self, axis=axis)``"""
        return _reduce("all", self, out, axis=axis, keepdims=keepdims)
