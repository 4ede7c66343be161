"""MaxSim on documents that go straight into registers: candidates named by id, packed codes, or narrower floats.

    queries: [tokens, width]    documents: [rows, width], or words of codes    maxima, winners: [documents, tokens]

    a block owns a run of documents, cuts them into slices of 16 rows, and gives each warp a quarter of the slices
    for each tile of its query tokens, kept in shared memory:
        for each of the warp's slices:                  # the next ones are loading meanwhile
            update each token's running max with slice @ tokens.T
            where a document ends: merge the lanes' maxima into a table in shared memory
        merge the warps' tables, and store them

Reading the documents limits the speed for floats and for 8 bits. For fewer bits, the instructions around the matmul do.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from apitensor._arithmetic import ceil_div, div_rem, power_of_two_from, quotient
from apitensor._descriptions.search import Search
from apitensor.pallas.gpu.gathered_int8 import ByteMatmul, SignMatmul
from apitensor.pallas.gpu.gathered_matmul import GatheredMatmul
from apitensor.pallas.gpu.grid import Shape
from apitensor.pallas.gpu.ptx.assembly import THREADS
from apitensor.pallas.gpu.ptx.barriers import sync_threads
from apitensor.pallas.gpu.ptx.buffer import Buffer, Shared
from apitensor.pallas.gpu.ptx.launch import first_that_fits, launch, resident_blocks
from apitensor.pallas.gpu.ptx.mma import BYTE_PAIRS
from apitensor.pallas.gpu.ptx.predicated_max import RunningMax
from apitensor.pallas.gpu.ptx.registers import (
    WARP,
    WARP_ROWS,
    WARPS,
    broadcast,
    full,
    split,
    steps_and_threads,
    strided_grid,
    thread_index,
    where,
)
from apitensor.pallas.gpu.ptx.shuffles import warp_max
from apitensor.pallas.gpu.ptx.tiles import Tiles
from apitensor.pallas.gpu.reductions import SCAN_SCRATCH, block_scan
from apitensor.pallas.gpu.running_max import initial_max, merge_max, select_max, warp_merge_max
from apitensor.pallas.ragged.offsets import blocks_to_check, check_offsets

_FIRST, _LAST, _WARP_MASK = range(3)  # of each document: its first row, its last, and the warps that take it

# Tuned on an H200, on the benchmark's workloads.
_MOST_TOKENS, _LONGEST_RUN, _BLOCKS_PER_SM = 128, 32, 5
_WAVES = {False: 3, True: 10}  # the fewest waves of blocks, without candidates and with them
_MOST_IN_FLIGHT = 3  # slices that a warp loads ahead, if they and their accumulators take few registers


class _Scratch(NamedTuple):
    tokens: Tiles
    # Warp w writes the maxima of the run's document d into row d + w, which no other warp reaches.
    tables: list[Any]
    documents: Any  # `_FIRST`, `_LAST` and `_WARP_MASK`
    starts: Any  # the document and the row at which each warp starts
    scan: Any

    @property
    def tile(self) -> int:
        return self.tables[0].shape[1]


class _Slice(NamedTuple):
    """The rows that a warp multiplies at once. All its lanes hold the same values."""

    document: jax.Array
    first: jax.Array
    last: jax.Array  # the document's last row

    @property
    def ends(self) -> jax.Array:
        """1 if this is the document's last slice, or else 0."""
        return where(self.first + WARP_ROWS > self.last, 1, 0)


def rounds_tokens(search: Search, precision: Any) -> bool:
    """Whether the tokens are rounded to meet codes in int8."""
    return bool(search.bits) and set(precision or ()) <= {lax.Precision.DEFAULT}


def _choose_matmul(search: Search, precision: Any) -> GatheredMatmul:
    source = Shape(search.documents.shape, search.documents.dtype)
    if rounds_tokens(search, precision):
        return (SignMatmul if search.bits == 1 else ByteMatmul)(source, search.bits, BYTE_PAIRS)
    return GatheredMatmul(source, search.bits, search.queries.dtype)


def _plan(search: Search, with_winners: bool, precision: Any) -> tuple[GatheredMatmul, _Scratch]:
    gathered = _choose_matmul(search, precision)
    tokens = len(search.queries) // (1 if search.candidates is None else max(search.query_count, 1))
    tokens = min(power_of_two_from(tokens), _MOST_TOKENS >> with_winners)

    def scratch(tokens: int) -> _Scratch:
        table = (_LONGEST_RUN + WARPS * (_MOST_IN_FLIGHT + 1), tokens)  # The last warp may walk past the run.
        tables = [Shared(table, dtype) for dtype in (jnp.float32, jnp.int32)[: 1 + with_winners]]
        lists = Shared((3, THREADS), jnp.int32), Shared((2, WARPS), jnp.int32)
        return _Scratch(gathered.scratch(tokens), tables, *lists, SCAN_SCRATCH)

    return gathered, first_that_fits(scratch(max(WARP, tokens >> halvings)) for halvings in range(3))


