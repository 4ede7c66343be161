"""Taking and joining whole sequences, and moving rows within them."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from apitensor._array.arguments.checks import as_int
from apitensor._descriptions.search import PADDING
from apitensor._primitive.report import report_unless
from apitensor.ragged._offsets import (
    Integers,
    as_capacity,
    as_filler,
    as_integers,
    check_count,
    dtype_of_rows,
    locate,
    missing_unless,
    offsets_hold,
    offsets_of_lengths,
    per_row,
    report_offsets,
    running_total,
)
from apitensor.ragged._resize import joined, resized
from apitensor.ragged._segments import rules
from apitensor.ragged._segments.rows import Rows, as_matrix, in_rows_like
from apitensor.ragged._size_buckets import SizeBuckets


def moved(values: jax.Array, *offsets_and_ids: jax.Array, capacity: int) -> jax.Array:
    """`rules.move`, for rows of any shape."""
    return in_rows_like(rules.move(as_matrix(values), *offsets_and_ids, back=False, capacity=capacity), values)


def take(rows: Rows, ids: Any, capacity: int | None) -> tuple[jax.Array, Integers]:
    ids, count = as_integers("take", "ids", ids), rows.sequences
    if isinstance(ids, np.ndarray):
        if (bad := np.flatnonzero((ids < PADDING) | (ids >= count))).size:
            raise IndexError(
                f"take: ids[{bad[0]}] is {ids[bad[0]]}, which is out of range for {count} sequences; "
                "ids count from 0, and -1 is padding"
            )
        ids = ids.astype(np.int32)
    if rows.known is None or not isinstance(ids, np.ndarray):
        if capacity is None:
            raise TypeError("take: the ids or the offsets are traced, so capacity must be given")
        options = {"capacity": as_capacity("take", capacity, 0)}
        return SizeBuckets(exact=True).execute(_take, (rows.values, rows.offsets, ids), options)
    lengths = np.diff(rows.known, append=rows.known[-1:])[ids]  # Padding takes the 0 at the end.
    offsets = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
    capacity, buckets = as_capacity("take", capacity, int(offsets[-1])), SizeBuckets(rows.values, rows.offsets)
    (rounded,) = buckets.offsets(offsets.astype(np.int32))
    operands = (*rows.in_buckets(buckets), rounded, np.pad(ids, (0, len(rounded) - len(offsets))))
    options = {"capacity": buckets.size("rows", capacity, rows.width * rows.values.dtype.itemsize)}
    return resized(buckets.execute(_take_checked, operands, options), capacity), offsets


def _take_checked(values: Any, offsets: Any, taken: jax.Array, ids: jax.Array, *, capacity: int) -> jax.Array:
    """``taken`` is the offsets of the result. Padding takes no rows of sequence 0, which must exist for that."""
    offsets = offsets if len(offsets) > 1 else jnp.tile(offsets, 2)
    return moved(values, offsets, taken, jnp.maximum(ids, 0), capacity=capacity)


def _take(values: jax.Array, offsets: jax.Array, ids: jax.Array, *, capacity: int) -> tuple[jax.Array, jax.Array]:
    count = len(offsets) - 1
    in_range = (ids >= PADDING) & (ids < count)
    report_offsets("take", "the offsets", offsets, len(values))
    report_unless(in_range, f"take: an id is out of range for {count} sequences")
    ids = jnp.where(in_range, ids, PADDING)
    lengths = offsets.at[ids + 1].get(mode="clip") - offsets[jnp.maximum(ids, 0)]  # 0 for padding
    # A negative length makes the offsets bad. Without the barrier, XLA would gather anew in each step of the sum.
    taken = running_total(
        lax.optimization_barrier(jnp.where(in_range & offsets_hold(offsets, len(values)), lengths, -1))
    )
    report_unless(
        offsets_hold(taken, capacity), f"take: the lengths add up to more than the capacity of {capacity} rows"
    )
    return _take_checked(values, offsets, taken, ids, capacity=capacity), taken


def concat(parts: Sequence[Rows], capacity: int | None) -> tuple[jax.Array, Integers]:
    dtype = dtype_of_rows([part.values for part in parts])
    known = [part.known for part in parts if part.known is not None]
    if len(known) == len(parts):
        offsets = np.cumsum(np.concatenate([[0], *map(np.diff, known)]), dtype=np.int64)
        real = [resized(part.values, int(own[-1])) for part, own in zip(parts, known, strict=True)]
        return joined("concat", real, as_capacity("concat", capacity, int(offsets[-1])), dtype), offsets
    capacities = tuple(len(part.values) for part in parts)
    check_count("concat", "the sum of the capacities", sum(capacities))
    values = joined("concat", [part.values for part in parts], sum(capacities), dtype)
    operands = (values, *(part.offsets for part in parts))
    capacity = as_capacity("concat", sum(capacities) if capacity is None else capacity, 0)
    return SizeBuckets(exact=True).execute(_concat, operands, {"capacities": capacities, "capacity": capacity})


def _concat(values: jax.Array, *parts: jax.Array, capacities: tuple[int, ...], capacity: int) -> Any:
    """``values`` holds the parts with their spare rows. Each part moves as one sequence."""
    for index, (offsets, rows) in enumerate(zip(parts, capacities, strict=True)):
        report_offsets("concat", f"the offsets of parts[{index}]", offsets, rows)
    valid = jnp.stack(list(map(offsets_hold, parts, capacities))).all()
    starts, fits = offsets_of_lengths("concat", jnp.stack([x[-1] for x in parts]), max(capacities), capacity)
    offsets = jnp.concatenate([starts[:1], *(x[1:] + starts[index] for index, x in enumerate(parts))])
    sources = jnp.asarray(np.cumsum([0, *capacities]), jnp.int32)
    return moved(values, sources, jnp.where(valid, starts, -1), capacity=capacity), jnp.where(valid & fits, offsets, -1)


def shift(rows: Rows, n: int, fill: Any) -> jax.Array:
    return rows.run(_shift, as_filler("shift", "fill", fill, rows.values.dtype), n=as_int("shift", "n", n))


def _shift(values: jax.Array, offsets: jax.Array, fill: jax.Array, *, n: int) -> jax.Array:
    report_offsets("shift", "the offsets", offsets, len(values))
    n, zero = int(math.copysign(min(abs(n), len(values)), n)), jnp.zeros((), values.dtype)
    row = lax.iota(jnp.int32, len(values))
    sequence, position = locate(offsets, row)
    inside = position >= n if n >= 0 else row < offsets.at[sequence + 1].get(mode="clip") + n
    shifted = lax.pad(values, zero, [(n, -n, 0), *[(0, 0, 0)] * (values.ndim - 1)])
    result = jnp.where(per_row(inside, values), shifted, fill.astype(values.dtype))
    return missing_unless(
        offsets_hold(offsets, len(values)), jnp.where(per_row(row < offsets[-1], values), result, zero)
    )


def numbers(rows: Rows, name: str) -> jax.Array:
    """The ``segment_ids`` or the ``positions``."""
    buckets, capacity = SizeBuckets(rows.offsets), len(rows.values)
    options = {"capacity": buckets.size("rows", capacity, 4), "name": name}
    return resized(
        buckets.execute(_numbers, (*buckets.offsets(rows.offsets), np.asarray(rows.sequences, np.int32)), options),
        capacity,
    )


def _numbers(offsets: jax.Array, count: jax.Array, *, capacity: int, name: str) -> jax.Array:
    report_offsets(name, "the offsets", offsets, capacity)
    sequence, position = locate(offsets, lax.iota(jnp.int32, capacity))
    result = jnp.minimum(sequence, count) if name == "segment_ids" else jnp.where(sequence < count, position, 0)
    return missing_unless(offsets_hold(offsets, capacity), result)
