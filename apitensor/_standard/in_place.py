"""The in-place operators. They keep the array's shape and dtype, and other threads see each as one step."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from apitensor._array import ownership
from apitensor._array.arguments.intake import as_operand, is_tracer, promoted_dtype, storable
from apitensor._array.array import Array, wrap, wrap_view
from apitensor._array.boundary import unwrap
from apitensor._array.dtypes import COMPLEX, INTEGER, NARROW, WIDE, check_same_kind, rank_of
from apitensor._array.eager.addresses import update_if_rare
from apitensor._array.execution import Formula, specialised
from apitensor._array.expressions import as_slice_operation
from apitensor._array.indexing import read_write
from apitensor._array.indexing.access import overlaps, store
from apitensor._array.indexing.views import View
from apitensor._array.masked import Masked, update_masked
from apitensor._array.operators import namespace
from apitensor._standard.elementwise import LARGEST_UNROLLED_POWER


def in_place(name: str, x: Array, other: Any) -> Array:
    """Store the namespace's ``name(x, other)`` in `x`, and give `x`. As in NumPy, a scalar gives a new array."""
    if type(x) is Masked:
        return update_masked(name, x, other)
    if ownership.is_scalar(x):
        return getattr(namespace, name)(x, other)
    _update(name, x, other)
    return x


def _update(name: str, x: Array, other: Any) -> None:
    if (old := x._value) is not None:  # The usual case takes no lock while it computes.
        new = getattr(namespace, name)(x, other)
        if new._value is None or new._value.aval is not old.aval:
            new = _fitted(name, new, old)
        if ownership.replace_if_unchanged(x, old, new):
            return
    elif x._view is not None and as_slice_operation(other, x._view):
        x[...] = getattr(namespace, name)(x, other)
        return
    elif x._view is not None and name != "matmul":
        exponent = other if name == "pow" and type(other) is int else None
        operand = as_operand(name, other, promoted_dtype(name, x, other))
        # Integers of another dtype may not fit, and a negative exponent may have to be refused.
        if rank_of(operand.dtype) != INTEGER or (operand.dtype == x.dtype and (exponent or 0) >= 0):
            _through_view(name, x, operand, exponent)
            return
    base = ownership.base_of(x)
    ownership.check_writable(x)
    bases = (base, ownership.base_of(other)) if type(other) is Array else (base,)
    ownership.holding(bases, _in_two_steps, name, x, other)


def store_through_slices(name: str, function: Callable[..., jax.Array], operands: list[Array], target: View) -> None:
    """Store the elementwise ``function(*operands)`` in `target`, as one slice operation."""
    from apitensor.slices._operations import apply_as  # Importing the family takes half as long as the namespace.

    apply_as(name, function, operands, wrap_view(target))


def _fitted(name: str, result: Array, like: Any) -> Array:
    """`result`, in a buffer of its own, as the new elements of an array with the shape and dtype of `like`."""
    value = unwrap(result)
    if value.shape != like.shape:
        raise _other_shape(name, value.shape, like.shape)
    if value.dtype is like.dtype:
        return wrap(value)
    storable(f"in-place {name}", value, like.dtype)
    return wrap(value).astype(like.dtype)


def _in_two_steps(name: str, x: Array, other: Any) -> None:
    new = _fitted(name, getattr(namespace, name)(x, other), x)
    if x._view is None:
        ownership.replace(x, unwrap(new))
    else:
        x[...] = new


def _other_shape(name: str, given: tuple[int, ...], shape: tuple[int, ...]) -> ValueError:
    return ValueError(f"in-place {name}: the result has shape {given}; it must keep the shape {shape}")


def _through_view(name: str, x: Array, other: Any, exponent: int | None) -> None:
    """One program reads the window, computes and writes."""
    unrolled = exponent if exponent is not None and 0 <= exponent <= LARGEST_UNROLLED_POWER else None
    operands = (other,) if unrolled is None else ()
    elementwise = specialised(_elementwise, name, unrolled)
    if update_if_rare(elementwise, x, operands):
        return
    # XLA can fuse the making of a traced operand into the update, which it could not into a kernel.
    fuses = is_tracer(other) and other.ndim > 0 and getattr(other, "_view", None) is None
    options = {"overlaps": overlaps(x, operands), "fuses": fuses}
    store(specialised(_updated, elementwise), x, operands, options, fixed=True, any_sharding=True)


def _elementwise(name: str, exponent: int | None, x: jax.Array, *other: jax.Array) -> jax.Array:
    return getattr(namespace, name)(x, *other or [exponent])


def _updated(elementwise: Formula, target: View, *operands: View, overlaps: bool, fuses: bool) -> jax.Array:
    name = elementwise.__name__
    if (shape := np.broadcast_shapes(target.shape, *(x.shape for x in operands))) != target.shape:
        raise _other_shape(name, shape, target.shape)
    if fuses or not _suits_slices(target):
        return _through_xla(f"in-place {name}", elementwise, target, operands)
    from apitensor.slices._in_place import update  # Importing the family takes half as long as the namespace.

    return update(f"in-place {name}", elementwise, target, list(operands), overlaps)


def _suits_slices(target: View) -> bool:
    """A whole array gains nothing from the kernel, which also lacks some dtypes and would gather a sharded axis."""
    has_kernel = target.dtype in NARROW | WIDE and rank_of(target.base.dtype) != COMPLEX
    mesh = jax.typeof(target.base).sharding.mesh
    is_sharded = any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)
    return target.size < target.base.size and has_kernel and not is_sharded


def _through_xla(name: str, function: Callable[..., jax.Array], target: View, operands: tuple[View, ...]) -> jax.Array:
    result = function(*map(read_write.read, (target, *operands)))
    check_same_kind(name, result.dtype, target.dtype)
    return read_write.write(target, result)
