"""The mainloop that projects and matches, for `match` and `topk`. A tile is 64 rows of one pair's x.

    x: [x_rows, hx]    w: [hx, channels, hy]    y: [y_rows, hy]

    each consumer keeps one channel of w in shared memory
    for each tile that the block claims:
        left = x[tile] @ w[:, channel]                  # stays in registers
        for each 64 rows of the pair's y:               # TMA; one copy serves all the consumers
            carry = consume(first column, left @ y.T, carry)

So the projection never reaches memory, and y is read once for up to four channels.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from apitensor._arithmetic import ceil_div, div_rem, round_up
from apitensor._descriptions.pairs import PairShape
from apitensor.pallas.gpu.devices import current_gpu
from apitensor.pallas.gpu.grid import Shape
from apitensor.pallas.gpu.launch import WARPGROUP, launch, wait_for_last_launch
from apitensor.pallas.gpu.plain import tiles
from apitensor.pallas.gpu.plain.ring import COMPILER_PARAMS, MOST_CONSUMERS, Ring, can_specialise
from apitensor.pallas.gpu.plain.specialised import Claims, run_specialised
from apitensor.pallas.gpu.plain.tiles import ACC_LAYOUT, WARPGROUP_ROWS, Tile, Window
from apitensor.pallas.gpu.ptx.buffer import Buffer, Shared
from apitensor.pallas.gpu.ptx.ref_buffers import global_buffer, shared_buffer
from apitensor.pallas.gpu.tile_scheduler import Cut, Extent, PairTile, Schedule, TileList, list_tiles

_STRIP, _WIDEST = 64, 128  # columns
_STEP = 64  # rows of y
_MOST_STAGES = 6
_SMALL_SCRATCH_BYTES = 5 * 1024  # for barriers, claims and the driver
_FEWEST_CHANNELS, _MOST_CHANNELS = 2, 64


class Channel(NamedTuple):
    """A consumer's part of a tile."""

    pair: PairTile
    number: jax.Array
    rows: jax.Array  # of x, from the tile's first on
    run: Callable[[Callable[..., Any], Any], Any]  # (consume, carry) -> the last carry. It must be called once.


class _Scratch(NamedTuple):
    weights: Any
    weights_are_full: Any
    tiles: Any
    ring: Ring
    claims: Claims
    staging: Any


def can_project(x: jax.Array, w: jax.Array, y: jax.Array, shape: PairShape, pairs: int) -> bool:
    """Whether `launch_projecting` can take these operands, and is the faster way."""
    suit_tma = all(len(a) >= WARPGROUP_ROWS and a.shape[1] in range(_STRIP, _WIDEST + 1, 8) for a in (x, y))
    pays = shape.has_long_x(pairs) and _FEWEST_CHANNELS <= shape.channels <= _MOST_CHANNELS
    return can_specialise() and suit_tma and w.dtype == x.dtype != jnp.float32 and pays


