"""What both paths of attention share: who sees whom, and the online softmax. Logits are in base 2."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax


class Ranges(NamedTuple):
    """For each row, the rows of the other side that it meets. None does if ``first >= end``."""

    first: jax.Array
    end: jax.Array
    other_length: jax.Array  # of the other side's sequence


class Reach(NamedTuple):
    """How many rows of the other side a row meets before its own position, and after it. None is no limit."""

    before: int | None
    after: int | None

    @property
    def mirrored(self) -> "Reach":
        """The keys' reach, if this is the queries'."""
        return Reach(self.after, self.before)

    def ranges(self, rows: jax.Array, own_end: jax.Array, other_start: jax.Array, other_end: jax.Array) -> Ranges:
        """Positions align at the ends of the two sequences. No sum here can pass int32."""
        position = rows - own_end + other_end
        first = other_start if self.before is None else position - jnp.minimum(position - other_start, self.before)
        end = other_end if self.after is None else position + 1 + jnp.minimum(other_end - position - 1, self.after)
        return Ranges(*jnp.broadcast_arrays(first, end, other_end - other_start, rows)[:3])


def fold_in_logits(top: jax.Array, total: jax.Array, logits: jax.Array) -> tuple[jax.Array, ...]:
    """One step of the online softmax along the last axis, with ``-inf`` for what is masked and a finite ``top``.

    Gives the new largest logit and sum of weights, the factor that corrects earlier weights, and these logits' weights.
    """
    new_top = jnp.maximum(top, logits.max(-1))
    weights = jnp.exp2(logits - lax.broadcast_in_dim(new_top, logits.shape, range(top.ndim)))
    correction = jnp.exp2(top - new_top)
    return new_top, total * correction + weights.sum(-1), correction, weights


def logsumexp2(top: jax.Array, total: jax.Array) -> jax.Array:
    """Infinite for a row that sees nothing, so that every weight computed from it is 0."""
    return jnp.where(total == 0, jnp.inf, top + jnp.log(total) * math.log2(math.e))
