"""An optimiser's update of many leaves in one launch.

A block owns one tile of one leaf. It reads the gradient, the parameters and the moments once and writes the last two
once, so memory bandwidth is the limit.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from apitensor.pallas.optim.leaves import Plan, Ranges, Tile, Tuning, apart
from apitensor.pallas.triton.launch import Buffer

# Tuned on an H200, with AdamW on GPT-2, ResNet-50 and 448 adapter matrices.
_TUNING = Tuning(width=1024, warps=8, digit_bits=4)


def update(
    formula: Callable[..., tuple[jax.Array, list[jax.Array]]],
    scalars: Sequence[jax.Array],
    grads: Sequence[jax.Array],
    params: Sequence[jax.Array],
    moments: Sequence[jax.Array],
    *,
    offsets: Sequence[int],
    decayed: Sequence[Ranges],
    dtype: jnp.dtype,
    reuse_params: bool,
    reuse_moments: bool,
    members: int,
    interpret: bool,
) -> list[jax.Array]:
    """A result of ``dtype`` for each gradient, and then the new moments, in which ``offsets`` place the leaves.

    ``formula(scalars, decayed, gradient, parameter or None, moments)`` gives a result and the new moments.
    """
    count = len(grads)

    def body(
        tile: Tile,
        params: list[Buffer],
        grads: list[Buffer],
        moments: list[Buffer],
        scalars: Buffer,
        *results: Buffer,
    ) -> None:
        # A tail carries over the padding behind it, so that a new buffer is written in full.
        slot = tile.shared_position < moments[0].shape[0] if moments and tile.is_tail else tile.mask
        old = [moment.load(tile.shared_position, mask=slot) for moment in moments]
        gradient, parameter = tile.load(grads, params) if params else (*tile.load(grads), None)

        def compute() -> tuple[jax.Array, list[jax.Array]]:
            numbers = [scalars.load(i) for i in range(scalars.shape[0])]
            result, new = formula(numbers, tile.marked, gradient, parameter, old)
            if tile.is_tail:
                new = [jnp.where(tile.mask, after, before) for after, before in zip(new, old, strict=True)]
            return result, new

        result, new = apart(tile.block, compute)
        for buffer, moment in zip(results[count:], new, strict=True):
            buffer.store(tile.shared_position, value=moment, mask=slot)
        tile.store(results[:count], result)

    aliases = {i: i for i in range(count)} if reuse_params else {}
    if reuse_moments:
        aliases |= {len(params) + count + i: count + i for i in range(len(moments))}
    *sources, flat_moments = ([x.reshape(-1) for x in arrays] for arrays in (params, grads, moments))
    shapes = [jax.ShapeDtypeStruct((g.size,), dtype) for g in grads]
    shapes += [jax.ShapeDtypeStruct((moment.size,), moment.dtype) for moment in moments]
    plan = Plan([g.size for g in grads], _TUNING, offsets, decayed)
    shared = [flat_moments, jnp.stack(scalars)]
    results = plan.launch(
        "update", body, sources, shared, shapes, members=members, interpret=interpret, aliases=aliases
    )
    return [result.reshape(like.shape) for result, like in zip(results, (*grads, *moments), strict=True)]
