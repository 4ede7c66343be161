"""The k largest of each row of keys, by radix select. A block holds up to 8,192 keys of one row in its registers.

    keys, ids: [rows, width]    results: [rows, parts * k]

    for each bit, from the highest: raise the threshold by it, if at least k keys still reach that
    store the keys that reach the threshold, in the order in which they came    # placed by a prefix sum

A row of several parts is then selected from again. The latency of the block's sums limits the speed.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from apitensor._arithmetic import ceil_div, div_rem
from apitensor._descriptions.ranking import LOWEST_KEY
from apitensor.pallas.gpu.grid import Shape
from apitensor.pallas.gpu.ptx.assembly import THREADS
from apitensor.pallas.gpu.ptx.buffer import Buffer
from apitensor.pallas.gpu.ptx.launch import launch
from apitensor.pallas.gpu.ptx.registers import as_steps, broadcast, permute_registers, steps_and_threads, where
from apitensor.pallas.gpu.ptx.shuffles import thread_scan
from apitensor.pallas.gpu.reductions import SCAN_SCRATCH, block_scan

_LONGEST_PART = 8192
MOST_SELECTED = _LONGEST_PART // 4
_VECTOR = 4
_ABOVE = 2**16  # One sum counts the keys above the k-th in its upper half, and those that equal it in its lower half.


def select(keys: jax.Array, ids: jax.Array, next_id: jax.Array, k: int) -> list[jax.Array]:
    """The k largest int32 keys of each row and their ids, as two arrays ``[rows, k]`` that are not sorted.

    Of equal keys the first win, and `LOWEST_KEY` fills up short rows. ``ids`` belong to each row's first keys. The ids
    of the other keys count up from ``next_id``.
    """
    keys = jnp.pad(keys, ((0, 0), (0, -keys.shape[1] % _VECTOR)), constant_values=LOWEST_KEY)
    rows, width = keys.shape
    parts = ceil_div(width, _LONGEST_PART)
    vectors = ceil_div(max(k, ceil_div(width, parts)), THREADS * _VECTOR)
    keys_per_thread = vectors * _VECTOR  # They are adjacent.

    def kernel(block: jax.Array, keys: Buffer, ids: Buffer, next_id: Buffer, results: Any, scratch: Buffer) -> None:
        row, part = div_rem(block, parts)

        def positions(length: int) -> jax.Array:
            step, thread = steps_and_threads(keys_per_thread // length)
            return (part * THREADS + thread) * keys_per_thread + step * length

        def count(flags: jax.Array) -> tuple[jax.Array, jax.Array]:
            """The exclusive prefix sum of ``flags`` over the block's keys, and their total."""
            sums = thread_scan(flags)
            ((before, total),) = block_scan([permute_registers(sums, (1, THREADS, 1), keys_per_thread - 1)], scratch)
            return broadcast(before, 1, keys_per_thread) + sums - flags, total

        def try_bit(state: Any) -> Any:
            bit, threshold, reaching = state
            raised = threshold + (jnp.int32(1) << bit)
            _, total = count(where(own >= raised, 1, 0))
            return bit - 1, jnp.where(total >= k, raised, threshold), jnp.where(total >= k, total, reaching)

        own = keys.load(row, positions(_VECTOR), mask=positions(_VECTOR) < width, length=_VECTOR)
        at, start = positions(1), tuple(map(jnp.int32, (31, LOWEST_KEY, keys_per_thread * THREADS)))
        own = where(at < width, as_steps(own), LOWEST_KEY)
        _, threshold, _ = lax.while_loop(lambda state: (state[0] >= 0) & (state[2] > k), try_bit, start)
        before, total = count(where(own > threshold, _ABOVE, where(own == threshold, 1, 0)))
        (above, equal), room = div_rem(before, _ABOVE), k - div_rem(total, _ABOVE)[0]
        chosen, place = (own > threshold) | ((own == threshold) & (equal < room)), above + jnp.minimum(equal, room)
        listed = ids.load(row, at, mask=chosen & (at < ids.shape[1]))
        own_ids = where(at < ids.shape[1], listed, at + (next_id.load(0) - ids.shape[1]))
        for out, values in zip(results, (own, own_ids), strict=True):
            out.store(row, part * k + place, value=values, mask=chosen)

    results = (Shape((rows, parts * k), jnp.int32),) * 2
    operands = keys, ids, next_id[None]
    keys, ids = launch("select", kernel, operands, results, blocks=rows * parts, scratch=[SCAN_SCRATCH])
    return [keys, ids] if parts == 1 else select(keys, ids, next_id, k)
