"""The k largest scores of each of a tile's 64 rows, and their means. Bound by comparisons.

    for each tile of columns:
        each thread merges its scores into its own sorted lists, by a sorting network
    merge the lists of the four lanes that share a row, and store the means

For five ranks that takes about six operations for each entry, and twenty with the winners.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from apitensor._arithmetic import Index
from apitensor._descriptions.pairs import PairShape
from apitensor._descriptions.ranking import LOWEST_KEY, from_key, ranks_before, to_key, top_means
from apitensor.pallas.gpu.ptx.assembly import THREADS
from apitensor.pallas.gpu.ptx.buffer import Buffer
from apitensor.pallas.gpu.ptx.elementwise import map_elements
from apitensor.pallas.gpu.ptx.registers import (
    FRAGMENT_ROWS,
    WARP,
    as_steps,
    broadcast,
    by_column,
    full,
    split,
    steps_and_threads,
    thread_rows,
    where,
)
from apitensor.pallas.gpu.ptx.shuffles import shuffle
from apitensor.pallas.gpu.ptx.tiles import Rows, row_at
from apitensor.pallas.gpu.tile_scheduler import PairTile

# An entry of the lists: its score, or if the winners are wanted its key and its column.
Entry = tuple[jax.Array, ...]

_ROWS_PER_THREAD = FRAGMENT_ROWS // WARP


class Selection:
    """``results`` are the means, ``[rows, len(ks)]``, and if wanted the winning rows of y, ``[ranks, rows]``."""

    def __init__(self, pair: PairTile, results: Sequence[Buffer], shape: PairShape, ks: tuple[int, ...]) -> None:
        self._pair, self._results, self._ks, self._ranks = pair, results, ks, shape.ranks(ks)
        self._has_winners = len(results) > 1
        self._absent = np.int32(LOWEST_KEY) if self._has_winners else np.float32(-np.inf)

    def empty_lists(self) -> list[Entry]:
        nothing = full((1, THREADS, _ROWS_PER_THREAD), self._absent, self._absent.dtype)
        return [(nothing,) * len(self._results)] * self._ranks

    def add(self, first: jax.Array, scores: jax.Array, lists: list[Entry]) -> list[Entry]:
        """The lists with the scores of the columns from ``first`` on."""
        (values, columns), length = by_column(scores), self._pair.y_length
        columns = broadcast(first + columns, _ROWS_PER_THREAD)
        values = to_key(values) if self._has_winners else values
        is_whole = first + scores.shape[1] <= length
        values = lax.cond(is_whole, lambda: values, lambda: where(columns < length, values, self._absent))
        entries = zip(*(split(x, 0) for x in (values, columns)[: len(self._results)]), strict=True)
        return self._merged(lists, *([x] for x in entries))

    def store(self, lists: list[Entry], rows: Rows, count: Index) -> None:
        """Write the results of the tile's first ``count`` rows to ``rows``."""
        (means, *winners), pair = self._results, self._pair
        for distance in (1, 2):
            lists = self._merged(lists, jax.tree.map(functools.partial(shuffle, mode="bfly", distance=distance), lists))
        step, thread = steps_and_threads(_ROWS_PER_THREAD)
        targets, writes = row_at(rows, thread_rows(step)), (thread_rows(step) < count) & (thread & 3 == 0)
        largest = []
        for rank, (value, *column) in enumerate(jax.tree.map(as_steps, lists)):
            exists = full(value.shape, rank < pair.y_length, bool)
            largest.append(where(exists, from_key(value) if self._has_winners else value, 0))
            for out in winners:
                out.store(rank, targets, value=where(exists, pair.y_start + column[0], -1), mask=writes)
        for index, mean in enumerate(top_means(largest, self._ks)):
            means.store(targets, index, value=mean, mask=writes)

    def _merged(self, lists: list[Entry], *others: list[Entry]) -> list[Entry]:
        def merge(lists: list[Entry], others: Sequence[list[Entry]], one: jax.Array) -> list[Entry]:
            first_comparator = _in_order if self._has_winners else functools.partial(_in_order_by_sums, one)
            top = functools.partial(_top, self._ranks, first_comparator)
            return top([lists, top(others)])

        return map_elements(merge, lists, others, 1 + (self._pair.y_start >> 31))


def _top(count: int, first_comparator: Callable[..., Any], lists: Sequence[list[Entry]]) -> list[Entry]:
    """The ``count`` largest entries of some lists, each of which is in descending order."""
    if len(lists) == 1:
        return lists[0]
    halves = lists[: len(lists) // 2], lists[len(lists) // 2 :]
    return _merge(first_comparator, *(_top(count, first_comparator, half) for half in halves))[:count]


def _merge(first_comparator: Callable[..., Any], a: list[Entry], b: list[Entry]) -> list[Entry]:
    """Batcher's odd-even merge. About half of its comparators are the first that their entries meet."""
    if not (a and b):
        return a or b
    if len(a) == len(b) == 1:
        return first_comparator(a[0], b[0])
    (first, *even), odd = _merge(first_comparator, a[::2], b[::2]), _merge(first_comparator, a[1::2], b[1::2])
    return [first, *itertools.chain(*map(_in_order, odd, even)), *odd[len(even) :], *even[len(odd) :]]


def _in_order(a: Entry, b: Entry) -> list[Entry]:
    """One comparator of the network: the larger entry, then the smaller."""
    if len(a) == 1:  # A NaN takes both places, but every mean is NaN then anyway.
        return [(lax.max(a[0], b[0]),), (lax.min(a[0], b[0]),)]
    is_first = ranks_before(a, b)
    return [
        (lax.max(a[0], b[0]), lax.select(is_first, a[1], b[1])),
        (lax.min(a[0], b[0]), lax.select(is_first, b[1], a[1])),
    ]


def _in_order_by_sums(one: jax.Array, a: Entry, b: Entry) -> list[Entry]:
    """The smaller score's bits are those of both less those of the larger.

    The compiler cannot tell that ``one`` is 1. So it takes multiply-adds, whose unit is idle beside that of the maxima.
    """
    larger = lax.max(a[0], b[0])
    first, second, top = (lax.bitcast_convert_type(x, jnp.int32) for x in (a[0], b[0], larger))
    return [(larger,), (lax.bitcast_convert_type(top * -one + (first * one + second), jnp.float32),)]
