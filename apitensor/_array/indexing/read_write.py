"""Reads and writes through a view, on JAX arrays.

A contiguous window is one slice or update. Index arrays, traced starts and strided writes are one gather or scatter.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from apitensor._array.dtypes import DType, missing_value
from apitensor._array.execution import strong
from apitensor._array.indexing.barriers import hidden, kept_apart
from apitensor._array.indexing.positions import position_dtype, saturated
from apitensor._array.indexing.repeats import summing_repeats_in_float32
from apitensor._array.indexing.views import COMPLEX_PARTS, Cut, Layer, View, frame, layers_of

# A layer is read and written back whole if it has at most this many times the elements that are written through it.
# Beyond that each element is mapped to its place, which costs about this much more.
_MOST_REWRITTEN = 8


class Picking(NamedTuple):
    """What index arrays do to the axes of a view."""

    axes: tuple[int, ...] = ()  # one for each array
    place: int = 0  # among the other axes, of those that the arrays broadcast to
    in_range: bool = True  # every position was concrete, and has been checked
    repeats: bool = True  # an element may be named twice


_NO_PICKING = Picking(repeats=False)


def points_shape(points: Sequence[Any]) -> tuple[int, ...]:
    """The shape that the index arrays broadcast to."""
    if len(points) < 2:
        return points[0].shape if points else ()
    try:
        return np.broadcast_shapes(*(positions.shape for positions in points))
    except ValueError:
        shapes = ", ".join(str(positions.shape) for positions in points)
        raise IndexError(f"index arrays of shapes {shapes} do not broadcast together") from None


def picked_shape(shape: tuple[int, ...], picking: Picking | None, points: Sequence[Any]) -> tuple[int, ...]:
    if picking is None:
        return shape
    kept = [side for axis, side in enumerate(shape) if axis not in picking.axes]
    return (*kept[: picking.place], *points_shape(points), *kept[picking.place :])


def read(view: View, picking: Picking | None = None, points: Sequence[jax.Array] = ()) -> jax.Array:
    """The elements of `view`, or those that `points` pick from it."""
    x, layers, part = view.base, view.layers, view.part
    if not (layers or part or picking):
        return x
    if 0 in (shape := picked_shape(view.shape, picking, points)):
        return jnp.zeros(shape, view.dtype)
    for layer in layers[:-1]:
        x = _read_layer(x, layer, _NO_PICKING, ())
    x = _read_layer(x, layers_of(view)[-1], picking or _NO_PICKING, points)
    if part:
        x = getattr(x, part) if part in COMPLEX_PARTS else lax.bitcast_convert_type(x, view.dtype)
    return strong(x)


def write(view: View, value: jax.Array, picking: Picking | None = None, points: Sequence[jax.Array] = ()) -> jax.Array:
    """The base of `view`, with `value` broadcast into the elements that `read` would give."""
    x, layers, part = view.base, view.layers, view.part
    if 0 in (shape := picked_shape(view.shape, picking, points)) or x.size == 0:
        return x
    value = value.astype(view.dtype)
    if picking or view.may_leave or view.size < x.size:
        x, (value, points) = kept_apart(x, value.size, lambda _: (value, points))
    value = jnp.broadcast_to(value.reshape(value.shape[max(value.ndim - len(shape), 0) :]), shape)
    if part in COMPLEX_PARTS:
        old = read(View(x, layers), picking, points)
        value = lax.complex(value, old.imag) if part == "real" else lax.complex(old.real, value)
    elif part:
        value = lax.bitcast_convert_type(value, x.dtype)
    return _write_layers(x, layers_of(view), value, picking or _NO_PICKING, points)


def _write_layers(
    x: jax.Array, layers: Sequence[Layer], value: jax.Array, picking: Picking, points: Sequence[jax.Array]
) -> jax.Array:
    first, last = layers[0], layers[-1]
    if len(layers) == 1:
        return _write_layer(x, last, value, picking, points)
    if math.prod(first.frame.shape) <= _MOST_REWRITTEN * value.size:
        inner = _write_layers(_read_layer(x, first, _NO_PICKING, ()), layers[1:], value, picking, points)
        return _write_layer(x, first, inner, _NO_PICKING, ())
    shape, source = layers[-2].frame.shape, _with_cuts_for_all_axes(last).frame.source
    dtype = position_dtype((math.prod(shape),))
    key, _, in_range = _key(last, picking, points, dtype, slices=False)
    flat, inside = jnp.zeros(value.shape, dtype), jnp.ones((), bool)
    for positions, side in zip(key, source, strict=True):
        flat, inside = flat * side + positions, inside & (positions >= 0) & (positions < side)
    outer = [flat // math.prod(shape[axis + 1 :]) % side for axis, side in enumerate(shape)]
    if not in_range:
        outer[0] = jnp.where(inside, outer[0], shape[0])
    return _write_layers(x, layers[:-1], value, Picking(tuple(range(len(shape))), 0, in_range, picking.repeats), outer)


def _gather(x: jax.Array, *positions: jax.Array | None, mode: str) -> jax.Array:
    """None takes all of an axis."""
    key = tuple(slice(None) if entry is None else entry for entry in positions)
    return x.at[key].get(mode=mode, wrap_negative_indices=False)


def _read_layer(x: jax.Array, layer: Layer, picking: Picking, points: Sequence[jax.Array]) -> jax.Array:
    source, cuts, shape = layer.frame.source, layer.frame.cuts, layer.frame.shape
    if 0 in source:  # only a traced index gets here
        return jnp.full(picked_shape(shape, picking, points), missing_value(x.dtype))
    if points or layer.frame.may_leave:
        key, order, in_range = _key(layer, picking, points, position_dtype(source))
        mode = "promise_in_bounds" if in_range else "fill"
        arrays = [None if isinstance(entry, slice) else entry for entry in key]
        gather = summing_repeats_in_float32(_gather) if points or layer.frame.is_broadcast else _gather
        return gather(_with_axes_for(key, x.reshape(source)), *arrays, mode=mode).transpose(order)
    x, (corner, extent) = x.reshape(source), _box(layer)
    steps = [abs(cut.step) for cut in cuts]
    if not all(type(start) is int for start in corner):
        x, corner = lax.dynamic_slice(x, _alike(corner, source), extent, allow_negative_indices=False), [0] * x.ndim
    if extent != x.shape or set(steps) - {1}:
        x = lax.slice(x, corner, [start + size for start, size in zip(corner, extent, strict=True)], steps)
    x = lax.squeeze(_turned(x, cuts), [axis for axis, cut in enumerate(cuts) if cut.axis is None])
    axes = [cut.axis for cut in cuts if cut.axis is not None]
    x = lax.transpose(x, np.argsort(axes).tolist())
    x = lax.expand_dims(x, [axis for axis in range(len(shape)) if axis not in axes])
    return jnp.broadcast_to(x, shape) if layer.frame.is_broadcast else x


def _write_layer(
    x: jax.Array, layer: Layer, value: jax.Array, picking: Picking, points: Sequence[jax.Array]
) -> jax.Array:
    source, cuts, shape = layer.frame.source, layer.frame.cuts, layer.frame.shape
    if points or layer.frame.may_leave or any(abs(cut.step) > 1 for cut in cuts):
        key, order, in_range = _key(layer, picking, points, position_dtype(source))
        mode, unique = "promise_in_bounds" if in_range else "drop", not picking.repeats
        places, value = _with_axes_for(key, x.reshape(source)).at[key], value.transpose(np.argsort(order))
        return hidden(places.set(value, mode=mode, unique_indices=unique, wrap_negative_indices=False)).reshape(x.shape)
    axes = [cut.axis for cut in cuts if cut.axis is not None]
    corner, extent = _box(layer)
    box = _turned(
        value.transpose(axes + [axis for axis in range(len(shape)) if axis not in axes]).reshape(extent), cuts
    )
    if extent == source:
        return box.reshape(x.shape)
    updated = lax.dynamic_update_slice(x.reshape(source), box, _alike(corner, source), allow_negative_indices=False)
    return hidden(updated).reshape(x.shape)


def _box(layer: Layer) -> tuple[list[Any], tuple[int, ...]]:
    """The first corner and the extent of the box around a layer's elements."""
    cuts = layer.frame.cuts
    corner = [start + cut.reach if cut.step < 0 else start for cut, start in zip(cuts, layer.starts, strict=True)]
    return corner, tuple(cut.extent for cut in cuts)


