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
)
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
from apitensor._numpy.lists import listed_as_array
from apitensor._standard.indexing import integer_operand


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
