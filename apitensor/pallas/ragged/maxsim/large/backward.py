"""The documents' gradient, as the matmul of `maxsim.backward`. A tile is up to 256 rows and 128 columns of the result.

    tokens: [tokens, width]    weights, winners: [documents, tokens]    out: [rows, width]

    the producer, for each 64 tokens:                   each consumer, for 64 of the columns:
        copy them by TMA                                    acc += tokens.T @ one_hot.T
        clear the entries of one_hot's last use,
        and set those of these tokens

The tensor cores limit the speed. Transposed, each matmul is as wide as wgmma allows, which reads the least shared
memory, and a tile can have any height, so that the SMs get equal shares.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from apitensor._arithmetic import Index, ceil_div, div_rem, round_up
from apitensor.pallas.gpu.devices import current_gpu
from apitensor.pallas.gpu.grid import Shape
from apitensor.pallas.gpu.launch import WARPGROUP, launch
from apitensor.pallas.gpu.plain.ring import COMPILER_PARAMS, Ring
from apitensor.pallas.gpu.plain.tiles import ACC_LAYOUT, Tile, Window, allocate_tiles
from apitensor.pallas.gpu.ptx.buffer import Buffer
from apitensor.pallas.gpu.ptx.plain_tiles import STRIP, clear, scatter
from apitensor.pallas.gpu.ptx.ref_buffers import global_buffer
from apitensor.pallas.gpu.ptx.registers import full, strided_grid
from apitensor.pallas.ragged.maxsim.large.limits import is_large
from apitensor.pallas.ragged.offsets import sequences_among

# Tuned on an H200, on the benchmark's workloads.
_MOST_ROWS, _STAGES, _CONSUMERS = 256, 4, 2
_DEPTH = 64  # tokens in a stage
_AT_ONCE = 4  # documents. The winners of a tile's first so many are loaded early, and few tiles have more.
_HALVES = 2  # in which a tile is stored
_PREFETCHED, _LINE = 16, 32  # documents whose winners are brought into the L2 cache; the winners in one of its lines
_SHORTEST_MEAN = 32  # rows of a document. `maxsim.backward` was faster at 20, and slower at 50.


class _Scratch(NamedTuple):
    one_hot: Any
    tokens: Any
    ring: Ring
    results: Any  # half a tile for each consumer


def takes(tokens: jax.Array, documents: int, result: Shape) -> bool:
    """Narrow rows would leave a consumer idle, and with short documents both would wait for the producer."""
    keeps_busy = tokens.shape[1] > STRIP and len(result) >= _SHORTEST_MEAN * documents
    return keeps_busy and tokens.dtype.itemsize == 2 and tokens.dtype == result.dtype and is_large(tokens, len(result))


def _produce(
    lists: list[Buffer],
    tokens: Window,
    offsets: Buffer,
    top: jax.Array,
    turns: jax.Array,
    done: jax.Array,
    scratch: Any,
) -> None:
    """A turn fills each stage once. ``done`` counts the turns of the block's earlier tiles."""
    height = Tile.at(scratch.one_hot, 0).untiled.shape[1]
    first, last = sequences_among(offsets, top, height)
    document, token = strided_grid(_AT_ONCE, _DEPTH)

    def load(step: Index, group: Index) -> list[jax.Array]:
        """The winners and the weights of a step's tokens, in one group of the tile's documents."""
        at = document + first + group * _AT_ONCE, token + step * _DEPTH
        exists = (at[0] <= last) & (at[1] >= 0) & (at[1] < lists[0].shape[1])
        return [x.load(*at, mask=exists, fill=fill) for x, fill in zip(lists, (-1, 0), strict=True)]

    def fill(turn: jax.Array, stage: int, old: jax.Array, new: list[jax.Array]) -> None:
        step, one_hot = turn * _STAGES + stage, Tile.at(scratch.one_hot, stage).untiled

        def replace(old: jax.Array, new: list[jax.Array]) -> None:
            for row, weight in ((old, 0), new):
                scatter(one_hot, row - top, token, weight)

        @pl.when(done + turn > 0)
        def _() -> None:
            plgpu.barrier_wait(scratch.ring.is_released.at[stage])

        window = tokens._replace(row=step * _DEPTH)
        Tile.at(scratch.tokens, stage).start_load(window, scratch.ring.is_full, stage)

        @pl.when(turn == 0)
        def _() -> None:
            clear(one_hot)
            plgpu.commit_smem()  # also a barrier for the warpgroup

        replace(old, new)
        others = pl.loop(1, ceil_div(last + 1 - first, _AT_ONCE))
        others(lambda group: replace(load(step - _STAGES, group)[0], load(step, group)))
        plgpu.commit_smem()
        scratch.ring.publish(stage)

    def take_turn(turn: jax.Array, state: Any) -> Any:
        coming = [load((turn + 1) * _STAGES + stage, 0) for stage in range(_STAGES)]
        own, line = strided_grid(_PREFETCHED, _STAGES * _DEPTH // _LINE)
        at = first + own, (turn + 2) * _STAGES * _DEPTH + line * _LINE
        for x in lists:
            x.prefetch(*at, mask=(at[0] <= last) & (at[1] < x.shape[1]))
        for stage, (old, new) in enumerate(zip(*state, strict=True)):
            fill(turn, stage, old, new)
        return [winners for winners, _ in state[1]], coming

    none = [full(token.shape, -1, jnp.int32)] * _STAGES
    lax.fori_loop(0, turns, take_turn, (none, [load(stage, 0) for stage in range(_STAGES)]))


def _multiply(first_step: jax.Array, steps: jax.Array, consumer: jax.Array, scratch: _Scratch, acc: Any) -> jax.Array:
    @pl.loop(first_step, first_step + steps)
    def _(step: jax.Array) -> None:
        stage = scratch.ring.wait(step)
        sides = Tile.at(scratch.tokens, stage).tiled.at[consumer], Tile.at(scratch.one_hot, stage).strips[0]
        plgpu.wgmma(acc, *(x.transpose((1, 0)) for x in sides))
        plgpu.wgmma_wait(0)  # The other consumer's matmul runs meanwhile.
        scratch.ring.release(step)

    return acc[...]


def _store_transposed(values: jax.Array, target: Window, staging: Tile) -> None:
    rows = staging.untiled.shape[1]
    for top in range(0, values.shape[1], rows):
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        part = plgpu.layout_cast(values[:, top : top + rows], plgpu.Layout.WGMMA_TRANSPOSED)
        staging.strips[0].transpose((1, 0))[...] = part
        plgpu.commit_smem()
        window = pl.ds(target.row + top, rows), pl.ds(pl.multiple_of(target.column, STRIP), STRIP)
        plgpu.copy_smem_to_gmem(staging.untiled.at[0], target.matrix.at[window])


def document_gradient(
    weights: jax.Array, tokens: jax.Array, winners: jax.Array, count: jax.Array, offsets: jax.Array, result: Shape
) -> jax.Array:
    """Like `maxsim.backward.document_gradient`. Spare tokens must be 0, and so must their weights."""
    pieces, sms, dtype = ceil_div(tokens.shape[1], _CONSUMERS * STRIP), current_gpu().sms, tokens.dtype
    waves = ceil_div(ceil_div(len(result), _MOST_ROWS) * pieces, sms)
    height = min(_MOST_ROWS, round_up(ceil_div(len(result) * pieces, waves * sms - pieces + 1), 32))
    tiles = ceil_div(len(result), height) * pieces
    blocks = min(tiles, sms)

    def kernel(block: jax.Array, lists: Any, tokens: Any, count: Any, offsets: Any, out: Any, scratch: Any) -> None:
        warpgroup, real_tokens, end = lax.axis_index(WARPGROUP), count[0], offsets[offsets.shape[0] - 1]
        all_turns = ceil_div(jnp.clip(real_tokens, 0, tokens.shape[0]), _STAGES * _DEPTH)

        def over_tiles(work: Any) -> jax.Array:
            def take_tile(number: jax.Array, done: jax.Array) -> jax.Array:
                down, piece = div_rem(block + number * blocks, pieces)
                turns = jnp.where(down * height < end, all_turns, 0)
                work(down * height, piece * _CONSUMERS * STRIP, turns, done)
                return done + turns

            return lax.fori_loop(0, ceil_div(tiles - block, blocks), take_tile, jnp.int32(0))

        def produce(top: jax.Array, left: jax.Array, turns: jax.Array, done: jax.Array) -> None:
            sources = [*map(global_buffer, lists)], Window(tokens, top, left), global_buffer(offsets)
            _produce(*sources, top, turns, done, scratch)

        def consume(top: jax.Array, left: jax.Array, turns: jax.Array, done: jax.Array) -> None:
            multiply = functools.partial(_multiply, done * _STAGES, turns * _STAGES, warpgroup, scratch)
            acc = pl.run_scoped(multiply, plgpu.ACC((STRIP, height), jnp.float32))
            is_real = plgpu.broadcasted_iota(jnp.int32, acc.shape, 1, layout=ACC_LAYOUT) < end - top
            acc = jnp.where(is_real & (real_tokens >= 0), acc, jnp.where(real_tokens < 0, jnp.nan, jnp.float32(0)))
            target = Window(out, top, left + warpgroup * STRIP)
            _store_transposed(acc.astype(dtype), target, Tile.at(scratch.results, warpgroup))

        def consumer() -> None:
            over_tiles(consume)
            plgpu.wait_smem_to_gmem(0)

        # Unlike `specialise`, this leaves the producer its registers, which hold the winners of three turns.
        lax.cond(warpgroup == _CONSUMERS, lambda: scratch.ring.drain(over_tiles(produce) * _STAGES), consumer)

    scratch = _Scratch(
        allocate_tiles(_STAGES, height, _DEPTH, dtype),
        allocate_tiles(_STAGES, _DEPTH, _CONSUMERS * STRIP, dtype),
        Ring.of(_STAGES, _CONSUMERS + 1, _CONSUMERS),
        allocate_tiles(_CONSUMERS, height // _HALVES, STRIP, dtype),
    )
    operands = (winners, weights.astype(jnp.float32)), tokens, count[None], offsets
    options: dict[str, Any] = {"blocks": blocks, "scratch": [scratch], "warpgroups": _CONSUMERS + 1, **COMPILER_PARAMS}
    return launch("maxsim_large_gradient", kernel, operands, result, **options)
