"""Every query against every document, by late interaction.

A block keeps a tile of query tokens, which may span many queries, and the rows of a run of documents stream past it
with no padding between them. For each document it writes each token's largest product; a second small launch sums those
by query. The matrix units limit the speed when there are many query tokens, and reading the documents when there are
few.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from apitensor.pallas.ragged.match_tiles import STRIP, WIDEST_TILE, column_strips, load_rows, tile_products
from apitensor.pallas.ragged.ranking import from_key, to_key
from apitensor.pallas.triton import instructions
from apitensor.pallas.triton.launch import Buffer, block_position, ceil_div, has_large_shared_memory, lanes, launch


class _Tuning(NamedTuple):
    columns: int
    longest_run: int = 32
    # As many blocks as run at once would end far apart, so the last ones' work is cut into shorter runs.
    last_blocks: int = 264
    last_shorter_by: int = 4


# Tuned on an H100, on the benchmark's two workloads.
_MANY_TOKENS = _Tuning(64)
_FEW_TOKENS = _Tuning(64, longest_run=2, last_blocks=396, last_shorter_by=2)  # Blocks then read neighbouring memory.
_WIDE_ROWS = _Tuning(32)
_FEWEST_TOKENS = 64  # in a tile
_GROUP = 16  # columns of a tile; only a group in which a document ends is masked
_FEWEST_BLOCKS = 1024
_SUMMED_DOCUMENTS, _SUMMED_TOKENS = 32, 32
_CHECKED_OFFSETS = 1024


@dataclasses.dataclass(frozen=True)
class _Tiling:
    tokens: int
    columns: int
    long_runs: int
    long: int  # documents in each of the first runs
    short: int  # and in each of the others

    def first_document(self, run: jax.Array) -> jax.Array:
        return run * self.short + jnp.minimum(run, self.long_runs) * (self.long - self.short)

    def runs(self, count: int) -> int:
        return self.long_runs + ceil_div(count - self.long_runs * self.long, self.short)


def _tiling(queries: jax.Array, count: int) -> _Tiling:
    """Tall tiles read the documents fewer times, and long runs the queries."""
    row_bytes = min(queries.shape[1], 2 * WIDEST_TILE) * queries.dtype.itemsize
    if row_bytes <= 256 and has_large_shared_memory():
        tallest, tuning = 256, _FEW_TOKENS if len(queries) <= _FEWEST_TOKENS else _MANY_TOKENS
    else:
        tallest, tuning = 128 if row_bytes <= 512 else 64, _WIDE_ROWS
    tokens = max(_FEWEST_TOKENS, min(tallest, pl.next_power_of_2(len(queries))))
    token_tiles = ceil_div(len(queries), tokens)
    long = max(1, min(tuning.longest_run, count * token_tiles // _FEWEST_BLOCKS))
    long_runs = max(0, count // long - tuning.last_blocks // token_tiles)
    return _Tiling(tokens, tuning.columns, long_runs, long, ceil_div(long, tuning.last_shorter_by))


class _Progress(NamedTuple):
    """The document that the columns have reached."""

    best: list[jax.Array]  # of each token in each column of a strip, and if wanted the rows that gave them
    document: jax.Array
    end: jax.Array
    next_end: jax.Array  # loaded early, so that nothing waits for it


def _maximum(a: jax.Array, b: jax.Array, interpret: bool) -> jax.Array:
    """One instruction that keeps a NaN, which Triton's own maximum drops."""
    return jnp.maximum(a, b) if interpret else instructions.emit(instructions.EXACT["max"], a, b)


