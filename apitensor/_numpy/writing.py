"""NumPy's routines that write into their first argument."""

from typing import Any

from apitensor._array.arguments.checks import check_choice, check_ndim
from apitensor._array.arguments.intake import storable
from apitensor._array.array import Array, wrap_view
from apitensor._array.indexing import views
from apitensor._array.indexing.access import view_of
from apitensor._numpy.grids import indices as grid_indices
from apitensor._numpy.indexing import Mode, by_mode
from apitensor._numpy.joining import resize
from apitensor._numpy.lists import listed_as_array, listed_as_indices
from apitensor._numpy.manipulation import ravel
from apitensor._numpy.reductions import filled
from apitensor._numpy.wrapping import Data, check_changeable
from apitensor._standard.conversion import asarray
from apitensor._standard.data_types import astype


def flat_view(x: Array) -> Array:
    """The elements along one axis. Unlike `ravel`, it is a view however they lie."""
    return wrap_view(views.reshaped(view_of(x), (x.size,)))


def _values(function: str, values: Any, a: Array) -> Any:
    return asarray(storable(function, values, a.dtype), a.dtype)


def copyto(dst: Array, src: Data, casting: str = "same_kind", where: Any = True) -> None:
    """``dst[...] = src``, only `where` that is true. ``casting="unsafe"`` converts a value of a higher kind."""
    check_changeable("copyto", "dst", dst)
    check_choice("copyto", "casting", casting, ("same_kind", "unsafe"))
    src = astype(listed_as_array(src), dst.dtype) if casting == "unsafe" else src
    if where is not True:
        src = filled("copyto", _values("copyto", src, dst), where, dst, dst.shape)
    dst[...] = src


def put(a: Array, ind: Data, v: Data, mode: Mode = "raise") -> None:
    """Write `v`, repeated if need be, at these indices of the flattened `a`."""
    check_changeable("put", "a", a)
    positions, values = ravel(by_mode("put", ind, a.size, mode)), _values("put", v, a)
    if values.size:
        flat_view(a)[positions] = resize(values, positions.size)


def put_along_axis(arr: Array, indices: Data, values: Data, axis: int | None) -> None:
    """Write `values` where `take_along_axis` would read."""
    check_changeable("put_along_axis", "arr", arr)
    arr, axis, indices = flat_view(arr) if axis is None else arr, axis or 0, listed_as_indices(indices)
    if indices.ndim != arr.ndim or indices.dtype.kind not in "iu":
        raise ValueError(
            f"put_along_axis: indices is {indices.dtype} of shape {indices.shape}; "
            f"it must hold integers along {arr.ndim} axes"
        )
    key = list(grid_indices(arr.shape, sparse=True))
    key[axis] = indices
    arr[tuple(key)] = values


def place(arr: Array, mask: Data, vals: Data) -> None:
    """Write `vals` in turn, repeated if need be, where `mask` is true."""
    check_changeable("place", "arr", arr)
    mask, values = asarray(mask, bool), ravel(_values("place", vals, arr))
    if mask.size != arr.size or values.size == 0:
        raise ValueError(f"place: mask has {mask.size} elements and vals {values.size}; they need {arr.size} and some")
    copyto(arr, values[(mask.cumsum() - 1) % values.size].reshape(arr.shape), where=mask.reshape(arr.shape))


def fill_diagonal(a: Array, val: Data, wrap: bool = False) -> None:
    """Write `val`, repeated if need be, on the main diagonal. With `wrap`, that starts again in a tall matrix."""
    check_changeable("fill_diagonal", "a", a)
    check_ndim("fill_diagonal", "a", a.shape, 2)
    if a.ndim > 2 and len(set(a.shape)) > 1:
        raise ValueError(f"fill_diagonal: a has shape {a.shape}; with more than 2 axes, all must be of one size")
    side, values = a.shape[-1], _values("fill_diagonal", val, a)
    diagonal = flat_view(a)[: None if wrap else side**a.ndim : sum(side**power for power in range(a.ndim))]
    if values.size:
        diagonal[...] = resize(values, diagonal.size) if values.ndim else values
