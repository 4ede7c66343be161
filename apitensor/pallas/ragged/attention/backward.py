"""Attention, backward. Two kernels each compute the weights again, so no sum crosses blocks, and bits repeat.

q, dout, dq: [rows, heads, width]      k, v, dk, dv: [key rows, key heads, width]      lse, delta: [heads, rows]

p = exp2(q @ k.T * scale - lse), masked;  ds = p * (dout @ v.T - delta)

q and dout are resident; for each tile of keys:                       dq += ds @ k
k and v are resident; for each head of their group and tile of queries:   dv += p.T @ dout;  dk += ds.T @ q
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from apitensor._descriptions.attention import Ranges
from apitensor._primitive.parents import Cut
from apitensor.pallas.gpu.grid import InPlace
from apitensor.pallas.gpu.plain.matmul import accumulate, matmul_transposed
from apitensor.pallas.gpu.plain.tiles import in_each_column, in_each_row
from apitensor.pallas.ragged.attention.heads import Heads
from apitensor.pallas.ragged.attention.mainloop import Head, Step, run_mainloop
from apitensor.pallas.ragged.attention.operands import as_column_values, schedule_of
from apitensor.pallas.ragged.attention.tiling import key_gradient_tiling, query_gradient_tiling

_FIRST, _SECOND = 0, 1  # v and k, or dout and q


def _weights_and_slopes(head: Head, step: Step, scale: jax.Array, lse: Any, delta: Any) -> tuple[Any, ...]:
    """The two streamed tiles, p and ds; or p.T and ds.T. ``lse`` and ``delta`` give theirs for a tile of scores."""
    first, second = step.wait()
    pl.when(step.is_second_run)(lambda: step.sanitise(first, second))
    scores, _ = matmul_transposed(head.resident[0], second)
    logits = step.masked(scores * scale, -jnp.inf)
    slopes, weights = matmul_transposed(head.resident[1], first, overlap=lambda: jnp.exp2(logits - lse(logits)))
    return first, second, weights, weights * (slopes - delta(slopes))


def _finished(head: Head, acc: jax.Array, factor: Any, fill: jax.Array) -> jax.Array:
    """A row that sees nothing may hold NaN, which would reach its own gradient."""
    return jnp.where(in_each_column(head.block.first, acc) < in_each_column(head.block.end, acc), acc * factor, fill)


def _query_kernel(head: Head, scalars: Sequence[Any], *statistics: Any) -> list[jax.Array]:
    scale, fill = (x[0] for x in scalars)
    lse, delta = map(head.per_row, statistics)

    def add_keys(step: Step, dq: jax.Array) -> jax.Array:
        spread = (lambda like, x=x: in_each_column(x, like) for x in (lse, delta))
        _, keys, _, slopes = _weights_and_slopes(head, step, scale, *spread)
        step.release(_FIRST)
        dq = accumulate(dq, slopes, head.own_part(keys))
        step.release(_SECOND)
        return dq

    return [_finished(head, head.loop(add_keys, head.zeros()), scale * math.log(2), fill)]


def _key_kernel(head: Head, scalars: Sequence[Any], *statistics: Any) -> list[jax.Array]:
    scale, fill = (x[0] for x in scalars)

    def add_queries(step: Step, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        lse, delta = (step.per_column(x.at[step.head]) for x in statistics)
        spread = (lambda like, x=x: in_each_row(x, like) for x in (lse, delta))
        dout, queries, weights, slopes = _weights_and_slopes(head, step, scale, *spread)
        slopes = slopes.astype(queries.tiled.dtype)
        dv = accumulate(state[1], weights, head.own_part(dout))
        step.release(_FIRST)
        dk = accumulate(state[0], slopes, head.own_part(queries))
        step.release(_SECOND)
        return dk, dv

    dk, dv = head.loop(add_queries, (head.zeros(), head.zeros()))
    return [_finished(head, dk, scale * math.log(2), fill), _finished(head, dv, 1.0, fill)]


def _statistics(lse: jax.Array, delta: jax.Array) -> list[jax.Array]:
    """Neither may be NaN, or a masked pair would get it. The lowest lse makes the other pairs' weights infinite."""
    is_sound, lowest = jnp.isfinite(delta) & (lse > -jnp.inf), jnp.finfo(lse.dtype).min
    safe = jnp.where(is_sound, lse, lowest), jnp.where(is_sound, delta, 0)
    return [as_column_values(x.reshape(len(x), -1).T) for x in safe]


def backward(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    cuts: Sequence[Cut],
    dout: jax.Array,
    lse: jax.Array,
    delta: jax.Array,
    query_ranges: Ranges,
    key_ranges: Ranges,
    key_mask: jax.Array | None,
    scale: jax.Array,
    fill: jax.Array,
    *,
    sequences: int,
) -> list[jax.Array]:
    """The gradients of q, k and v. ``lse`` and ``delta`` have q's axes. A row that meets nothing gets ``fill``.

    If the three make up one fused projection, so do their gradients, and XLA need not join them.
    """
    (queries, keys, values), upstream = map(Heads.of, (q, k, v), cuts), Heads.of(dout)
    operands, sides = [[scale[None], fill[None]], *_statistics(lse, delta)], (queries, keys, values)
    columns = np.sort(np.concatenate([x.columns for x in sides]))
    is_fused = all(
        cut.parent is cuts[0].parent and x.matrix.shape[1] == len(columns) for cut, x in zip(cuts, sides, strict=True)
    )
    is_fused = is_fused and np.array_equal(columns, np.arange(len(columns)))

    tiling = query_gradient_tiling(queries, len(k) / sequences)
    whole = jax.ShapeDtypeStruct(queries.matrix.shape, q.dtype)
    (dq,), _ = run_mainloop(
        "attention_query_gradient",
        _query_kernel,
        resident=[queries, upstream],
        streamed=[values, keys],
        schedule=schedule_of(query_ranges, tiling),
        column_mask=None if key_mask is None else as_column_values(key_mask.astype(jnp.int32)),
        operands=operands,
        results=[queries.within(whole) if is_fused else queries.alone()],
        tiling=tiling,
    )
    tiling = key_gradient_tiling(keys, len(q) / sequences)
    (dk, dv), _ = run_mainloop(
        "attention_key_gradient",
        _key_kernel,
        resident=[keys, values],
        streamed=[upstream, queries],
        schedule=schedule_of(key_ranges, tiling),
        column_mask=None,
        operands=operands,
        results=[keys.within(InPlace(dq.matrix)), values.within(None)] if is_fused else [keys.alone(), values.alone()],
        tiling=tiling,
    )
    gradients = [cut.of(dk.matrix) for cut in cuts] if is_fused else [x.matrix for x in (dq, dk, dv)]
    return [gradient[: len(x)].reshape(x.shape) for gradient, x in zip(gradients, (q, k, v), strict=True)]
