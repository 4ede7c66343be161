"""Reading an index by NumPy's rules, into a static plan and the numbers that may change without a recompile."""

import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from apitensor._array.dtypes import WIDE, DType, bool_, int32, int64
from apitensor._array.execution import data_dependent_shape

# Larger index arrays and masks are examined on their device rather than fetched.
_HOST_LIMIT = 1 << 16
# So few that Python checks them sooner than NumPy finds their extremes.
_FEW_POSITIONS = 32

# How an axis is indexed, when not by a Stride.
WHOLE, POINT, POINTS = "whole", "point", "points"


class Stride(NamedTuple):
    """A slice without its start."""

    size: int
    step: int


class Plan(NamedTuple):
    """What an index does, apart from the positions."""

    new_axes: tuple[int, ...]  # inserted before anything else, so that each entry of `axes` has an axis
    axes: tuple[str | Stride, ...]
    points_first: bool  # index arrays that are not neighbours put their axes first
    in_range: bool  # every position was concrete, and has been checked


class Selection(NamedTuple):
    """A parsed index."""

    plan: Plan
    starts: np.ndarray  # one for each POINT and Stride
    points: tuple[Any, ...]  # one index array for each POINTS
    shape: tuple[int, ...]  # of the selected elements
    count_axis: int | None  # the axis of `shape` that a traced mask was padded along


def position_dtype(shape: tuple[int, ...]) -> DType:
    """The narrowest dtype that XLA can address `shape` with."""
    return int64 if shape and max(shape) >= 2**31 else int32


def as_entry(entry: Any) -> Any:
    """One entry of an index as None, an ellipsis, a slice, an int, or an integer or boolean array."""
    if entry is None or entry is Ellipsis or type(entry) in (int, slice):
        return entry
    if isinstance(entry, list | tuple | range) and len(entry) == 0:
        return np.zeros(0, int32)
    if isinstance(entry, list | tuple | range | bool | np.bool_):
        traced = any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(entry))
        entry = jnp.asarray(entry) if traced else np.asarray(entry)
    if isinstance(entry, jax.Array | np.ndarray):
        if entry.dtype.kind in "biu":
            return entry
    elif hasattr(entry, "__index__"):
        return operator.index(entry)
    raise IndexError(
        f"an index holds {getattr(entry, 'dtype', type(entry).__name__)}; "
        "it takes integers, slices, ..., None, and integer or boolean arrays"
    )


def is_mask(entry: Any) -> bool:
    """Whether a result of `as_entry` is a boolean array."""
    return hasattr(entry, "dtype") and entry.dtype == bool_


def check_mask(mask: Any, shape: tuple[int, ...], axis: int) -> None:
    """Raise unless `mask` covers the axes of `shape` from `axis` on."""
    covered = shape[axis : axis + mask.ndim]
    if len(covered) < mask.ndim or any(side not in (0, size) for side, size in zip(mask.shape, covered, strict=True)):
        raise IndexError(f"a mask of shape {mask.shape} cannot index axes of shape {covered}; the two must be equal")


def _out_of_range(position: int, size: int, axis: int) -> IndexError:
    return IndexError(f"index {position} is out of range for axis {axis}, which has size {size}")


def check_position(position: int, size: int, axis: int) -> None:
    """Raise unless `position` is on an axis of `size`, counted from either end."""
    if not -size <= position < size:
        raise _out_of_range(position, size, axis)


def _check_on_host(positions: np.ndarray, size: int, axis: int) -> None:
    if positions.size <= _FEW_POSITIONS:
        suspects = positions.ravel().tolist()
    else:  # `min` and `max` take four times as long to start
        suspects = [positions.item(positions.argmin()), positions.item(positions.argmax())]
    for position in suspects:
        if not -size <= position < size:
            raise _out_of_range(position, size, axis)


def checked_positions(positions: Any, size: int, axis: int, dtype: DType) -> Any:
    """An index array in `dtype`. Concrete positions out of range raise, and traced ones stay out of range."""
    if isinstance(positions, Tracer):
        if np.can_cast(positions.dtype, dtype):
            return positions.astype(dtype)
        # Narrowing must not wrap a far position into range.
        with jax.enable_x64(jax.enable_x64.value or positions.dtype in WIDE):
            low, high = np.array([0 if positions.dtype.kind == "u" else -size - 1, size], positions.dtype)
            return jax.lax.clamp(low, positions, high).astype(dtype)
    if positions.size > _HOST_LIMIT:
        with jax.ensure_compile_time_eval(), jax.enable_x64(True):
            for position in jax.device_get((positions.min(), positions.max())):  # one wait for both
                check_position(int(position), size, axis)
            return positions.astype(dtype)
    on_host = np.asarray(positions)
    _check_on_host(on_host, size, axis)
    return positions if positions.dtype == dtype else on_host.astype(dtype)


