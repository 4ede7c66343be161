"""Eager elementwise work on small windows whose size keeps changing, as in a factorisation or a growing prefix.

Compiling a program takes as long as hundreds of calls on such a window. So after a few sizes an operation moves to a
slower program that takes sizes and strides as operands, until a size has come often enough to deserve its own. That
program works on a flat array whose spare places repeat the last element, and its result is a view of that array.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from apitensor._array import keys
from apitensor._array.access import compute, store, view_of
from apitensor._array.array import Array, wrap_result, wrap_view
from apitensor._array.barriers import hidden, kept_apart
from apitensor._array.dtypes import check_same_kind, int32
from apitensor._array.execution import Formula, name_of
from apitensor._array.ownership import glimpse, is_eager
from apitensor._array.windows import View, address, layers_of, narrowed, reshaped

_FIRST_SIZES = 3  # that get their own programs at once
_CALLS_WORTH_COMPILING = 256
_MOST_SIZES_COUNTED = 1024
_ROOMS = (1 << 8, 1 << 12, 1 << 14)
_CACHED_OPERATIONS = 256


class Addresses(NamedTuple):
    shape: tuple[int, ...]  # that the operands broadcast to
    room: int
    bases: list[Any]
    table: np.ndarray  # the number of elements and the shape, then for each operand its offset and strides


@functools.lru_cache(maxsize=_CACHED_OPERATIONS)
def _calls_by_size(*operation: Any) -> dict[tuple[tuple[int, ...], ...], int]:
    return {}


def is_rare_size(formula: Formula, operands: Sequence[Any]) -> bool:
    """Count a call, and tell whether it should do without a program of its own."""
    kinds, sizes, others, is_whole = [], [], [], True
    for x in operands:
        if type(x) is Array and (view := x._view) is not None and view.layers:
            first = view.layers[0].frame
            is_whole = is_whole and not first.open_axes
            kinds.append(first.kind)
            sizes.append(view.shape)
        else:
            others.append(x)
    if is_whole:
        return False
    calls, key = _calls_by_size(formula, *kinds, *[x.shape for x in others]), tuple(sizes)
    count = calls.get(key, _CALLS_WORTH_COMPILING if len(calls) < _FIRST_SIZES else 0)
    if count or len(calls) < _MOST_SIZES_COUNTED:
        calls[key] = count + 1
    return count < _CALLS_WORTH_COMPILING


def addresses(operands: Sequence[Any]) -> Addresses | None:
    """Where the operands' elements are, if the program for any size can take them."""
    if not is_eager():
        return None
    views = list(map(view_of, operands))
    try:
        shape = np.broadcast_shapes(*(view.shape for view in views))
    except ValueError:
        return None  # The usual program gives the error.
    if not 0 < (size := math.prod(shape)) <= _ROOMS[-1]:
        return None
    table = [[size, *shape]]
    for view in views:
        sharding = getattr(glimpse(view.base), "sharding", None)
        is_flat = view.base.size < 2**31 and (sharding is None or sharding.num_devices == 1)
        if view.part or not is_flat or (place := address(layers_of(view))) is None:
            return None
        strides = [0 if side == 1 else stride for side, stride in zip(view.shape, place[1], strict=True)]
        table.append([place[0], *[0] * (len(shape) - len(strides)), *strides])
    room = next(room for room in _ROOMS if size <= room)
    return Addresses(shape, room, [view.base for view in views], np.array(table, int32))


def _gathered(bases: Sequence[jax.Array], table: jax.Array, room: int) -> tuple[list[jax.Array], jax.Array]:
    """The elements of each operand, and the positions of the first one's."""
    rest = lax.min(lax.iota(int32, room), table[0, 0] - 1)
    positions = table[1:, :1]
    for axis in range(table.shape[1] - 1, 1, -1):
        rest, positions = (
            lax.div(rest, table[0, axis]),
            positions + table[1:, axis, None] * lax.rem(rest, table[0, axis]),
        )
    positions += table[1:, 1:2] * rest
    taken = [
        x.ravel().at[at].get(mode="promise_in_bounds") if x.ndim else x for x, at in zip(bases, positions, strict=True)
    ]
    return taken, positions[0]


@functools.cache
def _on_any_size(formula: Formula, in_place: bool) -> Formula:
    def into_new(*operands: jax.Array, room: int) -> jax.Array:
        return jnp.broadcast_to(formula(*_gathered(operands[:-1], operands[-1], room)[0]), (room,))

    def into_first(*views: View, room: int) -> jax.Array:
        *bases, table = (view.base for view in views)
        taken, positions = _gathered(bases, table, room)
        target, result = bases[0], formula(*taken)
        check_same_kind(f"in-place {name_of(formula)}", result.dtype, target.dtype)
        flat, result = kept_apart(target.ravel(), result.astype(target.dtype))
        return hidden(flat.at[positions].set(result, mode="promise_in_bounds")).reshape(target.shape)

    program: Callable[..., jax.Array] = into_first if in_place else into_new
    program.__name__ = formula.__name__
    return program


def elementwise(formula: Formula, operands: Sequence[Any]) -> Array:
    """`formula` of arrays and views, which it takes element by element."""
    if not (is_rare_size(formula, operands) and (found := addresses(operands))):
        return wrap_result(compute(formula, operands, {}))
    flat = wrap_result(compute(_on_any_size(formula, False), (*found.bases, found.table), {"room": found.room}))
    used = keys.parse([slice(math.prod(found.shape))], flat.shape).layer
    return wrap_view(reshaped(narrowed(View(flat), used), found.shape))


def update(formula: Formula, found: Addresses) -> None:
    """Store `formula` of the operands in the first of them, which has the shape that they broadcast to."""
    store(_on_any_size(formula, True), found.bases[0], (*found.bases[1:], found.table), {"room": found.room})
