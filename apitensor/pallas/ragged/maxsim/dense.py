"""MaxSim of every query against every document. A block owns up to 256 query tokens and a run of documents.

    queries: [tokens, width]    documents: [rows, width]    maxima, winners: [documents, tokens]

    keep the tile of tokens, which may span many queries, in shared memory
    for each tile of the run's rows:                    # TMA; there is no padding between documents
        scores = tokens @ rows.T
        for each 16 columns: update each token's running max, and store it wherever a document ends

A second, small launch sums the maxima by query. With many tokens the tensor cores limit the speed, and with few the
reading of the documents does.
"""

import dataclasses
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from apitensor._arithmetic import ceil_div, div_rem, power_of_two_from
from apitensor._descriptions.search import PADDING, Search
from apitensor.pallas.gpu.grid import Shape
from apitensor.pallas.gpu.mainloop import DEEPEST_PIECE_BYTES, Mainloop
from apitensor.pallas.gpu.ptx.assembly import THREADS
from apitensor.pallas.gpu.ptx.buffer import Buffer
from apitensor.pallas.gpu.ptx.launch import first_that_fits, launch, resident_blocks
from apitensor.pallas.gpu.ptx.predicated_max import RunningMax, update_max
from apitensor.pallas.gpu.ptx.registers import (
    FRAGMENT_ROWS,
    MMA_N,
    WARP,
    by_column,
    column_iota,
    full,
    reduce_rows,
    row_iota,
    split_columns,
    steps_and_threads,
    thread_index,
    thread_rows,
    where,
)
from apitensor.pallas.gpu.ptx.shuffles import warp_max
from apitensor.pallas.gpu.running_max import initial_max, warp_merge_max
from apitensor.pallas.ragged.offsets import GOOD, check_offsets, worst_status


class _Tuning(NamedTuple):
    tokens: int = 256  # at most; their accumulators fill the registers
    columns: int = 64
    deepest: int = DEEPEST_PIECE_BYTES
    longest_run: int = WARP  # documents; each lane of a warp holds the end of one
    # The last wave of blocks would end far apart, so its runs are shorter by this factor.
    last_shorter_by: int = 4


# Tuned on an H200, on the benchmark's workloads.
_MANY_TOKENS = _Tuning()
_WIDE = _Tuning(tokens=128, columns=128, deepest=128)  # If both sides stream, a square tile reads least.
_FEW_TOKENS = _Tuning(longest_run=2, last_shorter_by=2)  # Blocks then read neighbouring memory.
_STAGES = 3
_NEVER = 2**31 - 1  # the end row of the document after a run's last
_COLUMN_GROUP = 16  # Only a group in which a document ends needs a mask.
_FEWEST_BLOCKS, _BLOCKS_PER_SM = 1024, 4
_SUMMED_TOKENS = 32


@dataclasses.dataclass(frozen=True)
class _Runs:
    """How the documents are cut into runs, each of which one block takes."""

    long_runs: int
    long: int  # documents in each of the first runs
    short: int  # and in each of the others

    def first_document(self, run: jax.Array) -> jax.Array:
        return run * self.short + jnp.minimum(run, self.long_runs) * (self.long - self.short)

    def count(self, documents: int) -> int:
        return self.long_runs + ceil_div(documents - self.long_runs * self.long, self.short)


