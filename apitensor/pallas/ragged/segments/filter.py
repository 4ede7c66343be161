"""Dropping rows, as `Ragged.filter` does, and putting the others back, for its gradient. A block owns a few rows.

    values, out: [capacity, width]    kept_before: [capacity + 1], the number of rows that are kept before each

    for each of the thread's rows, if it is kept:
        out[kept_before[row]] = values[row]    # back: out[row] = values[kept_before[row]], and 0 if it is not kept

Memory limits the speed.
"""

import jax
import jax.numpy as jnp

from apitensor._arithmetic import ceil_div, div_rem, power_of_two_from
from apitensor.pallas.gpu.grid import Shape
from apitensor.pallas.gpu.ptx.assembly import THREADS
from apitensor.pallas.gpu.ptx.buffer import Buffer
from apitensor.pallas.gpu.ptx.launch import launch
from apitensor.pallas.gpu.ptx.registers import strided_grid
from apitensor.pallas.gpu.spare_rows import fill_spare
from apitensor.pallas.ragged.segments.teams import WRITING, vector_length

_STEPS = 4  # Rows for each thread. On an H200, 2 is 9% slower, and 8 no faster.


def filter_rows(values: jax.Array, kept_before: jax.Array, back: bool) -> jax.Array:
    """If ``kept_before`` is -1 throughout, the result is NaN."""
    (capacity, width), length = values.shape, vector_length(values)
    across = min(WRITING.across, power_of_two_from(width // length))
    rows, column_tiles = _STEPS * THREADS // across, ceil_div(width, across * length)
    blocks = ceil_div(capacity, rows) * column_tiles

    def kernel(block: jax.Array, values: Buffer, kept_before: Buffer, out: Buffer) -> None:
        (row_tile, column_tile), (row, vector) = div_rem(block, column_tiles), strided_grid(rows, across)
        row, column = row_tile * rows + row, (column_tile * across + vector) * length
        exists, total = (row < capacity) & (column < width), kept_before.load(capacity)
        place, next_place = (kept_before.load(row + i, mask=exists) for i in (0, 1))
        is_kept = next_place > place
        if back:
            value = values.load(place, column, mask=is_kept, length=length)
            out.store(row, column, value=value, mask=exists & (place >= 0), length=length)
        else:
            value = values.load(row, column, mask=is_kept, length=length)
            out.store(place, column, value=value, mask=is_kept, length=length)
        first_spare = jnp.where(total < 0, 0, capacity if back else total)
        fill_spare(out, first_spare, total >= 0, block, blocks)

    return launch("filter", kernel, (values, kept_before), Shape(values.shape, values.dtype), blocks=blocks)
