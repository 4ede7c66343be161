"""`x[key]` where it copies, and `x[key] = value`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from apitensor._array.arguments.intake import storable
from apitensor._array.eager.addresses import update_if_rare
from apitensor._array.eager.plans import store_if_recurring
from apitensor._array.expressions import as_slice_operation
from apitensor._array.indexing import keys, read_write
from apitensor._array.indexing.access import compute_on_views, read_now, store, taken
from apitensor._array.indexing.keys import Selection
from apitensor._array.indexing.read_write import Picking, picked_shape
from apitensor._array.indexing.views import View, are_same
from apitensor._array.masked import Masked, padded_like, traced_mask_error
from apitensor._array.operators import namespace
from apitensor._array.ownership import Handle, check_writable


def _getitem(view: View, *points: View, picking: Picking) -> jax.Array:
    return read_write.read(view, picking, [x.base for x in points])


def read(view: View, selection: Selection) -> jax.Array:
    """The one element of `view`, or those that the index arrays pick from it."""
    if selection.picking is None:
        return read_now(view)
    return compute_on_views(_getitem, (view, *selection.points), {"picking": selection.picking})


def _mask_axes(picking: Picking) -> tuple[range, range]:
    """The axes of a view that a mask takes, and where NumPy's rules put them."""
    return range(picking.axes[0], picking.axes[-1] + 1), range(picking.place, picking.place + len(picking.axes))


def _padded_shape(shape: tuple[int, ...], picking: Picking, mask: Any) -> tuple[int, ...]:
    return picked_shape(shape, picking, [jax.ShapeDtypeStruct((mask.size,), mask.dtype)])


def _getitem_padded(view: View, mask: View, *, picking: Picking) -> jax.Array:
    moved = jnp.moveaxis(read_write.read(view), *_mask_axes(picking))
    return moved.reshape(_padded_shape(view.shape, picking, mask))


def read_masked(view: View, selection: Selection) -> Masked:
    """What a traced mask picks from `view`."""
    picking: Any = selection.picking
    padded = compute_on_views(_getitem_padded, (view, selection.mask), {"picking": picking}, fixed=True)
    return Masked(padded, selection.mask, picking.place - padded.ndim)


def _setitem_padded(target: View, value: View, mask: View, *, picking: Picking) -> jax.Array:
    shape, (taken_axes, moved_axes) = _padded_shape(target.shape, picking, mask), _mask_axes(picking)
    _check_fits(value.shape, shape)
    old, new = jnp.moveaxis(read_write.read(target), taken_axes, moved_axes), read_write.read(value)
    new = jnp.broadcast_to(new.astype(old.dtype).reshape(new.shape[max(new.ndim - len(shape), 0) :]), shape)
    chosen = mask.base.reshape(mask.shape + (1,) * (len(shape) - picking.place - 1))
    merged = jnp.where(chosen, new.reshape(old.shape), old)
    return read_write.write(target, jnp.moveaxis(merged, moved_axes, taken_axes))


def _assign_masked(target: View, selection: Selection, value: Any) -> None:
    picking: Any = selection.picking
    axis = picking.place - len(_padded_shape(target.shape, picking, selection.mask))
    value = storable("__setitem__", padded_like(value, selection.mask, axis), target.dtype)
    store(_setitem_padded, target, (value, selection.mask), {"picking": picking}, fixed=True, any_sharding=True)


def _check_fits(value_shape: tuple[int, ...], shape: tuple[int, ...]) -> None:
    if not _fits(value_shape, shape):
        raise ValueError(
            f"__setitem__: the value has shape {value_shape}, which does not broadcast to the selected shape {shape}"
        )


def _setitem(target: View, value: View, *points: View, picking: Picking | None = None) -> jax.Array:
    positions = [x.base for x in points]
    _check_fits(value.shape, picked_shape(target.shape, picking, positions))
    return read_write.write(target, read_write.read(value), picking, positions)


def _assign(_: jax.Array, value: jax.Array) -> jax.Array:
    return value


def _setitem_where(target: View, value: View, mask: View) -> jax.Array:
    old, new, chosen = map(read_write.read, (target, value, mask))
    new = new.astype(old.dtype).reshape(new.shape[max(new.ndim - old.ndim + chosen.ndim, 0) :])
    return read_write.write(target, jnp.where(lax.expand_dims(chosen, range(chosen.ndim, old.ndim)), new, old))


def _fits(value_shape: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    padded = (1,) * (len(value_shape) - len(shape)) + shape
    return all(side in (1, size) for side, size in zip(reversed(value_shape), reversed(padded), strict=False))


def assign(x: Handle, key: Any, value: Any) -> None:
    """`x[key] = value`. Everything is checked before anything is written."""
    entries, shape = keys.as_entries(key), x.shape
    if not (is_masked := type(value) is Masked):
        value = storable("__setitem__", value, x.dtype)
    if len(entries) == 1 and keys.is_mask(mask := entries[0]) and not is_masked:  # noqa: SIM102
        # If every true element gets the same, their number does not matter.
        if mask.shape == shape[: mask.ndim] and _fits(value.shape, shape[mask.ndim :]):
            store(_setitem_where, x, (value, mask), {}, any_sharding=True)
            return
    layer, _, picking, points, mask = selection = keys.select(tuple(entries), shape)
    target = taken(x, layer)
    if mask is not None:
        _assign_masked(target, selection, value)
    elif is_masked:
        raise traced_mask_error()
    elif picking is not None:
        store(_setitem, target, (value, *points), {"picking": picking}, any_sharding=True)
    elif isinstance(value, Handle) and value._view is not None and are_same(value._view, target):
        check_writable(target)  # Python ends `x[key] += y` this way, when the work is done.
    elif store_if_recurring(_setitem, target, value):
        return
    elif operation := as_slice_operation(value, target):
        namespace.store_through_slices("__setitem__", *operation, target)
    elif not (target.shape and update_if_rare(_assign, target, (value,))):
        store(_setitem, target, (value,), {}, any_sharding=True)
