"""The projection ``x @ w``, and the gradient of w. Bound by memory: by writing the one, and by reading its cotangent.

    x: [rows, hx]    w: [hx, columns]    projection, gradient: [rows, columns]

    `project`: a block keeps up to 128 columns of w in shared memory
        for each of its tiles of 64 rows: projection[tile, those columns] = x[tile] @ w[:, those columns]

    `w_gradient`, split-K: a block owns a tile of w and one split of the rows
        for each k-tile of rows in the split: acc += x[k, tile's rows].T @ gradient[k, tile's columns]
        sums[split, tile] = acc                         # XLA adds the splits up, in a fixed order

Unlike cuBLAS, these need no workspace, no pass that clears the spare rows of x, and none that pads an odd count.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from apitensor._arithmetic import ceil_div, div_rem, round_up
from apitensor.pallas.gpu.epilogue import Epilogue
from apitensor.pallas.gpu.mainloop import WIDEST_PIECE, Mainloop, piece_depth, piece_width
from apitensor.pallas.gpu.matmul import matmul
from apitensor.pallas.gpu.persistent import Pending
from apitensor.pallas.gpu.pipeline import Pipeline
from apitensor.pallas.gpu.ptx.buffer import Buffer
from apitensor.pallas.gpu.ptx.launch import Job, first_that_fits, launch, resident_blocks
from apitensor.pallas.gpu.ptx.registers import FRAGMENT_ROWS, column_iota, full, row_iota
from apitensor.pallas.gpu.ptx.tiles import MMA_K, SWIZZLE_BYTES, Tiles

# Tuned on an H200, on the benchmark's workloads.
_STAGES = (4, 3, 2)
_PROJECTING_BLOCKS_PER_SM, _SUMMING_BLOCKS_PER_SM = 3, 1
_K_TILE_BYTES = 128


def project(x: jax.Array, w: jax.Array, *, precision: Any) -> jax.Array:
    """``x @ w`` for two matrices, in the dtype of x."""
    if not (x.size and w.size):
        return jnp.zeros((len(x), w.shape[1]), x.dtype)
    job = _projection_job(x, w, precision)
    return launch(job.name, job.kernel, job.operands, job.results, blocks=job.blocks, scratch=job.scratch)[0]


def pending_projection(x: jax.Array, w: jax.Array, precision: Any) -> Pending:
    """With a row for each row of x and each channel of ``w``."""
    job_beside = functools.partial(_projection_job, x, lax.collapse(w, 1), precision)
    return Pending(job_beside, (len(x) * w.shape[1], w.shape[2]), x.dtype)


def _projection_job(x: jax.Array, w: jax.Array, precision: Any, *others: Job) -> Job:
    result = jax.ShapeDtypeStruct((len(x), w.shape[1]), x.dtype)
    x, w = (array.astype(jnp.promote_types(x.dtype, w.dtype)) for array in (x, w))
    width, deepest = piece_width(w.shape[1], w.dtype), round_up(piece_depth(len(w), w.dtype), MMA_K)
    across, tiles = ceil_div(w.shape[1], width), ceil_div(len(x), FRAGMENT_ROWS)

    def scratch(is_resident: bool, stages: int) -> tuple[Mainloop, Epilogue]:
        depth = deepest if is_resident else SWIZZLE_BYTES // w.dtype.itemsize
        pieces = ceil_div(len(w), depth)
        stationary = Tiles.of(w, stages=pieces if is_resident else stages, rows=depth, width=width)
        streamed = Tiles.of(x, stages=stages, rows=FRAGMENT_ROWS, width=depth, may_overrun=True)
        return Mainloop(stationary, streamed, pieces, is_resident, is_overlapped=True), Epilogue.of(result)

    memory = first_that_fits(scratch(is_resident, stages) for is_resident in (True, False) for stages in _STAGES)
    depth = memory[0].stationary.rows
    resident = resident_blocks([memory, [job.scratch for job in others]], _PROJECTING_BLOCKS_PER_SM)
    splits = max(1, min(tiles, (resident - sum(job.blocks for job in others)) // across))

    def kernel(block: jax.Array, x: Buffer, w: Buffer, out: Buffer, mainloop: Mainloop, epilogue: Epilogue) -> None:
        split, columns = div_rem(block, across)

        def rows(tile: jax.Array) -> tuple[jax.Array, jax.Array]:
            first = (tiles - 1 - (tile * splits + split)) * FRAGMENT_ROWS  # So the L2 cache keeps what is read first.
            return first, len(x) - first

        mainloop.run(
            ceil_div(tiles - split, splits),
            (FRAGMENT_ROWS, width),
            lambda stage, piece: mainloop.stationary.fetch(stage, w, piece * depth, len(w) - piece * depth, columns),
            lambda stage, tile, piece: mainloop.streamed.fetch(stage, x, *rows(tile), piece),
            lambda stationary, streamed: (streamed, stationary),
            precision,
            lambda tile, acc, _: epilogue.store_rows(out, *rows(tile), columns, acc),
            None,
        )

    return Job("match_projection", kernel, (x, w), [result], splits * across, memory)


def w_gradient(x: jax.Array, gradient: jax.Array, offsets: jax.Array, *, precision: Any) -> jax.Array:
    """``x.T @ gradient`` in float32, over the rows up to the last of x's offsets."""
    if not (x.size and gradient.size):
        return jnp.zeros((x.shape[1], gradient.shape[1]), jnp.float32)
    height, width = min(WIDEST_PIECE, round_up(x.shape[1], FRAGMENT_ROWS)), piece_width(gradient.shape[1], x.dtype)
    down, across = ceil_div(x.shape[1], height), ceil_div(gradient.shape[1], width)
    depth = _K_TILE_BYTES // x.dtype.itemsize
    options = ([Tiles.of(x, stages=n, rows=depth, width=side) for side in (height, width)] for n in _STAGES)
    scratch = first_that_fits(options, _SUMMING_BLOCKS_PER_SM)
    resident = resident_blocks(scratch, _SUMMING_BLOCKS_PER_SM)
    splits = max(1, min(resident // (down * across), ceil_div(len(x), 4 * depth)))

    def kernel(
        block: jax.Array, x: Buffer, gradient: Buffer, offsets: Buffer, sums: Buffer, tiles: list[Tiles]
    ) -> None:
        split, tile = div_rem(block, down * across)
        pieces, real_rows = div_rem(tile, across), jnp.clip(offsets.load(len(offsets) - 1), 0, len(x))

        def fetch(step: jax.Array, stage: jax.Array) -> None:
            first = ((steps - 1 - step) * splits + split) * depth  # The L2 cache still holds the last rows.
            for side, source, piece in zip(tiles, (x, gradient), pieces, strict=True):
                side.fetch(stage, source, first, real_rows - first, piece)

        def add(step: jax.Array, acc: jax.Array) -> jax.Array:
            stage = pipeline.wait(step)
            return matmul(tiles[0][stage].T, tiles[1][stage], acc, precision=precision)

        steps = ceil_div(jnp.maximum(ceil_div(real_rows, depth) - split, 0), splits)
        pipeline = Pipeline(steps, fetch, tiles)
        acc = lax.fori_loop(0, steps, add, full((height, width), 0, jnp.float32))
        at = pieces[0] * height + row_iota(acc.shape), pieces[1] * width + column_iota(acc.shape)
        sums.store(split, *at, value=acc, length=2)

    sums = jax.ShapeDtypeStruct((splits, down * height, across * width), jnp.float32)
    operands = (x, gradient.astype(x.dtype), offsets)
    sums = launch("match_w_gradient", kernel, operands, sums, blocks=splits * down * across, scratch=[scratch])
    return sums[:, : x.shape[1], : gradient.shape[1]].sum(0)
