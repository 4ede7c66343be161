"""Late interaction with documents that tiles in shared memory cannot take: named ones, codes, or narrower floats.

A block keeps a tile of query tokens and owns a run of documents. It cuts those into slices of 16 rows, and each warp
walks a quarter of the slices, loading one into registers while it multiplies the one before. Reading the documents
limits the speed for floats. For codes, the instructions that decode them and take the maxima do.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from apitensor.pallas.arithmetic import ceil_div, div_rem, power_of_two_from
from apitensor.pallas.mosaic import exchange
from apitensor.pallas.mosaic.assembly import THREADS, Shape
from apitensor.pallas.mosaic.gathering import Gathering
from apitensor.pallas.mosaic.launch import first_that_fits, launch, resident_blocks
from apitensor.pallas.mosaic.memory import Buffer, Shared, synchronise
from apitensor.pallas.mosaic.registers import (
    STRIP,
    WARP,
    full,
    lanes,
    lanes_over,
    rearranged,
    repeated,
    split,
    steps_and_threads,
    where,
)
from apitensor.pallas.mosaic.tiles import Tiles
from apitensor.pallas.ragged.offset_checks import MOST_VERDICTS, check_share
from apitensor.pallas.ragged.search import Search

_WARPS = THREADS // WARP
_BEYOND_THE_RUN = 8  # documents, empty ones, that the last warp may walk into
_FIRST, _LAST, _WALKERS = range(3)  # what the block lists of each document; the last has a bit for each warp
_SECTOR = 8  # elements of 32 bits

# Tuned on an H200, on the benchmark's workloads.
_HEIGHT = 16  # of a slice. Twice that saves 2% on long documents, and pads short ones more.
_MOST_TOKENS, _LONGEST_RUN = 128, 32
_ON_A_CORE, _FEWEST_WAVES = 5, 3
_PREFETCHED = {4: 2}  # slices, by the bits of a code. With any other rows it gains nothing.

# Each token's largest product, and if wanted the row that gave it.
Best = list[jax.Array]


class _Scratch(NamedTuple):
    tokens: Tiles
    # Warp w writes the maxima of the run's document d into row d + w, which no other warp reaches.
    tables: list[Any]
    documents: Any
    starts: Any  # of each warp: the document and the row
    sums: Any


class _Place(NamedTuple):
    """A warp's slice, in each of its threads."""

    document: jax.Array
    first: jax.Array
    last: jax.Array  # row of the document


def _product_dtype(search: Search, precision: Any) -> Any:
    """Codes are exact in 16 bits, so the queries are rounded to that unless more precision is asked for."""
    is_default = set(precision or ()) <= {lax.Precision.DEFAULT}
    is_rounded = search.bits and is_default and search.queries.dtype == jnp.float32
    return jnp.dtype(jnp.bfloat16) if is_rounded else search.queries.dtype


def _plan(search: Search, with_winners: bool, precision: Any) -> tuple[Gathering, _Scratch]:
    source = Shape(search.documents.shape, search.documents.dtype)
    gathering = Gathering(source, search.bits, _product_dtype(search, precision), _HEIGHT)
    tokens = len(search.queries) // (1 if search.candidates is None else max(search.query_count, 1))
    tokens = min(power_of_two_from(tokens), _MOST_TOKENS >> with_winners)

    def scratch(tokens: int) -> _Scratch:
        table = (_LONGEST_RUN + _BEYOND_THE_RUN, tokens)
        tables = [Shared(table, dtype) for dtype in (jnp.float32, jnp.int32)[: 1 + with_winners]]
        lists = Shared((3, THREADS), jnp.int32), Shared((2, _WARPS), jnp.int32)
        return _Scratch(gathering.scratch(tokens), tables, *lists, exchange.SCRATCH)

    return gathering, first_that_fits(scratch(max(WARP, tokens >> halvings)) for halvings in range(3))


def why_not(search: Search, precision: Any) -> str | None:
    if resident_blocks(_plan(search, True, precision)[1], 1):
        return None
    return f"{WARP} query tokens of width {search.queries.shape[1]} do not fit into this card's shared memory"


