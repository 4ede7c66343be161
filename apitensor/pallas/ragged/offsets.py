"""Searching and checking offsets in a kernel.

To check them, a few blocks each look at a share and write a status. A later launch reads the worst of those.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
from jax import lax

from apitensor._arithmetic import Index, ceil_div, round_up
from apitensor.pallas.gpu.ptx.assembly import THREADS
from apitensor.pallas.gpu.ptx.barriers import sync_threads
from apitensor.pallas.gpu.ptx.buffer import Buffer
from apitensor.pallas.gpu.ptx.registers import WARP, full, steps_and_threads, thread_index, where
from apitensor.pallas.gpu.ptx.shuffles import warp_max

GOOD, HAS_LONG, BAD = range(3)  # The statuses. With HAS_LONG the offsets are valid, and some sequence is long.
_CHECKED_AT_ONCE = 1024
_BITS_AT_ONCE = 3  # The search is bound by latency, so each round probes 7 places at once.
_IMPOSSIBLE = 2**31 - 1  # the length that stands for bad offsets


def sequences_at(offsets: Buffer, rows: jax.Array) -> jax.Array:
    """The sequence that each of ``rows`` lies in. A row past the last gets the number of sequences."""
    count = len(offsets) - 1
    turns = ceil_div(count.bit_length(), _BITS_AT_ONCE)

    def narrow(turn: jax.Array, first: jax.Array) -> jax.Array:
        stride = 1 << _BITS_AT_ONCE * (turns - 1) >> _BITS_AT_ONCE * turn
        later = itertools.accumulate(
            range(2**_BITS_AT_ONCE - 1), lambda at, _: at + jnp.minimum(count - at, stride), initial=first
        )
        return functools.reduce(jnp.maximum, (where(offsets.load(at) <= rows, at, first) for at in [*later][1:]))

    return lax.fori_loop(jnp.int32(0), jnp.int32(turns), narrow, full(rows.shape, 0, jnp.int32))


def sequences_among(offsets: Buffer, first_row: jax.Array, rows: int) -> tuple[jax.Array, jax.Array]:
    """The first and the last sequence that so many consecutive rows lie in."""
    ends = sequences_at(offsets, first_row + (thread_index() & 1) * (rows - 1))
    return -warp_max(-ends), jnp.minimum(warp_max(ends), len(offsets) - 2)


def blocks_to_check(offsets: jax.Array) -> int:
    """How many blocks should check these offsets."""
    return min(THREADS, ceil_div(len(offsets), _CHECKED_AT_ONCE))


def check_offsets(statuses: Buffer, share: Index, *sides: tuple[Buffer, int], long: int | None = None) -> None:
    """Write ``statuses[share]``. Each of ``sides`` is some offsets and the capacity of their array.

    A sequence is long if it has more than ``long`` rows.
    """
    longest = functools.reduce(jnp.maximum, (_longest(*side, share, len(statuses)) for side in sides))
    statuses.store(share, value=GOOD, mask=thread_index() == 0)
    for status, most in [(HAS_LONG, long), (BAD, _IMPOSSIBLE - 1)]:
        if most is not None:
            sync_threads()  # A worse status must be stored after a better one.
            statuses.store(share, value=status, mask=longest > most)


def worst_status(statuses: Buffer) -> jax.Array:
    if len(statuses) == 1:
        return statuses.load(0)
    step, thread = steps_and_threads(ceil_div(len(statuses), WARP))
    share = step * WARP + (thread & (WARP - 1))
    return warp_max(statuses.load(share, mask=share < len(statuses)))


def _longest(offsets: Buffer, capacity: int, share: Index, shares: int) -> jax.Array:
    """A strided array whose maximum is the greatest length in this share, or `_IMPOSSIBLE` for bad offsets."""
    count = len(offsets) - 1
    at_once = min(_CHECKED_AT_ONCE, round_up(count + 1, THREADS))

    def add(step: jax.Array, longest: jax.Array) -> jax.Array:
        places = [(step * shares + share) * at_once + first + thread_index() for first in range(0, at_once, THREADS)]
        for start, end in [[offsets.load(at + side, mask=at < count) for side in (0, 1)] for at in places]:
            longest = jnp.maximum(longest, where(end < start, _IMPOSSIBLE, end - start))
        return longest

    longest = full((1, THREADS, 1), 0, jnp.int32)
    at_the_ends = where((offsets.load(0) != 0) | (offsets.load(count) > capacity), _IMPOSSIBLE, 0)
    longest = lax.fori_loop(jnp.int32(0), jnp.int32(ceil_div(count, at_once * shares)), add, longest)
    return jnp.maximum(longest, at_the_ends)
