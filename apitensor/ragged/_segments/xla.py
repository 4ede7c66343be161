"""The XLA path: a `SegmentFormula` through scatters and gathers. Values are matrices."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from apitensor._array.dtypes import working_dtype
from apitensor._array.eager.size_buckets import bucket_of
from apitensor._descriptions.segment_formula import Reduction, SegmentFormula, Terms
from apitensor.ragged._offsets import grouped, missing_unless, offsets_hold, take_rows

_SHORTEST_CHUNK = 1024
_DROPPING: dict[str, Any] = {"mode": "drop", "wrap_negative_indices": False}


def _segment_ids(offsets: jax.Array, capacity: int) -> jax.Array:
    return jnp.cumsum(jnp.zeros(capacity, jnp.int32).at[offsets[1:]].add(1, **_DROPPING), dtype=jnp.int32)


def _rows(count: int) -> jax.Array:
    return lax.broadcasted_iota(jnp.int32, (count, 1), 0)


def _sums_in_turn(start: jax.Array, values: jax.Array, ids: jax.Array, offsets: jax.Array) -> jax.Array:
    """A long sum loses digits that way, so each chunk of rows within one sequence is summed by itself first."""
    size = max(_SHORTEST_CHUNK, math.isqrt(bucket_of(len(values))))  # the same with spare rows as without
    sums, chunks = jnp.full((len(offsets) - 1, values.shape[1]), start), len(values) // size
    owners, last = (ids[first : chunks * size : size] for first in (0, size - 1))
    is_whole = (owners == last) & (owners < len(sums))
    (whole,) = jnp.nonzero(is_whole, size=chunks)

    def add_chunk(index: jax.Array, sums: jax.Array) -> jax.Array:
        return sums.at[owners[whole[index]]].add(lax.dynamic_slice_in_dim(values, whole[index] * size, size).sum(0))

    if sums.size and chunks:
        sums = lax.fori_loop(0, is_whole.sum(), add_chunk, sums)
        ids = jnp.where(jnp.pad(jnp.repeat(is_whole, size), (0, len(ids) % size)), -1, ids)
    return sums.at[ids].add(values, **_DROPPING)


def _sums_in_a_tree(start: Any, values: jax.Array, ids: jax.Array, offsets: jax.Array) -> jax.Array:
    """A GPU would add a scatter's terms in an order that changes from run to run."""

    def add(earlier: Any, later: Any) -> tuple[jax.Array, jax.Array]:
        return later[0], jnp.where(earlier[0] == later[0], earlier[1] + later[1], later[1])

    running = lax.associative_scan(add, (ids[:, None], values))[1]
    return start + take_rows(running, offsets[1:] - 1, jnp.diff(offsets) > 0)


def _reduced(reduction: Reduction, identity: Any, values: jax.Array, ids: jax.Array, offsets: jax.Array) -> jax.Array:
    """Of floats, NaN if the offsets are bad."""
    if jnp.issubdtype(values.dtype, jnp.inexact):
        identity = missing_unless(offsets_hold(offsets, len(values)), identity)
        if reduction == "add":
            return lax.platform_dependent(identity, values, ids, offsets, cpu=_sums_in_turn, default=_sums_in_a_tree)
    start = jnp.full((len(offsets) - 1, values.shape[1]), identity)
    return getattr(start.at[ids], reduction)(values, indices_are_sorted=True, **_DROPPING)


def _for_rows(per_sequence: jax.Array, ids: jax.Array) -> jax.Array:
    if not len(per_sequence):
        return jnp.zeros((len(ids), per_sequence.shape[1]), per_sequence.dtype)
    return per_sequence.at[ids].get(mode="clip", indices_are_sorted=True, wrap_negative_indices=False)


def _totals(formula: SegmentFormula, values: Sequence[jax.Array], ids: jax.Array, offsets: jax.Array) -> Terms:
    assert formula.terms is not None
    terms = [jnp.broadcast_to(x, values[0].shape) for x in formula.terms(_rows(len(ids)), *values)]
    totals: list[jax.Array] = []
    for reduction, identity in zip(formula.reductions, formula.identities, strict=True):
        counted = formula.counted(terms, [_for_rows(x, ids) for x in totals])
        totals.append(_reduced(reduction, identity, counted, ids, offsets))
    return totals


def _summary(formula: SegmentFormula, totals: Terms, offsets: jax.Array) -> Terms:
    return formula.summarise(jnp.diff(offsets)[:, None], *totals)