def why_not(search: Search, precision: Any) -> str | None:
    if resident_blocks(_plan(search, True, precision)[1], 1):
        return None
    return f"{WARP} query tokens of width {search.queries.shape[1]} do not fit into this GPU's shared memory"


def token_maxima(search: Search, *, with_winners: bool, precision: Any) -> list[jax.Array]:
    """Like `dense.token_maxima`. With candidates, row j of a result is for the j-th candidate of each query."""
    gathered, scratch = _plan(search, with_winners, precision)
    tile, count, capacity = scratch.tile, search.documents_per_query, len(search.queries)
    # The blocks of one group serve a tile of tokens, or with candidates all the tokens of one query.
    groups = ceil_div(capacity, tile) if search.candidates is None else search.query_count
    most_slices = ceil_div(len(search.documents), WARP_ROWS) + 1  # Their sum over a run must fit into int32.
    run = ceil_div(count * groups, resident_blocks(scratch, _BLOCKS_PER_SM) * _WAVES[search.candidates is not None])
    run = min(run, _LONGEST_RUN, (2**31 - 2 * THREADS) // most_slices)
    run = ceil_div(count, ceil_div(count, run))
    blocks = groups * ceil_div(count, run)
    is_light = gathered.dtype == BYTE_PAIRS and gathered.pieces == 1 and tile == WARP and not with_winners
    in_flight = _MOST_IN_FLIGHT if is_light and search.candidates is None else 1

    def kernel(
        block: jax.Array, buffers: Search, factors: Buffer | None, statuses: Buffer, results: Any, scratch: _Scratch
    ) -> None:
        (number, group), offsets = div_rem(block, groups), buffers.query_offsets
        if search.candidates is None:
            start, end = group * tile, jnp.minimum(offsets.load(search.query_count), (group + 1) * tile)
        else:
            start, end = offsets.load(group), offsets.load(group + 1)
        start, end = jnp.clip(start, 0, capacity), jnp.clip(end, 0, capacity)
        steps = _assign_slices(buffers, len(search.documents), group, number * run, run, in_flight, scratch)

        @pl.loop(0, ceil_div(jnp.maximum(end - start, 0), tile))
        def _(index: jax.Array) -> None:
            first_token = start + index * tile
            gathered.store_right(scratch.tokens, buffers.queries, first_token, end - first_token)
            _walk(buffers, gathered, steps, in_flight, scratch, precision)
            sync_threads()
            _write(results, number * run, jnp.minimum(run, count - number * run), first_token, end, factors, scratch)

        pl.when(block < len(statuses))(lambda: check_offsets(statuses, block, *buffers.offsets_and_capacities(search)))

    statuses = Shape((min(blocks, blocks_to_check(search.document_offsets)),), jnp.int32)
    results = [statuses, [Shape((count, capacity), x.dtype) for x in scratch.tables]]
    tokens, factors = gathered.prepare_right(search.queries)
    operands = search.replace(queries=tokens), factors
    return jax.tree.leaves(launch("maxsim_gathered", kernel, operands, results, blocks=blocks, scratch=[scratch]))


def _assign_slices(
    search: Search, capacity: int, query: jax.Array, first: jax.Array, run: int, in_flight: int, scratch: _Scratch
) -> jax.Array:
    """List the run's documents, one in each thread, and where each warp starts. Returns the slices per warp."""
    ids = first + thread_index()
    real = (thread_index() < run) & (ids < search.documents_per_query)
    if search.candidates is not None:
        ids = search.candidates.load(query, ids, mask=real)
        real &= (ids >= 0) & (ids < search.document_count)
    start, end = (jnp.clip(search.document_offsets.load(ids + side, mask=real), 0, capacity) for side in (0, 1))
    # An empty document gets one slice of row 0, so that no load needs a mask.
    real = end > start
    start, last = where(real, start, 0), where(real, end - 1, 0)
    slices = ceil_div(last + 1 - start, WARP_ROWS)
    ((before, total),) = block_scan([slices], scratch.scan)
    steps = ceil_div(total - (THREADS - run), WARPS * in_flight) * in_flight
    warp_mask = full(start.shape, 0, jnp.int32)
    for warp in range(WARPS):
        skipped = warp * steps - before
        warp_mask |= where(real & (skipped < slices) & (skipped + steps > 0), 1 << warp, 0)
        for row, value in enumerate([thread_index(), start + skipped * WARP_ROWS]):
            scratch.starts.store(row, warp, value=value, mask=(skipped >= 0) & (skipped < slices))
    for row, value in [(_FIRST, start), (_LAST, last), (_WARP_MASK, warp_mask)]:
        scratch.documents.store(row, thread_index(), value=value)
    return steps


def _initial(shape: tuple[int, ...], scratch: _Scratch) -> RunningMax:
    return initial_max(shape, with_positions=len(scratch.tables) > 1)


def _walk(
    search: Search, gathered: GatheredMatmul, steps: jax.Array, in_flight: int, scratch: _Scratch, precision: Any
) -> None:
    """The mainloop: each warp multiplies its ``steps`` slices by the tokens, and fills its rows of the tables."""
    warp, row_offsets = thread_index() >> 5, gathered.source_rows()
    step, thread = steps_and_threads(scratch.tile // WARP)
    tokens = gathered.result_columns(((thread & (WARP - 1)) >> 2) * len(step) + step)  # after `warp_merge_max`
    columns = scratch.tile // 4

    def rows_at(at: _Slice) -> jax.Array:
        """Past its end a document repeats its last row, which changes no maximum."""
        first, last = (broadcast(x, 1, len(row_offsets)) for x in (at.first, at.last))
        return jnp.minimum(first + row_offsets, last)

    def scales_at(at: _Slice) -> jax.Array | None:
        return search.scales.load(rows_at(at)) if search.bits else None

    def after(at: _Slice) -> _Slice:
        document = at.document + at.ends
        first, last = (scratch.documents.load(row, document) for row in (_FIRST, _LAST))
        return _Slice(document, where(at.ends == 1, first, at.first + WARP_ROWS), last)

    def finish(at: _Slice, best: RunningMax) -> RunningMax:
        for table, values in zip(scratch.tables, warp_merge_max(best, (16, 8, 4)), strict=True):
            table.store(broadcast(at.document + warp, 1, len(tokens)), tokens, value=values)
        return select_max(broadcast(at.ends, columns) == 1, _initial(best[0].shape, scratch), best)

    def add_slices(turn: jax.Array, state: tuple[list[Any], RunningMax]) -> tuple[list[Any], RunningMax]:
        queue, best = state
        for index in range(in_flight):
            (at, loaded, scales), following = queue[0], after(queue[-1][0])
            rows, next_rows, next_scales = rows_at(at), rows_at(following), scales_at(following)
            products, loaded = gathered.multiply(search.documents, rows, loaded, next_rows, scratch.tokens, precision)
            queue = [*queue[1:], (following, loaded, next_scales)]
            if scales is not None:
                products *= broadcast(scales, columns)
            found = [products, *(broadcast(rows, columns) for _ in best[1:])]
            each_row = map(list, zip(*(split(x, 0) for x in found), strict=True))
            best = merge_max(best, functools.reduce(merge_max, each_row))
            is_last = (warp_max(at.ends) == 1) | (turn * in_flight + index == steps - 1)
            best = lax.cond(is_last, functools.partial(finish, at), lambda best: best, best)
        return queue, best

    document, first = (scratch.starts.load(row, warp) for row in (0, 1))
    slices_in_flight = [_Slice(document, first, scratch.documents.load(_LAST, document))]
    while len(slices_in_flight) < in_flight:
        slices_in_flight.append(after(slices_in_flight[-1]))
    queue = [(at, gathered.start_load(search.documents, rows_at(at)), scales_at(at)) for at in slices_in_flight]
    lax.fori_loop(0, quotient(steps, in_flight), add_slices, (queue, _initial((1, THREADS, columns), scratch)))


def _write(
    results: list[Buffer],
    first: jax.Array,
    count: jax.Array,
    first_token: jax.Array,
    end: jax.Array,
    factors: Buffer | None,
    scratch: _Scratch,
) -> None:
    """Merge what the warps found for each of ``count`` documents, and store it."""
    at_once = THREADS // scratch.tile

    @pl.loop(0, ceil_div(count, at_once))
    def _(step: jax.Array) -> None:
        document, token = strided_grid(at_once, scratch.tile)
        document += step * at_once
        warp_mask, best = scratch.documents.load(_WARP_MASK, document), _initial(token.shape, scratch)
        for warp in range(WARPS):
            has_walked = warp_mask & (1 << warp) != 0
            found = [table.load(document + warp, token, mask=has_walked) for table in scratch.tables]
            best = select_max(has_walked, merge_max(best, found), best)
        real = (document < count) & (first_token + token < end)
        if factors is not None:
            best[0] *= factors.load(first_token + token, mask=first_token + token < end)
        for out, values in zip(results, best, strict=True):
            out.store(first + document, first_token + token, value=values, mask=real)
