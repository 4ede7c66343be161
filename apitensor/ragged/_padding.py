"""Between padded batches and ragged ones."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from apitensor._array.boundary import unwrap
from apitensor._array.dtypes import SCALAR_RANKS
from apitensor._array.intake import as_jax, storable
from apitensor._primitive.report import report_unless
from apitensor.pallas.ragged.pairs import PairShape
from apitensor.ragged._offsets import (
    lay_out_pairs,
    locate,
    missing_unless,
    offsets_hold,
    report_offsets,
    running_total,
    take_rows,
)


def as_fill(fill: Any, dtype: jnp.dtype) -> jax.Array | np.ndarray:
    """The ``fill`` of `to_padded`, refused if ``dtype`` would change its kind or range."""
    fill = unwrap(fill)
    if type(fill) in SCALAR_RANKS:
        return np.zeros((), dtype) if fill == 0 else storable("to_padded: fill", fill, dtype)
    fill = as_jax("to_padded", "fill", fill)
    if fill.ndim:
        raise ValueError(f"to_padded: fill has shape {fill.shape}; it must be a scalar")
    return storable("to_padded: fill", fill, dtype)


def offsets_of_lengths(function: str, lengths: jax.Array, longest: int, capacity: int) -> tuple[jax.Array, jax.Array]:
    """Offsets, and whether the lengths were good. If not, the offsets are bad too, so nothing made from them passes."""
    offsets = running_total(lengths)
    in_range, fits = jnp.all((lengths >= 0) & (lengths <= longest)), offsets_hold(offsets, capacity)
    report_unless(in_range, f"{function}: a length is negative or above {longest}")
    report_unless(fits, f"{function}: the lengths add up to more than the capacity of {capacity} rows")
    return jnp.where(in_range & fits, offsets, -1), in_range & fits


def from_padded(padded: jax.Array, lengths: jax.Array, *, capacity: int) -> tuple[jax.Array, jax.Array]:
    count, width = padded.shape[:2]
    offsets, valid = offsets_of_lengths("from_padded", lengths, width, capacity)
    sequence, position = locate(offsets, lax.iota(jnp.int32, capacity))
    values = take_rows(lax.collapse(padded, 0, 2), sequence * width + position, sequence < count)
    return missing_unless(valid, values), offsets


def from_mask(padded: jax.Array, mask: jax.Array, *, capacity: int) -> tuple[jax.Array, jax.Array]:
    offsets, valid = offsets_of_lengths("from_mask", mask.sum(1, dtype=jnp.int32), mask.shape[1], capacity)
    kept, _ = locate(running_total(mask.ravel()), lax.iota(jnp.int32, capacity))
    values = take_rows(lax.collapse(padded, 0, 2), kept, kept < mask.size)
    return missing_unless(valid, values), offsets


def to_padded(values: jax.Array, offsets: jax.Array, fill: jax.Array, *, width: int) -> jax.Array:
    lengths, positions = jnp.diff(offsets), lax.iota(jnp.int32, width)
    report_offsets("to_padded", "the offsets", offsets, len(values))
    report_unless(lengths <= width, f"to_padded: a sequence is longer than the width of {width}")
    padded = take_rows(values, offsets[:-1, None] + positions, positions < lengths[:, None], fill)
    return missing_unless(offsets_hold(offsets, len(values)) & jnp.all(lengths <= width), padded)


def matches_to_padded(
    values: jax.Array,
    x_offsets: jax.Array,
    y_offsets: jax.Array,
    fill: jax.Array,
    *,
    shape: PairShape,
    rows: int,
    columns: int,
) -> jax.Array:
    pairs = lay_out_pairs(x_offsets, y_offsets, shape)
    fits = jnp.all((pairs.x_lengths <= rows) & (pairs.y_lengths <= columns))
    report_unless(fits, f"to_padded: a matrix has more than {rows} rows or {columns} columns")
    pair, channel, row, column = jnp.indices(
        (len(x_offsets) - 1, shape.channels, rows, columns), jnp.int32, sparse=True
    )
    height, width = pairs.x_lengths[pair], pairs.y_lengths[pair]
    positions = pairs.entry_starts[pair] + (channel * height + row) * width + column
    real = jnp.broadcast_to((row < height) & (column < width), positions.shape)
    return missing_unless(pairs.valid & fits, take_rows(values, positions, real, fill))
