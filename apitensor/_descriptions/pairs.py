"""The static shape of a batch of match matrices, which the kernels and the XLA path both lay out by."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

# Rows and entries are counted in int32, with room for a tile to overhang the last of them.
MOST_ENTRIES = 2**31 - 2**20


@dataclasses.dataclass(frozen=True)
class PairShape:
    """Each pair has a row-major matrix of ``channels * len(x)`` rows and ``len(y)`` columns; they lie end to end."""

    channels: int
    x_capacity: int
    y_capacity: int
    size: int | None  # entries of all the matrices, spare ones included; None if they are never stored

    def entries(self, x_length: Any, y_length: Any) -> Any:
        return self.channels * x_length * y_length

    def has_long_x(self, pairs: int) -> bool:
        """Whether a typical x fills half of a kernel's tile, as far as the capacity tells."""
        return self.x_capacity >= 32 * pairs

    def ranks(self, ks: tuple[int, ...]) -> int:
        """How many of a row's largest entries the means over ``ks`` need."""
        return max(1, min(ks[-1], self.y_capacity))

    def has_room(self, total: jax.Array, float_total: jax.Array) -> jax.Array:
        """Whether the entries fit, from their int32 sum, which may have wrapped, and their float32 sum."""
        if self.size is None:
            return float_total < jnp.inf
        return (total >= 0) & (total <= self.size) & (float_total < 1.5 * 2**31)