def token_maxima(
    queries: jax.Array,
    documents: jax.Array,
    query_offsets: jax.Array,
    document_offsets: jax.Array,
    *,
    with_winners: bool,
    precision: Any,
    interpret: bool,
) -> list[jax.Array]:
    """Whether the offsets hold, each token's best score in each document, ``[D, capacity]``, and if wanted its row.

    Spare tokens and empty documents get anything. Bad offsets give nonsense, but are cut to the arrays.
    """
    count, width = len(document_offsets) - 1, queries.shape[1]
    tiling, capacities = _tiling(queries, count), (len(queries), len(documents))
    token_tiles = ceil_div(len(queries), tiling.tokens)

    def kernel(
        queries: Buffer, documents: Buffer, query_offsets: Buffer, offsets: Buffer, valid: Buffer, *results: Buffer
    ) -> None:
        run, token_tile = block_position(token_tiles)
        tokens = token_tile * tiling.tokens + lanes(tiling.tokens)
        real_tokens = jnp.minimum(query_offsets.load(query_offsets.shape[0] - 1), capacities[0])
        products = tile_products(
            functools.partial(load_rows, queries, tokens, tokens < capacities[0]), width, precision
        )
        first, last = tiling.first_document(run), jnp.minimum(tiling.first_document(run + 1), count)

        def offset(document: jax.Array) -> jax.Array:
            return jnp.clip(offsets.load(jnp.minimum(document, last)), 0, capacities[1])

        def nothing() -> list[jax.Array]:
            shape = (tiling.tokens, STRIP)
            return [jnp.full(shape, -jnp.inf, jnp.float32), jnp.full(shape, capacities[1], jnp.int32)][: len(results)]

        def add_group(progress: _Progress, column: jax.Array, scores: jax.Array) -> _Progress:
            def ends_here(progress: _Progress) -> jax.Array:
                return (progress.end - _GROUP <= column) & (progress.document < last)

            def take(progress: _Progress, begin: jax.Array | None = None) -> _Progress:
                best = progress.best
                for columns, strip in column_strips(column, scores):
                    if begin is not None:
                        strip = jnp.where((columns >= begin) & (columns < progress.end), strip, -jnp.inf)
                    winners = [jnp.where(strip > best[0], columns, earlier) for earlier in best[1:]]
                    best = [_maximum(best[0], strip, interpret), *winners]
                return progress._replace(best=best)

            def finish(state: tuple[_Progress, jax.Array]) -> tuple[_Progress, jax.Array]:
                best, document, end, next_end = take(*state)
                for out, value in zip(results, _best_of_strips(best, end), strict=True):
                    out.store(document, tokens, value=value, mask=tokens < real_tokens)
                return _Progress(nothing(), document + 1, next_end, offset(document + 3)), end

            def take_apart(progress: _Progress) -> _Progress:
                return take(*lax.while_loop(lambda state: ends_here(state[0]), finish, (progress, column)))

            return lax.cond(ends_here(progress), take_apart, take, progress)

        start, stop = offset(first), offset(last)

        def add_tile(tile: jax.Array, progress: _Progress) -> _Progress:
            column = start + tile * tiling.columns
            rows = column + jnp.minimum(lanes(tiling.columns), stop - 1 - column)  # faster than a mask
            scores = products(functools.partial(load_rows, documents, rows, None))
            for index, group in enumerate(jnp.split(scores, tiling.columns // _GROUP, axis=1)):
                progress = add_group(progress, column + index * _GROUP, group)
            return progress

        tiles = ceil_div(jnp.maximum(stop - start, 0), tiling.columns) * (token_tile * tiling.tokens < real_tokens)
        lax.fori_loop(0, tiles, add_tile, _Progress(nothing(), first, offset(first + 1), offset(first + 2)))

        @pl.when(pl.program_id(0) == 0)  # It ends long before the last block, so the check costs no time.
        def _() -> None:
            valid.store(0, value=_offsets_hold(query_offsets, capacities[0]) & _offsets_hold(offsets, capacities[1]))

    results = [jax.ShapeDtypeStruct((count, len(queries)), dtype) for dtype in ["float32", "int32"][: 1 + with_winners]]
    results = [jax.ShapeDtypeStruct((1,), jnp.int32), *results]
    operands = (queries, documents, query_offsets, document_offsets)
    blocks = token_tiles * tiling.runs(count)
    return launch("maxsim", kernel, operands, results, blocks=blocks, stages=3, interpret=interpret)


def _offsets_hold(offsets: Buffer, capacity: int) -> jax.Array:
    count = offsets.shape[0] - 1

    def add_falls(step: jax.Array, falls: jax.Array) -> jax.Array:
        at = step * _CHECKED_OFFSETS + lanes(_CHECKED_OFFSETS)
        start, end = (offsets.load(at + side, mask=at < count) for side in (0, 1))
        return jnp.where(end < start, 1, falls)

    falls = lax.fori_loop(0, ceil_div(count, _CHECKED_OFFSETS), add_falls, jnp.zeros(_CHECKED_OFFSETS, jnp.int32))
    return (offsets.load(0) == 0) & (falls.max() == 0) & (offsets.load(count) <= capacity)


def _best_of_strips(best: list[jax.Array], end: jax.Array) -> list[jax.Array]:
    # Triton's reduction drops a NaN too, but an integer one keeps it.
    keys = to_key(best[0])
    key = keys.max(axis=1)
    winners = [jnp.minimum(jnp.where(keys == key[:, None], x, end).min(axis=1), end - 1) for x in best[1:]]
    return [from_key(key), *winners]


def sum_by_query(
    maxima: jax.Array, query_offsets: jax.Array, document_offsets: jax.Array, valid: jax.Array, *, interpret: bool
) -> jax.Array:
    """The scores ``[Q, D]`` from `token_maxima`; all NaN unless the offsets are ``valid``."""
    queries, count = len(query_offsets) - 1, len(document_offsets) - 1

    def kernel(maxima: Buffer, query_offsets: Buffer, offsets: Buffer, valid: Buffer, scores: Buffer) -> None:
        run, query = block_position(queries)
        members = run * _SUMMED_DOCUMENTS + lanes(_SUMMED_DOCUMENTS)
        real, is_valid = members < count, valid.load(0)
        start, end = (query_offsets.load(query + i) * is_valid for i in (0, 1))

        def add_tokens(step: jax.Array, total: jax.Array) -> jax.Array:
            tokens = start + step * _SUMMED_TOKENS + lanes(_SUMMED_TOKENS)[None, :]
            return total + maxima.load(members[:, None], tokens, mask=real[:, None] & (tokens < end)).sum(axis=1)

        empty = offsets.load(members, mask=real) == offsets.load(members + 1, mask=real)
        total = lax.fori_loop(
            0, ceil_div(end - start, _SUMMED_TOKENS), add_tokens, jnp.zeros(len(members), jnp.float32)
        )
        total = jnp.where(empty & (end > start), -jnp.inf, total)
        scores.store(query, members, value=jnp.where(is_valid == 1, total, jnp.nan), mask=real)

    operands = (maxima, query_offsets, document_offsets, valid)
    result, blocks = jax.ShapeDtypeStruct((queries, count), jnp.float32), queries * ceil_div(count, _SUMMED_DOCUMENTS)
    return launch("maxsim_sum", kernel, operands, result, blocks=blocks, warps=1, interpret=interpret)
