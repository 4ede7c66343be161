"""Between padded batches and ragged ones."""

import jax
import jax.numpy as jnp
from jax import lax

from apitensor._descriptions.pairs import PairShape
from apitensor._primitive.report import report_unless
from apitensor.ragged._offsets import (
    lay_out_pairs,
    missing_unless,
    offsets_hold,
    offsets_of_lengths,
    per_row,
    report_offsets,
    running_total,
    take_rows,
)
from apitensor.ragged._segments.editing import moved


def _evenly(count: int, width: int) -> jax.Array:
    """The offsets of a padded batch."""
    return lax.iota(jnp.int32, count + 1) * width


def from_padded(padded: jax.Array, lengths: jax.Array, *, capacity: int) -> tuple[jax.Array, jax.Array]:
    offsets, _ = offsets_of_lengths("from_padded", lengths, padded.shape[1], capacity)
    return moved(lax.collapse(padded, 0, 2), _evenly(*padded.shape[:2]), offsets, capacity=capacity), offsets


def from_mask(padded: jax.Array, mask: jax.Array, *, capacity: int) -> tuple[jax.Array, jax.Array]:
    """Each place of the mask moves as a sequence, of one row or none."""
    offsets, valid = offsets_of_lengths("from_mask", mask.sum(1, dtype=jnp.int32), mask.shape[1], capacity)
    places = jnp.where(valid, running_total(mask.ravel()), -1)
    return moved(lax.collapse(padded, 0, 2), _evenly(mask.size, 1), places, capacity=capacity), offsets


def to_padded(values: jax.Array, offsets: jax.Array, *fill: jax.Array, width: int) -> jax.Array:
    """With zeros, unless there is a ``fill``."""
    count, lengths = len(offsets) - 1, jnp.diff(offsets)
    report_offsets("to_padded", "the offsets", offsets, len(values))
    report_unless(lengths <= width, f"to_padded: a sequence is longer than the width of {width}")
    valid = offsets_hold(offsets, len(values)) & jnp.all(lengths <= width)
    rows = moved(values, offsets, jnp.where(valid, _evenly(count, width), -1), capacity=count * width)
    padded = rows.reshape(count, width, *values.shape[1:])
    if not fill:
        return padded
    is_padding = valid & (lax.iota(jnp.int32, width) >= lengths[:, None])
    return jnp.where(per_row(is_padding, padded), fill[0].astype(padded.dtype), padded)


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
