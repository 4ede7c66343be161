"""Eager results from windows whose size keeps changing, as in a factorisation or a growing prefix.

After a few sizes, an operation moves to the program for a size bucket. Its result is then a view of a larger array.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from apitensor._array.array import Array, wrap_result, wrap_view
from apitensor._array.dtypes import int32
from apitensor._array.eager.addresses import addresses, elements_at, flat_address, gathered, is_rare_size, is_unsharded
from apitensor._array.eager.plans import computed_if_recurring
from apitensor._array.eager.size_buckets import bucket_of
from apitensor._array.execution import Formula, specialised
from apitensor._array.indexing import keys
from apitensor._array.indexing.access import compute, view_of
from apitensor._array.indexing.views import View, narrowed, reshaped
from apitensor._array.ownership import is_eager, mark_padded, size_in_use

# For each axis of an operand that is summed over. A sum is padded in every call, so its largest bucket is small.
_SHORTEST_SIDE, _MOST_SUMMED = 64, 1 << 16

_Shapes = tuple[tuple[int, ...], ...]


def _used_part(flat: jax.Array, shape: tuple[int, ...]) -> Array:
    base, size = wrap_result(flat), math.prod(shape)
    mark_padded(base, size)
    return wrap_view(reshaped(narrowed(View(base), keys.parse([slice(size)], flat.shape).layer), shape))


def _on_flat_bucket(formula: Formula, *operands: jax.Array, bucket: int, **options: Any) -> jax.Array:
    first, *others = gathered(operands[:-1], operands[-1], bucket)[0]
    return formula(jnp.broadcast_to(first, (bucket,)), *others, **options)


def _computed_if_rare(formula: Formula, operands: Sequence[Any], **options: Any) -> tuple[Any, Any] | None:
    """The result of `formula` on flat operands whose spare places repeat the last element, and their true shape."""
    if not (is_rare_size(formula, operands) and (found := addresses(operands))):
        return None
    options["bucket"] = found.bucket
    return compute(specialised(_on_flat_bucket, formula), (*found.bases, found.table), options), found.shape


def elementwise(formula: Formula, operands: Sequence[Any]) -> Array:
    """`formula` of arrays and views, which it takes element by element."""
    if (result := computed_if_recurring(formula, operands)) is not None:
        return wrap_result(result)
    computed = _computed_if_rare(formula, operands)
    return _used_part(*computed) if computed else wrap_result(compute(formula, operands, {}))


def searched(formula: Formula, x: Array, **options: Any) -> Array:
    """A reduction of a view to 0-d, such as `max` or `argmax`, that repeats of the last element do not change."""
    computed = _computed_if_rare(formula, (x,), **options)
    return wrap_result(computed[0] if computed else compute(formula, (x,), options))


def _is_cut(view: View) -> bool:
    """Whether an axis of the view is a part of one of its base. Cutting off the spare places of a bucket is no cut."""
    used = size_in_use(view.base)
    for depth, (frame, _) in enumerate(view.layers):
        for cut, side in zip(frame.cuts, frame.source, strict=True):
            if cut.axis is not None and cut.size != (used if used and not depth else side):
                return True
    return False


@functools.cache
def _summing(formula: Formula) -> tuple[Formula, Formula]:
    """Two programs that pad the operands, one for a size and one for a bucket. From the barrier on they agree."""

    def for_one_size(*operands: jax.Array, buckets: _Shapes, **options: Any) -> jax.Array:
        padded = [jnp.pad(x, [(0, n) for n in np.subtract(y, x.shape)]) for x, y in zip(operands, buckets, strict=True)]
        result = lax.optimization_barrier(formula(*lax.optimization_barrier(padded), **options))
        return result[tuple(map(slice, _result_shape([x.shape for x in operands])))]

    def for_a_bucket(*operands: jax.Array, buckets: _Shapes, **options: Any) -> jax.Array:
        padded, table = [], iter(operands[-1])
        for base, bucket in zip(operands, buckets, strict=False):
            positions, inside = next(table), jnp.ones((), bool)
            for axis in range(len(bucket)):
                place, size, stride = lax.broadcasted_iota(int32, bucket, axis), next(table), next(table)
                positions, inside = positions + stride * lax.min(place, size - 1), inside & (place < size)
            padded.append(jnp.where(inside, elements_at(base, positions), jnp.zeros((), base.dtype)))
        return formula(*lax.optimization_barrier(padded), **options)

    for_one_size.__name__ = for_a_bucket.__name__ = formula.__name__
    return for_one_size, for_a_bucket


def _result_shape(shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    return (*shapes[0][:-1], *shapes[-1][1:])


def summed(formula: Formula, operands: Sequence[Any], **options: Any) -> Array | None:
    """A sum of a vector, or its product with a vector or a matrix, if one of them is a small window. Else None.

    The order of a sum follows from its length, and must not depend on earlier calls. So these are always summed at the
    length of their bucket, with zeros after their elements.
    """
    if not any(type(x) is Array and x._view is not None and _is_cut(x._view) for x in operands) or not is_eager():
        return None
    if any(type(x) is not Array or x.dtype != operands[0].dtype for x in operands):
        return None
    views, shapes = list(map(view_of, operands)), [x.shape for x in operands]
    if list(map(len, shapes)) not in ([1], [1, 1], [2, 1], [1, 2]) or shapes[0][-1] != shapes[-1][0]:
        return None
    factor = 2 if _result_shape(shapes) else 4  # A matrix is padded along both axes.
    buckets = tuple(tuple(bucket_of(side, _SHORTEST_SIDE, factor) for side in shape) for shape in shapes)
    if max(map(math.prod, buckets)) > _MOST_SUMMED or not all(x.size and is_unsharded(x.base) for x in views):
        return None
    (for_one_size, for_a_bucket), options["buckets"] = _summing(formula), buckets
    if not is_rare_size(formula, operands) or None in (places := list(map(flat_address, views))):
        return wrap_result(compute(for_one_size, operands, options))
    table: list[int] = []
    for (offset, strides), shape in zip(places, shapes, strict=True):  # type: ignore[misc]
        table += [offset, *(number for pair in zip(shape, strides, strict=True) for number in pair)]
    result = compute(for_a_bucket, (*(x.base for x in views), np.array(table, int32)), options)
    return _used_part(result, _result_shape(shapes)) if result.ndim else wrap_result(result)
