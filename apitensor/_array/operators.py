"""The operators and methods of `Array`. Each one is the namespace's function of the same meaning."""

import types
from collections.abc import Callable
from typing import Any, Literal, Self

import jax
import numpy as np

from apitensor._array.arguments.checks import Axes
from apitensor._array.dtypes import DTypeLike, rank_of

# The functions that the methods call. They are built on `Array`, so the package registers them once it has them all.
namespace = types.SimpleNamespace()


def register(**functions: Any) -> None:
    vars(namespace).update(functions)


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


def _call(name: str, x: Any, out: None, **options: Any) -> Any:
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

    def astype(self, dtype: DTypeLike, *, copy: bool = True) -> Self:
        """``astype(self, dtype)``"""
        return namespace.astype(self, dtype, copy=copy)

    def reshape(self, *shape: Any) -> Self:
        """``reshape(self, shape)``, with the shape as one tuple or as separate integers."""
        return namespace.reshape(self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Self:
        """``transpose(self, axes)``, with the axes as one tuple or as separate integers."""
        return namespace.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def ravel(self, order: Literal["C", "F"] = "C") -> Self:
        """``ravel(self, order)``"""
        return namespace.ravel(self, order)

    def flatten(self, order: Literal["C", "F"] = "C") -> Self:
        """Like `ravel`, but always a copy."""
        flat = namespace.ravel(self, order)
        return flat if flat._view is None else flat.copy()

    def squeeze(self: Any, axis: Axes = None) -> Any:
        """``squeeze(self, axis)``, by default of every axis of size 1."""
        ones = tuple(place for place, side in enumerate(self.shape) if side == 1)
        return namespace.squeeze(self, ones if axis is None else axis)

    def view(self, dtype: DTypeLike | None = None) -> Self:
        """A view of the bits as `dtype`. From or to a complex, boolean or other size of dtype, it is read-only."""
        return namespace.reinterpret(self, dtype)

    def __contains__(self, value: object, /) -> bool:
        try:
            value = namespace.asarray(value) if isinstance(value, list | tuple) else value
            return isinstance(value, _OPERANDS) and bool(namespace.any(namespace.equal(self, value)))
        except OverflowError:  # an integer that no element could be
            return False

    # `np.sum(x)` and its kin call these methods, and pass `out=None`.

    def sum(
        self, axis: Axes = None, *, dtype: DTypeLike | None = None, keepdims: bool = False, out: None = None
    ) -> Self:
        """``sum(self, axis=axis)``"""
        return _call("sum", self, out, axis=axis, dtype=dtype, keepdims=keepdims)

    def mean(
        self, axis: Axes = None, *, dtype: DTypeLike | None = None, keepdims: bool = False, out: None = None
    ) -> Self:
        """``mean(self, axis=axis)``, after conversion to `dtype` if there is one."""
        return _call("mean", self if dtype is None else self.astype(dtype), out, axis=axis, keepdims=keepdims)

    def min(self, axis: Axes = None, *, keepdims: bool = False, out: None = None) -> Self:
        """``min(self, axis=axis)``"""
        return _call("min", self, out, axis=axis, keepdims=keepdims)

    def max(self, axis: Axes = None, *, keepdims: bool = False, out: None = None) -> Self:
        """``max(self, axis=axis)``"""
        return _call("max", self, out, axis=axis, keepdims=keepdims)

    def any(self, axis: Axes = None, *, keepdims: bool = False, out: None = None) -> Self:
        """``any(self, axis=axis)``"""
        return _call("any", self, out, axis=axis, keepdims=keepdims)

    def all(self, axis: Axes = None, *, keepdims: bool = False, out: None = None) -> Self:
        """``all(self, axis=axis)``"""
        return _call("all", self, out, axis=axis, keepdims=keepdims)

    def prod(
        self, axis: Axes = None, *, dtype: DTypeLike | None = None, keepdims: bool = False, out: None = None
    ) -> Self:
        """``prod(self, axis=axis)``"""
        return _call("prod", self, out, axis=axis, dtype=dtype, keepdims=keepdims)

    def var(
        self,
        axis: Axes = None,
        *,
        dtype: DTypeLike | None = None,
        ddof: float = 0,
        keepdims: bool = False,
        out: None = None,
    ) -> Self:
        """``var(self, axis=axis, correction=ddof)``, after conversion to `dtype` if there is one."""
        x = self if dtype is None else self.astype(dtype)
        return _call("var", x, out, axis=axis, correction=ddof, keepdims=keepdims)

    def std(
        self,
        axis: Axes = None,
        *,
        dtype: DTypeLike | None = None,
        ddof: float = 0,
        keepdims: bool = False,
        out: None = None,
    ) -> Self:
        """``std(self, axis=axis, correction=ddof)``, after conversion to `dtype` if there is one."""
        x = self if dtype is None else self.astype(dtype)
        return _call("std", x, out, axis=axis, correction=ddof, keepdims=keepdims)

    def argmax(self, axis: int | None = None, *, keepdims: bool = False, out: None = None) -> Self:
        """``argmax(self, axis=axis)``"""
        return _call("argmax", self, out, axis=axis, keepdims=keepdims)

    def argmin(self, axis: int | None = None, *, keepdims: bool = False, out: None = None) -> Self:
        """``argmin(self, axis=axis)``"""
        return _call("argmin", self, out, axis=axis, keepdims=keepdims)

    def clip(self: Any, min: Any = None, max: Any = None, *, out: None = None) -> Any:
        """``clip(self, min, max)``. As in NumPy, a bound of a higher kind promotes the result."""
        dtype = namespace.result_type(self, *[bound for bound in (min, max) if bound is not None])
        return _call(
            "clip", self.astype(dtype) if rank_of(dtype) > rank_of(self.dtype) else self, out, min=min, max=max
        )


_OPERANDS = (Operators, int, float, complex, jax.Array, np.ndarray, np.generic)
