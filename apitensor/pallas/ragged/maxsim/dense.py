"""MaxSim of every query against every document. A block owns up to 256 query tokens and a run of documents.

    queries: [tokens, width]    documents: [rows, width]    maxima, winners: [documents, tokens]

    keep the tile of tokens, which may span many queries, in shared memory
    for each tile of the run's rows:                    # TMA; there is no padding between documents
        scores = tokens @ rows.T
        for each document in the tile: update each token's running max, and store it if the document ends

A second, small launch sums the maxima by query. With many tokens the tensor cores limit the speed, and with few the
reading of the documents does. `large` takes the searches that are large enough for it.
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
from apitensor.pallas.gpu.ptx.buffer import Buffer
from apitensor.pallas.gpu.ptx.launch import first_that_fits, launch, resident_blocks
from apitensor.pallas.gpu.ptx.registers import (
    FRAGMENT_ROWS,
    MMA_N,
    column_iota,
    full,
    reduce_rows,
    row_iota,
    where,
)
from apitensor.pallas.ragged.maxsim.walk import Progress, Walk
from apitensor.pallas.ragged.offsets import GOOD, check_offsets, worst_status


class _Tuning(NamedTuple):
    tokens: int = 256  # at most; their accumulators fill the registers
    columns: int = 64
    deepest: int = DEEPEST_PIECE_BYTES
    longest_run: int = 128  # documents
    # The last wave of blocks would end far apart, so its runs are shorter by this factor.
    last_shorter_by: int = 4


# Tuned on an H200, on the benchmark's workloads.
_MANY_TOKENS = _Tuning()
_WIDE = _Tuning(tokens=128, columns=128, deepest=128)  # If both sides stream, a square tile reads least.
_FEW_TOKENS = _Tuning(longest_run=2, last_shorter_by=2)  # Blocks then read neighbouring memory.
_STAGES = 3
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


def token_maxima(search: Search, *, with_winners: bool, precision: Any) -> list[jax.Array]:
    """The status of the offsets, each token's best score in each document, and if wanted the row that gave it.

    An empty document's winner is -1. Spare tokens get anything, and so does everything if the offsets are bad.
    """
    queries, documents, count = search.queries, search.documents, search.document_count
    capacities = (len(queries), len(documents))
    scratch, runs = _plan(queries, documents, count)
    tile = scratch.stationary.rows
    token_tiles = ceil_div(len(queries), tile)

    def kernel(block: jax.Array, buffers: Search, statuses: Buffer, results: Any, mainloop: Mainloop) -> None:
        queries, documents, query_offsets, offsets = jax.tree.leaves(buffers)
        run, token_tile = div_rem(block, token_tiles)
        first_token = token_tile * tile
        real_tokens = jnp.minimum(query_offsets.load(len(query_offsets) - 1), capacities[0])
        first, last = runs.first_document(run), jnp.minimum(runs.first_document(run + 1), count)
        walk = Walk(offsets, capacities[1], last, first_token, tile, real_tokens, results)

        def add_tile(column: jax.Array, scores: jax.Array, progress: Progress) -> Progress:
            return walk.add_tile(start.first + column, scores, progress)

        start = walk.start(first)
        rows = where(first_token < real_tokens, jnp.maximum(walk.offset(last) - start.first, 0), 0)
        sides = (queries, first_token, capacities[0] - first_token), (documents, start.first, rows)
        walk.finish(mainloop.run_on_rows(*sides, precision, add_tile, start))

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
