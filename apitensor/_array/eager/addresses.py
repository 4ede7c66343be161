"""Windows whose sizes are operands, so that one program serves every size in a bucket.

Such a program finds each element from its window's offset and strides, which is slower than a slice of a fixed size. It
works on a flat array whose spare places repeat the last element.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from apitensor._array.dtypes import check_same_kind, int32
from apitensor._array.eager.size_buckets import SizeHistory, bucket_of
from apitensor._array.execution import Formula, name_of, specialised
from apitensor._array.indexing.access import store, view_of
from apitensor._array.indexing.barriers import hidden, kept_apart
from apitensor._array.indexing.strides import address
from apitensor._array.indexing.views import View, layers_of
from apitensor._array.ownership import Handle, check_writable, is_eager, peek_buffer

_SMALLEST_BUCKET, _LARGEST_BUCKET, _BUCKET_FACTOR = 1 << 8, 1 << 20, 8
_COST_OF_AN_ELEMENT = 128  # bytes that pass through the host while one is gathered, with its share of the spare ones
_MOST_SIZES = 1024

_history = SizeHistory(first=3, calls=256, most=_MOST_SIZES)


class Addresses(NamedTuple):
    shape: tuple[int, ...]  # that the operands broadcast to
    bucket: int
    bases: list[Any]
    table: np.ndarray  # the number of elements and the shape, then for each operand its offset and strides


def is_rare_size(formula: Formula, operands: Sequence[Any]) -> bool:
    """Count a call, and tell whether it should do without a program of its own."""
    kinds, sizes, is_whole = [formula], [], True
    for x in operands:
        view = x._view if isinstance(x, Handle) else x
        if type(view) is View and view.layers:
            first = view.layers[0].frame
            is_whole = is_whole and not first.open_axes
            kinds.append(first.kind)  # type: ignore[arg-type]
            sizes.append(view.shape)
        else:
            kinds.append(x.shape)
    return not is_whole and _history.is_rare(tuple(kinds), tuple(sizes), _cost(*sizes))


@functools.lru_cache(maxsize=_MOST_SIZES)
def _cost(*shapes: tuple[int, ...]) -> int:
    """Of gathering as many elements as windows of these shapes broadcast to."""
    return _COST_OF_AN_ELEMENT * math.prod(map(max, itertools.zip_longest(*map(reversed, shapes), fillvalue=1)))


def is_unsharded(x: Any) -> bool:
    sharding = getattr(peek_buffer(x), "sharding", None)
    return sharding is None or sharding.num_devices == 1


def flat_address(view: View) -> tuple[int, list[int]] | None:
    """The offset and strides of a view in its flattened base, if a program can gather by them."""
    return address(layers_of(view)) if not view.part and view.base.size < 2**31 and is_unsharded(view.base) else None


def addresses(operands: Sequence[Any]) -> Addresses | None:
    """Where the operands' elements are, if the program for a bucket can take them."""
    if not is_eager():
        return None
    views = list(map(view_of, operands))
    try:
        shape = np.broadcast_shapes(*(view.shape for view in views))
    except ValueError:
        return None  # The usual program gives the error.
    if not 0 < (size := math.prod(shape)) <= _LARGEST_BUCKET:
        return None
    table = [[size, *shape]]
    for view in views:
        if (place := flat_address(view)) is None:
            return None
        strides = [0 if side == 1 else stride for side, stride in zip(view.shape, place[1], strict=True)]
        table.append([place[0], *[0] * (len(shape) - len(strides)), *strides])
    bucket = bucket_of(size, _SMALLEST_BUCKET, _BUCKET_FACTOR)
    return Addresses(shape, bucket, [view.base for view in views], np.array(table, int32))


def elements_at(base: jax.Array, positions: jax.Array) -> jax.Array:
    return base.ravel().at[positions].get(mode="promise_in_bounds")


def gathered(bases: Sequence[jax.Array], table: jax.Array, bucket: int) -> tuple[list[jax.Array], jax.Array]:
    """The elements of each operand, and the positions of the first one's."""
    rest = lax.min(lax.iota(int32, bucket), table[0, 0] - 1)
    positions = table[1:, :1]
    for axis in range(table.shape[1] - 1, 1, -1):
        positions += table[1:, axis, None] * lax.rem(rest, table[0, axis])
        rest = lax.div(rest, table[0, axis])
    positions += table[1:, 1:2] * rest
    return [elements_at(x, at) if x.ndim else x for x, at in zip(bases, positions, strict=True)], positions[0]


def _update(formula: Formula, *views: View, bucket: int) -> jax.Array:
    *bases, table = (view.base for view in views)
    taken, positions = gathered(bases, table, bucket)
    target, result = bases[0], formula(*taken)
    check_same_kind(f"in-place {name_of(formula)}", result.dtype, target.dtype)
    flat, result = kept_apart(target.ravel(), result.size, lambda _: result.astype(target.dtype))
    return hidden(flat.at[positions].set(result, mode="promise_in_bounds")).reshape(target.shape)


def update_if_rare(formula: Formula, target: Handle | View, operands: Sequence[Any]) -> bool:
    """Store the elementwise ``formula(target, *operands)`` in `target` if its size is rare, and tell if it was."""
    found = is_rare_size(formula, (target, *operands)) and addresses((target, *operands))
    if not found or found.shape != target.shape:
        return False
    check_writable(target)
    store(specialised(_update, formula), found.bases[0], (*found.bases[1:], found.table), {"bucket": found.bucket})
    return True
