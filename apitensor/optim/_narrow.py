"""Moments of 8 bits. docs/saving.md defines the codes, and every release must read them.

A block of 32 neighbours shares a power of two, and each has a logarithm below it, in eighths of an octave. A new scale
thus shifts the codes and rounds nothing anew, where one that followed the largest element would add noise at each step.

A step often changes a moment by less than one code, so rounding to the nearest would stall it. Instead a dither
decides, which sweeps evenly over the gap between two codes as the steps go by. That strays far less than chance would,
and a decay is the same share of every gap. It depends on the count of steps and the place in the block alone, so
neither sharding nor resuming changes it.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from apitensor._primitive.sharding import is_explicitly_sharded, names_by_axis

BLOCK = 32
SMALLEST_LEAF = 4096
BYTE = jnp.dtype(jnp.uint8)  # of codes and of scales

_FRACTION_BITS, _BIAS, _NOT_FINITE = 23, 127, 255  # of float32
_CODES_PER_OCTAVE = 8
_GAP = 2 ** (1 / _CODES_PER_OCTAVE) - 1  # from one code to the next, relative to the first
_SIGN = 0x80
_LARGEST_GRADIENT = 2.0**62  # The square of twice this, as in a variance, still has a code.
_ROUNDER = 1.5 * 2**_FRACTION_BITS  # Adding it leaves the nearest integer in the low bits.
_GOLDEN_RATIO = np.uint32(0x9E3779B9)  # whose multiples are the most evenly spread


def _bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.int32)


def _float(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def _octaves(moment: str) -> int:
    """Below the scale. Squares have no sign, and need twice as many to cover the same gradients."""
    return 31 if moment == "nu" else 15


def _in_low_bits(integer: jax.Array, of: float) -> jax.Array:
    """The float ``of``, with ``integer`` as its fraction. A GPU does this faster than a conversion."""
    return _float(integer | np.float32(of).view(np.int32))


def widen(moment: str, code: jax.Array, scale: jax.Array) -> jax.Array:
    code, scale, base = code.astype(jnp.int32), scale.astype(jnp.int32), 2**_FRACTION_BITS / _CODES_PER_OCTAVE
    unit = _float(jnp.maximum(scale - _octaves(moment), 0) << _FRACTION_BITS)
    unit = jnp.where(scale == _NOT_FINITE, np.float32(np.nan), unit)
    size = jnp.exp2(_in_low_bits(code if moment == "nu" else code & (_SIGN - 1), base) - base) * unit - unit
    return size if moment == "nu" else _float(_bits(size) | ((code & _SIGN) << 24))


def squarable(gradient: jax.Array) -> jax.Array:
    """A gradient that is finite, cut to where its square fits a code; any other as NaN.

    A square that overflowed would spoil its whole block. A rule that divides by the root takes the same step for both.
    """
    limit = gradient.dtype.type(_LARGEST_GRADIENT)
    return lax.clamp(-limit, gradient, limit) + 0 * gradient


def magnitude(x: jax.Array) -> jax.Array:
    """An integer that orders as the size of ``x`` does, with NaN the largest."""
    return _bits(x.astype(jnp.float32)) & 0x7FFFFFFF


def scale_for(moment: str, largest: jax.Array) -> jax.Array:
    """From the largest `magnitude` of a block. That is below 1.8125 times the power of two; the last code is above.

    The least scale is the one whose codes reach down to float32's least normal number.
    """
    room = 3 << (_FRACTION_BITS - 4)
    fits = largest < ((_NOT_FINITE - 1) << _FRACTION_BITS) - room
    scale = jnp.maximum((largest + room) >> _FRACTION_BITS, _octaves(moment) + 1)
    return jnp.where(fits, scale, _NOT_FINITE).astype(BYTE)


def narrow(moment: str, x: jax.Array, scale: jax.Array, dither: Any) -> jax.Array:
    """The nearest code to that of ``x`` plus ``dither``, which is between -0.5 and 0.5."""
    x, inverse = (
        x.astype(jnp.float32),
        _float((2 * _BIAS + _octaves(moment) - scale.astype(jnp.int32)) << _FRACTION_BITS),
    )
    exact = jnp.log2(jnp.abs(x) * inverse + 1) * _CODES_PER_OCTAVE
    code = _bits(exact + dither + _ROUNDER) - np.float32(_ROUNDER).view(np.int32)
    if moment == "nu":  # A step divides by it, so it is never rounded to 0.
        return jnp.maximum(code, jnp.minimum(_bits(x), 1)).astype(BYTE)
    return (code | ((_bits(x) >> 24) & _SIGN)).astype(BYTE)


def phase_at(count: jax.Array) -> jax.Array:
    """A number that float32 holds exactly."""
    return (count.astype(jnp.uint32) * _GOLDEN_RATIO) >> (32 - _FRACTION_BITS)


def dither_at(phase: jax.Array, place: jax.Array) -> jax.Array:
    turn = (phase.astype(jnp.int32) + place * (2**_FRACTION_BITS // BLOCK)) & (2**_FRACTION_BITS - 1)
    even = _in_low_bits(turn | 1, 1) - 1.5  # Never quite -0.5, or it could move a 0.
    # Even shares of the gap suit noisy gradients, and even shares of its logarithm a steady decay. Either would miss
    # the other's rate by 4%, so this lies halfway.
    return even * (even * (_GAP / 4) - 1) - _GAP / 16


def scales_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """The leaf's shape, with the size of a block divided out from the last axis on, so that one sharding suits both."""
    if math.prod(shape) % BLOCK:
        return (*[1] * (len(shape) - 1), -(-math.prod(shape) // BLOCK))
    left, sizes = BLOCK, []
    for size in reversed(shape):
        sizes.append(size // math.gcd(size, left))
        left //= math.gcd(size, left)
    return tuple(reversed(sizes))


def in_blocks(x: jax.Array, leaf: jax.Array, *, is_scales: bool = False) -> jax.Array:
    """``x``, which belongs to ``leaf``, as ``[..., blocks, 32]``, or its scales as ``[..., blocks]``.

    All axes but the last can then be sharded alike. If the last block is not full, both are flat.
    """
    scales, last = scales_shape(leaf.shape), () if is_scales else (BLOCK,)
    if leaf.size % BLOCK:
        return reshaped(x, (x.size,), leaf)
    axis = next(axis for axis, size in enumerate(scales) if size != leaf.shape[axis])
    return reshaped(x, (*scales[:axis], math.prod(scales[axis:]), *last), leaf, kept_axes(leaf)[: axis + 1])


def kept_axes(leaf: jax.Array) -> list[Any]:
    """For the axes of ``leaf``, the explicit mesh axes that shard it without cutting a block."""
    kind, kept = jax.typeof(leaf), []
    for size, blocks, names in zip(leaf.shape, scales_shape(leaf.shape), names_by_axis(kind), strict=True):
        is_whole = not leaf.size % BLOCK and not blocks % math.prod(kind.sharding.mesh.shape[name] for name in names)
        kept.append(names if names and is_whole else None)
        if blocks != size:
            break
    return kept


def reshaped(x: jax.Array, shape: tuple[int, ...], leaf: jax.Array, spec: Sequence[Any] = ()) -> jax.Array:
    """On explicit mesh axes a reshape must be told its sharding."""
    if not (is_explicitly_sharded(x) or is_explicitly_sharded(leaf)):
        return x.reshape(shape)
    sharding = jax.NamedSharding(jax.typeof(leaf).sharding.mesh, jax.P(*spec))
    return jax.sharding.reshard(lax.reshape(x, shape, out_sharding=sharding), sharding)