def _plan(queries: jax.Array, documents: jax.Array, count: int) -> tuple[Mainloop, _Runs]:
    """Tall tiles read the documents fewer times, and long runs read the queries fewer times."""
    is_wide = documents.shape[1] * documents.dtype.itemsize > DEEPEST_PIECE_BYTES
    tuning = _FEW_TOKENS if len(queries) <= FRAGMENT_ROWS else _WIDE if is_wide else _MANY_TOKENS
    tokens = max(FRAGMENT_ROWS, min(tuning.tokens, power_of_two_from(len(queries))))

    # One block takes maxima while another's matmul runs, so two should fit on an SM.
    heights = [tokens >> halvings for halvings in range(3) if tokens >> halvings >= FRAGMENT_ROWS]
    sizes = {"columns": tuning.columns, "stages": _STAGES, "deepest": tuning.deepest}
    options = (Mainloop.options(queries, documents, rows=rows, is_compute_bound=True, **sizes) for rows in heights)
    chosen = first_that_fits(itertools.chain.from_iterable(options))
    token_tiles = ceil_div(len(queries), chosen.stationary.rows)
    long = max(1, min(tuning.longest_run, count * token_tiles // _FEWEST_BLOCKS))
    long_runs = max(0, count // long - resident_blocks(chosen, _BLOCKS_PER_SM) // token_tiles)
    return chosen, _Runs(long_runs, long, ceil_div(long, tuning.last_shorter_by))


class _Progress(NamedTuple):
    """The document that the mainloop has reached."""

    best: RunningMax  # of each of a thread's tokens, within this document
    document: jax.Array
    end: jax.Array


def token_maxima(search: Search, *, with_winners: bool, precision: Any) -> list[jax.Array]:
    """The status of the offsets, each token's best score in each document, and if wanted the row that gave it.

    Spare tokens and empty documents get anything. Bad offsets give nonsense, but are clipped to the arrays.
    """
    queries, documents, count = search.queries, search.documents, search.document_count
    capacities = (len(queries), len(documents))
    scratch, runs = _plan(queries, documents, count)
    tile = scratch.stationary.rows
    token_tiles, rows_per_thread = ceil_div(len(queries), tile), tile // WARP

    def kernel(block: jax.Array, buffers: Search, statuses: Buffer, results: Any, mainloop: Mainloop) -> None:
        queries, documents, query_offsets, offsets = jax.tree.leaves(buffers)
        run, token_tile = div_rem(block, token_tiles)
        first_token = token_tile * tile
        real_tokens = jnp.minimum(query_offsets.load(len(query_offsets) - 1), capacities[0])
        first, last = runs.first_document(run), jnp.minimum(runs.first_document(run + 1), count)
        # Lane i of each warp holds the end of the run's i-th document.
        listed = first + (thread_index() & (WARP - 1))
        start, ends = (jnp.clip(offsets.load(at), 0, capacities[1]) for at in (first, jnp.minimum(listed + 1, last)))
        step, thread = steps_and_threads(ceil_div(rows_per_thread, 4))
        tokens = first_token + thread_rows(((thread & 3) * rows_per_thread >> 2) + step)  # after `warp_merge_max`

        def begin(document: jax.Array) -> _Progress:
            end = where(document < last, warp_max(where(listed == document, ends, 0)), _NEVER)
            return _Progress(initial_max((1, THREADS, rows_per_thread), with_positions=with_winners), document, end)

        def add_group(progress: _Progress, column: jax.Array, scores: jax.Array) -> _Progress:
            values, rows = by_column(scores)
            rows = column + rows  # of the documents

            def ends_here(progress: _Progress) -> jax.Array:
                return progress.end - _COLUMN_GROUP <= column

            def update(progress: _Progress, mask: jax.Array | None = None) -> _Progress:
                return progress._replace(best=update_max(progress.best, values, rows, mask))

            def finish(state: tuple[_Progress, jax.Array]) -> tuple[_Progress, jax.Array]:
                """Add the document's rows from ``state[1]`` on, store its maxima, and begin the next document."""
                best, document, end = update(state[0], (rows >= state[1]) & (rows < state[0].end))
                maxima, *winners = warp_merge_max(best, (2, 1))
                for out, value in zip(results, [maxima, *(jnp.minimum(x, end - 1) for x in winners)], strict=True):
                    out.store(document, tokens, value=value, mask=tokens < real_tokens)
                return begin(document + 1), end

            def update_across_ends(progress: _Progress) -> _Progress:
                progress, start = lax.while_loop(lambda state: ends_here(state[0]), finish, (progress, column))
                return update(progress, rows >= start)

            return lax.cond(ends_here(progress), update_across_ends, update, progress)

        def add_tile(column: jax.Array, scores: jax.Array, progress: _Progress) -> _Progress:
            for index, group in enumerate(split_columns(scores, _COLUMN_GROUP)):
                progress = add_group(progress, start + column + index * _COLUMN_GROUP, group)
            return progress

        rows = where(first_token < real_tokens, jnp.maximum(warp_max(ends) - start, 0), 0)
        sides = (queries, first_token, capacities[0] - first_token), (documents, start, rows)
        mainloop.run_on_rows(*sides, precision, add_tile, begin(first))

        # Block 0 ends long before the last block does, so the check costs no time.
        pl.when(block == 0)(lambda: check_offsets(statuses, 0, *buffers.offsets_and_capacities(search)))

    best = [Shape((count, len(queries)), dtype) for dtype in [jnp.float32, jnp.int32][: 1 + with_winners]]
    results, blocks = [Shape((1,), jnp.int32), best], token_tiles * runs.count(count)
    return jax.tree.leaves(launch("maxsim", kernel, [search], results, blocks=blocks, scratch=[scratch]))


def sum_by_query(maxima: jax.Array, search: Search, statuses: jax.Array | None) -> jax.Array:
    """The scores from `token_maxima`, with a row for each query. They are all NaN if a status is `BAD`.

    A block sums one query's tokens for 64 documents.
    """
    queries, count, shape = search.query_count, search.documents_per_query, (FRAGMENT_ROWS, MMA_N)

    def kernel(block: jax.Array, maxima: Buffer, sides: Any, candidates: Any, statuses: Any, scores: Buffer) -> None:
        query_offsets, offsets = sides
        run, query = div_rem(block, queries)
        start, end = (jnp.clip(query_offsets.load(query + i), 0, maxima.shape[1]) for i in (0, 1))
        places = run * FRAGMENT_ROWS + row_iota(shape)
        writes = (places < count) & (column_iota(shape) == 0)
        ids = places if candidates is None else candidates.load(query, places, mask=writes)
        exists = writes if candidates is None else writes & (ids >= 0) & (ids < search.document_count)
        empty = offsets.load(ids, mask=exists) == offsets.load(ids + 1, mask=exists)

        def add_tokens(step: jax.Array, total: jax.Array) -> jax.Array:
            places = run * FRAGMENT_ROWS + row_iota(total.shape)
            tokens = start + step * _SUMMED_TOKENS + column_iota(total.shape)
            return total + maxima.load(places, tokens, mask=(places < count) & (tokens < end))

        total = full((FRAGMENT_ROWS, _SUMMED_TOKENS), 0, jnp.float32)
        total = reduce_rows(jnp.sum, lax.fori_loop(0, ceil_div(end - start, _SUMMED_TOKENS), add_tokens, total))
        total = where(empty & (end > start), -jnp.inf, total)
        if candidates is not None:
            total = where(ids == PADDING, -jnp.inf, where(exists, total, jnp.nan))
        if statuses is not None:
            total = jnp.where(worst_status(statuses) == GOOD, total, jnp.nan)
        scores.store(query, places, value=total, mask=writes)

    operands = (maxima, (search.query_offsets, search.document_offsets), search.candidates, statuses)
    result, blocks = Shape((queries, count), jnp.float32), queries * ceil_div(count, FRAGMENT_ROWS)
    return launch("maxsim_sum", kernel, operands, result, blocks=blocks)
