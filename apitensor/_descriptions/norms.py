"""The norms and their gradients, as passes over rows that XLA and the kernel each run in their own way.

A row is first brought near 1: ``centred = (x - pivot) * zoom - mean``. The pivot is the point of the row's range that
is nearest to 0, so a constant row becomes exactly 0 and a large mean costs no digits. The zoom keeps the squares from
overflowing or vanishing. Neither changes the result, so neither has a derivative.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax

from apitensor._array.dtypes import DType, working_dtype


class Operands(NamedTuple):
    """Arrays, or one element of each. Any but the first may be None."""

    x: Any
    residual: Any = None
    scale: Any = None
    offset: Any = None
    cotangent: Any = None
    sum_cotangent: Any = None


class Rows(Protocol):
    """Some rows of the operands. A statistic has one value for each row, and may be any pytree."""

    def each(self, function: Callable[..., Any], *statistics: Any) -> Any:
        """``function(*statistics)``"""

    def max(self, terms: Callable[..., Any], *statistics: Any) -> Sequence[jax.Array]:
        """The maximum over each row of each of ``terms(operands, *statistics)``."""

    def sum(self, terms: Callable[..., Any], *statistics: Any) -> Sequence[jax.Array]:
        """Likewise the sums."""

    def write(self, results: Callable[..., Any], *statistics: Any) -> Any:
        """``results(operands, *statistics)`` gives elements of arrays like x, and terms of sums over the rows."""


class _Frame(NamedTuple):
    zoom: Any
    pivot: Any = None
    mean: Any = None


@dataclasses.dataclass(frozen=True)
class NormFormula:
    dtype: DType  # of the result
    width: int
    is_centred: bool = False  # The mean is subtracted.
    is_euclidean: bool = False  # It divides by max(norm, eps), not by sqrt(mean square + eps).
    returns_sum: bool = False

    def forward(self, rows: Rows, eps: jax.Array) -> Any:
        """Writes the result and the sum of x and the residual."""

        def results(at: Operands, frame: _Frame, inverse: jax.Array) -> Any:
            y = self._scaled(self._centred(at, frame) * inverse, at)
            y = y if at.offset is None else y + self._widened(at.offset)
            return (y.astype(self.dtype), self.summed(at).astype(self.dtype) if self.returns_sum else None), ()

        frame = self._frame(rows, eps)
        (squares,) = rows.sum(lambda at, frame: [jnp.square(self._centred(at, frame))], frame)
        return rows.write(results, frame, rows.each(self._inverse_size, squares, frame.zoom, eps))

    def backward(self, rows: Rows, eps: jax.Array, sums: tuple[bool, bool]) -> Any:
        """Writes the gradient of x. ``sums`` asks for those of the scale and of the offset."""

        def terms(at: Operands, frame: _Frame) -> Any:
            centred, pull = self._centred(at, frame), self._scaled(self._widened(at.cotangent), at)
            return [jnp.square(centred), pull * centred, *[pull] * self.is_centred]

        def coefficients(zoom: jax.Array, eps: jax.Array, squares: jax.Array, along: jax.Array, *pulls: Any) -> Any:
            inverse = self._inverse_size(squares, zoom, eps)
            along = jnp.where(squares < jnp.square(eps * zoom), 0, along) if self.is_euclidean else along / self.width
            return inverse, inverse * zoom, along * inverse * inverse, pulls[0] / self.width if pulls else None

        def results(at: Operands, frame: _Frame, inverse: Any, slope: Any, along: Any, mean_pull: Any) -> Any:
            centred, cotangent = self._centred(at, frame), self._widened(at.cotangent)
            pull = self._scaled(cotangent, at)
            dx = ((pull if mean_pull is None else pull - mean_pull) - centred * along) * slope
            dx = dx if at.sum_cotangent is None else dx + self._widened(at.sum_cotangent)
            scale_term = cotangent * (centred * inverse) if sums[0] else None
            return (dx.astype(self.dtype),), (scale_term, cotangent if sums[1] else None)

        frame = self._frame(rows, eps)
        return rows.write(results, frame, *rows.each(coefficients, frame.zoom, eps, *rows.sum(terms, frame)))

    def summed(self, at: Operands) -> jax.Array:
        """A sum that is returned is rounded first, so that the gradient needs nothing else."""
        total = self._widened(at.x) if at.residual is None else self._widened(at.x) + self._widened(at.residual)
        return self._widened(total.astype(self.dtype)) if self.returns_sum else total

    def _widened(self, x: jax.Array) -> jax.Array:
        return x.astype(working_dtype(self.dtype))

    def _scaled(self, x: jax.Array, at: Operands) -> jax.Array:
        return x if at.scale is None else x * self._widened(at.scale)

    def _centred(self, at: Operands, frame: _Frame) -> jax.Array:
        x = (self.summed(at) if frame.pivot is None else self.summed(at) - frame.pivot) * frame.zoom
        return x if frame.mean is None else x - frame.mean

    def _least_size(self, eps: jax.Array) -> jax.Array:
        return lax.stop_gradient(eps) if self.is_euclidean else lax.sqrt(lax.stop_gradient(eps))

    def _frame(self, rows: Rows, eps: jax.Array) -> _Frame:
        limit = 2.0 ** (jnp.finfo(working_dtype(self.dtype)).maxexp * 3 // 4)

        def extremes(at: Operands) -> Any:
            x = lax.stop_gradient(self.summed(at))
            return [x, -x] if self.is_centred else [jnp.abs(x)]

        def placed(eps: jax.Array, highest: jax.Array, minus_lowest: Any = None) -> _Frame:
            pivot = None if minus_lowest is None else jnp.minimum(jnp.maximum(-minus_lowest, 0), highest)
            reach = highest if pivot is None else jnp.maximum(highest - pivot, pivot + minus_lowest)
            return _Frame(1 / jnp.clip(jnp.maximum(reach, self._least_size(eps)), 1 / limit, limit), pivot)

        frame = rows.each(placed, eps, *rows.max(extremes))
        if not self.is_centred:
            return frame
        (total,) = rows.sum(lambda at, frame: [self._centred(at, frame)], frame)
        return frame._replace(mean=rows.each(lambda total: total / self.width, total))

    def _inverse_size(self, squares: jax.Array, zoom: jax.Array, eps: jax.Array) -> jax.Array:
        """What a centred row is multiplied by. It is 0 for a row of zeros whose slope the dtype could not hold."""
        if self.is_euclidean:
            size = jnp.where(squares < jnp.square(eps * zoom), jnp.square(eps * zoom), squares)
        else:
            size = squares / self.width + eps * zoom * zoom
        too_steep = (squares == 0) & (self._least_size(eps) * float(jnp.finfo(self.dtype).max) < 1)
        return jnp.where(too_steep, 0, lax.rsqrt(jnp.where(too_steep, 1, size)))
