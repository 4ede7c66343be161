"""Signed integers of 8, 4 or 1 bits, packed into int32 words from the low end. One bit is a sign: set for -1."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

WORD_BITS = 32


def code_at(words: jax.Array, places: Any, bits: int) -> jax.Array:
    codes = (words << (WORD_BITS - bits - places * bits)) >> (WORD_BITS - bits)
    return codes | 1 if bits == 1 else codes


def unpack(words: jax.Array, bits: int) -> jax.Array:
    """All the codes along the last axis."""
    count = WORD_BITS // bits
    places = lax.broadcasted_iota(jnp.int32, (*words.shape, count), words.ndim)
    return code_at(words[..., None], places, bits).reshape(*words.shape[:-1], words.shape[-1] * count)


def pack(codes: jax.Array, bits: int) -> jax.Array:
    """The words of each row of int32 codes. The last is filled up with zero bits."""
    count = WORD_BITS // bits
    fields = jnp.pad((codes >> 1 if bits == 1 else codes) & (2**bits - 1), ((0, 0), (0, -codes.shape[1] % count)))
    fields = fields.reshape(len(codes), fields.shape[1] // count, count)
    return (fields << lax.broadcasted_iota(jnp.int32, fields.shape, 2) * bits).sum(2, dtype=jnp.int32)
