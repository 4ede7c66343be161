"""Reads and writes through an index, as formulas on JAX arrays.

Positions are operands, so a loop over them compiles once. A contiguous window is one dynamic slice or update; anything
else is one gather or scatter.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import Tracer

from apitensor._array import digits, keys
from apitensor._array.dtypes import (
    INTEGER,
    SCALAR_RANKS,
    DType,
    check_fits,
    check_same_kind,
    common_dtype,
    rank_of,
    scalar_as,
)
from apitensor._array.execution import Formula, execute, is_traced, strong
from apitensor._array.keys import POINT, POINTS, WHOLE, Plan, Stride


def _window(plan: Plan, starts: Any, shape: tuple[int, ...]) -> tuple[list[Any], list[int], list[int]]:
    """The first corner, the extent and the steps of the box around a selection without index arrays."""
    remaining = iter(starts)
    corner, extent, steps = [], [], []
    for how, size in zip(plan.axes, shape, strict=True):
        count, step = how if isinstance(how, Stride) else (size if how == WHOLE else 1, 1)
        reach = max(count - 1, 0) * step
        corner.append(starts.dtype.type(0) if how == WHOLE else next(remaining) + min(reach, 0))
        extent.append(abs(reach) + min(count, 1))
        steps.append(step)
    return corner, extent, steps


def _reversed_axes(steps: list[int]) -> list[int]:
    return [axis for axis, step in enumerate(steps) if step < 0]


def _grid(plan: Plan, starts: jax.Array, points: tuple[jax.Array, ...]) -> tuple[tuple[Any, ...], list[int]]:
    """An index of arrays and whole axes only, and the transposition from its result to NumPy's order of axes."""
    point_axes = [-1 - axis for axis in range(len(keys.points_shape(points)))]
    strided = [axis for axis, how in enumerate(plan.axes) if isinstance(how, Stride)]
    whole = [axis for axis, how in enumerate(plan.axes) if how == WHOLE]
    grid_axes = point_axes + strided
    next_start, next_points = iter(starts), iter(points)
    key: list[Any] = []
    for axis, how in enumerate(plan.axes):
        if isinstance(how, Stride):
            line = next(next_start) + how.step * jnp.arange(how.size, dtype=starts.dtype)
            key.append(line.reshape([how.size if other == axis else 1 for other in grid_axes]))
        elif how == POINT:
            key.append(next(next_start).reshape([1] * len(grid_axes)))
        elif how == POINTS:
            positions = next(next_points)
            key.append(
                positions.reshape((1,) * (len(point_axes) - positions.ndim) + positions.shape + (1,) * len(strided))
            )
        else:
            key.append(slice(None))
    picked = [axis for axis in range(len(plan.axes)) if axis not in whole]
    grid_place = picked[0] if picked[-1] - picked[0] < len(picked) else 0
    given = whole[:grid_place] + grid_axes + whole[grid_place:]
    kept, place = sorted(whole + strided), keys.points_axis(plan)
    return tuple(key), [given.index(axis) for axis in kept[:place] + point_axes + kept[place:]]


def _getitem(x: jax.Array, starts: Any, *points: jax.Array, plan: Plan, shape: tuple[int, ...]) -> jax.Array:
    if 0 in shape:
        return jnp.zeros(shape, x.dtype)
    x, starts = lax.expand_dims(x, plan.new_axes), digits.read(starts)
    if points:
        key, order = _grid(plan, starts, points)
        return x.at[key].get(mode="promise_in_bounds" if plan.in_range else "fill").transpose(order)
    corner, extent, steps = _window(plan, starts, x.shape)
    if isinstance(starts, np.ndarray):
        box = lax.slice(x, [int(start) for start in corner], [int(start) for start in np.add(corner, extent)])
    else:
        box = lax.dynamic_slice(x, corner, extent, allow_negative_indices=False)
    box = lax.rev(box, _reversed_axes(steps))
    return lax.slice(box, [0] * box.ndim, extent, [abs(step) for step in steps]).reshape(shape)


