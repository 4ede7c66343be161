"""Weighted sums of rows that are gathered from shared memory, which Pallas cannot do. Each token has a sum of its own.

Eight lanes read a token's row. To widen and add its 16-bit floats would take 16 instructions for each vector. An mma
with a diagonal of weights does that in two, and leaves every element in its own thread.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from apitensor.pallas.gpu.devices import interpreting
from apitensor.pallas.gpu.grid import Shape
from apitensor.pallas.gpu.ptx.assembly import THREADS, addresses_of, batched, braced, inline_ptx
from apitensor.pallas.gpu.ptx.registers import WARP, full, steps_and_threads, where

COLUMNS, LENGTH = 64, 8  # of a row, and of a thread's vector
_LANES = COLUMNS // LENGTH  # that share a row


def zeros(tokens: int) -> jax.Array:
    return full((tokens * _LANES // THREADS, THREADS, LENGTH), 0, jnp.float32)


def places(tokens: int) -> tuple[jax.Array, jax.Array]:
    """The token and the first column of each vector of the sums. Eight neighbours never meet in a bank."""
    step, thread = steps_and_threads(tokens * _LANES // THREADS)
    token = (step >> 3) * THREADS + (thread & -WARP) + (step & 7) * 4 + (thread & 3)
    return token, ((thread >> 2) + 2 * (thread & 3) & 7) * LENGTH


def add_rows(acc: jax.Array, weights: jax.Array, ring: Any, rows: jax.Array) -> jax.Array:
    """``acc + weights * ring[rows]``, for strided arrays of the tokens' weights and rows.

    ``ring`` is a ref ``[stages, 1, rows, 64]`` that is not swizzled. ``rows`` count through all its stages, and must
    lie inside. The weights are rounded to its dtype. An element that is not finite also reaches three other tokens.
    """
    weights = weights.astype(ring.dtype)
    (stages, _, height, _), kind = ring.shape, {"bfloat16": "bf16", "float16": "f16"}[ring.dtype.name]

    def twin(stage: jax.Array, acc: jax.Array) -> jax.Array:
        """It reads only the stages that are asked for, since others may be filling."""
        token, column = places(rows.size)
        row, weight = rows.ravel()[token], weights.ravel()[token].astype(jnp.float32)

        def add() -> jax.Array:
            vectors = ring[stage, 0][row % height, column + lax.iota(jnp.int32, LENGTH)].astype(jnp.float32)
            return acc + jnp.where(row // height == stage, weight * vectors, 0)

        return lax.cond((row // height == stage).any(), add, lambda: acc)

    def text(new: list[str], old: list[str], *others: list[str]) -> str:
        (weight,), (row,), (start,), (lane,), (diagonal,) = others
        # A weight and its row share a word, so that one shuffle hands both to the token's lanes.
        lines = [".reg .b32 own, both, from, at, b<8>, a<32>;", *map("mov.b32 {}, {};".format, new, old)]
        lines.append(f"cvt.u32.u16 own, {weight}; mad.lo.u32 own, {row}, 65536, own;")
        for step in range(_LANES):
            lines.append(f"add.u32 from, {lane}, {4 * step}; shfl.sync.idx.b32 both, own, from, 31, -1;")
            lines.append(
                f"prmt.b32 b{step}, both, 0, {diagonal}; dp2a.lo.u32.u32 at, both, {2 * COLUMNS << 8}, {start};"
            )
            lines.append(f"ld.shared.v4.b32 {braced([f'a{4 * step + i}' for i in range(4)])}, [at];")
            for half, sums in enumerate(map(braced, batched(new[step * LENGTH :][:LENGTH], 4))):
                factors = f"{{a{4 * step + 2 * half}, a{4 * step + 2 * half + 1}}}, {{b{step}}}"
                lines.append(f"mma.sync.aligned.m16n8k8.row.col.f32.{kind}.{kind}.f32 {sums}, {factors}, {sums};")
        return " ".join(lines)

    if interpreting():
        return lax.fori_loop(0, stages, twin, acc)
    (start,) = addresses_of([ring], shared=True, written=[False])
    thread = steps_and_threads(len(rows))[1]
    lane, column = thread & 3, (thread >> 2) & 7
    # For prmt: the weight in the low half, in the high half, or nowhere.
    diagonal = where(column == 2 * lane, 0x4410, where(column == 2 * lane + 1, 0x1044, 0x4444))
    operands = [acc, weights, rows, start + (column + 2 * lane & 7) * 2 * LENGTH, lane, diagonal]
    return inline_ptx(text, operands, [Shape(acc.shape, jnp.float32)], times=len(rows))[0]
