"""NumPy's indexing routines."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from apitensor._array.arguments.checks import (
    Shape,
    as_shape,
    check_choice,
    resolve_axis,
)
from apitensor._array.arguments.intake import as_operand, peek_array, promoted_dtype
from apitensor._array.array import Array
from apitensor._array.boundary import ArrayLike, wrap_like
from apitensor._array.devices import committed_device
from apitensor._array.dtypes import (
    DType,
    index_dtype,
    promote_types,
)
from apitensor._array.eager.dispatch import apply
from apitensor._array.execution import put
from apitensor._array.indexing.positions import checked_positions, position_dtype
from apitensor._numpy.lists import as_arrays, listed_as_array, listed_as_arrays, listed_as_indices, on_host
from apitensor._numpy.manipulation import ravel
from apitensor._numpy.wrapping import Data, Out, stored
from apitensor._standard import indexing
from apitensor._standard.conversion import asarray
from apitensor._standard.data_types import astype
from apitensor._standard.indexing import integer_operand
from apitensor._standard.manipulation import broadcast_arrays, expand_dims, squeeze, stack
from apitensor._standard.searching import where

Mode = Literal["raise", "wrap", "clip"]


def _flat_dtype(shape: tuple[int, ...]) -> DType:
    return promote_types(index_dtype(), position_dtype((math.prod(shape),)))


def _strides(shape: tuple[int, ...], order: str) -> list[int]:
    return [math.prod(shape[axis + 1 :] if order == "C" else shape[:axis]) for axis in range(len(shape))]


def _within(function: str, argument: str, x: Any, size: int, mode: str, dtype: DType) -> Any:
    """Integers in `dtype`, brought into ``range(size)`` by `mode`. Traced ones that "raise" refuses stay outside."""
    value = integer_operand(function, argument, listed_as_array(x))
    if isinstance(value, Tracer):
        if mode == "wrap":
            value = value if value.dtype.itemsize > dtype.itemsize else value.astype(promote_types(value.dtype, dtype))
            return (value % size).astype(dtype)
        value = checked_positions(value, size, 0, dtype)
        return value if mode == "raise" else jnp.clip(value, 0, size - 1)
    host = np.asarray(value, None if value.dtype == np.uint64 else np.int64)
    if host.size and mode == "raise" and not 0 <= host.min() <= host.max() < size:
        raise ValueError(
            f"{function}: {argument} holds values from {host.min()} to {host.max()}; they must be from 0 to {size - 1}"
        )
    host = np.asarray(host % size if mode == "wrap" else np.clip(host, 0, max(size - 1, 0)), dtype)
    return host if committed_device(value) is None else put(function, host, value.device)


def _unravel_index(flat: jax.Array, *, shape: tuple[int, ...], order: str) -> tuple[jax.Array, ...]:
    inside = (flat >= 0) & (flat < math.prod(shape))
    return tuple(
        jnp.where(inside, flat // stride % size, jnp.iinfo(flat.dtype).min)
        for stride, size in zip(_strides(shape, order), shape, strict=True)
    )


def unravel_index(indices: int | ArrayLike, shape: Shape, order: Literal["C", "F"] = "C") -> tuple[ArrayLike, ...]:
    """The coordinates in `shape` of flat indices. One out of range raises, or if traced gives the lowest integer."""
    check_choice("unravel_index", "order", order, ("C", "F"))
    shape = as_shape("unravel_index", shape)
    flat = _within("unravel_index", "indices", indices, math.prod(shape), "raise", _flat_dtype(shape))
    return tuple(wrap_like(part, indices) for part in apply(_unravel_index, flat, shape=shape, order=order))


def _ravel_multi_index(*coordinates: jax.Array, shape: tuple[int, ...], order: str) -> jax.Array:
    flat, inside = jnp.zeros((), coordinates[0].dtype), jnp.ones((), bool)
    for coordinate, stride, size in zip(coordinates, _strides(shape, order), shape, strict=True):
        flat, inside = flat + coordinate * stride, inside & (coordinate >= 0) & (coordinate < size)
    return jnp.where(inside, flat, jnp.iinfo(flat.dtype).min)


def ravel_multi_index(
    multi_index: Sequence[int | ArrayLike] | ArrayLike,
    dims: Shape,
    mode: str | Sequence[str] = "raise",
    order: Literal["C", "F"] = "C",
) -> ArrayLike:
    """The inverse of `unravel_index`. `mode` is ``"raise"``, ``"wrap"`` or ``"clip"``, for all axes or for each."""
    function = "ravel_multi_index"
    check_choice(function, "order", order, ("C", "F"))
    shape, given = as_shape(function, dims, "dims"), list(multi_index)
    modes = [mode] * len(shape) if isinstance(mode, str) else list(mode)
    if not len(given) == len(modes) == len(shape) > 0 or 0 in shape:
        raise ValueError(
            f"{function}: multi_index has {len(given)} entries, mode {len(modes)} and dims is {shape}; "
            "each needs one entry for each axis, and no axis may be empty"
        )
    coordinates = []
    for coordinate, size, how in zip(given, shape, modes, strict=True):
        check_choice(function, "mode", how, ("raise", "wrap", "clip"))
        coordinates.append(_within(function, "multi_index", coordinate, size, how, _flat_dtype(shape)))
    return wrap_like(apply(_ravel_multi_index, *coordinates, shape=shape, order=order), *given)


def by_mode(function: str, indices: Any, size: int, mode: Mode) -> Any:
    """Indices after ``"wrap"`` or ``"clip"`` has brought them into ``range(size)``. ``"raise"`` leaves them be."""
    check_choice(function, "mode", mode, ("raise", "wrap", "clip"))
    indices = listed_as_indices(indices)
    if mode == "raise" or size == 0:
        return indices
    return _like_indices(_within(function, "indices", indices, size, mode, _flat_dtype((size,))), indices)


def _like_indices(positions: Any, indices: Any) -> Any:
    return asarray(positions) if isinstance(indices, Array) else positions


def take(x: Data, indices: Data, axis: int | None = None, out: Out = None, mode: Mode = "raise") -> Any:
    """The entries of `x` at `indices` along `axis`, or of the flattened `x`.

    A concrete index out of range raises `IndexError`; a traced one gives NaN, or JAX's fill value for other dtypes.
    """
    shape = (x if type(x) is Array else peek_array("take", x := listed_as_array(x))).shape
    if axis is None and len(shape) != 1:
        x, shape = ravel(x), (math.prod(shape),)
    if mode != "raise":
        indices = by_mode("take", indices, shape[resolve_axis("take", axis or 0, len(shape))], mode)
    return stored("take", indexing.take(x, listed_as_indices(indices), axis=axis), out)


def compress(condition: Data, a: Data, axis: int | None = None, out: Out = None) -> Any:
    """The entries of `a` along `axis` for which the vector `condition`, which must be concrete, is true."""
    if (mask := on_host("compress", "condition", condition)).ndim != 1:
        raise ValueError(f"compress: condition has shape {mask.shape}; it must have one axis")
    return take(a, _like_indices(np.flatnonzero(mask), condition), axis, out)


def extract(condition: Data, arr: Data) -> Any:
    """`compress`, with both arrays flattened."""
    return take(arr, _like_indices(np.flatnonzero(on_host("extract", "condition", condition)), condition))


def choose(a: Data, choices: Data, out: Out = None, mode: Mode = "raise") -> Any:
    """For each integer in `a`, the element at that place of the choice that it names."""
    check_choice("choose", "mode", mode, ("raise", "wrap", "clip"))
    a, *choices = listed_as_arrays(a, *choices)
    a = astype(a, int) if peek_array("choose", a).dtype == bool else a
    picks = _like_indices(_within("choose", "a", a, len(choices), mode, index_dtype()), a)
    dtype = promoted_dtype("choose", *choices)
    picks, *choices = broadcast_arrays(picks, *(as_operand("choose", x, dtype) for x in choices))
    picks = where(picks < 0, len(choices), picks)  # A traced one must not count from the end.
    return stored("choose", squeeze(indexing.take_along_axis(stack(choices), expand_dims(picks, 0), 0), 0), out)


def _select(default: jax.Array, *pairs: jax.Array, dtype: DType) -> jax.Array:
    return jnp.select(pairs[::2], [x.astype(dtype) for x in pairs[1::2]], default.astype(dtype))


def select(condlist: Data, choicelist: Data, default: Data = 0) -> Any:
    """At each place, the element of the first choice whose condition holds there, or else `default`."""
    if not len(condlist) == len(choicelist) > 0:
        raise ValueError(f"select: there are {len(condlist)} conditions and {len(choicelist)} choices; give as many")
    conditions, choices = as_arrays("select", *condlist), listed_as_arrays(default, *choicelist)
    if wrong := [x.dtype for x in conditions if x.dtype != bool]:
        raise TypeError(f"select: a condition has dtype {wrong[0]}; each must be boolean")
    dtype = promoted_dtype("select", *choices)
    default, *choices = (as_operand("select", x, dtype) for x in choices)
    return apply(_select, default, *(x for pair in zip(conditions, choices, strict=True) for x in pair), dtype=dtype)
