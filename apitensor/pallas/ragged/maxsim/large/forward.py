"""MaxSim of every query against every document. A block owns up to 512 query tokens and a run of documents.

    queries: [tokens, width]    documents: [rows, width], or 8-bit codes    maxima, winners: [documents, tokens]

    the producer:                                       each consumer, for 128 of the tokens:
        for each tile of the run's rows:                    for each tile:
            copy it by TMA, and decode codes                    scores = tokens @ rows.T, times the scales of codes
                                                                update each token's running max in each document

One consumer takes maxima while another's matmul runs. The tensor cores limit the speed, or with winners the
instructions of the maxima do. Wide rows come in pieces, and the tokens then stream too.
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
from apitensor.pallas.gpu.plain.ring import COMPILER_PARAMS, Ring, specialise
from apitensor.pallas.gpu.plain.tiles import COLUMN_LAYOUT, Tile, Window, allocate_tiles, in_each_row
from apitensor.pallas.gpu.ptx.assembly import THREADS
from apitensor.pallas.gpu.ptx.buffer import Buffer
from apitensor.pallas.gpu.ptx.plain_tiles import STRIP, decode_bytes, new_product
from apitensor.pallas.gpu.ptx.ref_buffers import global_buffer, shared_buffer
from apitensor.pallas.gpu.ptx.registers import thread_index
from apitensor.pallas.ragged.maxsim.large.limits import is_large
from apitensor.pallas.ragged.maxsim.walk import Progress, Walk
from apitensor.pallas.ragged.offsets import BAD, GOOD


class _Tiling(NamedTuple):
    consumers: int
    columns: int  # rows of the documents in a tile
    stages: int
    cost: float = 1  # the time for each token, against the best tiling's


# Tuned on an H200, on the benchmark's workloads.
_RESIDENT = (_Tiling(4, 80, 4), _Tiling(3, 128, 3, 1.02), _Tiling(2, 128, 4, 1.1))
_STREAMED = _Tiling(2, 128, 4)
_TOKENS = 128  # of a consumer
_WIDEST_RESIDENT = 128
_MOST_WAVES, _COST_OF_A_WAVE = 8, 0.015
_ROWS_PER_END = 16  # A document's end takes as long as so many rows.
_CODE_STAGES, _SCALES_AHEAD = 2, 4  # tiles


class _Scratch(NamedTuple):
    tokens: Any  # tiles, by stage and consumer
    tokens_are_full: Any
    rows: Any
    ring: Ring
    codes: Any = None
    codes_are_full: Any = None
    scales: Any = None


def takes(search: Search) -> bool:
    width = search.queries.shape[1]
    takes_codes = search.bits == 8 and search.candidates is None and width <= _WIDEST_RESIDENT and width % 16 == 0
    return (search.is_plain or takes_codes) and is_large(search.queries, len(search.documents))


def _choose_tiling(search: Search) -> _Tiling:
    tokens, width = search.queries.shape
    options = _RESIDENT if width <= _WIDEST_RESIDENT else [_STREAMED]
    tiling = min(options, key=lambda x: round_up(tokens, x.consumers * _TOKENS) * x.cost)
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
        tokens, rows = Tile.at(scratch.tokens, stage * _STREAMED.consumers + consumer), Tile.at(scratch.rows, stage)
        plgpu.wgmma(acc, tokens.strips[0], rows.strips[0].transpose((1, 0)))
        plgpu.wgmma_wait(1)
        pl.when(step > first_step)(lambda: scratch.ring.release(step - 1))

    return acc[...]


def token_maxima(search: Search, offsets_hold: jax.Array, *, with_winners: bool, precision: Any) -> list[jax.Array]:
    """Like `dense.token_maxima`. No warpgroup has registers left to check the offsets, so XLA does."""
    (capacity, width), dtype, rows = search.queries.shape, search.queries.dtype, len(search.documents)
    consumers, columns, stages, _ = _choose_tiling(search)
    is_resident, tile = width <= _WIDEST_RESIDENT, consumers * _TOKENS
    depth, blocks = round_up(width, STRIP) if is_resident else STRIP, _count_blocks(ceil_div(capacity, tile))
    pieces, copies = ceil_div(width, depth), depth // STRIP if is_resident else 1 + consumers

    def kernel(block: jax.Array, refs: Search, results: list[Any], scratch: _Scratch) -> None:
        warpgroup, ring, offsets = lax.axis_index(WARPGROUP), scratch.ring, global_buffer(refs.document_offsets)
        real_tokens = jnp.clip(refs.query_offsets[search.query_count], 0, capacity)
        token_tiles = jnp.maximum(ceil_div(real_tokens, tile), 1)
        run, token_tile = div_rem(block, token_tiles)
        first_token = token_tile * tile + warpgroup * _TOKENS
        if is_resident:
            window, own = Window(refs.queries, first_token, 0 * block), Tile.at(scratch.tokens, warpgroup % consumers)
            pl.when(warpgroup < consumers)(lambda: own.start_load(window, scratch.tokens_are_full, warpgroup))
        first, last = _find_run(offsets, rows, run, quotient(jnp.int32(blocks), token_tiles))
        outs = [global_buffer(x, written=True) for x in results]
        walk = Walk(offsets, rows, last, first_token, _TOKENS, real_tokens, outs)
        start = walk.offset(first)
        row_tiles = ceil_div(jnp.maximum(walk.offset(last) - start, 0), columns)

        def fill(step: jax.Array) -> None:
            stage, (number, piece) = ring.acquire(step), div_rem(step, pieces)
            window = Window(refs.documents, start + number * columns, piece * depth)
            Tile.at(scratch.rows, stage).start_load(window, ring.is_full, stage)
            for consumer in range(0 if is_resident else consumers):
                window = Window(refs.queries, token_tile * tile + consumer * _TOKENS, piece * depth)
                Tile.at(scratch.tokens, stage * consumers + consumer).start_load(window, ring.is_full, stage)

        def produce() -> None:
            _produce_decoded(refs, start, row_tiles, scratch) if search.bits else pl.loop(0, row_tiles * pieces)(fill)
            ring.drain(row_tiles * pieces)

        def add_tile(number: jax.Array, progress: Progress) -> Progress:
            if is_resident:
                stage = ring.wait(number)
                left, right = Tile.at(scratch.tokens, warpgroup), Tile.at(scratch.rows, stage)
                scores = new_product(left.untiled, right.untiled, width)
            else:
                multiply = functools.partial(_multiply_pieces, number * pieces, pieces, warpgroup, scratch)
                scores = pl.run_scoped(multiply, plgpu.ACC((_TOKENS, columns), jnp.float32))
            if search.bits:
                scales = plgpu.load(scratch.scales.at[stage, :columns], layout=COLUMN_LAYOUT, optimized=False)
                scores *= in_each_row(scales, scores)
            ring.release((number + 1) * pieces - 1)
            return walk.add_tile(start + number * columns, scores, progress)

        def work() -> None:
            walk.finish(lax.fori_loop(0, row_tiles, add_tile, walk.start(first)))

        def skip(step: jax.Array) -> None:
            ring.wait(step)
            ring.release(step)

        def consume() -> None:
            if is_resident:
                plgpu.barrier_wait(scratch.tokens_are_full.at[warpgroup])
            lax.cond(first_token < real_tokens, work, lambda: pl.loop(0, row_tiles * pieces)(skip))

        specialise(consumers, produce, consume)

    scratch = _Scratch(
        allocate_tiles(consumers * (1 if is_resident else stages), _TOKENS, depth, dtype),
        plgpu.Barrier(num_arrivals=copies, num_barriers=consumers) if is_resident else None,
        allocate_tiles(stages, columns, depth, dtype),
        Ring.of(stages, 1 if search.bits else copies, consumers),
    )
    if search.bits:
        scratch = scratch._replace(
            codes=plgpu.SMEM((_CODE_STAGES, columns, depth // 4), jnp.int32),
            codes_are_full=plgpu.Barrier(num_barriers=_CODE_STAGES),
            scales=plgpu.SMEM((stages, THREADS), jnp.float32),
        )
    if search.bits and set(precision or ()) <= {lax.Precision.DEFAULT}:
        # `gathered` rounds the tokens, so one that is not finite scores NaN. That must not depend on a search's size.
        search = search.replace(queries=jnp.where(jnp.isfinite(search.queries), search.queries, jnp.nan))
    best = [Shape((search.document_count, capacity), x) for x in [jnp.float32, jnp.int32][: 1 + with_winners]]
    options: dict[str, Any] = {"blocks": blocks, "scratch": [scratch], "warpgroups": consumers + 1, **COMPILER_PARAMS}
    status = jnp.where(offsets_hold, GOOD, BAD).astype(jnp.int32)
    return [status[None], *launch("maxsim_large", kernel, [search], [best], **options)[0]]
