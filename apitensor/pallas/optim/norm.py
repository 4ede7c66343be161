"""Sums over many leaves in one launch, for the norm of a gradient.

A block reads one tile of one leaf, and each warp writes its few partial sums. XLA then adds those in a fixed order, so
the result is the same on every run. Memory bandwidth is the limit.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from apitensor.pallas.mosaic.assembly import THREADS, Shape
from apitensor.pallas.mosaic.exchange import sum_of_neighbours
from apitensor.pallas.mosaic.many import Tiled, launch_on_tiles
from apitensor.pallas.mosaic.maths import on_each
from apitensor.pallas.mosaic.memory import Buffer
from apitensor.pallas.mosaic.registers import WARP, lanes, split
from apitensor.pallas.optim.tile import Tile

_TILE = 4096  # elements; tuned on an H200, with the float32 gradients of ResNet-50
_WARPS = THREADS // WARP


def partial_sums(terms: Callable[[jax.Array], Sequence[jax.Array]], leaves: Sequence[jax.Array]) -> jax.Array:
    """``[len(terms(x)), parts]``: float32 sums of each term over leaves of one dtype. The terms of 0 must be 0."""

    def kernel(block: jax.Array, count: jax.Array, leaf: Buffer, sums: Buffer) -> None:
        (values,) = Tile([leaf], count, [x.size for x in leaves]).load([leaf])
        for row, term in enumerate(on_each(lambda x: terms(x.astype(jnp.float32)), values)):
            total = sum_of_neighbours(on_each(lambda *steps: functools.reduce(lax.add, steps), *split(term, 0)), WARP)
            sums.store(row, block * _WARPS + (lanes() >> 5), value=total, mask=lanes() & (WARP - 1) == 0)

    tiled = Tiled([x.reshape(-1) for x in leaves], _TILE)
    rows = len(jax.eval_shape(terms, Shape((), jnp.float32)))
    return launch_on_tiles("norm", kernel, [tiled], [Shape((rows, tiled.first_blocks()[-1] * _WARPS), jnp.float32)])[0]
