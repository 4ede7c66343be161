"""`reduce`, `accumulate` and `at` for any elementwise function of JAX arrays."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from apitensor._array.arguments.checks import Axes, as_axes, resolve_axes, resolve_axis
from apitensor._array.arguments.intake import storable
from apitensor._array.array import Array
from apitensor._array.dtypes import INTEGER, REAL, DTypeLike, check_same_kind, rank_of, working_dtype
from apitensor._array.eager.dispatch import apply
from apitensor._array.indexing.positions import position_dtype
from apitensor._numpy import reductions
from apitensor._numpy.lists import listed_as_array
from apitensor._numpy.statistics import weigh_bins
from apitensor._numpy.wrapping import Data, on_arrays
from apitensor._standard.creation import arange
from apitensor._standard.manipulation import broadcast_to

Elementwise: TypeAlias = Callable[..., Any]

IDENTITIES: dict[str, Any] = {
    **dict.fromkeys(("add", "bitwise_or", "bitwise_xor", "gcd", "hypot"), 0),
    **dict.fromkeys(("logical_or", "logical_xor"), False),
    **dict.fromkeys(("logaddexp", "logaddexp2"), -math.inf),
    "bitwise_and": -1,
    "logical_and": True,
    "multiply": 1,
}
_ASSOCIATIVE = {*IDENTITIES, "maximum", "minimum", "fmax", "fmin", "lcm"}
_TOTALS = {"add": (reductions.sum, reductions.cumsum), "multiply": (reductions.prod, reductions.cumprod)}
_EXTREMES = {"maximum": reductions.max, "minimum": reductions.min}
_TRUTHS = {"logical_and": reductions.all, "logical_or": reductions.any}
_SCATTERS = {"multiply": "multiply", "maximum": "max", "minimum": "min"}
# `at` sorts the positions, rather than pass over the array, if that has so many elements for each of them.
_SPARSE = 64


def _accumulate(x: jax.Array, *, function: Elementwise, axis: int) -> jax.Array:
    name, dtype = function.__name__, jax.eval_shape(function, x, x).dtype
    if rank_of(dtype) < rank_of(x.dtype) and not name.startswith("logical"):
        raise TypeError(f"{name}: the array has dtype {x.dtype}; to be its own next operand it must be {dtype}")
    x = jnp.moveaxis(x.astype(working_dtype(dtype)), axis, 0)
    if name in _ASSOCIATIVE:
        x = lax.associative_scan(function, x)
    elif len(x):
        x = jnp.concatenate([x[:1], lax.scan(lambda total, term: (function(total, term),) * 2, x[0], x[1:])[1]])
    return jnp.moveaxis(x, 0, axis).astype(dtype)


@on_arrays
def accumulate(function: Elementwise, x: Data, axis: int, dtype: DTypeLike | None) -> Any:
    axis = resolve_axis(f"{function.__name__}.accumulate", axis, x.ndim)
    if function.__name__ in _TOTALS:
        return _TOTALS[function.__name__][1](x, axis, dtype)
    return apply(_accumulate, x if dtype is None else x.astype(dtype), function=function, axis=axis)


def _reduce(x: jax.Array, *first: jax.Array, function: Elementwise, axes: tuple[int, ...], keepdims: bool) -> jax.Array:
    kept = [side for axis, side in enumerate(x.shape) if axis not in axes]
    terms = jnp.moveaxis(x, axes, range(len(axes))).reshape(math.prod(x.shape[axis] for axis in axes), *kept)
    terms = jnp.concatenate([*(jnp.full((1, *kept), value, x.dtype) for value in first), terms])
    total = _accumulate(terms, function=function, axis=0)[-1]
    return lax.expand_dims(total, axes) if keepdims else total


@on_arrays
def reduce(
    function: Elementwise, x: Data, axis: Axes, dtype: DTypeLike | None, keepdims: bool, initial: Any, where: Any
) -> Any:
    if (name := function.__name__) in _TOTALS:
        return _TOTALS[name][0](x, axis, dtype, None, keepdims, initial, where)
    x, method = x if dtype is None else x.astype(dtype), f"{name}.reduce"
    if name in _EXTREMES:
        return _EXTREMES[name](x, axis, None, keepdims, initial, where)
    if name in _TRUTHS and initial is None:
        return _TRUTHS[name](x, axis, None, keepdims, where=where)
    axes = resolve_axes(method, as_axes(method, axis), x.ndim)
    if len(axes) > 1 and name not in _ASSOCIATIVE:
        raise ValueError(f"{method}: axis is {axis}; the order matters here, so it must be one axis")
    identity = IDENTITIES.get(name)
    if identity == -math.inf and rank_of(x.dtype) < REAL:
        x = x * 1.0
    elif type(identity) is int:
        identity = np.asarray(identity).astype(x.dtype)  # -1 sets every bit
    is_empty = any(x.shape[axis] == 0 for axis in axes)
    if identity is None and (where is not True or (is_empty and initial is None)):
        raise ValueError(f"{method}: {name} has no identity, so it takes no where, and needs an element or initial")
    initial = identity if initial is None and is_empty else initial
    first = [] if initial is None else [storable(method, initial, x.dtype)]
    x = reductions.filled(method, x, where, identity)
    return apply(_reduce, x, *first, function=function, axes=axes, keepdims=bool(keepdims))


def _at(
    old: jax.Array, values: jax.Array, *coordinates: jax.Array, function: Elementwise, nin: int, shape: tuple[int, ...]
) -> jax.Array:
    """For each selected element, what it is once every selection of it has had its turn."""
    name, length = function.__name__, math.prod(shape)
    slots, inside = jnp.zeros(old.shape, position_dtype((length + 1,))), jnp.ones(old.shape, bool)
    for coordinate, side in zip(coordinates, shape, strict=True):
        slots, inside = slots * side + coordinate, inside & (coordinate >= 0)
    slots = jnp.where(inside, slots, length).ravel()  # What a traced index misses goes to a spare slot.
    if length > _SPARSE * old.size:
        slots, length = jnp.searchsorted(jnp.sort(slots), slots), old.size
    before, values = old.ravel(), jnp.broadcast_to(values, old.shape).ravel()
    if name in ("add", "subtract") and rank_of(old.dtype) >= INTEGER:
        terms = values.astype(working_dtype(old.dtype))
        if rank_of(old.dtype) >= REAL:
            totals = weigh_bins(terms, slots, length=length + 1)
        else:
            totals = jnp.zeros(length + 1, old.dtype).at[slots].add(terms)
        return function(before, totals[slots]).astype(old.dtype).reshape(old.shape)

    def step(state: jax.Array, turn: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        new = function(*(state[turn[0]], turn[1])[:nin])
        check_same_kind(f"{name}.at", new.dtype, old.dtype)
        return state.at[turn[0]].set(new.astype(old.dtype)), None

    state, values = jnp.zeros(length + 1, old.dtype).at[slots].set(before), values.astype(old.dtype)
    if name in _SCATTERS and rank_of(old.dtype) >= INTEGER:
        state = getattr(state.at[slots], _SCATTERS[name])(values)
    else:
        state = lax.scan(step, state, (slots, values))[0]
    return state[slots].reshape(old.shape)


def at(function: Elementwise, a: Array, key: Any, *operands: Any) -> None:
    name = f"{function.__name__}.at"
    old = a[key]
    values = broadcast_to(storable(name, listed_as_array(operands[0]) if operands else False, a.dtype), old.shape)
    if old.size == 0:
        return
    lines = (arange(side)[(..., *[None] * (a.ndim - axis - 1))] for axis, side in enumerate(a.shape))
    coordinates = [broadcast_to(line, a.shape)[key] for line in lines]
    a[key] = apply(_at, old, values, *coordinates, function=function, nin=1 + len(operands), shape=a.shape)
