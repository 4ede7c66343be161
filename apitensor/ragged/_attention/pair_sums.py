"""Attention's derivatives of every order, as sums over the pairs of a query and a key that it sees.

Once the softmax's normaliser ``lse`` is known, attention is such a sum, and so are its tangent and the transpose of
that. A `PairSum` says what one tile of pairs adds. Its arrays are known by a letter for their shape:

    q: [queries, key heads, group, width]      k: [keys, key heads, width]      l: [queries, key heads, group]
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from apitensor._primitive.definition import jvp_through


@dataclasses.dataclass(frozen=True)
class TileOfPairs:
    is_seen: jax.Array  # [queries, keys]
    scale: jax.Array
    precision: Any

    def logits(self, q: jax.Array, k: jax.Array) -> jax.Array:
        """``[key heads, queries, group, keys]``, and ``-inf`` where masked."""
        scores = jnp.einsum("qhgd,khd->hqgk", q, k, precision=self.precision)
        return jnp.where(self.is_seen[:, None], scores * self.scale, -jnp.inf)

    def weigh(self, weights: jax.Array, v: jax.Array) -> jax.Array:
        """``[key heads, queries, group, width]``."""
        return jnp.einsum("hqgk,khd->hqgd", weights, v, precision=self.precision)


class PairSum(Protocol):
    @property
    def operands(self) -> str: ...
    @property
    def results(self) -> str: ...
    def __call__(self, tile: TileOfPairs, *operands: jax.Array) -> Sequence[jax.Array]: ...


@dataclasses.dataclass(frozen=True)
class WeightedSums:
    """Of the values, and of ones. With attention's own ``lse`` these are its result, and 1."""

    operands = "qkkl"
    results = "ql"

    def __call__(self, tile: TileOfPairs, *operands: jax.Array) -> Sequence[jax.Array]:
        q, k, v, lse = operands
        weights = jnp.exp2(tile.logits(q, k) - lse.swapaxes(0, 1)[..., None])
        return [x.swapaxes(0, 1) for x in (tile.weigh(weights, v), weights.sum(-1))]


@dataclasses.dataclass(frozen=True)
class Tangent:
    """Takes the operands of ``of``, and then a tangent for each that is ``moving``."""

    of: PairSum
    moving: tuple[int, ...]

    @property
    def operands(self) -> str:
        return self.of.operands + "".join(self.of.operands[i] for i in self.moving)

    @property
    def results(self) -> str:
        return self.of.results

    def __call__(self, tile: TileOfPairs, *operands: jax.Array) -> Sequence[jax.Array]:
        count = len(self.of.operands)
        tangents = dict(zip(self.moving, operands[count:], strict=True))
        return jvp_through(lambda *x: self.of(tile, *x), operands[:count], [*map(tangents.get, range(count))])[1]


@dataclasses.dataclass(frozen=True)
class Transpose:
    """Takes the operands of ``of`` that are not ``linear``, and then a cotangent for each of its results."""

    of: PairSum
    linear: tuple[int, ...]

    @property
    def operands(self) -> str:
        return "".join(x for i, x in enumerate(self.of.operands) if i not in self.linear) + self.of.results

    @property
    def results(self) -> str:
        return "".join(self.of.operands[i] for i in self.linear)

    def __call__(self, tile: TileOfPairs, *operands: jax.Array) -> Sequence[jax.Array]:
        known, cotangents = operands[: -len(self.of.results)], list(operands[-len(self.of.results) :])

        def of_linear(*linear: jax.Array) -> Sequence[jax.Array]:
            sources = iter(known), iter(linear)
            return self.of(tile, *(next(sources[i in self.linear]) for i in range(len(self.of.operands))))

        like = dict(zip(self.operands, operands, strict=True))
        return list(jax.vjp(of_linear, *(jnp.zeros_like(like[letter]) for letter in self.results))[1](cotangents))


def moving_in_gradient(formula: PairSum) -> tuple[int, ...]:
    """Which of q, k and v the formula gives attention's gradient for. None of them if it is anything else."""
    match formula:
        case Transpose(Tangent(WeightedSums(), moving), linear) if max(moving) < 3 and len(linear) == len(moving):
            return moving
    return ()
