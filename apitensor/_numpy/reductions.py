"""The standard's reductions with NumPy's further arguments, and the forms that skip NaN."""

from collections.abc import Callable
from typing import Any

import numpy as np

from apitensor._array.arguments.checks import Axes
from apitensor._array.arguments.intake import peek_array, storable
from apitensor._array.dtypes import REAL, DTypeLike, rank_of
from apitensor._array.execution import named
from apitensor._numpy.lists import listed_as_array
from apitensor._numpy.wrapping import Data, Out, as_computed, is_known, on_arrays, stored, variant
from apitensor._standard import elementwise, searching, statistics, utility
from apitensor._standard.data_types import astype
from apitensor._standard.manipulation import broadcast_to, reshape


def as_mask(function: str, where: Any, shape: tuple[int, ...]) -> Any:
    where = listed_as_array(where)
    if (dtype := peek_array(function, where).dtype).kind != "b":
        raise TypeError(f"{function}: where has dtype {dtype}; it must be boolean")
    return broadcast_to(where, shape)


def filled(function: str, x: Any, where: Any, fill: Any, shape: tuple[int, ...] | None = None) -> Any:
    """`x`, broadcast to any `shape`, with `fill` for the elements that `where` leaves out."""
    x = listed_as_array(x)
    if where is True:
        return x
    return searching.where(as_mask(function, where, peek_array(function, x).shape if shape is None else shape), x, fill)


def _without_nan(x: Any, fill: Any) -> Any:
    return searching.where(elementwise.isnan(x), fill, x) if rank_of(x.dtype) >= REAL else x