def _setitem(
    x: jax.Array, value: jax.Array, starts: jax.Array, *points: jax.Array, plan: Plan, shape: tuple[int, ...]
) -> jax.Array:
    if 0 in shape:
        return x
    sharding = jax.typeof(x).sharding
    if sharding.mesh.explicit_axes:  # JAX would ask for a sharding of the window, but only that of `x` matters
        write = functools.partial(_setitem, plan=plan, shape=shape)
        with jax.sharding.use_abstract_mesh(sharding.mesh):
            return jax.sharding.auto_axes(write, out_sharding=sharding)(x, value, starts, *points)
    value = jnp.broadcast_to(_without_spare_axes(value.astype(x.dtype), len(shape)), shape)
    target, starts = lax.expand_dims(x, plan.new_axes), digits.read(starts)
    if points or any(isinstance(how, Stride) and abs(how.step) > 1 for how in plan.axes):
        key, order = _grid(plan, starts, points)
        mode = "promise_in_bounds" if plan.in_range else "drop"
        target = target.at[key].set(value.transpose(np.argsort(order).tolist()), mode=mode, unique_indices=not points)
    else:
        corner, extent, steps = _window(plan, starts, target.shape)
        box = lax.rev(value.reshape(extent), _reversed_axes(steps))
        target = lax.dynamic_update_slice(target, box, corner, allow_negative_indices=False)
    return target.reshape(x.shape)


def _setitem_where(x: jax.Array, value: jax.Array, mask: jax.Array) -> jax.Array:
    value = _without_spare_axes(value.astype(x.dtype), x.ndim - mask.ndim)
    return jnp.where(lax.expand_dims(mask, range(mask.ndim, x.ndim)), value, x)


def _without_spare_axes(value: jax.Array, ndim: int) -> jax.Array:
    return value.reshape(value.shape[max(value.ndim - ndim, 0) :])


def _fits(value_shape: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    padded = (1,) * (len(value_shape) - len(shape)) + shape
    return all(side in (1, size) for side, size in zip(reversed(value_shape), reversed(padded), strict=False))


def storable(function: str, value: Any, dtype: DType) -> Any:
    """`value` as an operand to store in `dtype`. Raises if its kind, or a concrete integer, would change."""
    if type(value) in SCALAR_RANKS:
        check_same_kind(function, common_dtype(dtype, value), dtype)
        return scalar_as(function, value, dtype)
    if isinstance(value, list | tuple | range):
        value = jnp.asarray(value) if is_traced(value) else np.asarray(value) if len(value) else np.zeros(0, dtype)
    if not isinstance(value, jax.Array | np.ndarray | np.generic):
        raise TypeError(f"{function}: the value is of type {type(value).__name__}; it must be an array or a number")
    if value.dtype == dtype:
        return value
    check_same_kind(function, value.dtype, dtype)
    if isinstance(value, Tracer):
        return value
    if rank_of(dtype) == INTEGER and value.size and not np.can_cast(value.dtype, dtype):
        on_host = np.asarray(value)
        check_fits(function, int(on_host.min()), dtype)
        check_fits(function, int(on_host.max()), dtype)
    if isinstance(value, jax.Array):
        return value
    with np.errstate(over="ignore"):
        return value.astype(dtype)


def read(x: jax.Array, key: tuple[Any, ...]) -> jax.Array:
    """`x[key]`."""
    plan, starts, points, shape, count_axis = keys.parse([keys.as_entry(entry) for entry in key], x.shape)
    if count_axis is not None:
        raise keys.traced_mask_error()
    if isinstance(x, Tracer) and not points and (jax.enable_x64.value or x.dtype.itemsize <= 4):
        return strong(_getitem(x, starts, plan=plan, shape=shape))  # static slices batch and differentiate best
    return execute(_getitem, (x, digits.spell(starts, x), *points), {"plan": plan, "shape": shape})


def plan_write(x: jax.Array, key: tuple[Any, ...], value: Any) -> tuple[Formula, tuple[Any, ...], dict[str, Any]]:
    """Check `x[key] = value`, and give the formula that does it, its operands after `x`, and its options."""
    entries = [keys.as_entry(entry) for entry in key]
    value = storable("__setitem__", value, x.dtype)
    mask: Any = entries[0] if len(entries) == 1 else None
    if keys.is_mask(mask) and mask.shape == x.shape[: mask.ndim] and _fits(value.shape, x.shape[mask.ndim :]):
        return _setitem_where, (value, mask), {}  # every true element gets the same, so their number does not matter
    plan, starts, points, shape, count_axis = keys.parse(entries, x.shape)
    if count_axis is not None and ((1,) * len(shape) + value.shape)[count_axis - len(shape)] != 1:
        raise keys.traced_mask_error()
    if not _fits(value.shape, shape):
        raise ValueError(
            f"__setitem__: the value has shape {value.shape}, which does not broadcast to the selected shape {shape}"
        )
    return _setitem, (value, digits.spell(starts, x), *points), {"plan": plan, "shape": shape}
