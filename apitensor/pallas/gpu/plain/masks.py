"""Masking an accumulator to a range of columns in each row."""

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from apitensor.pallas.gpu.plain.tiles import ACC_LAYOUT, in_each_column

_COLUMNS = 64  # that one word of bits covers. Of every 8, a thread holds 2 neighbours.


def keep_columns(acc: jax.Array, first: jax.Array, end: jax.Array, fill: float) -> jax.Array:
    """``fill`` outside each row's columns from ``first`` up to ``end``.

    Each thread makes a word with a bit for each of its own columns, and each register tests a bit that is known when
    the kernel compiles. That takes half the instructions of two comparisons for each element.
    """
    column = plgpu.broadcasted_iota(jnp.int32, (len(acc), 8), 1, layout=ACC_LAYOUT)
    one = jnp.ones_like(column)

    def bits_from(start: jax.Array) -> jax.Array:
        passed = jnp.clip(in_each_column(start, column) - (column & 6), 0, _COLUMNS)
        return -one << ((passed >> 3) * 2 + jnp.minimum(passed & 7, 2))

    pieces = []
    for start in range(0, acc.shape[1], 8):
        if start % _COLUMNS == 0:
            bits = bits_from(first - start) & ~bits_from(end - start)
        own_bit = one << ((column & 1) + start % _COLUMNS // 4)
        pieces.append(jnp.where(bits & own_bit != 0, acc[:, start : start + 8], fill))
    return jnp.concatenate(pieces, axis=1)
