"""The norms and their gradient as operations on rows: the XLA path, the kernels and the derivatives."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from apitensor._descriptions.norms import NormFormula, Operands
from apitensor.nn._rowwise import Arrays, Flags, RowwiseWithKernel, apply

_NARROWEST = 16  # row for which the kernel is faster, measured on an H200


def _why_xla_is_better(formula: NormFormula, *, is_gradient: bool) -> str | None:
    from apitensor.pallas.nn import norms

    if formula.width < _NARROWEST:
        return "the rows are so short that XLA, which can fuse the work, is as fast"
    return None if norms.holds_a_row(formula, is_gradient) else "the kernel would read a row this wide several times"


class _WholeRows:
    """`Rows` for XLA."""

    def __init__(self, operands: Operands) -> None:
        self._operands = jax.tree.map(lambda x: lax.broadcast_to_rank(x, operands.x.ndim), operands)

    def each(self, function: Callable[..., Any], *statistics: Any) -> Any:
        return function(*statistics)

    def max(self, terms: Callable[..., Any], *statistics: Any) -> Sequence[jax.Array]:
        return [x.max(-1, keepdims=True, initial=-jnp.inf) for x in terms(self._operands, *statistics)]

    def sum(self, terms: Callable[..., Any], *statistics: Any) -> Sequence[jax.Array]:
        return [x.sum(-1, keepdims=True) for x in terms(self._operands, *statistics)]

    def write(self, results: Callable[..., Any], *statistics: Any) -> Any:
        arrays, terms = results(self._operands, *statistics)
        return *arrays, *jax.tree.map(lambda x: x.sum(range(x.ndim - 1)), terms)


@dataclasses.dataclass(frozen=True)
class Norm(RowwiseWithKernel):
    """``(x, residual, scale, offset, eps) -> (result, x + residual)``"""

    formula: NormFormula

    def has_rows(self) -> tuple[Flags, Flags]:
        return (True, True, False, False, False), (True, True)

    def xla(self, *operands: Any) -> Arrays:
        arrays, eps = Operands(*operands[:-1]), operands[-1]
        if self.formula.returns_sum and arrays.residual is not None:  # XLA would skip the rounding of the sum.
            total = lax.optimization_barrier(self.formula.summed(arrays).astype(self.formula.dtype))
            arrays = arrays._replace(x=total, residual=None)
        return self.formula.forward(_WholeRows(arrays), eps)

    def kernel(self, *operands: Any) -> Arrays:
        from apitensor.pallas.nn import norms

        return norms.norm(self.name, self.formula, Operands(*operands[:-1]), operands[-1])

    def slower(self, rows: int) -> str | None:
        return _why_xla_is_better(self.formula, is_gradient=False)

    def jvp(self, operands: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
        results = apply(self, *operands)
        if self.formula.returns_sum:  # The gradient then keeps the sum, in place of its two terms.
            terms = [x.astype(self.formula.dtype) for x in tangents[:2] if x is not None]
            operands = results[1], None, *operands[2:]
            tangents = functools.reduce(jnp.add, terms) if terms else None, None, *tangents[2:]
        return results, self.tangents(operands, tangents)

    def gradients(self, operands: Arrays, cotangents: Arrays, wanted: Flags) -> Arrays:
        if wanted[-1]:  # The kernel has no gradient for eps.
            return super().gradients(operands, cotangents, wanted)
        x, residual, scale, _, eps = operands
        gradient = _NormGradient(f"{self.name}_gradient", self.rank, self.formula, (wanted[2], wanted[3]))
        dx, dscale, doffset = apply(gradient, x, residual, scale, None, *cotangents, eps)
        return dx, dx, dscale, doffset, None


@dataclasses.dataclass(frozen=True)
class _NormGradient(RowwiseWithKernel):
    """``(*Operands, eps)`` to the gradients of the sum, the scale and the offset. ``sums`` asks for the last two."""

    formula: NormFormula
    sums: tuple[bool, bool]

    def has_rows(self) -> tuple[Flags, Flags]:
        return (True, True, False, False, True, True, False), (True, False, False)

    def xla(self, *operands: Any) -> Arrays:
        return self.formula.backward(_WholeRows(Operands(*operands[:-1])), operands[-1], self.sums)

    def kernel(self, *operands: Any) -> Arrays:
        from apitensor.pallas.nn import norms

        return norms.norm(self.name, self.formula, Operands(*operands[:-1]), operands[-1], self.sums)

    def slower(self, rows: int) -> str | None:
        return _why_xla_is_better(self.formula, is_gradient=True)
