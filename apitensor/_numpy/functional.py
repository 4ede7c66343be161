"""NumPy's routines that call a function of the user's."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from apitensor._array.arguments.checks import as_ints, resolve_axis
from apitensor._array.boundary import unwrap
from apitensor._array.dtypes import WIDE, as_dtype, default_dtype, rank_of
from apitensor._array.staging import is_transformed
from apitensor._numpy.creation import zeros_like
from apitensor._numpy.lists import LISTS, as_arrays, beside
from apitensor._numpy.wrapping import Data, like, on_arrays
from apitensor._standard.conversion import asarray
from apitensor._standard.manipulation import expand_dims, moveaxis, stack


@on_arrays
def apply_along_axis(func1d: Callable[..., Any], axis: int, arr: Data, *args: Any, **kwargs: Any) -> Any:
    """`func1d` of each line along `axis`: called for each, or inside a transformation traced once."""
    axis = resolve_axis("apply_along_axis", axis, arr.ndim)
    lines: Any = moveaxis(arr, axis, -1)
    if 0 in (outer := lines.shape[:-1]):
        raise ValueError(f"apply_along_axis: arr has shape {arr.shape}; it must hold at least one line")

    def apply(line: Any) -> Any:
        return asarray(func1d(line, *args, **kwargs))

    if is_transformed():
        results = jax.vmap(apply)(lines.reshape(int(np.prod(outer)), lines.shape[-1]))
    else:
        results = stack([apply(lines[index]) for index in np.ndindex(outer)])
    inner = results.shape[1:]
    return moveaxis(results.reshape(outer + inner), tuple(range(-len(inner), 0)), tuple(range(axis, axis + len(inner))))


@on_arrays
def apply_over_axes(func: Callable[..., Any], a: Data, axes: int | Sequence[int]) -> Any:
    """``func(a, axis)`` for each of `axes` in turn, each of which is kept."""
    for axis in as_ints("apply_over_axes", "axes", axes):
        result = asarray(func(a, axis := resolve_axis("apply_over_axes", axis, a.ndim, "axes")))
        if result.ndim not in (a.ndim, a.ndim - 1):
            raise ValueError(f"apply_over_axes: func made shape {result.shape} of {a.shape}; it may drop just one axis")
        a = result if result.ndim == a.ndim else expand_dims(result, axis)
    return a


@on_arrays
def piecewise(x: Data, condlist: Any, funclist: Sequence[Any], *args: Any, **kw: Any) -> Any:
    """For each condition, a number or a function of the elements where it holds. One more serves all other elements."""
    is_one = not isinstance(condlist, LISTS) and np.ndim(condlist) == x.ndim
    is_one = is_one or (isinstance(condlist, LISTS) and x.ndim > 0 and np.ndim(condlist[0]) == 0)
    conditions = [asarray(condition, bool) for condition in ([condlist] if is_one else condlist)]
    if len(funclist) == len(conditions) + 1:
        conditions.append(~functools.reduce(lambda a, b: a | b, conditions))
    if len(funclist) != len(conditions):
        raise ValueError(f"piecewise: funclist has {len(funclist)} entries; it needs {len(conditions)}, or one more")
    result = zeros_like(x)
    for condition, piece in zip(conditions, funclist, strict=True):
        result[condition] = piece(x[condition], *args, **kw) if callable(piece) else piece
    return result


class vectorize:
    """`pyfunc` for each element of its broadcast arguments, or each of their parts that `signature` describes.

    As in NumPy it is a loop in Python, which may branch. Inside a transformation it is traced once, and may not.
    """

    def __init__(
        self,
        pyfunc: Callable[..., Any],
        otypes: Any = None,
        doc: str | None = None,
        excluded: Collection[int | str] | None = None,
        cache: bool = False,
        signature: str | None = None,
    ) -> None:
        functools.update_wrapper(self, pyfunc)
        self.__doc__ = doc or self.__doc__
        self._function, self._excluded, self._signature = pyfunc, set(excluded or ()), signature
        self._dtypes = None if otypes is None else [as_dtype("vectorize", one, "otypes") for one in otypes]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given: dict[Any, Any] = dict(enumerate(args)) | kwargs
        keys = [key for key in given if key not in self._excluded]
        arrays = list(map(unwrap, as_arrays("vectorize", *map(given.get, keys))))

        def call(*elements: Any, function: Callable[..., Any] = self._function) -> Any:
            values = given | dict(zip(keys, elements, strict=True))
            positional = [values.pop(place) for place in range(len(args))]
            result = function(*positional, **values)
            return tuple(map(unwrap, result)) if isinstance(result, tuple) else unwrap(result)

        if is_transformed():
            results = jnp.vectorize(call, signature=self._signature)(*arrays)
        else:
            loop = np.vectorize(self._function, self._dtypes, excluded=self._excluded, signature=self._signature)
            results = call(*map(np.asarray, arrays), function=loop)
        parts = results if isinstance(results, tuple) else (results,)
        with beside(arrays):  # Python's numbers came back in 64 bits.
            dtypes = self._dtypes or [default_dtype(rank_of(x.dtype)) if x.dtype in WIDE else x.dtype for x in parts]
        parts = tuple(asarray(x, dtype) for x, dtype in zip(parts, dtypes, strict=True))
        return like(parts if isinstance(results, tuple) else parts[0], (args, kwargs))
