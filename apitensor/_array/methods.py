"""The methods that `Array` has from NumPy. Each one is the namespace's function of the same meaning."""

import types
from collections.abc import Callable, Iterator
from typing import Any, Literal, Self

from apitensor._array.dtypes import COMPLEX, DTypeLike, rank_of

# The functions that the methods call. They are built on `Array`, so the package registers them once it has them all.
namespace = types.SimpleNamespace()


def register(**functions: Any) -> None:
    vars(namespace).update(functions)


def _method(name: str) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(namespace, name)(self, *args, **kwargs)

    method.__name__, method.__doc__ = name, f"``{name}(self, ...)``"
    return method


class _Flat:
    """`Array.flat`: the elements along one axis. A write reaches the array, and a read is a copy."""

    def __init__(self, x: Any) -> None:
        self._view = namespace.flat_view(x)

    def __getitem__(self, key: Any) -> Any:
        return self._view[key].copy()

    def __setitem__(self, key: Any, value: Any) -> None:
        self._view[key] = value

    def __len__(self) -> int:
        return len(self._view)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._view)


class Methods:
    """`np.sum(x)` and its kin call these, so they take NumPy's arguments."""

    __slots__ = ()

    all = _method("all")
    any = _method("any")
    argmax = _method("argmax")
    argmin = _method("argmin")
    argpartition = _method("argpartition")
    argsort = _method("argsort")
    choose = _method("choose")
    cumprod = _method("cumprod")
    cumsum = _method("cumsum")
    diagonal = _method("diagonal")
    dot = _method("dot")
    max = _method("max")
    mean = _method("mean")
    min = _method("min")
    nonzero = _method("nonzero")
    prod = _method("prod")
    put = _method("put")
    ravel = _method("ravel")
    repeat = _method("repeat")
    round = _method("round")
    searchsorted = _method("searchsorted")
    squeeze = _method("squeeze")
    std = _method("std")
    sum = _method("sum")
    swapaxes = _method("swapaxes")
    take = _method("take")
    trace = _method("trace")
    var = _method("var")

    @property
    def itemsize(self: Any) -> int:
        """The number of bytes that one element takes."""
        return self.dtype.itemsize

    @property
    def flat(self: Any) -> _Flat:
        """The elements along one axis, to index, write into or iterate over."""
        return _Flat(self)

    def conj(self: Any) -> Any:
        """``conj(self)``, or as in NumPy this array itself if it is real."""
        return namespace.conj(self) if rank_of(self.dtype) == COMPLEX else self

    conjugate = conj

    def astype(self, dtype: DTypeLike, *, copy: bool = True) -> Self:
        """``astype(self, dtype)``"""
        return namespace.astype(self, dtype, copy=copy)

    def reshape(self, *shape: Any, order: Literal["C", "F"] = "C", copy: bool | None = None) -> Self:
        """``reshape(self, shape)``, with the shape as one tuple or as separate integers."""
        return namespace.reshape(self, shape[0] if len(shape) == 1 else shape, order, copy=copy)

    def transpose(self, *axes: Any) -> Self:
        """``transpose(self, axes)``, with the axes as one tuple or as separate integers."""
        return namespace.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def flatten(self, order: Literal["C", "F"] = "C") -> Self:
        """Like `ravel`, but always a copy."""
        flat = namespace.ravel(self, order)
        return flat if flat._view is None else flat.copy()

    def view(self, dtype: DTypeLike | None = None) -> Self:
        """A view of the bits as `dtype`. From or to a complex, boolean or other size of dtype, it is read-only."""
        return namespace.reinterpret(self, dtype)

    def tobytes(self: Any, order: Literal["C", "F"] = "C") -> bytes:
        """The elements' bytes, row by row or for ``"F"`` column by column."""
        return bytes(self.ravel(order))

    def compress(self, condition: Any, axis: int | None = None, out: Any = None) -> Self:
        """``compress(condition, self, axis)``"""
        return namespace.compress(condition, self, axis, out)

    def clip(self: Any, min: Any = None, max: Any = None, out: Any = None) -> Any:
        """``clip(self, min, max)``. As in NumPy, a bound of a higher kind promotes the result."""
        dtype = namespace.result_type(self, *[bound for bound in (min, max) if bound is not None])
        return namespace.clip(self.astype(dtype) if rank_of(dtype) > rank_of(self.dtype) else self, min, max, out)

    def fill(self: Any, value: Any) -> None:
        """Write the number `value` into every element, as `full` would take it."""
        self[...] = namespace.full((), value, self.dtype)

    def sort(self: Any, axis: int = -1, *args: Any, **kwargs: Any) -> None:
        """`sort` in place."""
        self[...] = namespace.sort(self, axis, *args, **kwargs)

    def partition(self: Any, kth: Any, axis: int = -1) -> None:
        """`partition` in place."""
        self[...] = namespace.partition(self, kth, axis)
