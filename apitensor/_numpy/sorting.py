"""NumPy's sorting and searching."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from apitensor._array.arguments.checks import as_ints, check_choice, resolve_axis
from apitensor._array.arguments.intake import peek_array
from apitensor._array.boundary import ArrayLike
from apitensor._numpy.lists import listed_as_array, listed_as_arrays
from apitensor._numpy.manipulation import atleast_1d, ravel
from apitensor._numpy.wrapping import Data, on_arrays, variant
from apitensor._standard import searching, sorting
from apitensor._standard.indexing import take_along_axis
from apitensor._standard.manipulation import stack

_KINDS = (None, "quicksort", "mergesort", "heapsort", "stable", "introselect")


def _sorted(
    function: str,
    x: Data,
    /,
    axis: int | None = -1,
    kind: str | None = None,
    order: None = None,
    *,
    descending: bool = False,
    stable: bool | None = True,
) -> Any:
    check_choice(function, "kind", kind, _KINDS)
    check_choice(function, "order", order, (None,))
    x, axis = (ravel(x), 0) if axis is None else (listed_as_array(x), axis)
    return getattr(sorting, function)(x, axis=axis, descending=descending, stable=stable is not False)


sort = variant(_sorted, "sort", "`x` sorted along `axis`, or flattened and sorted. Every `kind` is the same sort.")
argsort = variant(_sorted, "argsort", "The indices that sort `x`. If `stable`, ties keep their order either way.")


def _check_kth(function: str, a: Any, kth: Any, axis: int | None) -> None:
    size = a.size if axis is None else a.shape[resolve_axis(function, axis, a.ndim)]
    if any(not -size <= k < size for k in as_ints(function, "kth", kth)) and a.size:
        raise ValueError(f"{function}: kth is {kth}; it must be from {-size} to {size - 1}")


@on_arrays
def partition(
    a: Data, kth: int | Sequence[int], axis: int | None = -1, kind: str | None = None, order: None = None
) -> Any:
    """`a` with no larger element before place `kth`, and no smaller one after it. It is in fact sorted."""
    _check_kth("partition", a, kth, axis)
    return sort(a, axis, kind, order)


@on_arrays
def argpartition(
    a: Data, kth: int | Sequence[int], axis: int | None = -1, kind: str | None = None, order: None = None
) -> Any:
    """The indices that give `partition`."""
    _check_kth("argpartition", a, kth, axis)
    return argsort(a, axis, kind, order)


def lexsort(keys: Data, axis: int = -1) -> ArrayLike:
    """The indices that sort by the last key, and where that ties, by the one before it, and so on."""
    keys = listed_as_arrays(*keys)
    if len(shapes := {np.shape(key) for key in keys}) != 1:
        raise ValueError(f"lexsort: the keys have shapes {sorted(shapes)}; there must be some, all of one shape")
    order = argsort(keys[0], axis)
    for key in keys[1:]:
        order = take_along_axis(order, argsort(take_along_axis(key, order, axis), axis), axis)
    return order


def searchsorted(x1: Data, x2: Data, /, side: Literal["left", "right"] = "left", sorter: Data = None) -> ArrayLike:
    """Where each of `x2` would go in the ascending `x1` (or ``x1[sorter]``): before its equals, or to their right."""
    x1, x2 = listed_as_arrays(x1, x2)
    return searching.searchsorted(x1, x2, side, listed_as_array(sorter))


def where(condition: Data, x1: Data = None, x2: Data = None, /) -> Any:
    """`x1` where `condition` is true, and `x2` elsewhere. With `condition` alone, `nonzero`."""
    if x1 is None and x2 is None:
        return searching.nonzero(listed_as_array(condition))
    if x1 is None or x2 is None:
        raise ValueError("where: only one of x1 and x2 is given; give both or neither")
    return searching.where(*listed_as_arrays(condition, x1, x2))


def flatnonzero(a: Data) -> ArrayLike:
    """`nonzero` of the flattened array."""
    return searching.nonzero(ravel(a))[0]


def argwhere(a: Data) -> ArrayLike:
    """The coordinates that `nonzero` gives, as a row for each element."""
    rows = stack(searching.nonzero(atleast_1d(a := listed_as_array(a))), axis=1)
    return rows if peek_array("argwhere", a).ndim else rows[:, :0]
