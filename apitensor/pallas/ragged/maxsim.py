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

from apitensor.pallas.arithmetic import ceil_div, div_rem, power_of_two_from
from apitensor.pallas.mosaic.launch import first_that_fits, launch, resident_blocks
from apitensor.pallas.mosaic.memory import Buffer
from apitensor.pallas.mosaic.registers import (
    FRAGMENT_ROWS,
    STRIP,
    across_rows,
    column_numbers,
    cut,
    full,
    row_numbers,
    where,
)
from apitensor.pallas.ragged.offset_checks import all_hold, check_share
from apitensor.pallas.ragged.products import Stream
from apitensor.pallas.ragged.search import PADDING, Search


class _Tuning(NamedTuple):
    columns: int = 64
    slots: int = 3
    longest_run: int = 32
    # As many blocks as run at once would end far apart, so the last ones' work is cut into shorter runs.
    last_shorter_by: int = 4


# Tuned on an H100, on the benchmark's two workloads.
_MANY_TOKENS = _Tuning()
_FEW_TOKENS = _Tuning(longest_run=2, last_shorter_by=2)  # Blocks then read neighbouring memory.
_TALLEST = 256  # tokens, whose products and maxima fill the registers
_GROUP = 16  # columns of a tile; only a group in which a document ends is masked
_FEWEST_BLOCKS, _MOST_ON_A_CORE = 1024, 4
_SUMMED_TOKENS = 32


@dataclasses.dataclass(frozen=True)
class _Runs:
    long_runs: int
    long: int  # documents in each of the first runs
    short: int  # and in each of the others

    def first_document(self, run: jax.Array) -> jax.Array:
        return run * self.short + jnp.minimum(run, self.long_runs) * (self.long - self.short)

    def count(self, documents: int) -> int:
        return self.long_runs + ceil_div(documents - self.long_runs * self.long, self.short)


