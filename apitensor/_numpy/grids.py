"""Numerical ranges, grids of them, and arrays of indices. All of them are `Array`s."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import numpy as np

from apitensor._array.arguments.checks import as_count, as_int, as_shape, check_choice
from apitensor._array.arguments.intake import promoted_dtype
from apitensor._array.array import Array
from apitensor._array.devices import Device
from apitensor._array.dtypes import REAL, DType, DTypeLike, as_dtype, index_dtype, rank_of, working_dtype
from apitensor._numpy.creation import array, empty, ones
from apitensor._numpy.lists import listed_as_arrays, listed_as_indices
from apitensor._numpy.manipulation import ravel
from apitensor._numpy.wrapping import Data, is_known
from apitensor._standard import creation, elementwise
from apitensor._standard.conversion import asarray
from apitensor._standard.manipulation import broadcast_arrays, concat, moveaxis, stack
from apitensor._standard.searching import nonzero


def linspace(
    start: Data,
    stop: Data,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: DTypeLike | None = None,
    axis: int = 0,
    *,
    device: Device | None = None,
) -> Any:
    """`num` evenly spaced numbers from `start` to `stop`, which is left out if `endpoint` is false."""
    start, stop = listed_as_arrays(start, stop)
    points = creation.linspace(start, stop, num, dtype=dtype, device=device, endpoint=endpoint)
    result = moveaxis(points, 0, axis) if axis else points
    if not retstep:
        return result
    kind = points.dtype if rank_of(points.dtype) >= REAL else float
    intervals = num - endpoint if num > endpoint else math.nan
    return result, (asarray(stop, kind) - asarray(start, kind)) / intervals


def _working(function: str, dtype: DTypeLike | None, *ends: Any) -> tuple[DType, DType]:
    """The dtype to compute in, and that of the result."""
    natural = promoted_dtype(function, *ends, 0.0)
    dtype = natural if dtype is None else as_dtype(function, dtype)
    return working_dtype(dtype if rank_of(dtype) >= REAL else natural), dtype


def logspace(
    start: Data,
    stop: Data,
    num: int = 50,
    endpoint: bool = True,
    base: Data = 10.0,
    dtype: DTypeLike | None = None,
    axis: int = 0,
) -> Any:
    """`base` to the powers that `linspace` gives."""
    working, dtype = _working("logspace", dtype, *(given := listed_as_arrays(start, stop, base)))
    start, stop, base = broadcast_arrays(*(asarray(x, working) for x in given))
    return moveaxis((base ** linspace(start, stop, num, endpoint)).astype(dtype), 0, axis)


def geomspace(
    start: Data, stop: Data, num: int = 50, endpoint: bool = True, dtype: DTypeLike | None = None, axis: int = 0
) -> Any:
    """`num` numbers from `start` to `stop`, each the same multiple of the one before."""
    working, dtype = _working("geomspace", dtype, *(given := listed_as_arrays(start, stop)))
    start, stop = (asarray(x, working) for x in given)
    if is_known(((start == 0) | (stop == 0)).any()):
        raise ValueError("geomspace: start or stop is 0; a geometric sequence cannot include zero")
    sign = elementwise.sign(start)
    points = sign * logspace(elementwise.log10(start / sign), elementwise.log10(stop / sign), num, endpoint)
    if endpoint:
        points[-1:] = stop
    points[:1] = start
    return moveaxis(points.astype(dtype), 0, axis)


def _open(lines: Sequence[Any]) -> tuple[Any, ...]:
    """Each vector along an axis of its own."""
    return tuple(x.reshape([-1 if axis == own else 1 for axis in range(len(lines))]) for own, x in enumerate(lines))


def meshgrid(
    *arrays: Data, copy: bool = True, sparse: bool = False, indexing: Literal["xy", "ij"] = "xy"
) -> tuple[Array, ...]:
    """Grids from coordinate vectors. ``"ij"`` gives each vector an axis in order; ``"xy"`` swaps the first two."""
    check_choice("meshgrid", "indexing", indexing, ("xy", "ij"))
    lines = [x if getattr(x, "ndim", 0) == 1 else ravel(x) for x in listed_as_arrays(*arrays)]
    if copy and not sparse:
        return creation.meshgrid(*lines, indexing=indexing)
    swap = (lambda x: (*x[1::-1], *x[2:])) if indexing == "xy" else tuple
    grids = swap(_open(swap([asarray(x, copy=copy or None) for x in lines])))
    return grids if sparse else broadcast_arrays(*grids)  # type: ignore[return-value]


def indices(dimensions: Sequence[int], dtype: DTypeLike = int, sparse: bool = False) -> Any:
    """For each axis of a shape, the index along it of every element."""
    lines = [creation.arange(side, dtype=dtype) for side in as_shape("indices", dimensions, "dimensions")]
    if sparse:
        return _open(lines)
    return stack(creation.meshgrid(*lines, indexing="ij")) if lines else empty(0, dtype=dtype)


def fromfunction(function: Callable[..., Any], shape: Sequence[int], *, dtype: DTypeLike = float, **kwargs: Any) -> Any:
    """`function` of the `indices` of `shape`."""
    return function(*indices(shape, dtype), **kwargs)


def ix_(*args: Data) -> tuple[Array, ...]:
    """Indices that take every combination of these vectors of integers or booleans."""
    lines = [asarray(listed_as_indices(x)) for x in args]
    if any(x.ndim != 1 for x in lines):
        raise ValueError(f"ix_: the arguments have shapes {[x.shape for x in lines]}; each must have one axis")
    return _open([nonzero(x)[0] if x.dtype == bool else x for x in lines])


def _counted(key: slice) -> Array:
    """A slice as a range. An imaginary step is the number of points, and includes the end."""
    start, step = 0 if key.start is None else key.start, 1 if key.step is None else key.step
    if isinstance(step, complex):
        return creation.linspace(start, key.stop, int(abs(step)))
    return creation.arange(start, key.stop, step)


class _Grid:
    """Ranges from slices, as in ``mgrid[0:3, 0:1:5j]``: stacked in `mgrid`, and ready to broadcast in `ogrid`."""

    def __init__(self, sparse: bool) -> None:
        self._sparse = sparse

    def __getitem__(self, key: slice | tuple[slice, ...]) -> Any:
        if isinstance(key, slice):
            return _counted(key)
        lines = list(map(_counted, key))
        lines = [x.astype(promoted_dtype("mgrid", *lines), copy=False) for x in lines]
        return _open(lines) if self._sparse else stack(creation.meshgrid(*lines, indexing="ij"))


class _Joiner:
    """Arrays, numbers and ranges joined, as in ``r_[0, x, 1:4]``: end to end in `r_`, and as columns in `c_`.

    A first string ``"axis,ndmin,place"`` names the axis to join, the fewest axes, and where an entry's own axes start.
    """

    def __init__(self, *settings: int) -> None:
        self._settings = settings

    def __getitem__(self, key: Any) -> Any:
        entries, given = list(key) if isinstance(key, tuple) else [key], []
        if isinstance(entries[0], str):
            if (directive := entries.pop(0)) in ("r", "c"):
                raise ValueError(f"r_: {directive!r} asks for a matrix, which has no counterpart; use atleast_2d")
            given = list(map(int, directive.split(",")))
        axis, ndmin, place = (*given, *self._settings[len(given) :])
        entries = [_counted(x) if isinstance(x, slice) else x for x in listed_as_arrays(*entries)]
        dtype, parts = promoted_dtype("r_", *entries), []
        for entry in entries:
            part, own = array(entry, dtype, copy=None, ndmin=ndmin), np.ndim(entry)
            if 0 < own < ndmin:
                start = place % (ndmin - own + 1)
                part = moveaxis(part, tuple(range(-own, 0)), tuple(range(start, start + own)))  # type: ignore[assignment]
            parts.append(part)
        return concat(parts, axis=axis)


mgrid, ogrid = _Grid(sparse=False), _Grid(sparse=True)
r_, c_ = _Joiner(0, 1, -1), _Joiner(-1, 2, 0)


def _as_indices(positions: Sequence[np.ndarray]) -> tuple[Array, ...]:
    return tuple(asarray(part, index_dtype()) for part in positions)


def _matrix_shape(function: str, arr: Any) -> tuple[int, ...]:
    if len(shape := np.shape(arr)) != 2:
        raise ValueError(f"{function}: arr has shape {shape}; it must have 2 axes")
    return shape


def tril_indices(n: int, k: int = 0, m: int | None = None) -> tuple[Array, ...]:
    """The rows and columns of the elements on and below diagonal `k` of a matrix."""
    return _as_indices(np.tril_indices(as_count("tril_indices", "n", n), as_int("tril_indices", "k", k), m))


def triu_indices(n: int, k: int = 0, m: int | None = None) -> tuple[Array, ...]:
    """The rows and columns of the elements on and above diagonal `k` of a matrix."""
    return _as_indices(np.triu_indices(as_count("triu_indices", "n", n), as_int("triu_indices", "k", k), m))


def tril_indices_from(arr: Data, k: int = 0) -> tuple[Array, ...]:
    """`tril_indices` for the shape of `arr`."""
    rows, columns = _matrix_shape("tril_indices_from", arr)
    return tril_indices(rows, k, columns)


def triu_indices_from(arr: Data, k: int = 0) -> tuple[Array, ...]:
    """`triu_indices` for the shape of `arr`."""
    rows, columns = _matrix_shape("triu_indices_from", arr)
    return triu_indices(rows, k, columns)


def mask_indices(n: int, mask_func: Callable[..., Any], k: int = 0) -> tuple[Array, ...]:
    """The rows and columns of the elements of a square matrix that ``mask_func(matrix, k)`` keeps."""
    with jax.core.eval_context():
        mask = np.asarray(mask_func(ones((n, n), dtype=int), k))
    return _as_indices(np.nonzero(mask))


def diag_indices(n: int, ndim: int = 2) -> tuple[Array, ...]:
    """The indices of the main diagonal of an array with `ndim` axes of size `n`."""
    return (creation.arange(n),) * ndim


def diag_indices_from(arr: Data) -> tuple[Array, ...]:
    """`diag_indices` for the shape of `arr`."""
    if len(shape := np.shape(arr)) < 2 or len(set(shape)) > 1:
        raise ValueError(f"diag_indices_from: arr has shape {shape}; it must have 2 or more axes, all of one size")
    return diag_indices(shape[0], len(shape))
