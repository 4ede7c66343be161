"""Sums over many leaves in one multi-tensor launch, for the norm of a gradient. Bound by memory.

    leaves: any shapes    sums: [terms, 4 * blocks]

    a block loads 4,096 elements of one leaf
    for each term, such as x * x: each warp stores its sum

XLA then adds the partial sums in a fixed order, so every run gives the same bits.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from apitensor.pallas.gpu.grid import Shape
from apitensor.pallas.gpu.ptx.buffer import Buffer
from apitensor.pallas.gpu.ptx.elementwise import map_elements
from apitensor.pallas.gpu.ptx.multi_tensor import TensorBlock, TensorList, launch_multi_tensor
from apitensor.pallas.gpu.ptx.registers import WARP, WARPS, split, thread_index
from apitensor.pallas.gpu.reductions import warp_sum
from apitensor.pallas.optim.leaf_tile import LeafTile

_TILE = 4096  # elements; tuned on an H200, with the float32 gradients of ResNet-50


def partial_sums(terms: Callable[[jax.Array], Sequence[jax.Array]], leaves: Sequence[jax.Array]) -> jax.Array:
    """``[len(terms(x)), parts]``: float32 sums of each term over leaves of one dtype. The terms of 0 must be 0."""

    def kernel(block: TensorBlock, leaf: Buffer, sums: Buffer) -> None:
        (values,) = LeafTile([leaf], block.count, [x.size for x in leaves]).load([leaf])
        for row, term in enumerate(map_elements(lambda x: terms(x.astype(jnp.float32)), values)):
            total = warp_sum(map_elements(lambda *steps: functools.reduce(lax.add, steps), *split(term, 0)), WARP)
            sums.store(
                row, block.number * WARPS + (thread_index() >> 5), value=total, mask=thread_index() & (WARP - 1) == 0
            )

    tensors = TensorList([x.reshape(-1) for x in leaves], _TILE)
    rows = len(jax.eval_shape(terms, Shape((), jnp.float32)))
    sums = Shape((rows, tensors.first_blocks()[-1] * WARPS), jnp.float32)
    return launch_multi_tensor("norm", kernel, [tensors], [sums])[0]
