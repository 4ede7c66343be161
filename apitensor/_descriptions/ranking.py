"""The order that pooling ranks by, and the means of the best, for the kernels and the XLA path alike."""

import itertools
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

LOWEST_KEY = -(2**31)  # below the key of -inf, for what is not there


def to_key(scores: jax.Array) -> jax.Array:
    """float32 or float64 as integers of that size that sort the same way, with NaN above all else and -0 equal to 0."""
    bits = lax.bitcast_convert_type(scores, jnp.dtype(f"int{8 * scores.dtype.itemsize}"))
    lowest, minus_infinity = jnp.iinfo(bits.dtype).min, -(2 ** jnp.finfo(scores.dtype).nmant)
    # A NaN with its sign set lies above -inf as an integer, so one comparison sorts out both kinds of negative.
    return jnp.where(bits <= minus_infinity, lowest - bits, bits & ~lowest)


def from_key(keys: jax.Array) -> jax.Array:
    bits = jnp.where(keys < 0, jnp.iinfo(keys.dtype).min - keys, keys)
    return lax.bitcast_convert_type(bits, jnp.dtype(f"float{8 * keys.dtype.itemsize}"))


def ranks_before(a: Sequence[jax.Array], b: Sequence[jax.Array]) -> jax.Array:
    """For two (value, position): whether ``a`` is the larger, or is equal and has the lower position."""
    return (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))


def top_means(largest: Iterable[jax.Array], ks: Sequence[int]) -> list[jax.Array]:
    """For each k, the sum of the first k of ``largest`` over k. Ranks that are left out count as 0."""
    sums = list(itertools.accumulate(largest))
    return [sums[min(k, len(sums)) - 1] / k for k in ks]
