"""The cross-entropy of one row of logits and its gradient, as functions of scalars that XLA and the kernel share.

A label is `IGNORED`, a class, or the number of classes if it was out of range. ``peak`` is the row's largest logit,
``total`` the sum of its `exponential`s, and ``picked`` the label's logit. ``smoothing`` is None if it is known to be 0.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

IGNORED = -1


class Slopes(NamedTuple):
    """A row's weight, as it enters the gradient."""

    of_exponential: jax.Array
    of_every_class: jax.Array | None
    of_label: jax.Array


def exponential(logit: jax.Array, peak: jax.Array) -> jax.Array:
    return jnp.exp(logit.astype(peak.dtype) - peak)


def gradient(logit: jax.Array, peak: jax.Array, slopes: Slopes, is_label: Any = None) -> jax.Array:
    """Leave out ``is_label`` for a logit that is known to be another class's."""
    value = exponential(logit, peak) * slopes.of_exponential
    value = value if slopes.of_every_class is None else value - slopes.of_every_class
    return value if is_label is None else value - jnp.where(is_label, slopes.of_label, 0)


@dataclasses.dataclass(frozen=True)
class CrossEntropy:
    classes: int

    def gap(self, logit: jax.Array, picked: jax.Array) -> jax.Array:
        """Its sum over the row is how far the mean logit lies above the label's, which smoothing needs."""
        return (logit.astype(picked.dtype) - jnp.where(jnp.isfinite(picked), picked, 0)) * (1 / self.classes)

    def loss(self, label: jax.Array, peak: Any, total: Any, picked: Any, gaps: Any, smoothing: Any) -> jax.Array:
        value = (peak - picked) + jnp.log(total)
        if smoothing is not None:
            value -= smoothing * jnp.where((smoothing == 0) & ~jnp.isfinite(gaps), 0, gaps)
        return self._by_label(label, value)

    def slopes(self, label: jax.Array, total: jax.Array, weight: jax.Array, smoothing: Any) -> Slopes:
        share, weight = self._by_label(label, weight / total), self._by_label(label, weight)
        if smoothing is None:
            return Slopes(share, None, weight)
        return Slopes(share, weight * smoothing * (1 / self.classes), weight * (1 - smoothing))

    def _by_label(self, label: jax.Array, value: jax.Array) -> jax.Array:
        """A product, so that derivatives are NaN too."""
        poison = jnp.where(label < self.classes, jnp.ones_like(value), jnp.nan)
        return jnp.where(label == IGNORED, 0, value * poison)
