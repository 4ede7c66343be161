"""Editing within sequences, on the "long" workload of `segments`, against another way to write each edit.

Offsets are traced. The bytes are those that must move: each row that is kept is read, and the whole result is written.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from apitensor import ragged
from apitensor.ragged import Ragged
from benchmarks.families.slices import random
from benchmarks.inputs import workloads
from benchmarks.measuring.harness import Case, Contender, and_gradient, relative_error, to_float64
from benchmarks.measuring.timing import ON_GPU

_DTYPE = jnp.dtype("bfloat16" if ON_GPU else "float32")
_QUERY = 32  # A query has so many rows.


class _Workload(NamedTuple):
    offsets: np.ndarray
    width: int
    keep: np.ndarray


@functools.cache
def _workload(name: str) -> _Workload:
    lengths, width = workloads.segments(name)
    offsets = np.cumsum([0, *lengths[: len(lengths) // (1 if ON_GPU else 8)]], dtype=np.int32)
    return _Workload(offsets, width, np.random.default_rng(0).random(offsets[-1]) < 0.9)


def _slice(values: jax.Array, offsets: jax.Array) -> jax.Array:
    return Ragged(values, offsets)[:, 1:-1].values


def _slice_by_filter(values: jax.Array, offsets: jax.Array) -> jax.Array:
    r = Ragged(values, offsets)
    return r.filter((r.positions > 0) & (r.positions < r.broadcast(r.lengths).values - 1)).values


def _filter(values: jax.Array, offsets: jax.Array, keep: jax.Array) -> jax.Array:
    return Ragged(values, offsets).filter(keep).values


def _filter_by_mask(values: jax.Array, offsets: jax.Array, keep: jax.Array) -> jax.Array:
    return Ragged.from_mask(values[None], keep[None]).values


def _join(values: jax.Array, offsets: jax.Array, queries: Ragged) -> jax.Array:
    return ragged.concat([queries, Ragged(values, offsets)], axis=1).values


def _join_by_take(values: jax.Array, offsets: jax.Array, queries: Ragged) -> jax.Array:
    both = ragged.concat([queries, Ragged(values, offsets)])
    return both.take(jnp.arange(len(both)).reshape(2, -1).T.ravel(), capacity=both.capacity).values


_METHODS = {
    "slice": {"apitensor": _slice, "filter": _slice_by_filter},
    "filter": {"apitensor": _filter, "from_mask": _filter_by_mask},
    "join": {"apitensor": _join, "concat, then take": _join_by_take},
}
_random = functools.cache(lambda rows, width, seed: random((rows, width), _DTYPE.name, seed))
_first_column = jax.jit(lambda x: x[:, 0])


@functools.cache
def _sources(name: str, edit: str) -> tuple[np.ndarray, int]:
    """For each real row of the result, its row among the values and then the queries; and the result's capacity."""
    offsets, _, keep = _workload(name)
    rows, sequences = len(keep), np.split(np.arange(len(keep)), offsets[1:-1])
    if edit == "join":
        queries = rows + np.arange(len(sequences) * _QUERY).reshape(-1, _QUERY)
        return np.concatenate([x for pair in zip(queries, sequences, strict=True) for x in pair]), rows + queries.size
    return np.flatnonzero(keep) if edit == "filter" else np.concatenate([x[1:-1] for x in sequences]), rows


def _contenders(name: str, edit: str, with_gradient: bool) -> Iterator[Contender]:
    (sources, capacity), (offsets, width, keep) = _sources(name, edit), _workload(name)
    rows, count = len(keep), len(offsets) - 1
    values, queries = _random(rows, width, 0), Ragged.from_lengths(_random(count * _QUERY, width, 1), [_QUERY] * count)
    arguments = [values, jnp.asarray(offsets), *{"filter": [jnp.asarray(keep)], "join": [queries]}.get(edit, [])]
    given = np.concatenate([to_float64(_first_column(x)) for x in (values, queries.values)])
    expected = [np.pad(given[sources], (0, capacity - len(sources)))]
    if with_gradient:
        arguments.insert(0, _random(capacity, width, 2))
        weights = to_float64(_first_column(arguments[0]))[: len(sources)]
        expected.append(np.bincount(sources, weights, rows)[:rows])

    def error(results: Any) -> float:
        return max(map(relative_error, map(_first_column, jax.tree.leaves(results)), expected))

    for label, function in list(_METHODS[edit].items())[: 2 - with_gradient]:
        yield Contender(label, and_gradient(function) if with_gradient else function, arguments, error)


def _case(name: str, edit: str, with_gradient: bool) -> Case:
    (sources, capacity), (_, width, keep) = _sources(name, edit), _workload(name)
    moved = len(sources) + capacity + with_gradient * (np.count_nonzero(sources < len(keep)) + len(keep))
    note = f", {name}" if name == workloads.HELD_OUT else ""
    return Case(
        f"{edit}{note}, {'with gradient' if with_gradient else 'forward'}",
        functools.partial(_contenders, name, edit, with_gradient),
        tolerance=0,
        bytes=int(moved) * width * _DTYPE.itemsize,
    )


def cases() -> Iterator[Case]:
    for edit in _METHODS:
        for with_gradient in (False, True):
            yield _case("long", edit, with_gradient)
        if ON_GPU:
            yield _case(workloads.HELD_OUT, edit, False)