def launch_projecting(
    name: str,
    work: Callable[[Channel, Sequence[Buffer], Buffer, Any], None],
    x: jax.Array,
    w: jax.Array,
    y: jax.Array,
    offsets: Sequence[jax.Array],
    operands: Sequence[jax.Array],
    result: Shape,
    *,
    shape: PairShape,
    fills: Extent,
    span: int | None = None,
    staging: Shared | None = None,
) -> jax.Array:
    """Run ``work(channel, operands, result, staging)`` for each `Channel`. Each consumer has its own staging."""
    width, groups = round_up(max(w.shape[::2]), _STRIP), ceil_div(shape.channels, MOST_CONSUMERS)
    consumers, hy = ceil_div(shape.channels, groups), w.shape[2]
    schedule = Schedule(shape, len(offsets[0]) - 1, [Cut("x_rows", WARPGROUP_ROWS, _STEP, fills, span)])
    workers = max(1, min(schedule.useful_blocks([result]), current_gpu().sms // groups))
    own_bytes = w.dtype.itemsize * width * width + (0 if staging is None else staging.nbytes)
    room = current_gpu().shared_bytes - _SMALL_SCRATCH_BYTES - consumers * own_bytes
    stages = min(_MOST_STAGES, room // (w.dtype.itemsize * _STEP * width))
    transforms = plgpu.TilingTransform((8, _STRIP)), plgpu.SwizzleTransform(2 * _STRIP)  # type: ignore[abstract]
    scratch = _Scratch(
        plgpu.SMEM((consumers, width, width), w.dtype, transforms=transforms),
        plgpu.Barrier(num_barriers=consumers),
        tiles.allocate_tiles(stages, _STEP, width, w.dtype),
        Ring.of(stages, width // _STRIP, consumers),
        Claims.of(consumers),
        None if staging is None else plgpu.SMEM((consumers, *staging.shape), staging.dtype),
    )

    def kernel(block: jax.Array, arrays: Any, operands: Any, listed: TileList, out: Any, scratch: _Scratch) -> None:
        (x, w, y), (worker, group), own, ring = arrays, div_rem(block, groups), lax.axis_index(WARPGROUP), scratch.ring
        buffer_of = functools.partial(global_buffer, written=True)
        channel, out = group * consumers + own, buffer_of(out)
        listed = TileList(buffer_of(listed.tiles), buffer_of(listed.totals), listed.claimed.at[pl.ds(group, 1)])

        def fetch(pair: PairTile, step: jax.Array, stage: jax.Array) -> None:
            def start(matrix: Any, row: jax.Array) -> None:
                # Pallas refuses a static slice that passes the last column, where TMA gives zeros.
                Tile.at(scratch.tiles, stage).start_load(Window(matrix, row, 0 * row), ring.is_full, stage)

            y_row = pair.y_start + pair.span_start + (step - 1) * _STEP
            lax.cond(step == 0, lambda: start(x, pair.x_start + pair.first), lambda: start(y, y_row))

        def prologue() -> None:
            listed.fill_spare([out], block * consumers + own, workers * groups * consumers)
            plgpu.barrier_wait(scratch.weights_are_full.at[own])

        def multiply(position: jax.Array, columns: int, factors: Callable[[int, Any], Any]) -> jax.Array:
            """``factors(k, strip)`` gives the two sides for a strip of this position's tile."""

            def by_wgmma(acc: Any) -> jax.Array:
                for k, strip in zip(range(0, width, _STRIP), tile.strips, strict=True):
                    plgpu.wgmma(acc, *factors(k, strip))
                return acc[...]

            tile = Tile.at(scratch.tiles, ring.wait(position))
            product = pl.run_scoped(by_wgmma, plgpu.ACC((WARPGROUP_ROWS, columns), jnp.float32))
            ring.release(position)
            return product

        def match(pair: PairTile, position: jax.Array) -> None:
            left = multiply(position, width, lambda k, rows: (rows, scratch.weights.at[own, pl.ds(k, _STRIP)]))
            if hy < width:  # An infinite x would turn the projection's features past the last into NaN.
                left = jnp.where(plgpu.broadcasted_iota(jnp.int32, left.shape, 1, layout=ACC_LAYOUT) < hy, left, 0)
            left = left.astype(w.dtype)

            def with_y(k: int, rows: Any) -> Any:
                return left[:, k : k + _STRIP], rows.transpose((1, 0))

            def run(consume: Callable[..., Any], carry: Any) -> Any:
                def add(step: jax.Array, carry: Any) -> Any:
                    return consume(step * _STEP, multiply(position + 1 + step, _STEP, with_y), carry)

                return lax.fori_loop(0, ceil_div(pair.span_length, _STEP), add, carry)

            rows = jnp.where(channel < shape.channels, pair.x_length - pair.first, 0)
            own_staging = None if staging is None else shared_buffer(scratch.staging.at[own])
            work(Channel(pair, channel, rows, run), [*map(global_buffer, operands)], out, own_staging)

        @pl.when(own < consumers)
        def _() -> None:
            columns = pl.ds(jnp.minimum(channel, shape.channels - 1) * width, width)
            plgpu.copy_gmem_to_smem(w.at[:, columns], scratch.weights.at[own], scratch.weights_are_full.at[own])

        wait_for_last_launch()
        run_specialised(
            worker,
            listed,
            scratch.claims,
            ring,
            blocks=workers,
            steps_of=lambda pair: 1 + ceil_div(pair.span_length, _STEP),
            fetch=fetch,
            prologue=prologue,
            work=match,
        )

    arrays = x, lax.collapse(jnp.pad(w, [(0, width - len(w)), (0, 0), (0, width - hy)]), 1), y
    results = [list_tiles(schedule, offsets, ready=arrays[1])[0], result]
    options = {"warpgroups": consumers + 1, **COMPILER_PARAMS}
    return launch(name, kernel, [arrays, operands], results, blocks=workers * groups, scratch=[scratch], **options)[1]
