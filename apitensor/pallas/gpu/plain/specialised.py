"""Warp specialisation over the tile scheduler's list. One block fills an SM.

    the producer, the last warpgroup:               each consumer:
        claim the list's next tile                      for each tile that the producer claims:
        for each of its steps:                              work on it: wait for each step's stage, and release it
            fill a stage, once all have released it

The stages do not drain between tiles, and the consumers need not keep in step with each other. A block claims a tile
only when it is ready for it, so a list with the longest tiles first ends evenly.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from apitensor.pallas.gpu.plain.ring import Ring, specialise
from apitensor.pallas.gpu.ptx.ref_buffers import count_up
from apitensor.pallas.gpu.tile_scheduler import PairTile, TileList

_CLAIMS = 2
_SLOT = 4  # elements, so that each is aligned as a vector


class Claims(NamedTuple):
    """Scratch memory through which the producer names each tile to the consumers."""

    numbers: Any
    ring: Ring

    @classmethod
    def of(cls, consumers: int) -> "Claims":
        return cls(plgpu.SMEM((_CLAIMS, _SLOT), jnp.int32), Ring.of(_CLAIMS, 1, consumers))


def run_specialised(
    block: jax.Array,
    listed: TileList,
    claims: Claims,
    ring: Ring,
    *,
    blocks: int,
    steps_of: Callable[[PairTile], jax.Array],
    fetch: Callable[[PairTile, jax.Array, jax.Array], None],
    prologue: Callable[[], None],
    work: Callable[[PairTile, jax.Array], None],
) -> None:
    """The producer runs ``fetch(tile, step, stage)``. A consumer runs ``prologue``, then ``work(tile, position)``.

    ``listed`` holds `Buffer`s, but its ``claimed`` is a ref to the counter of these ``blocks``.
    """

    def for_each_tile(visit: Callable[[PairTile, jax.Array], None], next_number: Callable[..., jax.Array]) -> Any:
        def body(state: Any) -> Any:
            turn, position, tile = state
            visit(tile, position)
            return turn + 1, position + steps_of(tile), listed.load(next_number(turn))

        start = jnp.int32(0), jnp.int32(0), listed.load(block)
        return lax.while_loop(lambda state: state[2].span_length >= 0, body, start)[:2]

    def claim(turn: jax.Array) -> jax.Array:
        count_up(listed.claimed, claims.numbers.at[claims.ring.acquire(turn)], blocks, block + (turn + 1) * blocks)
        claims.ring.publish(turn)
        return claims.numbers[claims.ring.wait(turn), 0]

    def follow(turn: jax.Array) -> jax.Array:
        number = claims.numbers[claims.ring.wait(turn), 0]
        claims.ring.release(turn)
        return number

    def fill(tile: PairTile, position: jax.Array) -> None:
        pl.loop(0, steps_of(tile))(lambda step: fetch(tile, step, ring.acquire(position + step)))

    def produce() -> None:
        turns, end = for_each_tile(fill, claim)
        claims.ring.drain(turns)
        ring.drain(end)

    def consume() -> None:
        prologue()
        for_each_tile(work, follow)

    specialise(ring.consumers, produce, consume)
