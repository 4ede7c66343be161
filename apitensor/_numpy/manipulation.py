"""NumPy's routines that rearrange or split an array. Each gives views of an `Array`, if NumPy's does."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from apitensor._array.arguments.checks import (
    Axes,
    Shape,
    as_axes,
    as_count,
    as_int,
    as_ints,
    check_choice,
    check_ndim,
    resolve_axes,
    resolve_axis,
)
from apitensor._array.arguments.intake import peek_array
from apitensor._array.boundary import ArrayLike
from apitensor._array.execution import named
from apitensor._array.indexing.strides import is_contiguous
from apitensor._numpy.lists import listed_as_array, on_host
from apitensor._numpy.wrapping import Data, like, on_arrays
from apitensor._standard import linalg, manipulation
from apitensor._standard.conversion import asarray
from apitensor._standard.manipulation import as_view, expand_dims, flip, moveaxis


def transpose(a: Data, axes: Sequence[int] | None = None) -> Any:
    """A view of `a` with its axes in the order `axes`, by default reversed."""
    a = listed_as_array(a)
    order: Any = tuple(range(peek_array("transpose", a).ndim)[::-1]) if axes is None else axes
    return manipulation.permute_dims(a, order)


permute_dims = transpose


def reshape(x: Data, /, shape: Shape, order: Literal["C", "F"] = "C", *, copy: bool | None = None) -> Any:
    """The elements of `x`, row by row or for ``"F"`` column by column, in `shape`. One size may be -1.

    It is a view wherever NumPy gives one, unless ``copy=True``. Elsewhere it is a copy, and ``copy=False`` raises.
    """
    if order == "C":
        return manipulation.reshape(listed_as_array(x), shape, copy=copy)
    check_choice("reshape", "order", order, ("C", "F"))
    return transpose(manipulation.reshape(transpose(x), as_ints("reshape", "shape", shape)[::-1], copy=copy))


def ravel(a: Data, order: Literal["C", "F"] = "C") -> Any:
    """The elements along one axis, row by row or for ``"F"`` column by column: a view if they lie so with no gaps."""
    check_choice("ravel", "order", order, ("C", "F"))
    a = transpose(a) if order == "F" else listed_as_array(a)
    return reshape(a, (-1,), copy=None if is_contiguous(as_view("ravel", a)) else True)


def squeeze(x: Data, /, axis: Axes = None) -> ArrayLike:
    """A view of `x` without the given axes, which must have size 1; by default, without all of that size."""
    x = listed_as_array(x)
    ones: Any = tuple(place for place, side in enumerate(peek_array("squeeze", x).shape) if side == 1)
    return manipulation.squeeze(x, ones if axis is None else axis)  # type: ignore[arg-type]


@on_arrays
def swapaxes(a: Data, axis1: int, axis2: int) -> Any:
    """A view of `a` with two axes exchanged."""
    first, second = resolve_axis("swapaxes", axis1, a.ndim, "axis1"), resolve_axis("swapaxes", axis2, a.ndim, "axis2")
    return transpose(a, [{first: second, second: first}.get(axis, axis) for axis in range(a.ndim)])


@on_arrays
def rollaxis(a: Data, axis: int, start: int = 0) -> Any:
    """A view of `a` with `axis` moved to just before the axis `start`."""
    axis = resolve_axis("rollaxis", axis, a.ndim)
    start = a.ndim if start == a.ndim else resolve_axis("rollaxis", start, a.ndim, "start")
    return moveaxis(a, axis, start - (axis < start))


def fliplr(m: Data) -> ArrayLike:
    """`flip` along the second axis."""
    return flip(listed_as_array(m), 1)


def flipud(m: Data) -> ArrayLike:
    """`flip` along the first axis."""
    return flip(listed_as_array(m), 0)


@on_arrays
def rot90(m: Data, k: int = 1, axes: Sequence[int] = (0, 1)) -> Any:
    """A view of `m` after `k` quarter turns from the first of `axes` towards the second."""
    if len(pair := resolve_axes("rot90", axes, m.ndim, "axes")) != 2:
        raise ValueError(f"rot90: axes is {axes}; it must name two axes")
    k = as_int("rot90", "k", k) % 4
    flipped = flip(m, ((), pair[1], pair, pair[0])[k])
    return swapaxes(flipped, *pair) if k % 2 else flipped


def diagonal(a: Data, offset: int = 0, axis1: int = 0, axis2: int = 1) -> ArrayLike:
    """A read-only view of the diagonals over two axes, as the last axis."""
    return linalg.diagonal(moveaxis(listed_as_array(a), (axis1, axis2), (-2, -1)), offset=offset)


def _at_least(*new_axes: tuple[int, ...]) -> Callable[..., Any]:
    """`new_axes` are those that an array of 0, 1, ... axes gains."""

    def at_least(*arys: Data) -> Any:
        arrays = [asarray(listed_as_array(x)) for x in arys]
        results = [expand_dims(x, new_axes[x.ndim]) if x.ndim < len(new_axes) else x for x in arrays]
        return like(results[0] if len(results) == 1 else tuple(results), arys)

    return named(at_least, f"atleast_{len(new_axes)}d", f"A view of each array with at least {len(new_axes)} axes.")


atleast_1d, atleast_2d, atleast_3d = _at_least((0,)), _at_least((0, 1), (0,)), _at_least((0, 1, 2), (0, 2), (2,))


def _split(function: str, x: Any, indices_or_sections: Any, axis: int) -> list[Any]:
    axis, cuts = resolve_axis(function, axis, x.ndim), on_host(function, "indices_or_sections", indices_or_sections)
    if cuts.ndim == 0:
        count = as_count(function, "indices_or_sections", int(cuts) if cuts % 1 == 0 else cuts.item(), 1)
        each, spare = divmod(x.shape[axis], count)
        if spare and function != "array_split":
            raise ValueError(f"{function}: {x.shape[axis]} entries make no {count} equal parts; use array_split")
        cuts = np.arange(1, count) * each + np.minimum(np.arange(1, count), spare)
    return [x[(*[slice(None)] * axis, slice(*ends))] for ends in itertools.pairwise([0, *cuts.tolist(), None])]


@on_arrays
def split(ary: Data, indices_or_sections: Any, axis: int = 0) -> Any:
    """A list of views along `axis`: so many equal parts, or the parts between these indices."""
    return _split("split", ary, indices_or_sections, axis)


@on_arrays
def array_split(ary: Data, indices_or_sections: Any, axis: int = 0) -> Any:
    """`split`, where the first parts may be one longer than the others."""
    return _split("array_split", ary, indices_or_sections, axis)


@on_arrays
def hsplit(ary: Data, indices_or_sections: Any) -> Any:
    """`split` along the second axis, or the only one."""
    return _split("hsplit", ary, indices_or_sections, int(ary.ndim > 1))


@on_arrays
def vsplit(ary: Data, indices_or_sections: Any) -> Any:
    """`split` along the first of two or more axes."""
    check_ndim("vsplit", "ary", ary.shape, 2)
    return _split("vsplit", ary, indices_or_sections, 0)


@on_arrays
def dsplit(ary: Data, indices_or_sections: Any) -> Any:
    """`split` along the third axis."""
    return _split("dsplit", ary, indices_or_sections, 2)


@on_arrays
def trim_zeros(filt: Data, trim: str = "fb", axis: Axes = None) -> Any:
    """A view of `filt` without the zeros at its front (``"f"``) and back (``"b"``). Not available under `jit`."""
    check_choice("trim_zeros", "trim", trim := trim.lower(), ("f", "b", "fb", "bf"))
    key = [slice(None)] * filt.ndim
    for one in resolve_axes("trim_zeros", as_axes("trim_zeros", axis), filt.ndim):
        is_used = filt.any(tuple(other for other in range(filt.ndim) if other != one))
        used = np.flatnonzero(on_host("trim_zeros", "filt", is_used)).tolist()
        key[one] = slice(used[0] if "f" in trim else 0, used[-1] + 1 if "b" in trim else None) if used else slice(0)
    return filt[tuple(key)]
