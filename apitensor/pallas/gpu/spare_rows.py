"""Filling the spare rows of a result: those past its last sequence.

The blocks of the kernel that computes the result share this work, which saves a launch.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from apitensor._arithmetic import ceil_div, power_of_two_from
from apitensor._array.dtypes import missing_value
from apitensor.pallas.gpu.ptx.assembly import THREADS
from apitensor.pallas.gpu.ptx.buffer import Buffer
from apitensor.pallas.gpu.ptx.elementwise import map_elements
from apitensor.pallas.gpu.ptx.registers import strided_grid, thread_index, where
from apitensor.pallas.gpu.ptx.tiles import repeat

_ELEMENTS_PER_BLOCK = 2**16


def blocks_to_fill(result: jax.ShapeDtypeStruct) -> int:
    """Enough blocks that a result which is all spare takes none of them long."""
    return ceil_div(result.size, _ELEMENTS_PER_BLOCK)


def fill_spare(out: Buffer, first_row: jax.Array, valid: jax.Array, block: jax.Array, blocks: int) -> None:
    """Do this block's share of ``out[first_row:] = 0``. The value is NaN if the offsets are not ``valid``."""
    value = map_elements(lambda valid: jnp.where(valid, np.zeros((), out.dtype), missing_value(out.dtype)), valid)
    length = out.max_length(*out.shape[1:])

    def turns(count: jax.Array, size: int) -> jax.Array:
        return ceil_div(jnp.maximum(ceil_div(count, size) - block, 0), blocks)

    if len(out.shape) == 1:
        start, end = (first_row + length - 1) & -length, len(out) & -length
        # Threads take the elements before the first whole vector, and those after the last.
        is_head = thread_index() < length
        at = where(is_head, first_row, end - length) + thread_index()
        is_spare = (at >= first_row) & (at < where(is_head, jnp.minimum(start, end), len(out)))
        out.store(at, value=value, mask=is_spare & (block == 0))

        @pl.loop(0, turns(jnp.maximum(end - start, 0), THREADS * length))
        def _(step: jax.Array) -> None:
            at = start + ((step * blocks + block) * THREADS + thread_index()) * length
            out.store(at, value=value, mask=at < end, length=length)

        return
    width = math.prod(out.shape[1:])
    across = min(power_of_two_from(width // length), THREADS)
    rows = THREADS // across

    @pl.loop(0, turns(len(out) - first_row, rows))
    def _(step: jax.Array) -> None:
        row, vector = strided_grid(rows, across)
        row += first_row + (step * blocks + block) * rows

        def fill(piece: jax.Array) -> None:
            column = (piece * across + vector) * length
            out.store(row, column, value=value, mask=(row < len(out)) & (column < width), length=length)

        repeat(ceil_div(width, across * length), fill)
