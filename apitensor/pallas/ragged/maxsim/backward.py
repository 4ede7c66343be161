"""MaxSim's gradient for the documents, when every query meets every document. Bound by the tensor cores.

    tokens: [tokens, width]    weights, winners: [documents, tokens]    out: [rows, width]

    a block owns up to 128 consecutive rows of out, wherever documents begin and end
    for each k-tile of tokens:                          # cp.async, some stages ahead
        one_hot[row, t] = weights[d, t] where winners[d, t] == row, and 0 elsewhere
        acc += one_hot @ tokens[k]
    out[rows] = acc

A scatter would need atomics. The matmul does not, so every run gives the same bits. ``one_hot`` is double-buffered in
shared memory. It is almost all zeros, so a step only clears the few entries of its last use and sets the new ones.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from apitensor._arithmetic import Index, ceil_div, div_rem
from apitensor.pallas.gpu.epilogue import Epilogue
from apitensor.pallas.gpu.grid import Shape
from apitensor.pallas.gpu.mainloop import piece_width
from apitensor.pallas.gpu.matmul import matmul
from apitensor.pallas.gpu.pipeline import Pipeline
from apitensor.pallas.gpu.ptx.buffer import Buffer
from apitensor.pallas.gpu.ptx.launch import first_that_fits, launch
from apitensor.pallas.gpu.ptx.registers import full, row_iota, strided_grid, strided_iota, where
from apitensor.pallas.gpu.ptx.tiles import SWIZZLE_BYTES, Tiles
from apitensor.pallas.ragged.offsets import sequences_among

# Tuned on an H200, on the benchmark's workloads.
_ROWS, _STAGES = {2: 128, 4: 64}, 4  # The keys are the bytes of an element.
_AHEAD = 4  # documents whose winners are loaded a step early. Few blocks have more.


class _Scratch(NamedTuple):
    one_hot: Tiles
    tokens: Tiles
    epilogue: Epilogue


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

    def kernel(
        block: jax.Array, lists: Any, tokens: Buffer, count: Buffer, offsets: Buffer, out: Buffer, scratch: _Scratch
    ) -> None:
        (one_hot, tiles, epilogue), (tile, piece) = scratch, div_rem(block, pieces)
        top, real_tokens, end = tile * height, count.load(0), offsets.load(len(offsets) - 1)
        steps = where(top < end, ceil_div(jnp.clip(real_tokens, 0, len(tokens)), depth), 0)
        first, last = sequences_among(offsets, top, height)

        def load_winners(step: Index, group: Index) -> list[jax.Array]:
            """The winners and the weights of a step's tokens, in one group of the block's documents."""
            document, token = strided_grid(_AHEAD, depth)
            document, token = document + first + group * _AHEAD, token + step * depth
            real = (document <= last) & (token >= 0) & (token < jnp.minimum(real_tokens, len(tokens)))
            return [x.load(document, token, mask=real, fill=fill) for x, fill in zip(lists, (-1, 0), strict=True)]

        def replace(step: Index, old: jax.Array, new: list[jax.Array]) -> None:
            for row, weight in ((old, 0), new):
                at = one_hot.position(step & 1, row - top, strided_grid(_AHEAD, depth)[1])
                one_hot.memory.store(at, value=weight, mask=(row >= top) & (row < top + height))

        def prepare(step: Index, old: jax.Array, new: list[jax.Array]) -> list[jax.Array]:
            """Make a step's ``one_hot`` out of that of two steps before, and load the next step's first group."""
            following = load_winners(step + 1, 0)
            replace(step, old, new)
            others = pl.loop(1, ceil_div(last + 1 - first, _AHEAD))
            others(lambda group: replace(step, load_winners(step - 2, group)[0], load_winners(step, group)))
            return following

        def add(step: jax.Array, state: Any) -> Any:
            # The winners of the step before, of this step, and with their weights those of the next.
            (acc, before, now, coming), following = state, list[jax.Array]()

            def overlap() -> None:
                following.extend(prepare(step + 1, before, coming))

            acc = matmul(one_hot[step & 1], tiles[pipeline.wait(step)], acc, precision=precision, overlap=overlap)
            return acc, now, coming[0], following

        def fetch(step: jax.Array, stage: jax.Array) -> None:
            tiles.fetch(stage, tokens, step * depth, jnp.minimum(real_tokens, len(tokens)) - step * depth, piece)

        length = one_hot.memory.max_length()
        one_hot.memory.store(strided_iota(len(one_hot.memory) // length) * length, value=0, length=length)
        pipeline, now = Pipeline(steps, fetch, [tiles]), load_winners(0, 0)
        none, acc = full(now[0].shape, -1, jnp.int32), full((height, width), 0, jnp.float32)
        acc = lax.fori_loop(0, steps, add, (acc, none, now[0], prepare(0, none, now)))[0]
        acc = jnp.where(real_tokens < 0, jnp.nan, where(top + row_iota(acc.shape) < end, acc, 0))
        epilogue.store_rows(out, top, len(out) - top, piece, acc)

    scratch = first_that_fits(
        _Scratch(
            Tiles.of(tokens, stages=2, rows=height, width=depth),
            Tiles.of(tokens, stages=stages, rows=depth, width=width),
            Epilogue.of(result),
        )
        for stages in range(_STAGES, 1, -1)
    )
    operands = ((winners, weights.astype(jnp.float32)), tokens, count[None], offsets)
    blocks = ceil_div(len(result), height) * pieces
    return launch("maxsim_gradient", kernel, operands, result, blocks=blocks, scratch=[scratch])
