"""Editing within each sequence: picking a row, slicing, filtering, and joining the sequences of several batches.

Each program works out the offsets of its result. If the host knows the operands' offsets it does so too, so that they
stay concrete inside a transformation.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import Tracer

from apitensor._array.arguments.checks import as_int
from apitensor._array.arguments.intake import as_jax
from apitensor._array.arguments.operands import concrete
from apitensor._array.boundary import unwrap
from apitensor._array.dtypes import DType, int32
from apitensor._array.indexing.positions import saturated
from apitensor._primitive.report import report_unless
from apitensor.ragged._offsets import (
    Integers,
    as_capacity,
    check_count,
    dtype_of_rows,
    missing_unless,
    offsets_hold,
    per_row,
    report_offsets,
    running_total,
)
from apitensor.ragged._resize import resized
from apitensor.ragged._segments import rules
from apitensor.ragged._segments.rows import Rows, as_matrix, check_same_count, check_same_offsets, in_rows_like
from apitensor.ragged._size_buckets import SizeBuckets

_PAST_ANY_END = np.iinfo(int32).max


def _as_place(argument: str, value: Any) -> Any:
    """An int32 operand, so that no place compiles a program of its own."""
    if isinstance(value := unwrap(value), Tracer) and value.shape == () and jnp.issubdtype(value.dtype, jnp.integer):
        return saturated(value, int32)
    return np.asarray(max(-_PAST_ANY_END, min(as_int("Ragged", argument, value), _PAST_ANY_END)), int32)


def _from_the_front(space: Any, place: Any, lengths: Any) -> Any:
    return place + space.where(place < 0, lengths, 0)


def pick(rows: Rows, place: Any) -> jax.Array:
    place = _as_place("the place in each sequence", place)
    if rows.known is not None and isinstance(place, np.ndarray):
        lengths = np.diff(rows.known)
        if (short := np.flatnonzero((place >= lengths) | (place < -lengths))).size:
            raise IndexError(
                f"Ragged: place {place} is out of range for sequence {short[0]}, which has {lengths[short[0]]} rows; "
                f"for zeros there, use r[:, {place}:{place + 1 or ''}].sum()"
            )
    return rows.run(_pick, place, per_sequence=True)


def _pick(values: jax.Array, offsets: jax.Array, place: jax.Array) -> jax.Array:
    """A sequence that is too short gives NaN for itself alone, so the empty ones that fill a batch up do no harm."""
    lengths, valid = jnp.diff(offsets), offsets_hold(offsets, len(values))
    place = _from_the_front(jnp, place, lengths)
    exists = (place >= 0) & (place < lengths)
    report_offsets("Ragged", "the offsets", offsets, len(values))
    report_unless(exists, "Ragged: a place is out of range for its sequence")
    matrix, sources = as_matrix(values), jnp.where(exists & valid, offsets[:-1] + place, _PAST_ANY_END)
    picked = in_rows_like(rules.pick(matrix, offsets, jnp.tile(sources[:, None], matrix.shape[1])), values)
    return missing_unless(per_row(exists & valid, picked), picked)


def _spans(space: Any, offsets: Any, start: Any, stop: Any) -> tuple[Any, Any]:
    """The first row and the length of each sequence's slice, by NumPy or JAX."""
    lengths = space.diff(offsets)
    first, end = (space.clip(_from_the_front(space, x, lengths), 0, lengths) for x in (start, stop))
    return offsets[:-1] + first, space.maximum(end - first, 0)


def sliced(rows: Rows, span: slice) -> tuple[jax.Array, Integers]:
    if span.step is not None and as_int("Ragged", "the step", span.step) != 1:
        raise ValueError(
            f"Ragged: the step within a sequence is {span.step}; it must be 1. For every n-th row, use "
            "r.filter(r.positions % n == 0)"
        )
    start = _as_place("the start", 0 if span.start is None else span.start)
    stop = _as_place("the stop", _PAST_ANY_END if span.stop is None else span.stop)
    buckets = SizeBuckets(rows.values, rows.offsets, start, stop)
    values, offsets = buckets.execute(_slice, (*rows.in_buckets(buckets), start, stop), {})
    if rows.known is not None and isinstance(start, np.ndarray) and isinstance(stop, np.ndarray):
        offsets = np.cumsum(np.concatenate([[0], _spans(np, rows.known, start, stop)[1]]))
    return resized(values, len(rows.values)), offsets


