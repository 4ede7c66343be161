"""`x[key]` where it copies, and `x[key] = value`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from apitensor._array.arguments.intake import storable
from apitensor._array.eager.addresses import update_if_rare
from apitensor._array.indexing import keys, read_write
from apitensor._array.indexing.access import compute_on_views, read_now, store, taken
from apitensor._array.indexing.keys import Selection
from apitensor._array.indexing.read_write import Picking, picked_shape
from apitensor._array.indexing.views import View, are_same
from apitensor._array.ownership import Handle, check_writable


def _getitem(view: View, *points: View, picking: Picking) -> jax.Array:
    return read_write.read(view, picking, [x.base for x in points])


def read(view: View, selection: Selection) -> jax.Array:
    """The one element of `view`, or those that the index arrays pick from it."""
    if selection.is_padded:
        raise keys.traced_mask_error()
    if selection.picking is None:
        return read_now(view)
    return compute_on_views(_getitem, (view, *selection.points), {"picking": selection.picking})


def _setitem(target: View, value: View, *points: View, picking: Picking | None = None) -> jax.Array:
    positions = [x.base for x in points]
    if not _fits(value.shape, shape := picked_shape(target.shape, picking, positions)):
        raise ValueError(
            f"__setitem__: the value has shape {value.shape}, which does not broadcast to the selected shape {shape}"
        )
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
    value = storable("__setitem__", value, x.dtype)
    if len(entries) == 1 and keys.is_mask(mask := entries[0]):  # noqa: SIM102
        # If every true element gets the same, their number does not matter.
        if mask.shape == shape[: mask.ndim] and _fits(value.shape, shape[mask.ndim :]):
            store(_setitem_where, x, (value, mask), {}, any_sharding=True)
            return
    layer, _, picking, points, is_padded = keys.parse(entries, shape)
    target = taken(x, layer)
    if picking is not None:
        ndim = len(picked_shape(target.shape, picking, points))
        if is_padded and ((1,) * ndim + value.shape)[picking.place - ndim] != 1:
            raise keys.traced_mask_error()
        store(_setitem, target, (value, *points), {"picking": picking}, any_sharding=True)
    elif isinstance(value, Handle) and value._view is not None and are_same(value._view, target):
        check_writable(target)  # Python ends `x[key] += y` this way, when the work is done.
    elif not (target.shape and update_if_rare(_assign, target, (value,))):
        store(_setitem, target, (value,), {}, any_sharding=True)
