"""Changing the shape of arrays, joining them and splitting them. What only rearranges an `Array` is a view."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from apitensor._array.arguments.checks import (
    Axes,
    Shape,
    as_axes,
    as_count,
    as_int,
    as_ints,
    as_shape,
    resolve_axes,
    resolve_axis,
)
from apitensor._array.arguments.intake import as_jax, as_operand, is_tracer, peek_array, promoted_dtype
from apitensor._array.array import Array, never_scalar, wrap, wrap_view
from apitensor._array.boundary import ArrayLike, unwrap, view_like, wrap_like
from apitensor._array.eager.dispatch import apply, apply_promoted, converting
from apitensor._array.execution import Formula, data_dependent_shape, name_of, specialised
from apitensor._array.indexing import views
from apitensor._array.indexing.access import read_now, view_of
from apitensor._array.indexing.positions import position_dtype
from apitensor._array.indexing.repeats import summing_repeats_in_float32
from apitensor._array.indexing.strides import needs_copy
from apitensor._array.indexing.views import View
from apitensor._standard.indexing import integer_operand

_CACHED_SHAPES = 1024
# The time to compile a program grows faster than the number of its operands and results.
_MOST_JOINED = 256


def broadcast_shapes(*shapes: tuple[int | None, ...]) -> tuple[int | None, ...]:
    """The shape that arrays of these shapes broadcast to. None stands for a size that is not known."""
    shapes = tuple(shape if hasattr(shape, "__len__") else (shape,) for shape in shapes)  # type: ignore[misc]
    padded = [(1,) * (max(map(len, shapes)) - len(shape)) + tuple(shape) for shape in shapes]
    result: list[int | None] = []
    for sizes in zip(*padded, strict=True):
        known = {as_count("broadcast_shapes", "a size", size) for size in sizes if size is not None} - {1}
        if len(known) > 1:
            raise ValueError(f"shapes {shapes} cannot be broadcast: they differ on an axis where neither size is 1")
        result.append(None if None in sizes else max(known, default=1))
    return tuple(result)


def _broadcast(view: View, shape: tuple[int, ...]) -> View:
    return views.read_only(views.narrowed(view, views.broadcasting(view.shape, shape)), "it is a broadcast")


def broadcast_arrays(*arrays: ArrayLike) -> tuple[ArrayLike, ...]:
    """A view of each array in their common shape. One that had another shape is read-only."""
    given = [as_view("broadcast_arrays", x) for x in arrays]
    shape: Any = broadcast_shapes(*(view.shape for view in given))
    results = []
    for x, view in zip(arrays, given, strict=True):
        if type(x) is Array:
            results.append(x if view.shape == shape else wrap_view(_broadcast(view, shape)))
        else:
            results.append(wrap_like(apply(jnp.broadcast_to, x, shape=shape), *arrays))
    return tuple(results)


def broadcast_to(x: ArrayLike, /, shape: Shape) -> ArrayLike:
    """A read-only view of `x`, stretched to `shape`."""
    view, shape = as_view("broadcast_to", x), as_shape("broadcast_to", shape)
    sides = zip(reversed(view.shape), reversed(shape), strict=False)
    if len(view.shape) > len(shape) or any(side not in (1, wanted) for side, wanted in sides):
        raise ValueError(f"broadcast_to: x has shape {view.shape}, which cannot be broadcast to {shape}")
    return wrap_view(_broadcast(view, shape)) if type(x) is Array else apply(jnp.broadcast_to, x, shape=shape)


def _listed(function: str, arrays: Any) -> Sequence[ArrayLike]:
    if not isinstance(arrays, tuple | list):
        raise TypeError(f"{function}: arrays is of type {type(arrays).__name__}; it must be a tuple or a list")
    if not arrays:
        raise ValueError(f"{function}: arrays is empty; it must hold at least one array")
    return arrays


def joined(formula: Formula, arrays: Sequence[Any], axis: int | None) -> Any:
    """``formula(*arrays, axis=axis)``, which stacks or concatenates them, in time in line with their number."""
    if len(arrays) <= _MOST_JOINED:
        return apply_promoted(formula, *arrays, axis=axis)
    name = name_of(formula)
    dtype = promoted_dtype(name, *arrays)
    operands = [as_operand(name, x, dtype) for x in arrays]
    if axis is not None:
        _check_joinable(name, [x.shape for x in operands], axis, stacks=formula is not _concat)
    groups = (operands[start : start + _MOST_JOINED] for start in range(0, len(operands), _MOST_JOINED))
    converted = specialised(converting, formula)
    return joined(_concat, [apply(converted, *group, dtype=dtype, axis=axis) for group in groups], axis)


def _check_joinable(function: str, shapes: Sequence[tuple[int, ...]], axis: int, *, stacks: bool) -> None:
    axis, distinct = resolve_axis(function, axis, len(shapes[0]) + stacks), list(dict.fromkeys(shapes))
    if stacks and len(distinct) > 1:
        raise ValueError(f"{function}: arrays have shapes {distinct}; they must all be equal")
    if len({(len(shape), shape[:axis], shape[axis + 1 :]) for shape in distinct}) > 1:
        raise ValueError(f"{function}: arrays have shapes {distinct}; they may differ only along axis {axis}")


def _concat(*arrays: jax.Array, axis: int | None) -> jax.Array:
    if axis is None:
        return jnp.concatenate([array.ravel() for array in arrays])
    _check_joinable("concat", [array.shape for array in arrays], axis, stacks=False)
    return jnp.concatenate(arrays, axis)


def concat(arrays: Sequence[ArrayLike], /, *, axis: int | None = 0) -> ArrayLike:
    """The arrays end to end along `axis`, or flattened first if it is None."""
    axis = None if axis is None else as_int("concat", "axis", axis)
    return joined(_concat, _listed("concat", arrays), axis)


def as_view(function: str, x: Any) -> View:
    """All of an array of any kind."""
    return view_of(x if type(x) is Array else peek_array(function, x))


def permuted(view: View, order: Sequence[int]) -> View:
    return views.narrowed(view, views.permutation(view.shape, tuple(order)))


def expand_dims(x: ArrayLike, /, axis: int | tuple[int, ...] = 0) -> ArrayLike:
    """A view of `x` with new axes of size 1, at these positions of the result."""
    view, axes = as_view("expand_dims", x), as_ints("expand_dims", "axis", axis)
    shape = list(view.shape)
    for new_axis in sorted(resolve_axes("expand_dims", axes, len(shape) + len(axes))):
        shape.insert(new_axis, 1)
    return view_like(views.reshaped(view, tuple(shape)), x)


def flip(x: ArrayLike, /, axis: Axes = None) -> ArrayLike:
    """A view of `x` in reverse order along `axis`, by default along all of them."""
    view = as_view("flip", x)
    axes = resolve_axes("flip", as_axes("flip", axis), len(view.shape))
    return view_like(views.narrowed(view, views.reversal(view.shape, axes)), x)


def moveaxis(x: ArrayLike, source: int | tuple[int, ...], destination: int | tuple[int, ...]) -> ArrayLike:
    """A view of `x` with the axes `source` moved to `destination`; the others keep their order."""
    view = as_view("moveaxis", x)
    moved, places = (
        resolve_axes("moveaxis", as_ints("moveaxis", argument, axes), len(view.shape), argument)
        for argument, axes in (("source", source), ("destination", destination))
    )
    if len(moved) != len(places):
        raise ValueError(f"moveaxis: source is {source} and destination is {destination}; they must be as long")
    order = [axis for axis in range(len(view.shape)) if axis not in moved]
    for place, axis in sorted(zip(places, moved, strict=True)):
        order.insert(place, axis)
    return view_like(permuted(view, order), x)


def permute_dims(x: ArrayLike, /, axes: tuple[int, ...]) -> ArrayLike:
    """A view of `x` with its axes in the order `axes`."""
    view, axes = as_view("permute_dims", x), as_ints("permute_dims", "axes", axes)
    if len(axes) != len(view.shape):
        raise ValueError(f"permute_dims: axes is {axes}; it must name each of the {len(view.shape)} axes of x once")
    return view_like(permuted(view, resolve_axes("permute_dims", axes, len(axes), "axes")), x)


@summing_repeats_in_float32
def _repeat(x: jax.Array, *counts: jax.Array, each: int | None, total: int | None, axis: int | None) -> jax.Array:
    return jnp.repeat(x, counts[0] if each is None else each, axis, total_repeat_length=total)


def repeat(x: ArrayLike, repeats: int | ArrayLike, /, *, axis: int | None = None) -> ArrayLike:
    """Each entry along `axis` repeated in place, all as often or each by its own count. None flattens `x` first."""
    shape = peek_array("repeat", x).shape
    axis = None if axis is None else resolve_axis("repeat", axis, len(shape))
    size = math.prod(shape) if axis is None else shape[axis]
    counts = integer_operand("repeat", "repeats", repeats)
    if isinstance(counts, Tracer):
        raise data_dependent_shape("repeat", "give repeats as a Python integer or a NumPy array")
    counts = np.asarray(counts)
    if counts.shape not in ((), (1,), (size,)):
        raise ValueError(f"repeat: repeats has shape {counts.shape}; it must hold one count, or {size} of them")
    as_count("repeat", "repeats", counts.min(initial=0))
    if counts.size == 1:
        result = apply(_repeat, x, each=counts.item(), total=None, axis=axis)
    else:
        total = int(counts.sum())
        result = apply(_repeat, x, counts.astype(position_dtype((total,))), each=None, total=total, axis=axis)
    return wrap_like(unwrap(result), x, repeats)


@functools.lru_cache(maxsize=_CACHED_SHAPES)
def _resolve_shape(shape: tuple[int, ...], size: int) -> tuple[int, ...]:
    known = math.prod(side for side in shape if side != -1)
    resolved = tuple(size // known if side == -1 and known else side for side in shape)
    if shape.count(-1) > 1 or min(resolved, default=0) < 0 or math.prod(resolved) != size:
        raise ValueError(f"reshape: shape is {shape}; it must hold the {size} elements of x, with at most one -1")
    return resolved


def reshape(x: ArrayLike, /, shape: Shape, *, copy: bool | None = None) -> ArrayLike:
    """The elements of `x`, row by row, in `shape`. One size may be -1.

    It is a view wherever NumPy gives one, unless ``copy=True``. Elsewhere it is a copy, and ``copy=False`` raises.
    """
    view = as_view("reshape", x)
    shape = _resolve_shape(as_ints("reshape", "shape", shape), view.size)
    if not copy and not needs_copy(view, shape):
        return view_like(views.reshaped(view, shape), x)
    if copy is False:
        raise ValueError(
            f"reshape: copy is False, but x is a view whose elements are not evenly spaced along the axes of {shape}; "
            "pass copy=None to allow a copy"
        )
    return never_scalar(wrap_like(read_now(views.reshaped(view, shape)), x))


def _roll(x: jax.Array, shifts: jax.Array, *, axes: tuple[int, ...] | None) -> jax.Array:
    return jnp.roll(x, shifts, axes)


def roll(x: ArrayLike, /, shift: int | tuple[int, ...], axis: Axes = None) -> ArrayLike:
    """`x` moved along `axis` by `shift`, what falls off the end coming in at the start. None rolls `x` as if flat."""
    shape = peek_array("roll", x).shape
    shifts, axes = as_ints("roll", "shift", shift), as_axes("roll", axis)
    axes = None if axes is None else tuple(resolve_axis("roll", one, len(shape)) for one in axes)
    sizes = (math.prod(shape),) if axes is None else tuple(shape[one] for one in axes)
    if len(shifts) not in (1, len(sizes)):
        raise ValueError(f"roll: shift is {shift} and axis is {axis}; give one shift, or one for each axis")
    reduced = [shifts[place % len(shifts)] % max(size, 1) for place, size in enumerate(sizes)]
    return never_scalar(apply(_roll, x, np.array(reduced, position_dtype(sizes)), axes=axes))


def squeeze(x: ArrayLike, /, axis: int | tuple[int, ...]) -> ArrayLike:
    """A view of `x` without the given axes, which must have size 1."""
    view, given = as_view("squeeze", x), as_ints("squeeze", "axis", axis)
    axes = resolve_axes("squeeze", given, len(view.shape))
    if any(view.shape[one] != 1 for one in axes):
        raise ValueError(f"squeeze: axis is {given} and x has shape {view.shape}; only axes of size 1 can go")
    return view_like(views.reshaped(view, tuple(side for one, side in enumerate(view.shape) if one not in axes)), x)


def _stack(*arrays: jax.Array, axis: int) -> jax.Array:
    _check_joinable("stack", [array.shape for array in arrays], axis, stacks=True)
    return jnp.stack(arrays, axis)


def stack(arrays: Sequence[ArrayLike], /, *, axis: int = 0) -> ArrayLike:
    """Arrays of one shape side by side along a new axis."""
    return joined(_stack, _listed("stack", arrays), as_int("stack", "axis", axis))


def _tile(x: jax.Array, *, repetitions: tuple[int, ...]) -> jax.Array:
    return jnp.tile(x, repetitions)


def tile(x: ArrayLike, repetitions: tuple[int, ...], /) -> ArrayLike:
    """The whole of `x` laid out repeatedly along each axis."""
    return never_scalar(apply(_tile, x, repetitions=as_shape("tile", repetitions, "repetitions")))


def _unstack(x: jax.Array, *, axis: int) -> tuple[jax.Array, ...]:
    return tuple(jnp.unstack(x, axis=axis)) if x.shape[axis] else ()


def unstack(x: ArrayLike, /, *, axis: int = 0) -> tuple[ArrayLike, ...]:
    """The entries of `x` along `axis`, each without that axis: views, or as in NumPy, copies of single elements."""
    shape = peek_array("unstack", x).shape
    axis = resolve_axis("unstack", axis, len(shape))
    is_long = shape[axis] > _MOST_JOINED and not is_tracer(x)
    if type(x) is Array and (len(shape) > 1 or is_long):
        return tuple(moveaxis(x, axis, 0))
    if is_long:
        return tuple(map(unwrap, moveaxis(wrap(as_jax("unstack", "x", x)), axis, 0)))
    return apply(_unstack, x, axis=axis)
