"""Attention and its derivatives through XLA.

A sweep takes the rows of one side in tiles, each of a single sequence, and runs the rows that a tile meets past it.
Tiles of about equal work go together. So memory follows the rows, every loop follows the real pairs even when the
offsets are traced, and each row of a result is written once.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from apitensor._array.dtypes import working_dtype
from apitensor._descriptions.attention import Reach, fold_in_logits, logsumexp2
from apitensor.ragged._attention.pair_sums import PairSum, TileOfPairs
from apitensor.ragged._attention.sequences import Sequences, Side
from apitensor.ragged._match.xla import gather_rows
from apitensor.ragged._offsets import locate, per_row, running_total

# The rows of a tile for short sequences and for long ones, and the length that parts them. Tuned on a CPU.
_SHORT_TILE, _LONG_TILE, _LONGEST_SHORT = 32, 128, 256
# On a CPU they stay in the cache. An accelerator needs enough to hide the launches of a step.
_LOGITS_AT_ONCE = {"cpu": 2**18, "other": 2**24}


def _sweep(
    own: Side,
    own_arrays: Sequence[jax.Array],
    other: Side,
    other_arrays: Sequence[jax.Array],
    results: list[jax.Array],
    *,
    heads: int,
    start: Callable[[int], Any],
    step: Callable[..., Any],
    finish: Callable[[Any], Sequence[jax.Array]],
) -> list[jax.Array]:
    """For each tile of own rows that meet something: ``results[rows] = finish(state)``.

    The state is ``start(tile's rows)``, and then ``step(state, is_seen, own tiles, other tiles)`` for each tile that it
    meets. Rows of other sequences come as zeros, so that not even a NaN crosses over.
    """
    lengths = jnp.where(own.is_valid, jnp.diff(own.offsets), 0)
    most_logits = _LOGITS_AT_ONCE["cpu" if jax.default_backend() == "cpu" else "other"]

    def in_tiles(size: int, is_chosen: jax.Array, most_sequences: int, results: list[jax.Array]) -> list[jax.Array]:
        tile_offsets, within = running_total(jnp.where(is_chosen, -(-lengths // size), 0)), lax.iota(jnp.int32, size)
        most_tiles = own.capacity // size + min(len(lengths), most_sequences)
        together = max(1, min(most_tiles, most_logits // (heads * size * size)))
        sequence, place = locate(tile_offsets, lax.iota(jnp.int32, most_tiles + -most_tiles % together))

        def rows_and_ranges(tiles: Any) -> tuple[jax.Array, ...]:
            rows = (own.offsets[sequence[tiles]] + place[tiles] * size)[:, None] + within
            first, end, _ = own.ranges(other, sequence[tiles, None], rows)
            is_live = first < end
            return jnp.where(is_live, rows, own.capacity), jnp.where(is_live, first, other.capacity), end * is_live

        _, first, end = rows_and_ranges(slice(None))
        steps = jnp.maximum(0, -((first.min(1) - end.max(1)) // size))
        order = jnp.argsort(steps, descending=True).reshape(-1, together)

        def run_group(index: jax.Array, results: list[jax.Array]) -> list[jax.Array]:
            rows, first, end = rows_and_ranges(order[index])
            own_tiles = [gather_rows(x, rows) for x in own_arrays]

            def add_tile(number: jax.Array, state: Any) -> Any:
                met = first.min(1, keepdims=True) + number * size + within
                is_met = met < end.max(1, keepdims=True)
                is_met &= True if other.mask is None else other.mask.at[met].get(mode="clip")
                is_seen = (met[:, None] >= first[..., None]) & (met[:, None] < end[..., None]) & is_met[:, None]
                other_tiles = [gather_rows(x, jnp.where(is_met, met, other.capacity)) for x in other_arrays]
                return jax.vmap(step)(state, is_seen, own_tiles, other_tiles)

            state = jax.tree.map(lambda x: lax.broadcast(x, [together]), start(size))
            finished = jax.vmap(finish)(lax.fori_loop(0, steps[order[index, 0]], add_tile, state))
            return [x.at[rows].set(new.astype(x.dtype), mode="drop") for x, new in zip(results, finished, strict=True)]

        return lax.fori_loop(0, -(-(steps > 0).sum(dtype=jnp.int32) // together), run_group, results)

    results = in_tiles(_SHORT_TILE, lengths <= _LONGEST_SHORT, own.capacity, results)
    if own.capacity > _LONGEST_SHORT:
        results = in_tiles(_LONG_TILE, lengths > _LONGEST_SHORT, own.capacity // _LONGEST_SHORT, results)
    return results


def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    scale: jax.Array,
    sequences: Sequences,
    *,
    reach: Reach,
    with_lse: bool,
    precision: Any,
) -> list[jax.Array]:
    (queries, keys, fill), dtype = sequences.sides(q, k, reach), working_dtype(q.dtype)
    _, key_heads, group, width = q.shape

    def start(rows: int) -> tuple[jax.Array, ...]:
        total = jnp.zeros((key_heads, rows, group), dtype)
        return jnp.zeros((*total.shape, width), dtype), jnp.full_like(total, jnp.finfo(dtype).min), total

    def step(state: Any, is_seen: jax.Array, own: Any, other: Any) -> tuple[jax.Array, ...]:
        (acc, top, total), tile = state, TileOfPairs(is_seen, scale, precision)
        top, total, correction, weights = fold_in_logits(top, total, tile.logits(own[0], other[0]))
        return acc * correction[..., None] + tile.weigh(weights, other[1]), top, total

    def finish(state: Any) -> list[jax.Array]:
        acc, top, total = (x.swapaxes(0, 1) for x in state)
        result = jnp.where(per_row(total == 0, acc), 0, acc / total[..., None])
        return [result, logsumexp2(top, total)][: 1 + with_lse]

    results = [jnp.full(q.shape, fill, q.dtype), jnp.full(q.shape[:3], jnp.inf, dtype)][: 1 + with_lse]
    return _sweep(queries, [q], keys, [k, v], results, heads=key_heads * group, start=start, step=step, finish=finish)


def pair_sums(
    arrays: Sequence[jax.Array],
    scale: jax.Array,
    sequences: Sequences,
    *,
    formula: PairSum,
    reach: Reach,
    precision: Any,
) -> list[jax.Array]:
    """One sweep for the results that have a row for each query, and one for the keys'. Neither adds across tiles."""
    (q, k, *_), shapes = arrays, dict(zip(formula.operands, (x.shape for x in arrays), strict=True))
    (queries, keys, fill), dtype = sequences.sides(q, k, reach), working_dtype(q.dtype)
    of_queries, of_keys = ([x for x, y in zip(arrays, formula.operands, strict=True) if y in z] for z in ("ql", "k"))

    def sweep(letters: str, *sides: Any) -> list[jax.Array]:
        wanted = [letter for letter in formula.results if letter in letters]

        def step(sums: list[jax.Array], is_seen: jax.Array, *tiles: Any) -> list[jax.Array]:
            is_seen, tiles = (is_seen.T, tiles[::-1]) if letters == "k" else (is_seen, tiles)
            sources = [iter(side) for side in tiles]
            terms = formula(
                TileOfPairs(is_seen, scale, precision), *(next(sources[x == "k"]) for x in formula.operands)
            )
            own_terms = (x for x, letter in zip(terms, formula.results, strict=True) if letter in letters)
            return [total + term for total, term in zip(sums, own_terms, strict=True)]

        def start(rows: int) -> list[jax.Array]:
            return [jnp.zeros((rows, *shapes[letter][1:]), dtype) for letter in wanted]

        results = [jnp.full(shapes[letter], fill, dtype) for letter in wanted]
        run: Any = functools.partial(_sweep, heads=math.prod(q.shape[1:3]), start=start, step=step, finish=list)
        return run(*sides, results) if wanted else []

    sums = iter(sweep("ql", queries, of_queries, keys, of_keys)), iter(sweep("k", keys, of_keys, queries, of_queries))
    return [next(sums[letter == "k"]) for letter in formula.results]
