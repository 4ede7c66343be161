"""Filling the rows of a result that no sequence owns. All the blocks of the kernel that makes the result share it."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from apitensor.pallas.triton.launch import Buffer, ceil_div, lanes

_LANES = 1024
_STEPS_PER_BLOCK = 64


def blocks_to_fill(result: jax.ShapeDtypeStruct) -> int:
    """Enough blocks that a result which is all spare takes none of them long."""
    return ceil_div(result.size, _STEPS_PER_BLOCK * _LANES)


def fill_spare(out: Buffer, first_row: jax.Array, valid: jax.Array, blocks: int) -> None:
    """This block's share of ``out[first_row:] = 0``; floats get NaN instead if the offsets are not ``valid``."""
    width = math.prod(out.shape[1:])
    columns = min(pl.next_power_of_2(width), _LANES)
    rows, pieces = _LANES // columns, ceil_div(width, columns)
    value = jnp.float32(0)
    if jnp.issubdtype(out.dtype, jnp.floating):
        value = lax.select(valid, value, jnp.float32(jnp.nan))
    spare_rows, block = out.shape[0] - first_row, pl.program_id(0)

    @pl.loop(0, ceil_div(jnp.maximum(ceil_div(spare_rows, rows) - block, 0), blocks))
    def _step(step: jax.Array) -> None:
        row = (step * blocks + block) * rows + lanes(rows)
        if len(out.shape) == 1:
            out.store(first_row + row, value=value, mask=row < spare_rows)
            return

        @pl.loop(0, pieces)
        def _piece(piece: jax.Array) -> None:
            column = piece * columns + lanes(columns)[None, :]
            mask = (row[:, None] < spare_rows) & (column < width)
            out.store(first_row + row[:, None], column, value=value, mask=mask)