def token_maxima(search: Search, *, with_winners: bool, precision: Any) -> list[jax.Array]:
    """As `maxsim.token_maxima`. With candidates, row j of the results is for the j-th that each token's query names."""
    gathering, scratch = _plan(search, with_winners, precision)
    tile, count, capacity = scratch.tokens.rows, search.members, len(search.queries)
    groups = ceil_div(capacity, tile) if search.candidates is None else search.query_count
    most_slices = ceil_div(len(search.documents), _HEIGHT) + 1  # Their sum over a run must fit into int32.
    run = ceil_div(count * groups, resident_blocks(scratch, _ON_A_CORE) * _FEWEST_WAVES)
    run = min(run, _LONGEST_RUN, (2**31 - 2 * THREADS) // most_slices)
    run = ceil_div(count, ceil_div(count, run))
    blocks = groups * ceil_div(count, run)

    def kernel(block: jax.Array, buffers: Search, verdicts: Buffer, *rest: Any) -> None:
        (*results, scratch), (number, group), offsets = rest, div_rem(block, groups), buffers.query_offsets
        if search.candidates is None:
            start, end = group * tile, jnp.minimum(offsets.load(search.query_count), (group + 1) * tile)
        else:
            start, end = offsets.load(group), offsets.load(group + 1)
        start, end = jnp.clip(start, 0, capacity), jnp.clip(end, 0, capacity)
        steps = _share_out(buffers, len(search.documents), group, number * run, run, scratch)

        @pl.loop(0, ceil_div(jnp.maximum(end - start, 0), tile))
        def _(index: jax.Array) -> None:
            first_token = start + index * tile
            gathering.keep(scratch.tokens, buffers.queries, first_token, end - first_token)
            _walk(buffers, gathering, steps, scratch, precision)
            synchronise()
            _write(results, number * run, jnp.minimum(run, count - number * run), first_token, end, scratch)

        pl.when(block < len(verdicts))(lambda: check_share(buffers, search.shape, block, verdicts))

    results = [Shape((min(blocks, MOST_VERDICTS),), jnp.int32)]
    results += [Shape((count, capacity), x.dtype) for x in scratch.tables]
    return launch("maxsim_gathered", kernel, [search], results, blocks=blocks, scratch=[scratch])


def _share_out(
    search: Search, capacity: int, query: jax.Array, first: jax.Array, run: int, scratch: _Scratch
) -> jax.Array:
    """List the run's documents, a thread for each, and where each warp starts. Gives a warp's number of slices."""
    ids = first + lanes()
    real = (lanes() < run) & (ids < search.members)
    if search.candidates is not None:
        ids = search.candidates.load(query, ids, mask=real)
        real &= (ids >= 0) & (ids < search.document_count)
    start, end = (jnp.clip(search.document_offsets.load(ids + side, mask=real), 0, capacity) for side in (0, 1))
    # An empty document walks one slice of row 0, so that no load needs a mask.
    real = end > start
    start, last = where(real, start, 0), where(real, end - 1, 0)
    slices = ceil_div(last + 1 - start, _HEIGHT)
    ((before, total),) = exchange.running_sums([slices], scratch.sums)
    steps, walkers = ceil_div(total - (THREADS - run), _WARPS), full(start.shape, 0, jnp.int32)
    for warp in range(_WARPS):
        skipped = warp * steps - before
        walkers |= where(real & (skipped < slices) & (skipped + steps > 0), 1 << warp, 0)
        for row, value in enumerate([lanes(), start + skipped * _HEIGHT]):
            scratch.starts.store(row, warp, value=value, mask=(skipped >= 0) & (skipped < slices))
    for row, value in [(_FIRST, start), (_LAST, last), (_WALKERS, walkers)]:
        scratch.documents.store(row, lanes(), value=value)
    return steps


def _nothing(shape: tuple[int, ...], scratch: _Scratch) -> Best:
    return [full(shape, -jnp.inf, jnp.float32), full(shape, 2**31 - 1, jnp.int32)][: len(scratch.tables)]


def _choose(condition: jax.Array, chosen: Best, other: Best) -> Best:
    return [where(condition, *both) for both in zip(chosen, other, strict=True)]


def _better(old: Best, new: Best) -> Best:
    """Of equal products the lower row wins, and beside a NaN the new one."""
    rows = [
        where((old[0] > new[0]) | ((old[0] == new[0]) & (kept < other)), kept, other)
        for kept, other in zip(old[1:], new[1:], strict=True)
    ]
    return [lax.max(old[0], new[0]), *rows]


def _best_in_warp(products: Best) -> Best:
    """Over a warp's rows. Each exchange halves a thread's columns, and `_own_tokens` says which it is left with."""
    best = functools.reduce(_better, map(list, zip(*(split(x, 0) for x in products), strict=True)))
    for distance in (16, 8, 4):
        half = best[0].shape[2] // 2
        low, high = ([rearranged(x, (1, THREADS, half), np.arange(half) + at) for x in best] for at in (0, half))
        is_high = repeated(lanes() & distance, half) != 0
        given = [exchange.from_thread(x, "bfly", distance) for x in _choose(is_high, low, high)]
        best = _better(_choose(is_high, high, low), given)
    return [rearranged(x, (half, THREADS, 1), np.arange(half)) for x in best]


def _own_tokens(tile: int) -> jax.Array:
    step, thread = steps_and_threads(tile // WARP)
    strip, neighbour = div_rem(((thread & (WARP - 1)) >> 2) * len(step) + step, 2)
    return strip * STRIP + (thread & 3) * 2 + neighbour


def _prefetch(source: Buffer, first: jax.Array, rows: int, is_wanted: jax.Array) -> None:
    """Each warp brings that many rows of 32-bit elements into the L2 cache, a thread for each sector."""
    width = math.prod(source.shape[1:])
    for start in range(0, rows * width, WARP * _SECTOR):
        row, column = div_rem(start + (lanes() & (WARP - 1)) * _SECTOR, width)
        mask = (first < where(row < rows, len(source) - row, 0)) & is_wanted
        source.prefetch(*(first + row, column)[: len(source.shape)], mask=mask)


def _walk(search: Search, gathering: Gathering, steps: jax.Array, scratch: _Scratch, precision: Any) -> None:
    warp, tokens, own_rows = lanes() >> 5, _own_tokens(scratch.tokens.rows), gathering.own_rows()
    is_in_order = search.candidates is None and gathering.pieces == 1
    ahead = _PREFETCHED.get(search.bits or 0, 0) if is_in_order else 0

    def rows_at(place: _Place) -> jax.Array:
        """Past its end a document repeats its last row, which changes no maximum."""
        first, last = (repeated(x, 1, len(own_rows)) for x in (place.first, place.last))
        return jnp.minimum(first + own_rows, last)

    def scales_of(rows: jax.Array) -> jax.Array | None:
        return search.scales.load(rows) if search.bits else None

    def prefetch(place: _Place, slices: int, is_wanted: jax.Array) -> None:
        for source in (search.documents, search.scales) if ahead else ():
            _prefetch(source, place.first + slices * _HEIGHT, _HEIGHT, is_wanted)

    def add_slice(step: jax.Array, state: Any) -> Any:
        place, loaded, scales, best = state
        ends = where(place.first + _HEIGHT > place.last, 1, 0)
        document = place.document + ends
        first, last = (scratch.documents.load(row, document) for row in (_FIRST, _LAST))
        following = _Place(document, where(ends == 1, first, place.first + _HEIGHT), last)
        rows, next_rows = rows_at(place), rows_at(following)
        next_scales = scales_of(next_rows)
        prefetch(following, ahead, step + 1 + ahead < steps)
        products, loaded = gathering.multiply(search.documents, rows, loaded, next_rows, scratch.tokens, precision)
        if scales is not None:
            products *= repeated(scales, products.shape[2])
        best = _better(best, _best_in_warp([products, *(repeated(rows, products.shape[2]) for _ in best[1:])]))
        for table, values in zip(scratch.tables, best, strict=True):
            table.store(repeated(place.document + warp, 1, len(tokens)), tokens, value=values)
        best = _choose(repeated(ends, 1, len(tokens)) == 1, _nothing(tokens.shape, scratch), best)
        return following, loaded, next_scales, best

    document, first = (scratch.starts.load(row, warp) for row in (0, 1))
    place = _Place(document, first, scratch.documents.load(_LAST, document))
    rows = rows_at(place)
    loads = gathering.start_load(search.documents, rows), scales_of(rows)
    for slices in range(1, ahead + 1):
        prefetch(place, slices, slices < steps)
    lax.fori_loop(0, steps, add_slice, (place, *loads, _nothing(tokens.shape, scratch)))


def _write(
    results: list[Buffer], first: jax.Array, count: jax.Array, first_token: jax.Array, end: jax.Array, scratch: _Scratch
) -> None:
    """Join what the warps found for each of ``count`` documents."""
    together = THREADS // scratch.tokens.rows

    @pl.loop(0, ceil_div(count, together))
    def _(step: jax.Array) -> None:
        document, token = lanes_over(together, scratch.tokens.rows)
        document += step * together
        walkers, best = scratch.documents.load(_WALKERS, document), _nothing(token.shape, scratch)
        for warp in range(_WARPS):
            has_walked = walkers & (1 << warp) != 0
            found = [table.load(document + warp, token, mask=has_walked) for table in scratch.tables]
            best = _choose(has_walked, _better(best, found), best)
        real = (document < count) & (first_token + token < end)
        for out, values in zip(results, best, strict=True):
            out.store(first + document, first_token + token, value=values, mask=real)