def _alike(corner: Sequence[Any], source: tuple[int, ...]) -> list[Any]:
    dtype = position_dtype(source)
    return [dtype.type(start) if type(start) is int else start.astype(dtype) for start in corner]


def _turned(box: jax.Array, cuts: Sequence[Cut]) -> jax.Array:
    axes = [axis for axis, cut in enumerate(cuts) if cut.step < 0]
    return lax.rev(box, axes) if axes else box


def _with_cuts_for_all_axes(layer: Layer) -> Layer:
    """The same elements, with an axis of size 1 added to the source for each axis that the layer inserts."""
    source, cuts, shape = layer.frame.source, layer.frame.cuts, layer.frame.shape
    inserted = [axis for axis in range(len(shape)) if all(cut.axis != axis for cut in cuts)]
    new = [Cut(shape[axis], 1 if shape[axis] == 1 else 0, axis) for axis in inserted]  # A step of 0 broadcasts.
    return Layer(frame(source + (1,) * len(new), (*cuts, *new), shape), layer.starts + (0,) * len(new))


def _with_axes_for(key: Sequence[Any], x: jax.Array) -> jax.Array:
    return lax.expand_dims(x, range(x.ndim, len(key)))


def _key(
    layer: Layer, picking: Picking, points: Sequence[jax.Array], dtype: DType, *, slices: bool = True
) -> tuple[tuple[Any, ...], list[int], bool]:
    """An index into the layer's source, the transposition from its result to NumPy's, and whether it is in range.

    Axes are labelled by their number in the layer, and those of the index arrays from -1 down.
    """
    layer = _with_cuts_for_all_axes(layer)
    source, cuts, shape = layer.frame.source, layer.frame.cuts, layer.frame.shape
    of_points = list(range(-len(points_shape(points)), 0))
    kept = [axis for axis in range(len(shape)) if axis not in picking.axes]
    wanted = kept[: picking.place] + of_points + kept[picking.place :]
    sliced = [
        cut.axis for cut, side in zip(cuts, source, strict=True) if slices and cut.axis in kept and cut.is_whole(side)
    ]
    grid = [label for label in wanted if label not in sliced]

    def spread(positions: jax.Array, labels: Sequence[int]) -> jax.Array:
        sizes = dict(zip(reversed(labels), reversed(positions.shape), strict=False))
        return positions.reshape([sizes.get(label, 1) for label in grid])

    key: list[Any] = []
    for side, cut, start in zip(source, cuts, layer.starts, strict=True):
        if cut.axis in sliced:
            key.append(slice(None))
            continue
        first = jnp.asarray(start, dtype) if type(start) is int else saturated(start, dtype)
        if cut.axis is None:
            key.append(spread(jnp.where(first < 0, first + side, first) if cut.origin == "index" else first, []))
        elif cut.axis in kept:
            key.append(spread(first + cut.step * lax.iota(dtype, cut.size), [cut.axis]))
        else:
            taken = points[picking.axes.index(cut.axis)].astype(dtype)
            taken = jnp.where(taken < 0, taken + cut.size, taken)
            if not cut.is_whole(side):
                inside = picking.in_range or (taken >= 0) & (taken < cut.size)
                taken = jnp.where(inside, first + cut.step * taken, -1)
            key.append(spread(taken, of_points))
    # NumPy's rule for where the axes of index arrays go.
    places = [place for place, entry in enumerate(key) if not isinstance(entry, slice)]
    place = places[0] if places[-1] - places[0] < len(places) else 0
    given = sliced[:place] + grid + sliced[place:]
    in_range = picking.in_range and all(cut.origin == "checked" for cut in cuts)
    return tuple(key), [given.index(label) for label in wanted], in_range
