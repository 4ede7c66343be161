"""`ufunc`: an elementwise function with NumPy's further arguments and methods."""

from typing import Any

from apitensor._array.arguments.checks import Axes
from apitensor._array.arguments.intake import peek_array, storable
from apitensor._array.array import Array
from apitensor._array.dtypes import DTypeLike, as_dtype
from apitensor._numpy import ufunc_methods
from apitensor._numpy.lists import LISTS, listed_as_arrays
from apitensor._numpy.reductions import filled
from apitensor._numpy.ufunc_methods import Elementwise
from apitensor._numpy.wrapping import Data, Out, check_changeable, stored
from apitensor._standard.data_types import astype
from apitensor._standard.manipulation import broadcast_to, expand_dims

_Outs = Array | tuple[Array | None, ...] | None


class ufunc:
    """The type of `add`, `sin` and the other elementwise functions.

    A call takes `out`, `where` and `dtype`. Those of two operands also have `outer`, `reduce` and `accumulate`.

    >>> counts = xp.zeros(3, int)
    >>> xp.add.at(counts, [0, 2, 0], 1)
    >>> counts.tolist(), xp.maximum.accumulate(counts).tolist()
    ([2, 0, 1], [2, 2, 2])
    """

    nin: int

    def __init__(self, function: Elementwise, nout: int = 1) -> None:
        self._function, self.nout = function, nout
        self.__name__ = self.__qualname__ = function.__name__
        self.__doc__, self.__module__ = function.__doc__, "apitensor"
        self.identity = ufunc_methods.IDENTITIES.get(self.__name__)

    def __repr__(self) -> str:
        return f"<ufunc {self.__name__!r}>"

    def __reduce__(self) -> str:
        return self.__name__

    def _call(self, operands: Any, out: _Outs, where: Any, dtype: DTypeLike | None) -> Any:
        name, operands = self.__name__, listed_as_arrays(*operands)
        if dtype is not None:
            operands = [astype(storable(name, x, as_dtype(name, dtype)), dtype, copy=False) for x in operands]
        result = self._function(*operands)
        if out is None:  # NumPy leaves anything at all where `where` is false.
            return result
        targets = out if isinstance(out, tuple) else (out,)
        if len(targets) != self.nout:
            raise ValueError(f"{name}: out holds {len(targets)} arrays; it must hold {self.nout}")
        parts = list(result) if self.nout > 1 else [result]
        for place, target in enumerate(targets):
            if target is not None:
                check_changeable(name, "out", target)
                part = parts[place]
                if part.shape != target.shape:
                    if part.ndim > target.ndim or part.size > target.size:
                        stored(name, part, target)  # which raises
                    part = broadcast_to(part, target.shape)
                if where is not True:
                    part = filled(name, astype(storable(name, part, target.dtype), target.dtype), where, target)
                parts[place] = part
        parts = [stored(name, part, target) for part, target in zip(parts, targets, strict=True)]
        return tuple(parts) if self.nout > 1 else parts[0]

    def at(self, a: Array, indices: Any, b: Any = None, /) -> None:
        """Apply the function in place to ``a[indices]``, and to any `b`, once for each time that an index comes."""
        check_changeable(f"{self.__name__}.at", "a", a)
        operands = () if b is None else (b,)
        if 1 + len(operands) != self.nin or self.nout > 1:
            raise ValueError(
                f"{self.__name__}.at: it got {1 + len(operands)} operands; it takes {self.nin}, and needs one result"
            )
        ufunc_methods.at(self._function, a, indices, *operands)


class Unary(ufunc):
    nin = 1

    def __call__(self, x: Data, /, out: _Outs = None, *, where: Any = True, dtype: DTypeLike | None = None) -> Any:
        if out is None and dtype is None and type(x) not in LISTS:
            return self._function(x)
        return self._call((x,), out, where, dtype)


class Binary(ufunc):
    nin = 2

    def __call__(
        self, x1: Data, x2: Data, /, out: _Outs = None, *, where: Any = True, dtype: DTypeLike | None = None
    ) -> Any:
        if out is None and dtype is None and type(x1) not in LISTS and type(x2) not in LISTS:
            return self._function(x1, x2)
        return self._call((x1, x2), out, where, dtype)

    def outer(self, a: Data, b: Data, /, **options: Any) -> Any:
        """The function of every element of `a` with every element of `b`, in the shape ``(*a.shape, *b.shape)``."""
        a, b = listed_as_arrays(a, b)
        first, second = (peek_array(f"{self.__name__}.outer", x).ndim for x in (a, b))
        return self(expand_dims(a, tuple(range(-second, 0))) if first else a, b, **options)

    def reduce(
        self,
        array: Data,
        axis: Axes = 0,
        dtype: DTypeLike | None = None,
        out: Out = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Any:
        """The elements along `axis`, combined from the first to the last."""
        result = ufunc_methods.reduce(self._function, array, axis, dtype, keepdims, initial, where)
        return stored(f"{self.__name__}.reduce", result, out)

    def accumulate(self, array: Data, axis: int = 0, dtype: DTypeLike | None = None, out: Out = None) -> Any:
        """Each step of `reduce`."""
        return stored(f"{self.__name__}.accumulate", ufunc_methods.accumulate(self._function, array, axis, dtype), out)
