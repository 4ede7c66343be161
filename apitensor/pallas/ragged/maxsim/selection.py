"""The k largest of each row of keys, with no sort.

A block holds a part of a row in its registers. It finds the k-th largest key bit by bit, by counting, and writes those
that reach it in the order in which they came. What the parts of a long row leave is selected from again. The latency of
those counts limits the speed.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from apitensor._arithmetic import ceil_div, div_rem
from apitensor._descriptions.ranking import LOWEST_KEY
from apitensor.pallas.gpu.ptx.assembly import THREADS, Shape
from apitensor.pallas.gpu.ptx.buffer import Buffer
from apitensor.pallas.gpu.ptx.launch import launch
from apitensor.pallas.gpu.ptx.registers import broadcast, permute_registers, steps_and_threads, where
from apitensor.pallas.gpu.ptx.shuffles import thread_scan
from apitensor.pallas.gpu.reductions import SCAN_SCRATCH, block_scan

_LONGEST_PART = 8192
MOST_SELECTED = _LONGEST_PART // 4
_VECTOR = 4
_ABOVE = 2**16  # One sum counts the keys above the k-th in its upper half, and those that equal it in its lower half.


def select(keys: jax.Array, ids: jax.Array, next_id: jax.Array, k: int) -> list[jax.Array]:
    """The int32 keys and their ids, ``[rows, k]``. Of equal keys the first win; `LOWEST_KEY` fills up short rows.

    ``ids`` are those of each row's first keys. The others count up from ``next_id``.
    """
    keys = jnp.pad(keys, ((0, 0), (0, -keys.shape[1] % _VECTOR)), constant_values=LOWEST_KEY)
    rows, width = keys.shape
    parts = ceil_div(width, _LONGEST_PART)
    vectors = ceil_div(max(k, ceil_div(width, parts)), THREADS * _VECTOR)
    held = vectors * _VECTOR  # neighbours, by each thread

    def kernel(block: jax.Array, keys: Buffer, ids: Buffer, next_id: Buffer, *rest: Buffer) -> None:
        (*results, scratch), (row, part) = rest, div_rem(block, parts)

        def positions(length: int) -> jax.Array:
            step, thread = steps_and_threads(held // length)
            return (part * THREADS + thread) * held + step * length

        def count(flags: jax.Array) -> tuple[jax.Array, jax.Array]:
            """The sum of those before each, and of all."""
            sums = thread_scan(flags)
            ((before, total),) = block_scan([permute_registers(sums, (1, THREADS, 1), held - 1)], scratch)
            return broadcast(before, 1, held) + sums - flags, total

        def try_bit(state: Any) -> Any:
            bit, least, reaching = state
            raised = least + (jnp.int32(1) << bit)
            _, total = count(where(own >= raised, 1, 0))
            return bit - 1, jnp.where(total >= k, raised, least), jnp.where(total >= k, total, reaching)

        own = keys.load(row, positions(_VECTOR), mask=positions(_VECTOR) < width, length=_VECTOR)
        at, start = positions(1), tuple(map(jnp.int32, (31, LOWEST_KEY, held * THREADS)))
        own = where(at < width, permute_registers(own, at.shape, np.arange(held)), LOWEST_KEY)
        _, least, _ = lax.while_loop(lambda state: (state[0] >= 0) & (state[2] > k), try_bit, start)
        before, total = count(where(own > least, _ABOVE, where(own == least, 1, 0)))
        (above, equal), room = div_rem(before, _ABOVE), k - div_rem(total, _ABOVE)[0]
        chosen, place = (own > least) | ((own == least) & (equal < room)), above + jnp.minimum(equal, room)
        listed = ids.load(row, at, mask=chosen & (at < ids.shape[1]))
        own_ids = where(at < ids.shape[1], listed, at + (next_id.load(0) - ids.shape[1]))
        for out, values in zip(results, (own, own_ids), strict=True):
            out.store(row, part * k + place, value=values, mask=chosen)

    results = [Shape((rows, parts * k), jnp.int32)] * 2
    keys, ids = launch(
        "select", kernel, (keys, ids, next_id[None]), results, blocks=rows * parts, scratch=[SCAN_SCRATCH]
    )
    return [keys, ids] if parts == 1 else select(keys, ids, next_id, k)
