"""MaxSim of every query against every document. A block owns up to 512 query tokens and a run of documents.

    queries: [tokens, width]    documents: [rows, width], or 8-bit codes    maxima, winners: [documents, tokens]

    the producer:                                       each consumer, for its share of the tokens:
        for each tile of the run's rows:                    for each tile:
            copy it by TMA, and decode codes                    scores = tokens @ rows.T, times the scales of codes
                                                                update each token's running max in each document

One consumer takes maxima while another's matmul runs. They take turns, since they would otherwise all multiply at once
and then all take maxima. The tensor cores limit the speed, or with winners or scales the other instructions do.
Wide rows come in pieces, and with the widest the tokens stream too.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from apitensor._arithmetic import ceil_div, div_rem, quotient, round_up
from apitensor._descriptions.search import Search
from apitensor.pallas.gpu.devices import current_gpu
from apitensor.pallas.gpu.grid import Shape
from apitensor.pallas.gpu.launch import WARPGROUP, launch
from apitensor.pallas.gpu.matmul import uses_wgmma
from apitensor.pallas.gpu.plain.ring import COMPILER_PARAMS, Ring, specialise
from apitensor.pallas.gpu.plain.tiles import COLUMN_LAYOUT, Tile, Window, allocate_tiles, in_each_row
from apitensor.pallas.gpu.ptx.assembly import THREADS
from apitensor.pallas.gpu.ptx.buffer import Buffer
from apitensor.pallas.gpu.ptx.plain_tiles import decode_bytes, new_product
from apitensor.pallas.gpu.ptx.ref_buffers import global_buffer, shared_buffer
from apitensor.pallas.gpu.ptx.registers import thread_index
from apitensor.pallas.gpu.ptx.tiles import SWIZZLE_BYTES
from apitensor.pallas.ragged.maxsim.gathered import rounds_tokens
from apitensor.pallas.ragged.maxsim.large.limits import is_large
from apitensor.pallas.ragged.maxsim.walk import Progress, Walk
from apitensor.pallas.ragged.offsets import BAD, GOOD


class _Tiling(NamedTuple):
    consumers: int
    tokens: int  # of a consumer
    columns: int  # rows of the documents in a tile
    stages: int
    cost: float = 1  # the time for each token, against the best tiling's

    def time(self, tokens: int) -> float:
        return round_up(tokens, self.consumers * self.tokens) * self.cost


# Tuned on an H200, on a grid of token counts, widths and lengths. A row of up to so many bytes:
_WHOLE_BYTES = 256  # is multiplied in one piece
_FOUR_CONSUMERS_BYTES = 512  # leaves room for the tokens of four consumers
_RESIDENT_BYTES = 768  # leaves room for those of two
_WHOLE = (_Tiling(4, 128, 80, 4), _Tiling(3, 128, 128, 3, 1.02), _Tiling(2, 128, 128, 4, 1.1))
_FOUR_CONSUMERS, _TWO_CONSUMERS = _Tiling(4, 64, 128, 5), _Tiling(2, 64, 256, 4, 1.05)  # for rows in pieces
_SHORTEST_MEAN = 80  # rows of a document. With fewer, two consumers cannot hide the work at the documents' ends.
_COST_OF_DENSE = 1.15  # `dense` then has the same tiles of tokens as two consumers.
_MOST_WAVES, _COST_OF_A_WAVE = 8, 0.015
_ROWS_PER_END = 16  # A document's end takes as long as so many rows.
_CODE_STAGES, _SCALES_AHEAD = 2, 4  # tiles


class _Scratch(NamedTuple):
    tokens: Any  # tiles, by stage and consumer
    tokens_are_full: Any  # None if the tokens stream
    rows: Any
    ring: Ring
    turns: Any  # a barrier for each consumer, at which it waits for its turn to multiply
    codes: Any = None
    codes_are_full: Any = None
    scales: Any = None


def _row_bytes(search: Search) -> int:
    return search.queries.shape[1] * search.queries.dtype.itemsize


def takes(search: Search, precision: Any) -> bool:
    queries, size = search.queries, _row_bytes(search)
    if queries.dtype.itemsize == 2:
        takes_codes = search.bits == 8 and search.candidates is None and size <= _WHOLE_BYTES and size % 32 == 0
        suits = search.is_plain or takes_codes
    else:  # Float32 has been timed only with these widths.
        suits = search.is_plain and uses_wgmma(queries.dtype, precision) and _WHOLE_BYTES < size <= _RESIDENT_BYTES
    return suits and is_large(queries, len(search.documents)) and not _dense_is_faster(search)


def _has_short_documents(search: Search) -> bool:
    return len(search.documents) < _SHORTEST_MEAN * search.document_count


def _dense_is_faster(search: Search) -> bool:
    tokens, dense = len(search.queries), _TWO_CONSUMERS._replace(cost=_COST_OF_DENSE)
    needs_four = _WHOLE_BYTES < _row_bytes(search) <= _FOUR_CONSUMERS_BYTES and _has_short_documents(search)
    return needs_four and dense.time(tokens) < _FOUR_CONSUMERS.time(tokens)


def _choose_tiling(search: Search) -> _Tiling:
    if _row_bytes(search) > _FOUR_CONSUMERS_BYTES:
        return _TWO_CONSUMERS
    in_pieces = [_FOUR_CONSUMERS] if _has_short_documents(search) else [_FOUR_CONSUMERS, _TWO_CONSUMERS]
    tiling = min(_WHOLE if _row_bytes(search) <= _WHOLE_BYTES else in_pieces, key=lambda x: x.time(len(search.queries)))
    return tiling._replace(stages=tiling.stages - 1) if search.bits else tiling  # The codes need room too.


def _count_blocks(token_tiles: int) -> int:
    """Whole waves. Each tile of tokens gets equally many blocks, and the rest stay idle."""
    sms = current_gpu().sms

    def time(waves: int) -> float:
        return waves / (waves * sms // token_tiles) * (1 + waves * _COST_OF_A_WAVE)

    fewest = ceil_div(token_tiles, sms)
    return sms * min(range(fewest, fewest + _MOST_WAVES), key=time)


def _find_run(offsets: Buffer, capacity: int, run: jax.Array, runs: jax.Array) -> list[jax.Array]:
    """Its first document and the one after its last, such that all runs take about equally long."""
    count = len(offsets) - 1
    turns = ceil_div(count.bit_length(), 2)

    def cost(document: jax.Array | int) -> jax.Array:
        return quotient(jnp.clip(offsets.load(document), 0, capacity), _ROWS_PER_END) + document

    def narrow(turn: jax.Array, found: list[jax.Array]) -> list[jax.Array]:
        stride = 1 << 2 * (turns - 1) >> 2 * turn
        probes = [[at + jnp.minimum(i * stride, count - at) for i in (1, 2, 3)] for at in found]
        return [
            functools.reduce(jnp.maximum, (jnp.where(cost(probe) <= target, probe, at) for probe in own))
            for own, at, target in zip(probes, found, targets, strict=True)
        ]

    share = ceil_div(jnp.maximum(cost(count) - cost(0), 0), runs)
    targets = [cost(0) + share * jnp.minimum(run + side, runs) for side in (0, 1)]
    return lax.fori_loop(0, turns, narrow, [jnp.int32(0)] * 2)


def _produce_decoded(search: Search, start: jax.Array, steps: jax.Array, scratch: _Scratch) -> None:
    scales, (columns, words) = global_buffer(search.scales), scratch.codes.shape[1:]

    def fetch(step: jax.Array) -> None:
        # TMA gives zeros outside the array. Pallas refuses a static slice that leaves it, so the start is traced.
        window = search.documents.at[pl.ds(start + step * columns, columns), pl.ds(pl.multiple_of(0 * step, 4), words)]
        stage = div_rem(step, _CODE_STAGES)[1]
        plgpu.copy_gmem_to_smem(window, scratch.codes.at[stage], scratch.codes_are_full.at[stage])

    pl.loop(0, jnp.minimum(steps, _CODE_STAGES))(fetch)

    @pl.loop(0, steps)
    def _(step: jax.Array) -> None:
        row, raw = start + step * columns + thread_index(), div_rem(step, _CODE_STAGES)[1]
        own_scale = scales.load(row, mask=row < len(scales))
        scales.prefetch(row + _SCALES_AHEAD * columns, mask=row < len(scales) - _SCALES_AHEAD * columns)
        stage = scratch.ring.acquire(step)
        plgpu.barrier_wait(scratch.codes_are_full.at[raw])
        decode_bytes(Tile.at(scratch.rows, stage).untiled, scratch.codes.at[raw])
        shared_buffer(scratch.scales.at[stage]).store(thread_index(), value=own_scale)
        plgpu.commit_smem()
        scratch.ring.publish(step)
        pl.when(step + _CODE_STAGES < steps)(lambda: fetch(step + _CODE_STAGES))


def _multiply_pieces(first_step: jax.Array, pieces: int, consumer: jax.Array, scratch: _Scratch, acc: Any) -> jax.Array:
    """Each stage but the last is released while the next one's matmul runs."""

    @pl.loop(first_step, first_step + pieces)
    def _(step: jax.Array) -> None:
        stage = scratch.ring.wait(step)
        if scratch.tokens_are_full is None:
            tokens = Tile.at(scratch.tokens, stage * scratch.ring.consumers + consumer).strips[0]
        else:
            tokens = Tile.at(scratch.tokens, consumer).tiled.at[step - first_step]
        plgpu.wgmma(acc, tokens, Tile.at(scratch.rows, stage).strips[0].transpose((1, 0)))
        plgpu.wgmma_wait(1)
        pl.when(step > first_step)(lambda: scratch.ring.release(step - 1))

    return acc[...]


