"""The index parser: NumPy's rules and `span`, for `Array` and for `slices.view`."""

import dataclasses
import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from apitensor._array.arguments.checks import as_count, as_int
from apitensor._array.dtypes import bool_, int32
from apitensor._array.execution import is_traced
from apitensor._array.indexing.access import export
from apitensor._array.indexing.positions import checked_positions, out_of_range, position_dtype, true_positions
from apitensor._array.indexing.read_write import Picking, points_shape
from apitensor._array.indexing.views import Layer, frame
from apitensor._array.masked import Masked, traced_mask_error
from apitensor._array.ownership import Handle

# A `Cut` is given as a plain tuple of size, step, axis and origin, which is much quicker to make.
_Cut = tuple[int, int, int | None, str]
_POINT: _Cut = (1, 1, None, "checked")
_ALL = slice(None)
_CACHED_SLICES = 1024
_PLAIN_BOUNDS = frozenset({int, type(None)})
_PLAIN_ENTRIES = frozenset({int, slice, type(None), type(Ellipsis)})


@dataclasses.dataclass(frozen=True)
class Span:
    """What `span` gives."""

    start: Any
    size: int
    step: int


class Selection(NamedTuple):
    """A parsed index. Its arrays, if it has any, pick from the axes that its layer leaves whole for them."""

    layer: Layer
    is_element: bool  # it names one element, with integers alone
    picking: Picking | None = None
    points: tuple[Any, ...] = ()
    mask: Any = None  # a traced one, which stands in for the points


def span(start: Any, size: int, step: int = 1) -> Span:
    """``size`` positions, ``step`` apart, from ``start``, which may be traced. It never counts from the end.

    >>> xp.arange(10)[span(2, 3, step=2)].tolist()
    [2, 4, 6]
    """
    step = as_int("span", "step", step)
    if step == 0:
        raise ValueError("span: step is 0; it must be a positive or negative integer")
    start = plain(start)
    if isinstance(start, jax.Array | np.ndarray | np.generic):
        is_integer = start.ndim == 0 and start.dtype.kind in "iu"
    else:
        is_integer = hasattr(start, "__index__") and not isinstance(start, bool)
    if not is_integer:
        raise TypeError(f"span: start is {describe(start)}; it must be one integer, which may be traced")
    return Span(start if isinstance(start, Tracer) else operator.index(start), as_count("span", "size", size), step)


def describe(value: Any) -> str:
    return f"an array of shape {value.shape} and dtype {value.dtype}" if hasattr(value, "dtype") else repr(value)


def plain(value: Any) -> Any:
    """`value` with every `Array` exported, in nested sequences too."""
    if isinstance(value, Handle):
        return export(value)
    return [plain(part) for part in value] if isinstance(value, list | tuple) else value


def as_entries(key: Any) -> list[Any]:
    """Each entry as None, an ellipsis, a slice, a span, an int, or an integer or boolean array."""
    return [x if type(x) in _PLAIN_ENTRIES else _as_entry(x) for x in (key if isinstance(key, tuple) else (key,))]


def _as_entry(entry: Any) -> Any:
    if type(entry) is Span:
        return entry
    if type(entry) is Masked:
        raise traced_mask_error()
    entry = plain(entry)
    if isinstance(entry, list | range) and len(entry) == 0:
        return np.zeros(0, int32)
    if isinstance(entry, list | range | bool | np.bool_):
        entry = jnp.asarray(entry) if is_traced(entry) else np.asarray(entry)
    if isinstance(entry, jax.Array | np.ndarray):
        if entry.dtype.kind in "iu" and entry.ndim == 0 and not isinstance(entry, Tracer):
            return int(entry)
        if entry.dtype.kind in "biu":
            return entry
    elif hasattr(entry, "__index__"):
        return operator.index(entry)
    raise IndexError(
        f"an index holds {getattr(entry, 'dtype', type(entry).__name__)}; "
        "it takes integers, slices, span, ..., None, and integer or boolean arrays"
    )


def is_mask(entry: Any) -> bool:
    """Whether an entry is a boolean array."""
    return hasattr(entry, "dtype") and entry.dtype == bool_


def picks(entry: Any) -> bool:
    """Whether an entry is a mask or an index array, which no view can stand for."""
    return hasattr(entry, "dtype") and (entry.ndim > 0 or entry.dtype == bool_)


def _check_mask(mask: Any, shape: tuple[int, ...], axis: int) -> None:
    covered = shape[axis : axis + mask.ndim]
    if any(side not in (0, size) for side, size in zip(mask.shape, covered, strict=True)):
        raise IndexError(f"a mask of shape {mask.shape} cannot index axes of shape {covered}; the two must be equal")


def _bound(bound: Any) -> int | None:
    if bound is None:
        return None
    if isinstance(bound := plain(bound), Tracer):
        raise IndexError(
            "a slice has a traced bound, so its length is unknown; use slices.span(start, size) for a fixed length, "
            "a mask such as x[xp.arange(len(x)) < stop] for any other, or make the bound static"
        )
    return as_int("an index", "a slice's bound", bound)


