"""The documents' gradient when every query meets every document: each token, times a weight, added to its winners.

A block owns consecutive rows of the documents, wherever those begin and end, and all the tokens stream past. For each
tile of tokens it keeps a matrix of zeros in shared memory, into which it puts the few weights that lead to its rows,
multiplies, and takes them out again. That needs no atomics, so every run gives the same bits. The matrix units limit
the speed.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from apitensor._arithmetic import Index, ceil_div, div_rem
from apitensor.pallas.gpu.epilogue import Epilogue
from apitensor.pallas.gpu.mainloop import piece_width
from apitensor.pallas.gpu.matmul import matmul
from apitensor.pallas.gpu.pipeline import Pipeline
from apitensor.pallas.gpu.ptx.assembly import THREADS, Shape
from apitensor.pallas.gpu.ptx.buffer import Buffer
from apitensor.pallas.gpu.ptx.launch import first_that_fits, launch
from apitensor.pallas.gpu.ptx.registers import full, row_iota, strided_grid, strided_iota, thread_index, where
from apitensor.pallas.gpu.ptx.shuffles import warp_max
from apitensor.pallas.gpu.ptx.tiles import SWIZZLE_BYTES, Tiles
from apitensor.pallas.ragged.offsets import sequences_at

# Tuned on an H200, on the benchmark's workloads.
_ROWS, _STAGES = {2: 128, 4: 64}, 4  # by the size of an element
_AHEAD = 4  # documents whose winners are loaded a step early. Few blocks have more.


def document_gradient(
    weights: jax.Array,
    tokens: jax.Array,
    winners: jax.Array,
    count: jax.Array,
    offsets: jax.Array,
    *,
    result: Shape,
    precision: Any,
) -> jax.Array:
    """``weights[d, t] * tokens[t]`` added to row ``winners[d, t]``, which lies in document d or is -1.

    ``count`` is the number of real tokens, or -1 if the offsets are bad.
    """
    if not result.size:
        return jnp.zeros(result.shape, result.dtype)
    height, depth = _ROWS[tokens.dtype.itemsize], SWIZZLE_BYTES // tokens.dtype.itemsize
    width = piece_width(tokens.shape[1], tokens.dtype)
    pieces = ceil_div(tokens.shape[1], width)

    def kernel(block: jax.Array, lists: Any, tokens: Buffer, count: Buffer, offsets: Buffer, *rest: Any) -> None:
        (out, (spread, tiles, epilogue)), (tile, piece) = rest, div_rem(block, pieces)
        top, real_tokens, end = tile * height, count.load(0), offsets.load(len(offsets) - 1)
        steps = where(top < end, ceil_div(jnp.clip(real_tokens, 0, len(tokens)), depth), 0)
        documents = sequences_at(offsets, top + (thread_index() & 1) * (height - 1))
        first, last = -warp_max(-documents), jnp.minimum(warp_max(documents), len(offsets) - 2)

        def listed(step: Index, group: Index) -> list[jax.Array]:
            document, token = strided_grid(_AHEAD, depth)
            document, token = document + first + group * _AHEAD, token + step * depth
            real = (document <= last) & (token >= 0) & (token < jnp.minimum(real_tokens, len(tokens)))
            return [x.load(document, token, mask=real, fill=fill) for x, fill in zip(lists, (-1, 0), strict=True)]

        def replace(step: Index, old: jax.Array, new: list[jax.Array]) -> None:
            for row, weight in ((old, 0), new):
                at = spread.position(step & 1, row - top, strided_grid(_AHEAD, depth)[1])
                spread.memory.store(at, value=weight, mask=(row >= top) & (row < top + height))

        def prepare(step: Index, old: jax.Array, new: list[jax.Array]) -> list[jax.Array]:
            following = listed(step + 1, 0)
            replace(step, old, new)
            others = pl.loop(1, ceil_div(last + 1 - first, _AHEAD))
            others(lambda group: replace(step, listed(step - 2, group)[0], listed(step, group)))
            return following

        def add(step: jax.Array, state: Any) -> Any:
            (acc, before, now, coming), following = state, list[jax.Array]()

            def overlap() -> None:
                following.extend(prepare(step + 1, before, coming))

            acc = matmul(spread[step & 1], tiles[pipeline.wait(step)], acc, precision=precision, overlap=overlap)
            return acc, now, coming[0], following

        def fetch(step: jax.Array, stage: jax.Array) -> None:
            tiles.fetch(stage, tokens, step * depth, jnp.minimum(real_tokens, len(tokens)) - step * depth, piece)

        length = spread.memory.max_length()
        spread.memory.store(strided_iota(len(spread.memory) // length) * length, value=0, length=length)
        pipeline, now, none = (
            Pipeline(steps, fetch, [tiles]),
            listed(0, 0),
            full((_AHEAD * depth // THREADS, THREADS, 1), -1, jnp.int32),
        )
        acc = lax.fori_loop(
            0, steps, add, (full((height, width), 0, jnp.float32), none, now[0], prepare(0, none, now))
        )[0]
        acc = jnp.where(real_tokens < 0, jnp.nan, where(top + row_iota(acc.shape) < end, acc, 0))
        epilogue.store_rows(out, top, len(out) - top, piece, acc)

    scratch = first_that_fits(
        (
            Tiles.of(tokens, stages=2, rows=height, width=depth),
            Tiles.of(tokens, stages=stages, rows=depth, width=width),
            Epilogue.of(result),
        )
        for stages in range(_STAGES, 1, -1)
    )
    operands = ((winners, weights.astype(jnp.float32)), tokens, count[None], offsets)
    return launch(
        "maxsim_gradient", kernel, operands, result, blocks=ceil_div(len(result), height) * pieces, scratch=[scratch]
    )