def _plan(queries: jax.Array, documents: jax.Array, count: int) -> tuple[Stream, _Runs]:
    """Tall tiles read the documents fewer times, and long runs the queries."""
    tuning = _FEW_TOKENS if len(queries) <= FRAGMENT_ROWS else _MANY_TOKENS
    tokens = max(FRAGMENT_ROWS, min(_TALLEST, power_of_two_from(len(queries))))

    # One block's maxima are taken while another's products run, so two should fit on a core.
    heights = [tokens >> halvings for halvings in range(3) if tokens >> halvings >= FRAGMENT_ROWS]
    options = functools.partial(Stream.options, queries, documents, columns=tuning.columns, slots=tuning.slots)
    chosen = first_that_fits(stream for rows in heights for stream in options(rows=rows))
    token_tiles = ceil_div(len(queries), chosen.kept.rows)
    long = max(1, min(tuning.longest_run, count * token_tiles // _FEWEST_BLOCKS))
    long_runs = max(0, count // long - resident_blocks(chosen, _MOST_ON_A_CORE) // token_tiles)
    return chosen, _Runs(long_runs, long, ceil_div(long, tuning.last_shorter_by))


class _Progress(NamedTuple):
    """The document that the columns have reached."""

    best: list[jax.Array]  # of each token in each column of a strip, and if wanted the strips that gave them
    document: jax.Array
    end: jax.Array
    next_end: jax.Array  # loaded early, so that nothing waits for it


def token_maxima(search: Search, *, with_winners: bool, precision: Any) -> list[jax.Array]:
    """Whether the offsets are bad, each token's best score in each document, ``[D, capacity]``, and if wanted its row.

    Spare tokens and empty documents get anything. Bad offsets give nonsense, but are cut to the arrays.
    """
    queries, documents, count = search.queries, search.documents, search.document_count
    capacities = (len(queries), len(documents))
    scratch, runs = _plan(queries, documents, count)
    strip = (scratch.kept.rows, STRIP)
    token_tiles = ceil_div(len(queries), strip[0])

    def kernel(block: jax.Array, buffers: Search, verdicts: Buffer, *rest: Any) -> None:
        queries, documents, query_offsets, offsets = jax.tree.leaves(buffers)
        (*results, stream), (run, token_tile) = rest, div_rem(block, token_tiles)
        first_token, real_tokens = (
            token_tile * strip[0],
            jnp.minimum(query_offsets.load(len(query_offsets) - 1), capacities[0]),
        )
        first, last = runs.first_document(run), jnp.minimum(runs.first_document(run + 1), count)

        def offset(document: jax.Array) -> jax.Array:
            return jnp.clip(offsets.load(jnp.minimum(document, last)), 0, capacities[1])

        def nothing() -> list[jax.Array]:
            return [full(strip, -jnp.inf, jnp.float32), full(strip, capacities[1], jnp.int32)][: len(results)]

        def add_group(progress: _Progress, column: jax.Array, scores: jax.Array) -> _Progress:
            def ends_here(progress: _Progress) -> jax.Array:
                return (progress.end - _GROUP <= column) & (progress.document < last)

            def take(progress: _Progress, begin: jax.Array | None = None) -> _Progress:
                best = progress.best
                for index, part in enumerate(cut(scores, STRIP)):
                    if begin is not None:
                        columns = column + index * STRIP + column_numbers(strip)
                        part = where((columns >= begin) & (columns < progress.end), part, -jnp.inf)
                    winners = [where(part > best[0], column + index * STRIP, earlier) for earlier in best[1:]]
                    best = [lax.max(best[0], part), *winners]
                return progress._replace(best=best)

            def finish(state: tuple[_Progress, jax.Array]) -> tuple[_Progress, jax.Array]:
                best, document, end, next_end = take(*state)
                tokens = first_token + row_numbers(strip)
                for out, value in zip(results, _best_of_strips(best, end), strict=True):
                    out.store(document, tokens, value=value, mask=(tokens < real_tokens) & (column_numbers(strip) == 0))
                return _Progress(nothing(), document + 1, next_end, offset(document + 3)), end

            def take_apart(progress: _Progress) -> _Progress:
                return take(*lax.while_loop(lambda state: ends_here(state[0]), finish, (progress, column)))

            return lax.cond(ends_here(progress), take_apart, take, progress)

        def add_tile(column: jax.Array, scores: jax.Array, progress: _Progress) -> _Progress:
            for index, group in enumerate(cut(scores, _GROUP)):
                progress = add_group(progress, start + column + index * _GROUP, group)
            return progress

        start, stop = offset(first), offset(last)
        rows = where(first_token < real_tokens, jnp.maximum(stop - start, 0), 0)
        sides = (queries, first_token, capacities[0] - first_token), (documents, start, rows)
        stream.row_products(
            *sides, precision, add_tile, _Progress(nothing(), first, offset(first + 1), offset(first + 2))
        )

        # It ends long before the last block, so the check costs no time.
        pl.when(block == 0)(lambda: check_share(buffers, search.shape, 0, verdicts))

    results = [jax.ShapeDtypeStruct((count, len(queries)), dtype) for dtype in ["float32", "int32"][: 1 + with_winners]]
    results = [jax.ShapeDtypeStruct((1,), jnp.int32), *results]
    return launch("maxsim", kernel, [search], results, blocks=token_tiles * runs.count(count), scratch=[scratch])


def _best_of_strips(best: list[jax.Array], end: jax.Array) -> list[jax.Array]:
    score = across_rows(jnp.max, best[0])
    is_best = (best[0] == score) | (best[0] != best[0])
    rows = [where(is_best, x + column_numbers(x.shape), end) for x in best[1:]]
    return [score, *(jnp.minimum(across_rows(jnp.min, x), end - 1) for x in rows)]


def sum_by_query(maxima: jax.Array, search: Search, verdicts: jax.Array | None) -> jax.Array:
    """The scores from `token_maxima`, a row for each query; all NaN if a verdict is that the offsets are bad."""
    queries, count, strip = search.query_count, search.members, (FRAGMENT_ROWS, STRIP)

    def kernel(
        block: jax.Array, maxima: Buffer, query_offsets: Buffer, offsets: Buffer, named: Any, *rest: Any
    ) -> None:
        (verdicts, scores), (run, query) = rest, div_rem(block, queries)
        start, end = (jnp.clip(query_offsets.load(query + i), 0, maxima.shape[1]) for i in (0, 1))
        members = run * FRAGMENT_ROWS + row_numbers(strip)
        writes = (members < count) & (column_numbers(strip) == 0)
        ids = members if named is None else named.load(query, members, mask=writes)
        exists = writes if named is None else writes & (ids >= 0) & (ids < search.document_count)
        empty = offsets.load(ids, mask=exists) == offsets.load(ids + 1, mask=exists)

        def add_tokens(step: jax.Array, total: jax.Array) -> jax.Array:
            members = run * FRAGMENT_ROWS + row_numbers(total.shape)
            tokens = start + step * _SUMMED_TOKENS + column_numbers(total.shape)
            return total + maxima.load(members, tokens, mask=(members < count) & (tokens < end))

        total = full((FRAGMENT_ROWS, _SUMMED_TOKENS), 0, jnp.float32)
        total = across_rows(jnp.sum, lax.fori_loop(0, ceil_div(end - start, _SUMMED_TOKENS), add_tokens, total))
        total = where(empty & (end > start), -jnp.inf, total)
        if named is not None:
            total = where(ids == PADDING, -jnp.inf, where(exists, total, jnp.nan))
        if verdicts is not None:
            total = jnp.where(all_hold(verdicts), total, jnp.nan)
        scores.store(query, members, value=total, mask=writes)

    operands = (maxima, search.query_offsets, search.document_offsets, search.candidates, verdicts)
    result, blocks = jax.ShapeDtypeStruct((queries, count), jnp.float32), queries * ceil_div(count, FRAGMENT_ROWS)
    return launch("maxsim_sum", kernel, operands, result, blocks=blocks)