def _slice(entry: slice, side: int, axis: int) -> tuple[_Cut, int]:
    if entry.start is None and entry.stop is None and entry.step is None:
        return (side, 1, axis, "checked"), 0
    if not {type(entry.start), type(entry.stop), type(entry.step)} <= _PLAIN_BOUNDS:
        entry = slice(_bound(entry.start), _bound(entry.stop), _bound(entry.step))
    if entry.step == 0:
        raise ValueError("a slice's step is 0; it must be a positive or negative integer")
    chosen = range(side)[entry]
    size = len(chosen)
    return (size, chosen.step if size > 1 else 1, axis, "checked"), chosen.start if size else 0


def _span(entry: Span, side: int, source_axis: int, axis: int) -> tuple[_Cut, Any]:
    start, size, step = entry.start, entry.size, entry.step
    if not isinstance(start, Tracer):
        last = start + (size - 1) * step
        if not (0 <= start < side and 0 <= last < side if size else 0 <= start <= side):
            raise IndexError(
                f"span({start}, {size}, step={step}) is out of range for axis {source_axis}, which has size {side}"
            )
    if size == 0:
        return (0, 1, axis, "checked"), 0
    return (size, step if size > 1 else 1, axis, "span" if isinstance(start, Tracer) else "checked"), start


def _one_for_each_axis(entries: list[Any], shape: tuple[int, ...]) -> list[Any]:
    spare, ellipses = len(shape), []
    for place, entry in enumerate(entries):
        if entry is Ellipsis:
            ellipses.append(place)
        elif entry is not None:
            spare -= 1 if type(entry) in _PLAIN_ENTRIES or not is_mask(entry) else entry.ndim
    if spare < 0:
        raise IndexError(f"too many indices: {len(shape) - spare} for an array of shape {shape}")
    if len(ellipses) > 1:
        raise IndexError(f"an index holds {len(ellipses)} ellipses; at most one is allowed")
    if not ellipses:
        return entries + [_ALL] * spare
    return [*entries[: ellipses[0]], *[_ALL] * spare, *entries[ellipses[0] + 1 :]]


def select(key: Any, shape: tuple[int, ...]) -> Selection:
    """`parse` for an index as it was written. Plain slices are remembered, as each step of a stencil has them."""
    bounds: list[Any] = []
    for entry in key if type(key) is tuple else (key,):
        if type(entry) is not slice:
            return parse(as_entries(key), shape)
        bounds += entry.start, entry.stop, entry.step
    return _sliced(shape, *bounds) if _PLAIN_BOUNDS.issuperset(map(type, bounds)) else parse(as_entries(key), shape)


@functools.lru_cache(maxsize=_CACHED_SLICES)
def _sliced(shape: tuple[int, ...], *bounds: int | None) -> Selection:
    return parse(list(map(slice, bounds[::3], bounds[1::3], bounds[2::3])), shape)


def parse(entries: list[Any], shape: tuple[int, ...]) -> Selection:
    """Resolve the result of `as_entries` against an array of `shape`."""
    cuts: list[_Cut] = []
    starts: list[Any] = []
    sides: list[int] = []
    arrays: list[tuple[Any, int, int]] = []  # with the first axis that each takes, of the array and of the layer
    for entry in _one_for_each_axis(entries, shape):
        axis, kind = len(cuts), type(entry)
        if entry is None:
            sides.append(1)
        elif kind is int:
            if not -shape[axis] <= entry < shape[axis]:
                raise out_of_range(entry, shape[axis], axis)
            cuts.append(_POINT)
            starts.append(entry % shape[axis])
        elif kind is slice or kind is Span:
            side = shape[axis]
            cut, start = _slice(entry, side, len(sides)) if kind is slice else _span(entry, side, axis, len(sides))
            cuts.append(cut)
            starts.append(start)
            sides.append(cut[0])
        elif not picks(entry):
            cuts.append((1, 1, None, "index"))
            starts.append(entry)
        else:
            arrays.append((entry, axis, len(sides)))
            for side in shape[axis : axis + (entry.ndim if is_mask(entry) else 1)]:
                cuts.append((side, 1, len(sides), "checked"))
                starts.append(0)
                sides.append(side)
            sides += [1] * (entry.ndim == 0)
    layer = Layer(frame(shape, tuple(cuts), tuple(sides)), tuple(starts))
    if arrays:
        return _with_points(layer, arrays, entries)
    return Selection(layer, not sides and len(entries) == len(shape))


def _with_points(layer: Layer, arrays: list[tuple[Any, int, int]], entries: list[Any]) -> Selection:
    shape = layer.frame.source
    dtype, mask = position_dtype(shape), None
    axes: list[int] = []
    points: list[Any] = []
    for entry, axis, first in arrays:
        if is_mask(entry):
            _check_mask(entry, shape, axis)
            if isinstance(mask := entry, Tracer):
                if len(arrays) > 1:
                    raise traced_mask_error()
                axes += range(first, first + max(mask.ndim, 1))
                break
            mask, positions = None, true_positions(entry if entry.ndim else np.reshape(np.asarray(entry), 1), dtype)
        else:
            positions = (checked_positions(entry, shape[axis], axis, dtype),)
        axes += range(first, first + len(positions))
        points += positions
    points_shape(points)
    # Index arrays that are not neighbours put their axes first, and for this rule integers count among them.
    places = [place for place, entry in enumerate(entries) if type(entry) is int or hasattr(entry, "dtype")]
    place = 0 if places[-1] - places[0] >= len(places) else axes[0]
    in_range = not any(isinstance(entry, Tracer) for entry, _, _ in arrays)
    return Selection(layer, False, Picking(tuple(axes), place, in_range), tuple(points), mask)