def token_maxima(search: Search, offsets_hold: jax.Array, *, with_winners: bool, precision: Any) -> list[jax.Array]:
    """Like `dense.token_maxima`. No warpgroup has registers left to check the offsets, so XLA does."""
    (capacity, width), dtype, rows = search.queries.shape, search.queries.dtype, len(search.documents)
    consumers, tokens, columns, stages, _ = _choose_tiling(search)
    is_whole, is_resident = (_row_bytes(search) <= most for most in (_WHOLE_BYTES, _RESIDENT_BYTES))
    strip, tile = SWIZZLE_BYTES // dtype.itemsize, consumers * tokens
    depth, blocks = round_up(width, strip) if is_whole else strip, _count_blocks(ceil_div(capacity, tile))
    pieces, copies = ceil_div(width, depth), depth // strip if is_resident else 1 + consumers

    def kernel(block: jax.Array, refs: Search, results: list[Any], scratch: _Scratch) -> None:
        warpgroup, ring, offsets = lax.axis_index(WARPGROUP), scratch.ring, global_buffer(refs.document_offsets)
        real_tokens = jnp.clip(refs.query_offsets[search.query_count], 0, capacity)
        token_tiles = jnp.maximum(ceil_div(real_tokens, tile), 1)
        run, token_tile = div_rem(block, token_tiles)
        first_token = token_tile * tile + warpgroup * tokens
        if is_resident:
            window, own = Window(refs.queries, first_token, 0 * block), Tile.at(scratch.tokens, warpgroup % consumers)
            pl.when(warpgroup < consumers)(lambda: own.start_load(window, scratch.tokens_are_full, warpgroup))
        first, last = _find_run(offsets, rows, run, quotient(jnp.int32(blocks), token_tiles))
        outs = [global_buffer(x, written=True) for x in results]
        walk = Walk(offsets, rows, last, first_token, tokens, real_tokens, outs)
        start = walk.offset(first)
        row_tiles = ceil_div(jnp.maximum(walk.offset(last) - start, 0), columns)
        # A consumer with no real token takes no turns.
        following = jnp.where((warpgroup + 1 < consumers) & (first_token + tokens < real_tokens), warpgroup + 1, 0)

        def fill(step: jax.Array) -> None:
            stage, (number, piece) = ring.acquire(step), div_rem(step, pieces)
            window = Window(refs.documents, start + number * columns, piece * depth)
            Tile.at(scratch.rows, stage).start_load(window, ring.is_full, stage)
            for consumer in range(0 if is_resident else consumers):
                window = Window(refs.queries, token_tile * tile + consumer * tokens, piece * depth)
                Tile.at(scratch.tokens, stage * consumers + consumer).start_load(window, ring.is_full, stage)

        def produce() -> None:
            _produce_decoded(refs, start, row_tiles, scratch) if search.bits else pl.loop(0, row_tiles * pieces)(fill)
            ring.drain(row_tiles * pieces)

        def give_turn(consumer: jax.Array) -> None:
            plgpu.barrier_arrive(scratch.turns.at[consumer])

        def add_tile(number: jax.Array, progress: Progress) -> Progress:
            if is_whole:
                stage = ring.wait(number)
                left, right = Tile.at(scratch.tokens, warpgroup), Tile.at(scratch.rows, stage)
                plgpu.barrier_wait(scratch.turns.at[warpgroup])
                scores = new_product(left.untiled, right.untiled, width, overlap=lambda: give_turn(following))
            else:
                multiply = functools.partial(_multiply_pieces, number * pieces, pieces, warpgroup, scratch)
                scores = pl.run_scoped(multiply, plgpu.ACC((tokens, columns), jnp.float32))
            if search.bits:
                scales = plgpu.load(scratch.scales.at[stage, :columns], layout=COLUMN_LAYOUT, optimized=False)
                scores *= in_each_row(scales, scores)
            ring.release((number + 1) * pieces - 1)
            return walk.add_tile(start + number * columns, scores, progress)

        def work() -> None:
            starts_turns = is_whole and warpgroup == 0
            pl.when(starts_turns)(lambda: give_turn(warpgroup))
            walk.finish(lax.fori_loop(0, row_tiles, add_tile, walk.start(first)))
            # Pallas wants every arrival awaited.
            pl.when(starts_turns)(lambda: plgpu.barrier_wait(scratch.turns.at[0]))

        def skip(step: jax.Array) -> None:
            ring.wait(step)
            ring.release(step)

        def consume() -> None:
            if is_resident:
                plgpu.barrier_wait(scratch.tokens_are_full.at[warpgroup])
            lax.cond(first_token < real_tokens, work, lambda: pl.loop(0, row_tiles * pieces)(skip))

        specialise(consumers, produce, consume)

    held = (consumers, tokens, pieces * depth) if is_resident else (stages * consumers, tokens, depth)
    scratch = _Scratch(
        allocate_tiles(*held, dtype),
        plgpu.Barrier(num_arrivals=copies * pieces, num_barriers=consumers) if is_resident else None,
        allocate_tiles(stages, columns, depth, dtype),
        Ring.of(stages, 1 if search.bits else copies, consumers),
        plgpu.Barrier(num_barriers=consumers) if is_whole else None,
    )
    if search.bits:
        scratch = scratch._replace(
            codes=plgpu.SMEM((_CODE_STAGES, columns, depth // 4), jnp.int32),
            codes_are_full=plgpu.Barrier(num_barriers=_CODE_STAGES),
            scales=plgpu.SMEM((stages, THREADS), jnp.float32),
        )
    if rounds_tokens(search, precision):
        # `gathered` rounds the tokens, so one that is not finite scores NaN. That must not depend on a search's size.
        search = search.replace(queries=jnp.where(jnp.isfinite(search.queries), search.queries, jnp.nan))
    best = [Shape((search.document_count, capacity), x) for x in [jnp.float32, jnp.int32][: 1 + with_winners]]
    options: dict[str, Any] = {"blocks": blocks, "scratch": [scratch], "warpgroups": consumers + 1, **COMPILER_PARAMS}
    status = jnp.where(offsets_hold, GOOD, BAD).astype(jnp.int32)
    return [status[None], *launch("maxsim_large", kernel, [search], [best], **options)[0]]
