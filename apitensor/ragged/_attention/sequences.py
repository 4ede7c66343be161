"""Where the sequences of attention's two sides lie."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from apitensor._descriptions.attention import Ranges, Reach
from apitensor.ragged._offsets import locate, offsets_hold


class Side(NamedTuple):
    """The queries or the keys."""

    offsets: jax.Array
    capacity: int
    mask: jax.Array | None  # the rows that take part
    reach: Reach
    is_valid: jax.Array  # whether the offsets of both sides hold. If not, no row takes part.

    def ranges(self, other: "Side", sequence: jax.Array, rows: jax.Array) -> Ranges:
        """Of these rows, which lie in that sequence or after it."""
        own_end, other_end = (side.offsets.at[sequence + 1].get(mode="clip") for side in (self, other))
        first, end, length = self.reach.ranges(rows, own_end, other.offsets.at[sequence].get(mode="clip"), other_end)
        takes_part = self.is_valid & (rows < own_end)
        takes_part &= True if self.mask is None else self.mask.at[rows].get(mode="clip")
        return Ranges(jnp.where(takes_part, first, 0), jnp.where(takes_part, end, 0), length)

    def all_ranges(self, other: "Side") -> Ranges:
        rows = lax.iota(jnp.int32, self.capacity)
        return self.ranges(other, locate(self.offsets, rows)[0], rows)


class Sequences(NamedTuple):
    query_offsets: jax.Array
    key_offsets: jax.Array
    key_mask: jax.Array | None

    def hold(self, query_capacity: int, key_capacity: int) -> jax.Array:
        return offsets_hold(self.query_offsets, query_capacity) & offsets_hold(self.key_offsets, key_capacity)

    def sides(self, q: jax.Array, k: jax.Array, reach: Reach) -> tuple[Side, Side, jax.Array]:
        """And what a row that meets nothing gets: 0, or NaN if the offsets are bad."""
        valid = self.hold(len(q), len(k))
        queries = Side(self.query_offsets, len(q), None, reach, valid)
        keys = Side(self.key_offsets, len(k), self.key_mask, reach.mirrored, valid)
        return queries, keys, jnp.where(valid, 0, jnp.nan).astype(jnp.float32)
