"""Index arithmetic on Python integers and on arrays. Counts are never negative, so no instruction handles a sign."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

Index = jax.Array | int


def all_of(*masks: jax.Array | None) -> jax.Array | None:
    """The conjunction of the masks; None stands for one that is known to hold."""
    present = [mask for mask in masks if mask is not None]
    return functools.reduce(operator.and_, present) if present else None


def power_of_two_from(count: int) -> int:
    """The least power of two that is at least ``count``."""
    return 1 << max(count - 1, 0).bit_length()


def quotient(count: Any, size: Index) -> Any:
    if not isinstance(size, int):
        count, size = count + 0 * size, size + 0 * count
        unsigned = np.dtype(f"uint{8 * count.dtype.itemsize}")
        return lax.div(count.astype(unsigned), size.astype(unsigned)).astype(count.dtype)
    if isinstance(count, int):
        return count // size
    if size == power_of_two_from(size):
        return count >> (size.bit_length() - 1)
    return lax.div(count, np.asarray(size, count.dtype))


def ceil_div(count: Any, size: Index) -> Any:
    return quotient(count + (size - 1), size)


def div_rem(count: Any, size: Index) -> tuple[Any, Any]:
    whole = quotient(count, size)
    return whole, count & (size - 1) if isinstance(size, int) and size.bit_count() == 1 else count - whole * size


def round_up(count: int, size: int) -> int:
    return ceil_div(count, size) * size


def strides_of(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def unravel(index: Any, shape: Sequence[int]) -> list[Any]:
    """The coordinates of a row-major index. The first one takes any excess."""
    coordinates: list[Any] = []
    for side in reversed(shape[1:]):
        index, coordinate = div_rem(index, side)
        coordinates.insert(0, coordinate)
    return [index, *coordinates] if shape else []
