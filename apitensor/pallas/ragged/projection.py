"""The projection ``x @ w``, and the gradient of w. Writing the first, or reading its gradient, limits the speed.

Unlike a library product, these need no workspace, no pass to clear the spare rows of x, and none to pad an odd number.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from apitensor.pallas.ragged.match_tiles import features, load_rows, pieces_of, product, store_rows, tile_width
from apitensor.pallas.triton.launch import Buffer, all_of, block_position, ceil_div, div_rem, lanes, launch

# Tuned on an H200, which has 132 multiprocessors.
_BLOCKS, _ROWS, _WARPS, _STAGES = 132, 64, 8, 4
_PROJECTED_ROWS, _DEPTH = 128, 64


def project(x: jax.Array, w: jax.Array, *, precision: Any, interpret: bool) -> jax.Array:
    """``x @ w`` for two matrices, in the dtype of x."""
    (capacity, height), width = x.shape, w.shape[1]
    if not (x.size and w.size):
        return jnp.zeros((capacity, width), x.dtype)
    depth, dtype = min(tile_width(height), _DEPTH), jnp.promote_types(x.dtype, w.dtype)

    def kernel(x: Buffer, w: Buffer, projection: Buffer) -> None:
        tile, across = block_position(pieces_of(width))
        rows = tile * _PROJECTED_ROWS + lanes(_PROJECTED_ROWS)

        def add_inputs(step: jax.Array, total: jax.Array) -> jax.Array:
            inputs = step * depth + lanes(depth)
            exist = inputs < height if height % depth else None
            left = x.load(rows[:, None], inputs[None, :], mask=all_of((rows < capacity)[:, None], exist))
            right = load_rows(w, inputs, exist, across)
            return total + product(left.astype(dtype), right.astype(dtype), (1, 0), precision)

        total = jnp.zeros((_PROJECTED_ROWS, tile_width(width)), jnp.float32)
        total = lax.fori_loop(0, ceil_div(height, depth), add_inputs, total)
        store_rows(projection, rows, rows < capacity, across, total)

    result = jax.ShapeDtypeStruct((capacity, width), x.dtype)
    blocks = ceil_div(capacity, _PROJECTED_ROWS) * pieces_of(width)
    return launch("match_projection", kernel, (x, w), result, blocks=blocks, stages=2, interpret=interpret)


def w_gradient(x: jax.Array, gradient: jax.Array, count: jax.Array, *, precision: Any, interpret: bool) -> jax.Array:
    """``x[:count].T @ gradient[:count]`` in float32.

    A block owns a tile of w and a run of rows, and writes a partial sum; XLA adds those up in a fixed order.
    """
    (capacity, height), width = x.shape, gradient.shape[1]
    if not (x.size and gradient.size):
        return jnp.zeros((height, width), jnp.float32)
    tiles, step = pieces_of(height) * pieces_of(width), _ROWS * 2 // x.dtype.itemsize
    runs = max(1, min(_BLOCKS // tiles, ceil_div(capacity, 4 * step)))

    def kernel(x: Buffer, gradient: Buffer, count: Buffer, sums: Buffer) -> None:
        run, tile = block_position(tiles)
        down, across = div_rem(tile, pieces_of(width))
        real_rows = jnp.clip(count.load(0), 0, capacity)

        def add_rows(index: jax.Array, total: jax.Array) -> jax.Array:
            rows = (index * runs + run) * step + lanes(step)
            left, right = (
                load_rows(x, rows, rows < real_rows, down),
                load_rows(gradient, rows, rows < real_rows, across),
            )
            return total + product(left, right, (0, 0), precision)

        steps = ceil_div(jnp.maximum(ceil_div(real_rows, step) - run, 0), runs)
        total = lax.fori_loop(0, steps, add_rows, jnp.zeros((tile_width(height), tile_width(width)), jnp.float32))
        rows, _ = features(height, down)
        store_rows(sums, run * height + rows, rows < height, across, total)

    sums = jax.ShapeDtypeStruct((runs * height, width), jnp.float32)
    options: dict[str, Any] = {"blocks": runs * tiles, "warps": _WARPS, "stages": _STAGES}
    sums = launch("match_w_gradient", kernel, (x, gradient, count[None]), sums, interpret=interpret, **options)
    return sums.reshape(runs, height, width).sum(0)
