"""The operators of `Array`. Each one is the namespace's function of the same meaning."""

from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np

from apitensor._array.dtypes import INTEGER, rank_of
from apitensor._array.methods import Methods, namespace


def _forward(name: str) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any, /) -> Any:
        if isinstance(other, _OPERANDS):
            return getattr(namespace, name)(self, other)
        return NotImplemented

    method.__doc__ = f"``{name}(self, other)``"
    return method


def _reflected(name: str) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any, /) -> Any:
        return getattr(namespace, name)(other, self) if isinstance(other, _OPERANDS) else NotImplemented

    method.__doc__ = f"``{name}(other, self)``"
    return method


def _in_place(name: str) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any, /) -> Any:
        return namespace.in_place(name, self, other) if isinstance(other, _OPERANDS) else NotImplemented

    method.__doc__ = f"Store ``{name}(self, other)`` here, in the same shape and dtype. A scalar gives a new array."
    return method


def _arithmetic(name: str) -> tuple[Callable[[Any, Any], Any], Callable[[Any, Any], Any], Callable[[Any, Any], Any]]:
    return _forward(name), _reflected(name), _in_place(name)


def view_property(view: Callable[[Any], Any]) -> Any:
    """It can be assigned to, or `x.T += 1` would raise after it had written."""
    return property(view, lambda self, value: view(self).__setitem__(..., value))


class Operators(Methods):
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

    __divmod__, __rdivmod__ = _forward("divmod"), _reflected("divmod")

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

    @view_property
    def mT(self) -> Self:
        """The array with its last two axes swapped."""
        return namespace.matrix_transpose(self)

    @view_property
    def real(self) -> Self:
        """``real(self)``"""
        return namespace.real(self)

    @view_property
    def imag(self) -> Self:
        """``imag(self)``"""
        return namespace.imag(self)

    def __round__(self: Any, ndigits: int | None = None, /) -> Any:
        """``round(self, ndigits)``. Without `ndigits` it gives integers: for one concrete number, a Python one."""
        rounded = namespace.round(self, ndigits or 0)
        if ndigits is not None:
            return rounded
        if rounded.ndim == 0 and rounded.device is not None:  # A traced array has no device.
            return int(rounded)
        return rounded if rank_of(rounded.dtype) == INTEGER else rounded.astype(int)

    def __contains__(self, value: object, /) -> bool:
        try:
            value = namespace.asarray(value) if isinstance(value, list | tuple) else value
            return isinstance(value, _OPERANDS) and bool(namespace.any(namespace.equal(self, value)))
        except OverflowError:  # an integer that no element could be
            return False


_OPERANDS = (Operators, int, float, complex, jax.Array, np.ndarray, np.generic)