def _slice(values: jax.Array, offsets: jax.Array, start: jax.Array, stop: jax.Array) -> tuple[jax.Array, jax.Array]:
    report_offsets("Ragged", "the offsets", offsets, len(values))
    firsts, lengths = _spans(jnp, offsets, start, stop)
    targets = jnp.where(offsets_hold(offsets, len(values)), running_total(lengths), -1)
    result = rules.move_fronts(as_matrix(values), jnp.append(firsts, offsets[-1]), targets, len(values))
    return in_rows_like(result, values), targets


def filtered(rows: Rows, keep: Any) -> tuple[jax.Array, Integers]:
    """``keep`` is `Rows`, or an array with a boolean for each row."""
    if isinstance(keep, Rows):
        check_same_offsets("filter", {"the Ragged": rows, "keep": keep})
    else:
        keep = rows._replace(values=as_jax("filter", "keep", keep))
        if keep.values.shape[:1] != rows.values.shape[:1]:
            raise ValueError(f"filter: keep has shape {keep.values.shape}; it must be ({len(rows.values)},)")
    if keep.values.dtype != bool:
        raise TypeError(f"filter: keep has dtype {keep.values.dtype}; it must be bool, so pass keep != 0")
    if keep.values.ndim != 1:
        raise ValueError(f"filter: keep has shape {keep.values.shape}; it must have one boolean for each row")
    buckets = SizeBuckets(*rows[:2], *keep[:2])
    operands = buckets.rows(rows.values), buckets.rows(keep.values), *buckets.offsets(rows.offsets, keep.offsets)
    values, offsets = buckets.execute(_filter, operands, {})
    if rows.known is not None and keep.known is not None and (flags := concrete(keep.values)) is not None:
        offsets = np.flatnonzero(flags).searchsorted(rows.known)
    return resized(values, len(rows.values)), offsets


def _filter(values: jax.Array, keep: jax.Array, offsets: jax.Array, keep_offsets: jax.Array) -> Any:
    are_equal = jnp.all(offsets == keep_offsets) & (offsets[-1] <= len(keep))
    report_offsets("filter", "the offsets", offsets, len(values))
    report_unless(are_equal, "filter: the offsets of keep differ, or end past its capacity")
    valid = are_equal & offsets_hold(offsets, len(values))
    keep = resized(keep, len(values)) & (lax.iota(int32, len(values)) < offsets[-1])
    kept_before = jnp.where(valid, running_total(keep), -1)
    result = rules.filter_rows(as_matrix(values), kept_before, back=False)
    return in_rows_like(result, values), kept_before.at[offsets].get(mode="clip")


def join(parts: Sequence[Rows], capacity: int | None) -> tuple[jax.Array, Integers]:
    """Sequence i of the result is sequence i of every part in turn."""
    check_same_count("concat with axis=1", {f"parts[{index}]": part for index, part in enumerate(parts)})
    values, known = [part.values for part in parts], [part.known for part in parts if part.known is not None]
    total = np.sum(known, 0, np.int64) if len(known) == len(parts) else None
    if total is None:
        check_count("concat", "the sum of the capacities", sum(map(len, values)))
        capacity = sum(map(len, values)) if capacity is None else capacity
    capacity = as_capacity("concat", capacity, 0 if total is None else int(total[-1]))
    buckets, dtype = SizeBuckets(*(x for part in parts for x in part[:2])), dtype_of_rows(values)
    operands = *map(buckets.rows, values), *buckets.offsets(*(part.offsets for part in parts))
    options = {"capacity": buckets.size("rows", capacity, parts[0].width * dtype.itemsize), "dtype": dtype}
    joined, offsets = buckets.execute(_join, operands, options)
    return resized(joined, capacity), offsets if total is None else total


def _join(*operands: jax.Array, capacity: int, dtype: DType) -> tuple[jax.Array, jax.Array]:
    """The values of all parts, and then their offsets."""
    parts = list(zip(operands[: len(operands) // 2], operands[len(operands) // 2 :], strict=True))
    offsets = jnp.stack([own for _, own in parts]).sum(0, dtype=int32)
    valid = offsets[-1] <= capacity
    report_unless(valid, f"concat: the lengths add up to more than the capacity of {capacity} rows")
    for index, (values, own) in enumerate(parts):
        report_offsets("concat", f"the offsets of parts[{index}]", own, len(values))
        valid &= offsets_hold(own, len(values))
    offsets, parts = jnp.where(valid, offsets, -1), [part for part in parts if len(part[0])] or parts
    matrices = (x for values, own in parts for x in (as_matrix(values).astype(dtype), own))
    return in_rows_like(rules.join(*matrices, offsets, capacity=capacity), operands[0]), offsets
