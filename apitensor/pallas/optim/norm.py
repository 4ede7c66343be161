"""Sums over many leaves in one launch, for the norm of a gradient.

A block reads one tile of one leaf and writes its few partial sums, which XLA then adds in a fixed order, so the result
is the same on every run. Memory bandwidth is the limit.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from apitensor.pallas.optim.leaves import Plan, Tile, Tuning, apart
from apitensor.pallas.triton.launch import Buffer

# Tuned on an H200, with the float32 gradients of GPT-2, ResNet-50 and 448 adapter matrices.
_TUNING = Tuning(width=2048, warps=4, digit_bits=2)


def partial_sums(
    terms: Callable[[jax.Array], Sequence[jax.Array]], leaves: Sequence[jax.Array], *, members: int, interpret: bool
) -> jax.Array:
    """``[len(terms(x)), blocks]``: each block's float32 sum of each term. The terms of 0 must be 0."""

    def body(tile: Tile, leaves: list[Buffer], sums: Buffer) -> None:
        (values,) = tile.load(leaves)
        for row, total in enumerate(
            apart(tile.block, lambda: [term.sum() for term in terms(values.astype(jnp.float32))])
        ):
            sums.store(row, tile.block, value=total)

    plan = Plan([leaf.size for leaf in leaves], _TUNING)
    rows = len(jax.eval_shape(terms, jax.ShapeDtypeStruct((), jnp.float32)))
    shape = jax.ShapeDtypeStruct((rows, plan.blocks), jnp.float32)
    flat = [leaf.reshape(-1) for leaf in leaves]
    return plan.launch("norm", body, [flat], [], shape, members=members, interpret=interpret)
