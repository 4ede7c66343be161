"""NumPy's comparisons of whole arrays, and its conversions between flat indices and coordinates."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from apitensor._array.arguments.checks import Shape, as_shape, check_choice
from apitensor._array.arguments.intake import as_operand, promoted_dtype
from apitensor._array.boundary import ArrayLike, wrap_like
from apitensor._array.devices import committed_device
from apitensor._array.dtypes import (
    REAL,
    WIDE,
    DType,
    float32,
    float64,
    floating_dtype,
    index_dtype,
    promote_types,
    rank_of,
    working_dtype,
)
from apitensor._array.eager.dispatch import Operand, apply
from apitensor._array.execution import put
from apitensor._array.indexing.positions import checked_positions, position_dtype
from apitensor._standard.elementwise import add, multiply, subtract
from apitensor._standard.indexing import integer_operand
from apitensor._standard.mixed_integers import loses_digits, searching
from apitensor._standard.numpy_spellings import listed_as_array


def _isclose(
    a: jax.Array, b: jax.Array, rtol: jax.Array, atol: jax.Array, *, equal_nan: bool, dtype: DType
) -> jax.Array:
    a, b = a.astype(dtype), b.astype(dtype)
    working = working_dtype(floating_dtype(dtype))
    if rank_of(a.dtype) >= REAL or a.dtype == bool:
        return jnp.isclose(a.astype(working), b.astype(working), rtol, atol, equal_nan)
    # Subtract before converting, since float32 cannot tell large integers apart.
    distance = (jnp.maximum(a, b) - jnp.minimum(a, b)).astype(f"uint{8 * a.dtype.itemsize}")
    return distance.astype(working) <= atol + rtol * jnp.abs(b.astype(working))


def isclose(a: Operand, b: Operand, rtol: Operand = 1e-05, atol: Operand = 1e-08, equal_nan: bool = False) -> ArrayLike:
    """True where ``abs(a - b) <= atol + rtol * abs(b)``, or where both are the same infinity."""
    a, b = listed_as_array(a), listed_as_array(b)
    if loses_digits("isclose", a, b):
        return isclose(subtract(a, b), 0, 0, add(atol, multiply(rtol, abs(b))))
    dtype = promoted_dtype("isclose", a, b)
    real = float64 if dtype in WIDE else float32
    values = as_operand("isclose", a, dtype), as_operand("isclose", b, dtype)
    tolerances = as_operand("isclose", rtol, real), as_operand("isclose", atol, real)
    return apply(_isclose, *values, *tolerances, equal_nan=bool(equal_nan), dtype=dtype)


def allclose(
    a: Operand, b: Operand, rtol: Operand = 1e-05, atol: Operand = 1e-08, equal_nan: bool = False
) -> ArrayLike:
    """Whether `isclose` holds everywhere, as a 0-d boolean array."""
    return apply(jnp.all, isclose(a, b, rtol, atol, equal_nan))


def array_equal(a1: Operand, a2: Operand, equal_nan: bool = False) -> ArrayLike:
    """Whether two arrays have the same shape and elements, as a 0-d boolean array."""
    return searching(jnp.array_equal, listed_as_array(a1), listed_as_array(a2), equal_nan=bool(equal_nan))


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