def true_positions(mask: Any, dtype: DType) -> tuple[Any, ...]:
    """The coordinates of a concrete mask's true elements."""
    if mask.size <= _HOST_LIMIT or isinstance(mask, np.ndarray):
        return tuple(positions.astype(dtype) for positions in np.nonzero(np.asarray(mask)))
    with jax.ensure_compile_time_eval(), jax.enable_x64(True):
        return tuple(positions.astype(dtype) for positions in jnp.nonzero(mask))


def _mask_positions(mask: Any, dtype: DType) -> tuple[Any, ...]:
    if isinstance(mask, Tracer):  # as many as there could be, the spare ones out of range
        return tuple(part.astype(dtype) for part in jnp.nonzero(mask, size=mask.size, fill_value=mask.shape))
    return true_positions(mask, dtype)


def _slice_range(entry: slice, size: int) -> range:
    if any(isinstance(bound, Tracer) for bound in (entry.start, entry.stop, entry.step)):
        raise IndexError(
            "a slice has a traced bound, so its length is unknown; "
            "index with start + xp.arange(size), or use slices.span(start, size)"
        )
    return range(size)[entry]


def _fill_ellipsis(entries: list[Any], shape: tuple[int, ...]) -> list[Any]:
    used = sum(entry.ndim if is_mask(entry) else entry is not None and entry is not Ellipsis for entry in entries)
    if used > len(shape):
        raise IndexError(f"an index takes {used} axes, but the array of shape {shape} has only {len(shape)}")
    ellipses = [place for place, entry in enumerate(entries) if entry is Ellipsis]
    if len(ellipses) > 1:
        raise IndexError(f"an index holds {len(ellipses)} ellipses; at most one is allowed")
    place = ellipses[0] if ellipses else len(entries)
    return [*entries[:place], *[slice(None)] * (len(shape) - used), *entries[place + 1 :]]


def points_shape(points: tuple[Any, ...]) -> tuple[int, ...]:
    """The shape that the index arrays broadcast to."""
    if len(points) < 2:
        return points[0].shape if points else ()
    try:
        return np.broadcast_shapes(*(positions.shape for positions in points))
    except ValueError:
        shapes = ", ".join(str(positions.shape) for positions in points)
        raise IndexError(f"index arrays of shapes {shapes} do not broadcast together") from None


def points_axis(plan: Plan) -> int:
    """Where the index arrays' axes start in the result."""
    if plan.points_first:
        return 0
    return next((axis for axis, how in enumerate(plan.axes) if how in (POINT, POINTS)), 0)


def traced_mask_error() -> TypeError:
    """The error for a traced mask where the number of true elements matters."""
    return data_dependent_shape("indexing by a mask", "use xp.where(mask, x, fill); x[mask] = scalar works too")


def parse(entries: list[Any], shape: tuple[int, ...]) -> Selection:
    """Resolve entries from `as_entry` against an array of `shape`."""
    picking = [place for place, entry in enumerate(entries) if type(entry) is int or hasattr(entry, "dtype")]
    points_first = bool(picking) and picking[-1] - picking[0] >= len(picking)
    dtype = position_dtype(shape)
    new_axes: list[int] = []
    axes: list[str | Stride] = []
    starts: list[int] = []
    points: list[Any] = []
    sides: list[int] = []
    padded = 0  # how many of `points` come from a traced mask
    for entry in _fill_ellipsis(entries, shape):
        axis = len(axes) - len(new_axes)
        if entry is None:
            new_axes.append(len(axes))
            axes.append(WHOLE)
            sides.append(1)
        elif type(entry) is slice:
            chosen = _slice_range(entry, shape[axis])
            sides.append(len(chosen))
            if chosen == range(shape[axis]):
                axes.append(WHOLE)
            else:
                axes.append(Stride(len(chosen), chosen.step if len(chosen) > 1 else 1))
                starts.append(chosen.start if chosen else 0)
        elif type(entry) is int:
            check_position(entry, shape[axis], axis)
            axes.append(POINT)
            starts.append(entry % shape[axis])
        elif entry.dtype == bool_:
            check_mask(entry, shape, axis)
            if entry.ndim == 0:
                new_axes.append(len(axes))
                entry = entry.reshape(1) if isinstance(entry, Tracer) else np.reshape(np.asarray(entry), 1)
            if isinstance(entry, Tracer):
                if points:
                    raise traced_mask_error()
                padded = entry.ndim
            axes += [POINTS] * entry.ndim
            points += _mask_positions(entry, dtype)
        else:
            axes.append(POINTS)
            points.append(checked_positions(entry, shape[axis], axis, dtype))
    if padded and len(points) > padded:
        raise traced_mask_error()
    in_range = not any(isinstance(entry, Tracer) for entry in entries)
    plan = Plan(tuple(new_axes), tuple(axes), points_first and bool(points), in_range)
    place = points_axis(plan)
    selected = (*sides[:place], *points_shape(tuple(points)), *sides[place:])
    return Selection(plan, np.array(starts, dtype), tuple(points), selected, place if padded else None)
