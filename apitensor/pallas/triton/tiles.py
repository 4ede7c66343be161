"""What the elementwise kernels share: cutting a shape into tiles, and addressing flattened arrays."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from apitensor.pallas.arithmetic import power_of_two_from

VECTOR_BYTES = 16  # the widest access that a thread can make

_MOST_WARPS = 4  # More were no faster on an H200, where nothing is summed.
_LARGEST_WASTE = 1.13  # the width that a row's tiles cover, over the row's own


def why_not_addressable(arrays: Sequence[Any], members: int) -> str | None:
    """Pallas takes signed 32-bit offsets for an array of up to 2³² bytes, which is too few for one-byte elements."""
    for x in arrays:
        if x.dtype.itemsize == 1 and any(2**31 < count * math.prod(x.shape) <= 2**32 for count in (1, members)):
            return "Pallas cannot address an array of 2 to 4 GiB whose elements are single bytes"
    return None


def tile_width(columns: int, narrowest: int, widest: int) -> int:
    """The widest power of two whose tiles cover a row with little to spare."""
    width = min(widest, power_of_two_from(columns))
    while width > narrowest and -(-columns // width) * width > _LARGEST_WASTE * columns:
        width //= 2
    return width


def warps_for(vectors: int, most: int = _MOST_WARPS) -> int:
    """For a tile of that many vectors."""
    return max(1, min(most, vectors // 32))


def divide(x: jax.Array, divisor: int) -> tuple[jax.Array, jax.Array]:
    """The quotient and remainder of a number that is not negative; ``divmod`` would spend instructions on the sign."""
    quotient = lax.div(x, np.asarray(divisor, x.dtype))
    return quotient, x - quotient * divisor


def unravel(index: jax.Array, shape: Sequence[int]) -> list[jax.Array]:
    """The coordinates of a row-major index. The first one takes any excess."""
    coordinates: list[jax.Array] = []
    for side in reversed(shape[1:]):
        index, coordinate = divide(index, side)
        coordinates.insert(0, coordinate)
    return [index, *coordinates] if shape else []


def strides_of(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def split_lanes(x: jax.Array) -> list[jax.Array]:
    """The slices along the last axis. Triton splits only in two, and then moves nothing between threads."""
    if x.shape[-1] == 2:
        return list(jnp.unstack(x, axis=-1))
    even, odd = map(split_lanes, jnp.unstack(x.reshape(*x.shape[:-1], -1, 2), axis=-1))
    return [part for pair in zip(even, odd, strict=True) for part in pair]


def join_lanes(parts: Sequence[jax.Array]) -> jax.Array:
    if len(parts) == 2:
        return jnp.stack(parts, axis=-1)
    return jnp.stack([join_lanes(parts[::2]), join_lanes(parts[1::2])], axis=-1).reshape(*parts[0].shape, -1)
