"""The cross-entropy as an operation on rows: its XLA path, its kernel and its derivatives.

A loss that is summed has one number for a cotangent. So its gradient is computed along with it, while the logits are
at hand, and the backward pass only multiplies by that number, which XLA drops if it is 1. A loss for each row has to
compute its logits again. So does one in float16, whose gradient would vanish before a loss scale could lift it.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from apitensor._arithmetic import round_up
from apitensor._array.dtypes import bfloat16, float16, working_dtype
from apitensor._descriptions.cross_entropy import IGNORED, CrossEntropy, exponential, gradient
from apitensor._primitive.definition import Shape
from apitensor.nn._loss_chunks import TILE, Chunking, losses_in_chunks
from apitensor.nn._rowwise import Arrays, Flags, Rowwise, RowwiseWithKernel, apply

# Each chunk reads and writes all of w's gradient, which its matmul hides if it has enough rows. Tuned on an H200.
_KERNEL_ROWS, _FEWEST_KERNEL_BYTES, _MOST_KERNEL_BYTES = 4096, 2**27, 2**30
_XLA_ROWS, _FEWEST_XLA_BYTES, _MOST_XLA_BYTES = 256, 2**24, 2**29
_FEWEST_ROWS, _FEWEST_CLASSES = 64, 320  # for which the kernel is faster, measured on an H200


def _of_logits(logits: jax.Array, labels: jax.Array, smoothing: Any, weights: Any, *, formula: Any, dtype: Any) -> Any:
    """The twin of the kernel."""

    def total_of(terms: jax.Array) -> jax.Array:
        return terms.sum(-1, keepdims=True)

    label = labels[..., None]
    x = jnp.where(label == IGNORED, 0, logits.astype(working_dtype(logits.dtype)))
    is_label = lax.broadcasted_iota(label.dtype, x.shape, x.ndim - 1) == label
    x -= lax.stop_gradient(x).max(-1, keepdims=True)  # First, or XLA might add the logarithm to a large peak.
    peak, picked = jnp.zeros((), x.dtype), total_of(jnp.where(is_label, x, 0))
    total, gaps = total_of(exponential(x, peak)), None if smoothing is None else total_of(formula.gap(x, picked))
    losses = formula.loss(label, peak, total, picked, gaps, smoothing)[..., 0]
    if weights is None:
        return losses, None
    return losses, gradient(x, peak, formula.slopes(label, total, weights[..., None], smoothing), is_label).astype(
        dtype
    )


@dataclasses.dataclass(frozen=True)
class Losses(RowwiseWithKernel):
    """``(x, w, bias, labels, smoothing, weights) -> (losses, dx, dw, dbias)``. With no w, x is the logits.

    The gradients are those of the weighted sum of the losses, as far as they are ``wanted``.
    """

    formula: CrossEntropy
    is_linear: bool
    is_summed: bool  # The first result is that weighted sum.
    precision: Any = None
    wanted: Flags = (False, False, False)

    def has_rows(self) -> tuple[Flags, Flags]:
        return (True, False, False, True, False, True), (not self.is_summed, True, False, False)

    def loops_over_rows(self) -> bool:
        return self.is_linear

    def xla(self, *operands: Any) -> Arrays:
        x, classes = operands[0], self.formula.classes
        dtype = working_dtype(x.dtype)
        rows = _rows_within(classes * dtype.itemsize, max(_XLA_ROWS, x.shape[-1]), _FEWEST_XLA_BYTES, _MOST_XLA_BYTES)
        return self._run(_of_logits, Chunking(rows, dtype, classes, self.precision), operands)

    def kernel(self, *operands: Any) -> Arrays:
        from apitensor.pallas.nn.cross_entropy import cross_entropy

        x, _, bias, *_ = operands
        # As `x @ w.T` would, it rounds logits to bfloat16. float16 could overflow, and a bias would round them again.
        dtype = x.dtype if x.dtype == bfloat16 and bias is None else working_dtype(x.dtype)
        columns, itemsize = round_up(self.formula.classes, TILE), dtype.itemsize + x.dtype.itemsize * (dtype != x.dtype)
        rows = _rows_within(columns * itemsize, _KERNEL_ROWS, _FEWEST_KERNEL_BYTES, _MOST_KERNEL_BYTES)
        of_logits = functools.partial(cross_entropy, overwrite=self.is_linear)
        return self._run(of_logits, Chunking(rows, dtype, columns, self.precision), operands)

    def _run(self, of_logits: Callable[..., Any], chunking: Chunking, operands: Arrays) -> Arrays:
        x, w, bias, labels, smoothing, weights = operands
        of_logits = functools.partial(of_logits, formula=self.formula, dtype=x.dtype)
        numbers = labels, smoothing, weights if any(self.wanted) else None
        if self.is_linear:
            losses, *gradients = losses_in_chunks(of_logits, chunking, (x, w, bias, *numbers), self.wanted)
        else:
            losses, slopes = of_logits(x, *numbers)
            gradients = [slopes, None, None]
        return (losses * weights).sum() if self.is_summed else losses, *gradients

    def slower(self, rows: int) -> str | None:
        if rows < _FEWEST_ROWS or self.formula.classes < _FEWEST_CLASSES:
            return "the kernel gives each row a block, and these rows are too few or too short for that"
        return None

    def _with_gradients(self, operands: Arrays, wanted: Flags) -> Arrays:
        return apply(dataclasses.replace(self, name=f"{self.name}_gradient", wanted=wanted[:3]), *operands)

    def jvp(self, operands: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
        moving = tuple(x is not None for x in tangents)
        if any(self.wanted) or any(moving[3:]) or not self.is_summed or operands[0].dtype == float16:
            return super().jvp(operands, tangents)
        loss, *gradients = self._with_gradients(operands, moving)
        terms = [
            apply(_InnerProduct("inner_product", self.rank if place == 0 else 0), gradient, tangent)[0]
            for place, (gradient, tangent) in enumerate(zip(gradients, tangents, strict=False))
            if tangent is not None
        ]
        return (loss, None, None, None), (functools.reduce(jnp.add, terms), None, None, None)

    def gradients(self, operands: Arrays, cotangents: Arrays, wanted: Flags) -> Arrays:
        if any(self.wanted) or any(wanted[3:]):
            return super().gradients(operands, cotangents, wanted)
        weights = operands[-1] * cotangents[0] if self.is_summed else cotangents[0]
        return *self._with_gradients((*operands[:-1], weights), wanted)[1:], None, None, None


def _rows_within(row_bytes: int, rows: int, fewest_bytes: int, most_bytes: int) -> int:
    """The rows of a chunk: about so many, and whole tiles of them if there is room for one."""
    rows = max(1, min(max(rows, fewest_bytes // row_bytes), most_bytes // row_bytes))
    return rows // TILE * TILE or rows


class _InnerProduct(Rowwise):
    """Of a gradient and a tangent. Where the gradient is 0, as in an ignored row, the tangent may be anything."""

    def has_rows(self) -> tuple[Flags, Flags]:
        return (True, True), (False,)

    def xla(self, *operands: Any) -> Arrays:
        slope, tangent = (x.astype(working_dtype(operands[0].dtype)) for x in operands)
        return [(slope * jnp.where((slope == 0) & ~jnp.isfinite(tangent), 0, tangent)).sum()]

    def transpose(self, operands: Arrays, cotangents: Arrays) -> Arrays:
        (cotangent,) = cotangents
        return [None if isinstance(x, Shape) else x.astype(cotangent.dtype) * cotangent for x in operands[::-1]]
