"""The means of each row's largest matches, from the matrices in memory or straight from the products.

A tile is some rows of one pair's matrix, whose columns stream past. Each thread sorts the columns that it holds into
short lists of its own, with no exchange between threads; the lists are merged once, at the end. Integer arithmetic
limits the speed: about two operations for each entry and rank, and five when the winners are wanted too.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from apitensor._formula.scalar_function import ScalarFunction
from apitensor.pallas.arithmetic import ceil_div
from apitensor.pallas.mosaic.launch import first_that_fits
from apitensor.pallas.mosaic.memory import Buffer
from apitensor.pallas.mosaic.patches import Patches, Window
from apitensor.pallas.mosaic.registers import STRIP, across_rows, column_numbers, cut, full, row_numbers, where
from apitensor.pallas.mosaic.tiles import Ring
from apitensor.pallas.ragged.pairs import PairShape
from apitensor.pallas.ragged.products import Stream, activator, as_operands, has_long_x, projection_rows
from apitensor.pallas.ragged.ranking import LOWEST_KEY, from_key, to_key, top_means
from apitensor.pallas.ragged.schedule import Pair, Plan, Tiling, launch_tiles

# Tuned on an H100, on the benchmark's workloads. The first is by whether x is long.
_FROM_PRODUCTS = {False: Tiling(64, 32, slots=3, on_a_core=5), True: Tiling(64, 64, waves=2)}
_FROM_MEMORY = Tiling(64, 32, slots=3, on_a_core=4)

# An entry of the lists: its keys [rows, STRIP], and then its columns if the winners are wanted.
Entry = tuple[jax.Array, ...]
# (pair, add, lists, scratch, *operands) -> the lists after add(first column, scores, lists) along the tile's rows
Source = Callable[..., list[Entry]]


def pool_products(
    projection: jax.Array,
    y: jax.Array,
    x_offsets: jax.Array,
    y_offsets: jax.Array,
    *captured: jax.Array,
    activation: ScalarFunction | None,
    precision: Any,
    shape: PairShape,
    **params: Any,
) -> list[jax.Array]:
    def source(pair: Pair, add: Any, lists: Any, stream: Stream, projection: Buffer, y: Buffer, captured: Any) -> Any:
        activate, rows = activator(activation, captured), pair.x_length * shape.channels - pair.first
        sides = (projection, projection_rows(pair, pair.first, shape.channels), rows), (y, pair.y_start, pair.y_length)
        return stream.row_products(*sides, precision, lambda at, scores, lists: add(at, activate(scores), lists), lists)

    tiling = _FROM_PRODUCTS[has_long_x(shape, len(x_offsets) - 1)]
    operands = (projection, y, as_operands(captured))
    stream = first_that_fits(
        Stream.options(projection, y, rows=tiling.rows, columns=tiling.columns, slots=tiling.slots)
    )
    return _pool("match_topk", source, operands, (x_offsets, y_offsets), tiling, stream, shape=shape, **params)


def pool_matrices(matrices: jax.Array, *offsets: jax.Array, shape: PairShape, **params: Any) -> list[jax.Array]:
    tiling = _FROM_MEMORY

    def source(pair: Pair, add: Any, lists: Any, patches: Patches, matrices: Buffer) -> Any:
        def window(step: jax.Array) -> Window:
            column, rows = step * tiling.columns, pair.x_length * shape.channels - pair.first
            first = pair.entry_start + pair.first * pair.y_length + column
            return Window(first, pair.y_length, rows, pair.y_length - column)

        def add_step(step: jax.Array, lists: Any) -> Any:
            scores = patches.read(ring.take(step), matrices, window(step))
            return add(step * tiling.columns, scores.astype(jnp.float32), lists)

        steps = ceil_div(pair.y_length, tiling.columns)
        ring = Ring(steps, lambda step, slot: patches.fetch(slot, matrices, window(step)), [patches])
        return lax.fori_loop(0, steps, add_step, lists)

    patches = Patches.of(matrices, slots=tiling.slots, rows=tiling.rows, columns=tiling.columns)
    return _pool("topk_mean", source, (matrices,), offsets, tiling, patches, shape=shape, **params)


def _pool(
    name: str,
    source: Source,
    operands: Sequence[Any],
    offsets: Sequence[jax.Array],
    tiling: Tiling,
    scratch: Any,
    *,
    results: Sequence[jax.ShapeDtypeStruct],
    shape: PairShape,
    ks: tuple[int, ...],
) -> list[jax.Array]:
    """The means ``[projection rows, len(ks)]``, and if wanted the winning rows of y, ``[ranks, projection rows]``."""
    ranks, strip = shape.ranks(ks), (tiling.rows, STRIP)

    def pool_rows(pair: Pair, _: jax.Array, *buffers: Any) -> None:
        means, *winners, scratch = buffers[len(operands) :]

        def add(first: jax.Array, scores: jax.Array, lists: list[Entry]) -> list[Entry]:
            columns = first + column_numbers(scores.shape)
            keys = where(columns < pair.y_length, to_key(scores), LOWEST_KEY)
            for entry in zip(*(cut(x, STRIP) for x in (keys, columns)[: len(results)]), strict=True):
                lists = _insert(lists, entry)
            return lists

        nothing = (full(strip, LOWEST_KEY, jnp.int32),) * len(results)
        best = source(pair, add, [nothing] * ranks, scratch, *buffers[: len(operands)])
        row, rows = row_numbers(strip), projection_rows(pair, pair.first, shape.channels)
        targets = rows(row) if callable(rows) else rows + row
        writes = (pair.first + row < pair.x_length * shape.channels) & (column_numbers(strip) == 0)
        largest = []
        for rank in range(ranks):
            (key, column), best = _take_largest(best)
            largest.append(where(key == LOWEST_KEY, 0, from_key(key)))
            for out in winners:
                out.store(rank, targets, value=where(key == LOWEST_KEY, -1, pair.y_start + column), mask=writes)
        for index, mean in enumerate(top_means(largest, ks)):
            means.store(targets, index, value=mean, mask=writes)

    plan = Plan(shape, len(offsets[0]) - 1, tiling, "rows")
    return launch_tiles(name, pool_rows, operands, list(results), offsets, plan, scratch=[scratch], fills="rows")


def _insert(lists: list[Entry], new: Entry) -> list[Entry]:
    """Descending lists with one more entry each, and their last dropped. It goes behind those that it equals."""
    if len(new) == 1:
        # Each place takes the median of its neighbour ahead, itself and the newcomer.
        ahead = [new[0], *(lax.min(keys, new[0]) for (keys,) in lists[:-1])]
        return [(lax.max(keys, other),) for (keys,), other in zip(lists, ahead, strict=True)]
    beats = [lax.gt(new[0], entry[0]) for entry in lists]
    arriving = [new, *(_choose(beaten, entry, new) for beaten, entry in zip(beats, lists[:-1], strict=False))]
    return [_choose(*choice) for choice in zip(beats, arriving, lists, strict=True)]


def _take_largest(lists: list[Entry]) -> tuple[Entry, list[Entry]]:
    """For each row, the key and column of the best entry of all its lists, and the lists without it."""
    keys = lists[0][0]
    order = lists[0][1] if len(lists[0]) > 1 else column_numbers(keys.shape)
    key = across_rows(jnp.max, keys)
    first = across_rows(jnp.min, where(keys == key, order, jnp.iinfo(jnp.int32).max))
    advance = functools.partial(_choose, order == first)
    return (key, first), [advance(behind, entry) for entry, behind in itertools.pairwise(lists)]


def _choose(condition: jax.Array, chosen: Entry, other: Entry) -> Entry:
    return tuple(lax.select(condition, a, b) for a, b in zip(chosen, other, strict=True))
