"""Two ways for small updates to reach a 16-bit parameter: a residual that adds them up, and stochastic rounding.

An element's noise is a hash of its counter: its row-major place in its leaf, plus a key that follows from the seed, the
count of steps and the leaf's number. So it needs no state, and neither sharding nor resuming changes it.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from apitensor._arithmetic import strides_of

# Odd, so that each product is a bijection. The first is the golden ratio, and the second is MurmurHash3's.
_MULTIPLIERS = np.array([0x9E3779B9, 0x85EBCA6B], np.uint32).view(np.int32)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def rounded(x: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """The float32 number that ``x`` becomes in a 16-bit ``dtype``."""
    # XLA may drop a conversion there and back, but not with an operation on the bits in between.
    bits = lax.bitcast_convert_type(x.astype(dtype), np.int16)
    bits = lax.select(x == x, bits, jnp.full_like(bits, 0x7FFF))
    return lax.bitcast_convert_type(bits, dtype).astype(x.dtype)


rounded.defjvp(lambda dtype, operands, tangents: (rounded(operands[0], dtype), tangents[0]))


def own_residual(p: jax.Array, residual: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """One that would move the parameter by itself was left by another, since the caller has set this one."""
    return jnp.where(rounded(p + residual, dtype) == p, residual, 0)


def update_towards(p: jax.Array, target: jax.Array, change: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """What to add to ``p`` to reach ``target``, which is ``p + change`` in 16 bits."""
    return rounded(jnp.where(jnp.abs(p) < np.inf, target - p, change), dtype)


def with_residual(p: jax.Array, change: jax.Array, dtype: jnp.dtype, *, as_update: bool) -> tuple[jax.Array, jax.Array]:
    """The new parameter or the update, and the part of ``change`` that it fails to make."""
    result = landed = rounded(p + change, dtype)
    if as_update:
        result = update_towards(p, landed, change, dtype)
        landed = rounded(p + result, dtype)
    return result, jnp.where(jnp.abs(landed) < np.inf, change - (landed - p), 0)


def _shifted(bits: jax.Array, count: int) -> jax.Array:
    return lax.shift_right_logical(bits, jnp.full_like(bits, count))


def _hashed(counter: jax.Array) -> jax.Array:
    """A bijection of int32 whose high bits are well mixed. It is short, since the kernel has few instructions spare."""
    bits = counter * _MULTIPLIERS[0]
    return (bits ^ _shifted(bits, 15)) * _MULTIPLIERS[1]


def leaf_keys(seed: jax.Array, count: jax.Array, numbers: Sequence[int]) -> jax.Array:
    key = jnp.zeros((), jnp.int32)
    for word in seed, count, np.array(numbers, np.int32):
        key = _hashed(_hashed(key + word.astype(jnp.int32) + 1))
        key ^= _shifted(key, 16)
    return key


def axis_offsets(shape: Sequence[int]) -> list[jax.Array]:
    """For each axis, what its indices add to an element's place. Sharded like the leaf, they locate each shard."""
    strides = np.array(strides_of(shape), np.int64).astype(np.int32)
    return [lax.iota(jnp.int32, size) * stride for size, stride in zip(shape, strides, strict=True)]


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def stochastically_rounded(x: jax.Array, counter: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """One of the two numbers of ``dtype`` around the float32 ``x``, with such chances that the mean is ``x``."""
    dropped, y, lift = jnp.finfo(jnp.float32).nmant - jnp.finfo(dtype).nmant, x, None
    if dtype == jnp.float16:  # Its subnormal numbers are as far apart as its smallest normal ones.
        least = np.float32(jnp.finfo(dtype).smallest_normal)
        lift = jnp.where(jnp.abs(x) < least, jnp.where(x < 0, -least, least), 0)
        y = x + lift
    bits = (lax.bitcast_convert_type(y, jnp.int32) + _shifted(_hashed(counter), 32 - dropped)) & -(1 << dropped)
    y = lax.bitcast_convert_type(bits, jnp.float32)
    return jnp.where(x == x, y if lift is None else y - lift, x)


stochastically_rounded.defjvp(lambda dtype, operands, tangents: (stochastically_rounded(*operands, dtype), tangents[0]))