def _total(
    function: str,
    x: Data,
    /,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    out: Out = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    x = filled(function, x, where, function == "prod")
    total = getattr(statistics, function)(x, axis=axis, dtype=dtype, keepdims=keepdims)
    if initial is not None:
        combine = elementwise.add if function == "sum" else elementwise.multiply
        total = combine(total, astype(storable(function, initial, total.dtype), total.dtype))
    return stored(function, total, out)


sum = variant(_total, "sum", "The sum along `axis`. Narrow integers are summed in the default integer width.")
prod = variant(_total, "prod", "The product along `axis`. Narrow integers are multiplied in the default integer width.")


def all(x: Data, /, axis: Axes = None, out: Out = None, keepdims: bool = False, *, where: Any = True) -> Any:
    """Whether no element along `axis` is zero or false."""
    return stored("all", utility.truth("all", filled("all", x, where, True), axis, keepdims), out)


def any(x: Data, /, axis: Axes = None, out: Out = None, keepdims: bool = False, *, where: Any = True) -> Any:
    """Whether some element along `axis` is neither zero nor false."""
    return stored("any", utility.truth("any", filled("any", x, where, False), axis, keepdims), out)


def _extreme(function: str, x: Any, axis: Axes, keepdims: bool, initial: Any, where: Any) -> Any:
    x = listed_as_array(x)
    if initial is None:
        if where is not True:
            raise ValueError(f"{function}: where is given, but initial is None; an extreme of nothing needs initial")
        return statistics.extreme(function, x, axis, keepdims)
    model = peek_array(function, x)
    initial = astype(storable(function, initial, model.dtype), model.dtype)
    if model.size == 0:
        return elementwise.add(statistics.sum(x, axis=axis, dtype=model.dtype, keepdims=keepdims), initial)
    combine = elementwise.maximum if function == "max" else elementwise.minimum
    return combine(statistics.extreme(function, filled(function, x, where, initial), axis, keepdims), initial)


def max(
    x: Data, /, axis: Axes = None, out: Out = None, keepdims: bool = False, initial: Any = None, where: Any = True
) -> Any:
    """The largest element along `axis`, or NaN if there is one."""
    return stored("max", _extreme("max", x, axis, keepdims, initial, where), out)


def min(
    x: Data, /, axis: Axes = None, out: Out = None, keepdims: bool = False, initial: Any = None, where: Any = True
) -> Any:
    """The smallest element along `axis`, or NaN if there is one."""
    return stored("min", _extreme("min", x, axis, keepdims, initial, where), out)


amax, amin = max, min


def minmax(a: Data, axis: Axes = None, *, keepdims: bool = False, initial: Any = None, where: Any = True) -> Any:
    """`min` and `max`. `initial` is one value for both, or a pair."""
    low, high = initial if isinstance(initial, tuple) else (initial, initial)
    return min(a, axis, None, keepdims, low, where), max(a, axis, None, keepdims, high, where)


def ptp(a: Data, axis: Axes = None, out: Out = None, keepdims: bool = False) -> Any:
    """`max` less `min`."""
    low, high = minmax(a, axis, keepdims=keepdims)
    return stored("ptp", elementwise.subtract(high, low), out)


def argmax(x: Data, /, axis: int | None = None, out: Out = None, *, keepdims: bool = False) -> Any:
    """The index of the first largest element along `axis`, or in the flattened array."""
    return stored("argmax", searching.place_of_extreme("argmax", listed_as_array(x), axis, keepdims), out)


def argmin(x: Data, /, axis: int | None = None, out: Out = None, *, keepdims: bool = False) -> Any:
    """The index of the first smallest element along `axis`, or in the flattened array."""
    return stored("argmin", searching.place_of_extreme("argmin", listed_as_array(x), axis, keepdims), out)


def _running(
    function: str,
    x: Data,
    /,
    *,
    axis: int | None = None,
    dtype: DTypeLike | None = None,
    out: Out = None,
    include_initial: bool = False,
) -> Any:
    return stored(function, statistics.running(function, listed_as_array(x), axis, dtype, include_initial), out)


cumulative_sum = variant(_running, "cumulative_sum", "The running sums along `axis`, after a 0 if `include_initial`.")
cumulative_prod = variant(_running, "cumulative_prod", "The running products, after a 1 if `include_initial`.")


def cumsum(a: Data, axis: int | None = None, dtype: DTypeLike | None = None, out: Out = None) -> Any:
    """`cumulative_sum`, of the flattened array if there is no `axis`."""
    return cumulative_sum(reshape(listed_as_array(a), -1) if axis is None else a, axis=axis, dtype=dtype, out=out)


def cumprod(a: Data, axis: int | None = None, dtype: DTypeLike | None = None, out: Out = None) -> Any:
    """`cumulative_prod`, of the flattened array if there is no `axis`."""
    return cumulative_prod(reshape(listed_as_array(a), -1) if axis is None else a, axis=axis, dtype=dtype, out=out)


def _skipping_nan(plain: Callable[..., Any], fill: int) -> Callable[..., Any]:
    def skipping(a: Data, *args: Any, **kwargs: Any) -> Any:
        return plain(_without_nan(a, fill), *args, **kwargs)

    return on_arrays(named(skipping, f"nan{plain.__name__}", f"`{plain.__name__}`, with each NaN taken as {fill}."))


nansum = _skipping_nan(sum, 0)
nanprod = _skipping_nan(prod, 1)
nancumsum = _skipping_nan(cumsum, 0)
nancumprod = _skipping_nan(cumprod, 1)


def _nan_extreme(function: str, a: Any, axis: Axes, keepdims: bool, initial: Any, where: Any) -> Any:
    result = _extreme(
        function, _without_nan(a, -np.inf if function == "max" else np.inf), axis, keepdims, initial, where
    )
    if initial is not None or rank_of(a.dtype) < REAL:
        return result
    return as_computed(searching.where(all(elementwise.isnan(a), axis, keepdims=keepdims), np.nan, result))


@on_arrays
def nanmax(
    a: Data, axis: Axes = None, out: Out = None, keepdims: bool = False, initial: Any = None, where: Any = True
) -> Any:
    """`max` of the elements that are not NaN, or NaN if there are none."""
    return _nan_extreme("max", a, axis, keepdims, initial, where)


@on_arrays
def nanmin(
    a: Data, axis: Axes = None, out: Out = None, keepdims: bool = False, initial: Any = None, where: Any = True
) -> Any:
    """`min` of the elements that are not NaN, or NaN if there are none."""
    return _nan_extreme("min", a, axis, keepdims, initial, where)


def _nan_position(find: Callable[..., Any], a: Any, fill: float, axis: int | None, keepdims: bool) -> Any:
    found = find(_without_nan(a, fill), axis, keepdims=keepdims)
    is_empty = all(elementwise.isnan(a), axis, keepdims=keepdims)
    if is_known(any(is_empty)):
        raise ValueError(f"nan{find.__name__}: All-NaN slice encountered; each must hold a number")
    return as_computed(searching.where(is_empty, np.iinfo(found.dtype).min, found))


@on_arrays
def nanargmax(a: Data, axis: int | None = None, out: Out = None, *, keepdims: bool = False) -> Any:
    """`argmax` of the elements that are not NaN. If there are none it raises, or if traced gives the lowest integer."""
    return _nan_position(argmax, a, -np.inf, axis, keepdims)


@on_arrays
def nanargmin(a: Data, axis: int | None = None, out: Out = None, *, keepdims: bool = False) -> Any:
    """`argmin` of the elements that are not NaN. If there are none it raises, or if traced gives the lowest integer."""
    return _nan_position(argmin, a, np.inf, axis, keepdims)
