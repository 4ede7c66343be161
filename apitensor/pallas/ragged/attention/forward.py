"""Attention, forward. Bound by memory for short sequences, by the softmax for middling ones, else by matmuls.

q, out: [rows, heads, width]      k, v: [key rows, key heads, width]      lse: [heads, rows]

q is resident; for each tile of keys that its rows can see:
    s = q @ k.T * scale, masked; update the running max and sum
    acc = acc * correction + exp2(s - max) @ v
out = acc / sum; lse = max + log2(sum)
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from apitensor._descriptions.attention import Ranges, fold_in_logits, logsumexp2
from apitensor._primitive.parents import Cut
from apitensor.pallas.gpu.plain.matmul import accumulate, matmul_transposed
from apitensor.pallas.gpu.plain.tiles import WARPGROUP_ROWS, full, in_each_column
from apitensor.pallas.ragged.attention.heads import Heads
from apitensor.pallas.ragged.attention.mainloop import Head, Step, run_mainloop
from apitensor.pallas.ragged.attention.operands import as_column_values, schedule_of
from apitensor.pallas.ragged.attention.tiling import forward_tiling

_KEYS, _VALUES = 0, 1


def _kernel(head: Head, scalars: Sequence[Any], lse: Any = None) -> list[jax.Array]:
    (q,), scale, fill = head.resident, *(x[0] for x in scalars)

    def add_keys(step: Step, state: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
        (acc, top, total), (keys, values) = state, step.wait()

        def sanitise(total: jax.Array) -> jax.Array:
            """A value that is not finite must still reach the rows that see it. Any product tells which it is."""
            total += step.masked(matmul_transposed(q, values)[0] * 0, 0).sum(1)
            step.sanitise(values)
            return total

        total = lax.cond(step.is_second_run, sanitise, lambda total: total, total)
        scores, _ = matmul_transposed(q, keys)
        step.release(_KEYS)
        top, total, correction, weights = fold_in_logits(top, total, step.masked(scores * scale, -jnp.inf))
        acc = accumulate(acc * in_each_column(correction, acc), weights, values)
        step.release(_VALUES)
        return acc, top, total

    lowest = float(jnp.finfo(jnp.float32).min)
    acc, top, total = head.loop(add_keys, (head.zeros(), full((WARPGROUP_ROWS,), lowest), full((WARPGROUP_ROWS,), 0)))
    if lse is not None:
        lse[head.number, head.rows] = logsumexp2(top, total)
    return [acc * in_each_column(jnp.where(total == 0, fill, 1 / total), acc)]


def forward(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    cuts: Sequence[Cut],
    ranges: Ranges,
    key_mask: jax.Array | None,
    scale: jax.Array,
    fill: jax.Array,
    *,
    sequences: int,
    with_lse: bool,
) -> list[jax.Array]:
    """``out`` and, if wanted, ``lse``, with the axes of q. A row that sees no key gets ``fill``."""
    queries, *streamed = map(Heads.of, (q, k, v), cuts)
    tiling = forward_tiling(queries, len(k) / sequences)
    schedule = schedule_of(ranges, tiling)
    (out,), lse = run_mainloop(
        "attention",
        _kernel,
        resident=[queries],
        streamed=streamed,
        schedule=schedule,
        column_mask=None if key_mask is None else as_column_values(key_mask.astype(jnp.int32)),
        operands=[[scale[None], fill[None]]],
        results=[queries.alone()],
        other_results=[jax.ShapeDtypeStruct((queries.count, len(schedule.first)), jnp.float32)] * with_lse,
        tiling=tiling,
    )
    return [out.matrix[: len(q)].reshape(q.shape), *(x[:, : len(q)].T.reshape(q.shape[:-1]) for x in lse)]
