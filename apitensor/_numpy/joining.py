"""NumPy's routines that join arrays, or add and remove elements."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from apitensor._array.arguments.checks import Shape, as_shape, resolve_axis
from apitensor._array.arguments.intake import peek_array, storable
from apitensor._array.array import Array
from apitensor._array.boundary import ArrayLike
from apitensor._array.dtypes import DTypeLike, as_dtype, check_same_kind
from apitensor._numpy.creation import array, zeros
from apitensor._numpy.lists import listed_as_array, listed_as_arrays, listed_as_indices, on_host
from apitensor._numpy.manipulation import atleast_1d, atleast_2d, atleast_3d, ravel, reshape
from apitensor._numpy.wrapping import Data, Out, like, on_arrays, stored
from apitensor._standard import manipulation
from apitensor._standard.data_types import astype
from apitensor._standard.indexing import take
from apitensor._standard.manipulation import broadcast_to, moveaxis


def _parts(function: str, arrays: Any, dtype: DTypeLike | None) -> Any:
    if not isinstance(arrays, tuple | list) and not hasattr(arrays, "ndim"):
        raise TypeError(f"{function}: arrays is of type {type(arrays).__name__}; it must be a tuple or a list")
    parts = listed_as_arrays(*arrays)
    if dtype is None:
        return parts
    dtype = as_dtype(function, dtype)
    for part in parts:
        check_same_kind(function, peek_array(function, part).dtype, dtype)
    return [astype(part, dtype, copy=False) for part in parts]


def concatenate(arrays: Data, /, axis: int | None = 0, out: Out = None, *, dtype: DTypeLike | None = None) -> Any:
    """Arrays joined along `axis`, or flattened and joined if that is None."""
    return stored("concatenate", manipulation.concat(_parts("concatenate", arrays, dtype), axis=axis), out)


concat = concatenate


def stack(arrays: Data, /, axis: int = 0, out: Out = None, *, dtype: DTypeLike | None = None) -> Any:
    """Arrays of one shape side by side along a new axis."""
    return stored("stack", manipulation.stack(_parts("stack", arrays, dtype), axis=axis), out)


def _each(widen: Callable[[Any], Any], arrays: Iterable[Any]) -> list[Any]:
    return list(map(widen, listed_as_arrays(*arrays)))


def hstack(tup: Data, *, dtype: DTypeLike | None = None) -> Any:
    """Arrays joined along their second axis, or their only one."""
    parts = _each(atleast_1d, tup)
    return concatenate(parts, int(bool(parts) and parts[0].ndim > 1), dtype=dtype)


def vstack(tup: Data, *, dtype: DTypeLike | None = None) -> Any:
    """Arrays joined along their first axis, with vectors as rows."""
    return concatenate(_each(atleast_2d, tup), 0, dtype=dtype)


def dstack(tup: Data) -> Any:
    """Arrays joined along their third axis, after `atleast_3d`."""
    return concatenate(_each(atleast_3d, tup), 2)


def column_stack(tup: Data) -> Any:
    """Arrays joined along their second axis, with vectors as columns."""
    return concatenate(_each(lambda x: x if np.ndim(x) > 1 else reshape(x, (-1, 1)), tup), 1)


def block(arrays: Any) -> Any:
    """An array from nested lists of blocks. The innermost lists are joined along the last axis."""

    def leaves(node: Any, depth: int) -> list[tuple[int, int]]:
        if type(node) is tuple or (type(node) is list and not node):
            raise TypeError(f"block: arrays holds {node!r}; blocks must be arranged in lists, none of them empty")
        return [x for item in node for x in leaves(item, depth + 1)] if type(node) is list else [(depth, np.ndim(node))]

    depths, ndims = zip(*leaves(arrays, 0), strict=True)
    if len(set(depths)) > 1:
        raise ValueError(f"block: the blocks lie at depths {sorted(set(depths))}; all must be in as many lists")

    def joined(node: Any, axis: int) -> Any:
        if axis == 0:
            return array(node, copy=None if depths[0] else True, ndmin=max(depths[0], *ndims))
        return concatenate([joined(item, axis + 1) for item in node], axis)

    return like(joined(arrays, -depths[0]), arrays)


def append(arr: Data, values: Data, axis: int | None = None) -> Any:
    """`arr` and then `values`, both flattened if there is no `axis`."""
    return concatenate((arr, values), axis)


def repeat(x: Data, repeats: Data, axis: int | None = None) -> ArrayLike:
    """Each entry along `axis` repeated in place, all as often or each by its own count. None flattens `x` first."""
    return manipulation.repeat(listed_as_array(x), listed_as_indices(repeats), axis=axis)


def tile(x: Data, /, reps: Shape) -> ArrayLike:
    """The whole of `x` laid out repeatedly along each axis."""
    return manipulation.tile(listed_as_array(x), reps)  # type: ignore[arg-type]


@on_arrays
def resize(a: Data, new_shape: Shape) -> Any:
    """The elements of `a`, repeated as often as it takes, in `new_shape`."""
    size = math.prod(shape := as_shape("resize", new_shape, "new_shape"))
    if a.size == 0:
        return zeros(shape, dtype=a.dtype)
    return reshape(tile(ravel(a), -(-size // a.size))[:size], shape, copy=True)


def _along(function: str, arr: Array, axis: int | None) -> tuple[Any, int]:
    return (ravel(arr), 0) if axis is None else (arr, resolve_axis(function, axis, arr.ndim))


def _positions(function: str, obj: Any) -> Any:
    return obj if isinstance(obj, slice) else on_host(function, "obj", obj)


@on_arrays
def delete(arr: Data, obj: Any, axis: int | None = None) -> Any:
    """`arr` without the entries along `axis` that a slice, indices or a mask name."""
    arr, axis = _along("delete", arr, axis)
    return take(arr, np.delete(np.arange(arr.shape[axis]), _positions("delete", obj)), axis=axis)


@on_arrays
def insert(arr: Data, obj: Any, values: Any, axis: int | None = None) -> Any:
    """`arr` with `values` before the entries along `axis` that `obj` names."""
    arr, axis = _along("insert", arr, axis)
    size, places = arr.shape[axis], _positions("insert", obj)
    places = np.arange(*places.indices(size)) if isinstance(places, slice) else places
    places = np.flatnonzero(places) if places.dtype == bool else places
    values = array(storable("insert", values, arr.dtype), arr.dtype, copy=None, ndmin=arr.ndim)
    values = moveaxis(values, 0, axis) if places.ndim == 0 else values
    count = values.shape[axis] if places.size == 1 else places.size
    values = broadcast_to(values, (*arr.shape[:axis], count, *arr.shape[axis + 1 :]))
    return take(
        concatenate((arr, values), axis), np.insert(np.arange(size), places, size + np.arange(count)), axis=axis
    )
