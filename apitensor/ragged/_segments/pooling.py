"""Reductions, softmax and broadcast along each sequence."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from apitensor._array.arguments.intake import as_jax
from apitensor._array.dtypes import (
    REAL,
    DType,
    floating_dtype,
    int32,
    promote_types,
    rank_of,
    summed_dtype,
    working_dtype,
)
from apitensor._array.execution import is_traced
from apitensor._array.integer_parts import exact_total
from apitensor._array.staging import is_staged, is_transformed
from apitensor.ragged._offsets import as_filler, missing_unless, offsets_hold, per_row, report_offsets
from apitensor.ragged._resize import resized
from apitensor.ragged._segments import rules
from apitensor.ragged._segments.formulas import Kind, Softmax, mean_of_total
from apitensor.ragged._segments.rows import Rows, as_matrix, in_rows_like
from apitensor.ragged._size_buckets import SizeBuckets, buckets_of

_MOST_TERMS = 2.0**32  # of a sum. Terms that are divided by this cannot overflow it.


def _check_real(function: str, values: jax.Array) -> None:
    if jnp.issubdtype(values.dtype, jnp.complexfloating):
        raise TypeError(f"{function}: the values have dtype {values.dtype}; they must be real")


def reduce(kind: Kind, rows: Rows, empty: Any = None) -> jax.Array:
    if kind in ("max", "min"):
        _check_real(kind, rows.values)
    dtype = {"sum": summed_dtype, "mean": floating_dtype}.get(kind, lambda dtype: dtype)(rows.values.dtype)
    is_usual = empty is None or (kind == "mean" and type(empty) in (int, float) and empty == 0)
    filler = [] if is_usual else [as_filler(kind, "empty", empty, dtype)]
    options: dict[str, Any] = {"kind": kind, "dtype": dtype, "eager": kind == "mean" and not is_traced(rows)}
    return rows.run(_reduce, *filler, per_sequence=True, **options, **_plan(rows))


def _plan(rows: Rows) -> dict[str, Any]:
    """An eager kernel is planned for the size buckets, so that it sums in one order whether or not it is padded."""
    if is_transformed() and (is_staged() or is_traced(rows)):
        return {}
    return {"planned_for": buckets_of(len(rows.values), rows.sequences)}


def _reduced(matrix: jax.Array, offsets: jax.Array, kind: Kind, dtype: DType, **plan: Any) -> jax.Array:
    return rules.reduce(matrix, offsets, kind=kind, dtype=dtype, with_winners=False, **plan)[0]


def _mean(matrix: jax.Array, offsets: jax.Array, dtype: DType, eager: bool, **plan: Any) -> jax.Array:
    if matrix.dtype.kind == "i":  # Large integers of both signs cancel, so their sum must be exact.
        sums = (_reduced(matrix, offsets, "sum", x, **plan) for x in (dtype, promote_types(matrix.dtype, int32)))
        return mean_of_total(jnp.diff(offsets)[:, None], exact_total(*sums))[0]
    result = _reduced(matrix, offsets, "mean", dtype, **plan)
    if not eager or rank_of(matrix.dtype) < REAL:  # As in `xp.mean`, a larger program is not slowed by the guard.
        return result

    def without_overflow() -> jax.Array:
        scaled = matrix.astype(working_dtype(dtype)) / _MOST_TERMS
        again = _reduced(scaled, offsets, "mean", scaled.dtype, **plan)
        return jnp.where(jnp.isfinite(result) | ~jnp.isfinite(again), result, (again * _MOST_TERMS).astype(dtype))

    return lax.cond(jnp.isfinite(result).all(), lambda: result, without_overflow)


def _reduce(values: Any, offsets: jax.Array, *empty: jax.Array, kind: Kind, eager: bool, **options: Any) -> jax.Array:
    report_offsets(kind, "the offsets", offsets, len(values))
    matrix = as_matrix(values)
    if kind == "mean":
        result = _mean(matrix, offsets, eager=eager, **options)
    else:
        result = _reduced(matrix, offsets, kind, **options)
    if empty:
        is_empty = (jnp.diff(offsets) == 0) & offsets_hold(offsets, len(values))
        result = jnp.where(per_row(is_empty, result), empty[0].astype(result.dtype), result)
    return in_rows_like(result, values)


def place_of_extreme(kind: Kind, rows: Rows) -> jax.Array:
    _check_real(f"arg{kind}", rows.values)
    return rows.run(_place_of_extreme, per_sequence=True, kind=kind)


def _place_of_extreme(values: jax.Array, offsets: jax.Array, *, kind: Kind) -> jax.Array:
    report_offsets(f"arg{kind}", "the offsets", offsets, len(values))
    matrix = lax.stop_gradient(as_matrix(values))
    _, winners = rules.reduce(matrix, offsets, kind=kind, dtype=values.dtype, with_winners=True)
    places = jnp.where(jnp.diff(offsets)[:, None] > 0, winners - offsets[:-1, None], -1)
    return in_rows_like(missing_unless(offsets_hold(offsets, len(values)), places), values)


def softmax(kind: Softmax, rows: Rows) -> jax.Array:
    _check_real(kind, rows.values)
    return rows.run(_softmax, kind=kind, **_plan(rows))


def _softmax(values: jax.Array, offsets: jax.Array, *, kind: Softmax, **plan: Any) -> jax.Array:
    report_offsets(kind, "the offsets", offsets, len(values))
    matrix = as_matrix(values).astype(floating_dtype(values.dtype))
    return in_rows_like(rules.softmax(matrix, offsets, kind=kind, **plan), values)


def broadcast(rows: Rows, per_sequence: Any) -> jax.Array:
    given, capacity = as_jax("broadcast", "per_sequence", per_sequence), len(rows.values)
    if given.shape[:1] != (rows.sequences,):
        raise ValueError(
            f"broadcast: per_sequence has shape {given.shape}; it must have {rows.sequences} rows, one a sequence"
        )
    buckets, row_bytes = SizeBuckets(given, rows.offsets), given.nbytes // max(len(given), 1)
    (offsets,) = buckets.offsets(rows.offsets, results_each=row_bytes)
    options = {"capacity": buckets.size("rows", capacity, row_bytes)}
    return resized(buckets.execute(_broadcast, (resized(given, len(offsets) - 1), offsets), options), capacity)


def _broadcast(given: jax.Array, offsets: jax.Array, *, capacity: int) -> jax.Array:
    report_offsets("broadcast", "the offsets", offsets, capacity)
    return in_rows_like(rules.broadcast(as_matrix(given), offsets, kind="sum", capacity=capacity), given)