def _written(
    formula: SegmentFormula, totals: Terms, values: Terms, ids: jax.Array, offsets: jax.Array, dtype: Any
) -> Any:
    assert formula.spread is not None
    # Without the barrier, XLA would share a gather with `_totals`, and write it out.
    summary = [_for_rows(x, lax.optimization_barrier(ids)) for x in _summary(formula, totals, offsets)]
    rows = formula.spread(_rows(len(ids)), *summary, *values).astype(dtype)
    rows = jnp.where(_rows(len(ids)) < offsets[-1], rows, jnp.zeros((), dtype))
    return missing_unless(offsets_hold(offsets, len(ids)), rows)


def reduce(formula: SegmentFormula, values: Sequence[jax.Array], offsets: jax.Array, results: Sequence[Any]) -> Any:
    capacity = len(values[0])
    summary = _summary(formula, _totals(formula, values, _segment_ids(offsets, capacity), offsets), offsets)
    summary, valid = [x.astype(y.dtype) for x, y in zip(summary, results, strict=True)], offsets_hold(offsets, capacity)
    return [x if jnp.issubdtype(x.dtype, jnp.inexact) else missing_unless(valid, x) for x in summary]


def spread(formula: SegmentFormula, given: Sequence[jax.Array], offsets: jax.Array, result: Any) -> jax.Array:
    return _written(formula, given, [], _segment_ids(offsets, len(result)), offsets, result.dtype)


def reduce_and_spread(formula: SegmentFormula, values: Sequence[jax.Array], offsets: jax.Array) -> jax.Array:
    ids = _segment_ids(offsets, len(values[0]))
    return _written(formula, _totals(formula, values, ids, offsets), values, ids, offsets, values[0].dtype)


def _origins(source_offsets: jax.Array, offsets: jax.Array, ids: jax.Array | None, capacity: int) -> Any:
    """For each row of a move's result, its row in the source, and whether it has one."""
    sequence, row = _segment_ids(offsets, capacity), lax.iota(jnp.int32, capacity)
    sources = lax.iota(jnp.int32, len(offsets) - 1) if ids is None else ids
    starts, ends = (jnp.append(source_offsets.at[sources + i].get(mode="clip"), 0) for i in (0, 1))
    origin = row + (starts - offsets)[sequence]
    return origin, (row < offsets[-1]) & (origin < ends[sequence])


def move(values: jax.Array, source_offsets: jax.Array, offsets: jax.Array, ids: Any, capacity: int) -> jax.Array:
    rows = take_rows(values, *_origins(source_offsets, offsets, ids, capacity))
    return missing_unless(offsets_hold(offsets, capacity), rows)


def move_back(values: jax.Array, source_offsets: jax.Array, offsets: jax.Array, ids: Any, capacity: int) -> jax.Array:
    """The transpose of the move from ``offsets`` to ``source_offsets``."""
    origin, has_one = _origins(offsets, source_offsets, ids, len(values))

    def in_turn(terms: jax.Array, origin: jax.Array) -> jax.Array:
        return jnp.zeros((capacity, terms.shape[1]), terms.dtype).at[origin].add(terms, **_DROPPING)

    def in_a_tree(terms: jax.Array, origin: jax.Array) -> jax.Array:
        order, groups = grouped(origin, capacity)
        return _sums_in_a_tree(0, terms[order], origin[order], groups)

    operands = values.astype(working_dtype(values.dtype)), jnp.where(has_one, origin, capacity)
    sums = lax.platform_dependent(*operands, cpu=in_turn, default=in_a_tree)
    return missing_unless(offsets_hold(offsets, capacity), sums.astype(values.dtype))


def filter_rows(values: jax.Array, kept_before: jax.Array, back: bool) -> jax.Array:
    sources = jnp.where(jnp.diff(kept_before) > 0, kept_before[:-1], -1)
    if not back:  # A scatter of the rows themselves would be slower.
        sources = jnp.full_like(sources, -1).at[sources].set(lax.iota(jnp.int32, len(values)), **_DROPPING)
    sources = lax.optimization_barrier(sources)  # or XLA would work them out anew for each column
    return missing_unless(kept_before[0] == 0, take_rows(values, sources, sources >= 0))


def join(parts: Sequence[tuple[jax.Array, jax.Array]], offsets: jax.Array, capacity: int) -> jax.Array:
    """XLA makes one pass of all the gathers."""
    sequence, row, firsts = _segment_ids(offsets, capacity), lax.iota(jnp.int32, capacity), offsets
    result = jnp.zeros((capacity, parts[0][0].shape[1]), parts[0][0].dtype)
    for values, own in parts:
        ends = firsts + jnp.diff(own, append=own[-1:])
        is_own = (row >= firsts[sequence]) & (row < ends[sequence])
        sources = lax.optimization_barrier(jnp.where(is_own, row + (own - firsts)[sequence], -1))
        result, firsts = take_rows(values, sources, sources >= 0, result), ends
    return missing_unless(offsets[0] == 0, result)
