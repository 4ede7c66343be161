"""Offsets in a kernel. To check them, some blocks each give a verdict on a share, and a later launch reads them all."""

import functools
import itertools

import jax
import jax.numpy as jnp
from jax import lax

from apitensor.pallas.arithmetic import Index, ceil_div, round_up
from apitensor.pallas.mosaic.assembly import THREADS
from apitensor.pallas.mosaic.exchange import largest
from apitensor.pallas.mosaic.memory import Buffer, synchronise
from apitensor.pallas.mosaic.registers import WARP, full, lanes, steps_and_threads, where

GOOD, HAS_LONG, BAD = range(3)  # verdicts
_CHECKED_AT_ONCE = 1024
_BITS_AT_ONCE = 3  # of a search, whose time is that of its turns
_IMPOSSIBLE = 2**31 - 1  # as a length


def sequences_at(offsets: Buffer, rows: jax.Array) -> jax.Array:
    """For lanes of rows, the sequences that they lie in, or the number of sequences past the last."""
    count = len(offsets) - 1
    turns = ceil_div(count.bit_length(), _BITS_AT_ONCE)

    def narrow(turn: jax.Array, first: jax.Array) -> jax.Array:
        stride = 1 << _BITS_AT_ONCE * (turns - 1) >> _BITS_AT_ONCE * turn
        later = itertools.accumulate(
            range(2**_BITS_AT_ONCE - 1), lambda at, _: at + jnp.minimum(count - at, stride), initial=first
        )
        return functools.reduce(jnp.maximum, (where(offsets.load(at) <= rows, at, first) for at in [*later][1:]))

    return lax.fori_loop(jnp.int32(0), jnp.int32(turns), narrow, full(rows.shape, 0, jnp.int32))


def shares_of(offsets: jax.Array) -> int:
    """How many blocks should check them."""
    return min(THREADS, ceil_div(len(offsets), _CHECKED_AT_ONCE))


def check_share(verdicts: Buffer, share: Index, *sides: tuple[Buffer, int], long: int | None = None) -> None:
    """Write ``verdicts[share]``, for offsets and their capacities. A sequence is long if it has more than ``long``."""
    longest = functools.reduce(jnp.maximum, (_longest(*side, share, len(verdicts)) for side in sides))
    verdicts.store(share, value=GOOD, mask=lanes() == 0)
    for verdict, most in [(HAS_LONG, long), (BAD, _IMPOSSIBLE - 1)]:
        if most is not None:
            synchronise()
            verdicts.store(share, value=verdict, mask=longest > most)


def worst(verdicts: Buffer) -> jax.Array:
    if len(verdicts) == 1:
        return verdicts.load(0)
    step, thread = steps_and_threads(ceil_div(len(verdicts), WARP))
    share = step * WARP + (thread & (WARP - 1))
    return largest(verdicts.load(share, mask=share < len(verdicts)))


def _longest(offsets: Buffer, capacity: int, share: Index, shares: int) -> jax.Array:
    """Lanes that hold, between them, the greatest length in this share; `_IMPOSSIBLE` unless the offsets hold."""
    count = len(offsets) - 1
    together = min(_CHECKED_AT_ONCE, round_up(count + 1, THREADS))

    def add(step: jax.Array, longest: jax.Array) -> jax.Array:
        places = [(step * shares + share) * together + first + lanes() for first in range(0, together, THREADS)]
        for start, end in [[offsets.load(at + side, mask=at < count) for side in (0, 1)] for at in places]:
            longest = jnp.maximum(longest, where(end < start, _IMPOSSIBLE, end - start))
        return longest

    longest = full((1, THREADS, 1), 0, jnp.int32)
    at_the_ends = where((offsets.load(0) != 0) | (offsets.load(count) > capacity), _IMPOSSIBLE, 0)
    longest = lax.fori_loop(jnp.int32(0), jnp.int32(ceil_div(count, together * shares)), add, longest)
    return jnp.maximum(longest, at_the_ends)
