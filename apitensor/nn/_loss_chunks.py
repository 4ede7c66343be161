"""The cross-entropy of ``x @ w.T + bias`` and its gradients, from the logits of a few rows at a time."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from apitensor._arithmetic import ceil_div, round_up
from apitensor._array.dtypes import DType, float16, working_dtype
from apitensor._descriptions.cross_entropy import IGNORED

TILE = 128  # The GPU library's matmuls are fastest on multiples of this.
_FLOAT16_WEIGHT = 2.0**14  # the largest in a chunk's gradient, which keeps small probabilities from vanishing


class Chunking(NamedTuple):
    most_rows: int
    logit_dtype: DType
    columns: int  # the classes, and any padding
    precision: Any


def losses_in_chunks(
    of_logits: Callable[..., Any], chunking: Chunking, operands: Sequence[Any], wanted: Sequence[bool]
) -> list[Any]:
    """The losses, and those gradients of x, w and the bias that are ``wanted``. The last two are float32 or wider.

    ``of_logits(logits, labels, smoothing, weights)`` gives the losses of a chunk, and its gradient if it has weights.
    """
    x, w, bias, labels, smoothing, weights = operands
    shape, classes, working = x.shape, len(w), working_dtype(x.dtype)
    x, labels, weights = x.reshape(labels.size, shape[-1]), labels.ravel(), jax.tree.map(jnp.ravel, weights)
    w, bias = jax.tree.map(lambda a: jnp.pad(a, [(0, chunking.columns - classes), (0, 0)][: a.ndim]), (w, bias))
    rows, is_fixed = labels.size, not jax.export.is_symbolic_dim(labels.size)
    count, size = -(-rows // chunking.most_rows), jax.core.min_dim(rows, chunking.most_rows)
    if is_fixed and count > 1:  # Chunks of equal size overlap least.
        size = min(size, round_up(ceil_div(rows, count), TILE))

    def matmul(spelling: str, a: jax.Array, b: jax.Array, dtype: DType) -> jax.Array:
        return jnp.einsum(spelling, a, b, precision=chunking.precision, preferred_element_type=dtype)

    unit = None
    if x.dtype == float16 and weights is not None:
        largest = lax.stop_gradient(jnp.where(labels == IGNORED, 0, jnp.abs(weights))).max(initial=0)
        unit = jnp.where(largest > 0, largest / _FLOAT16_WEIGHT, 1)
        weights /= unit

    @jax.checkpoint  # Or a second derivative would keep the logits of every chunk.
    def of_chunk(x: jax.Array, labels: jax.Array, weights: Any) -> Any:
        x = jnp.where(labels[:, None] == IGNORED, 0, x)
        logits = matmul("rd,cd->rc", x, w, chunking.logit_dtype)
        losses, slopes = of_logits(logits if bias is None else logits + bias[None], labels, smoothing, weights)
        dx = None
        if wanted[0]:
            dx = matmul("rc,cd->rd", slopes, w, x.dtype if unit is None else working)
            dx = dx if unit is None else (dx * unit).astype(x.dtype)
        dw = matmul("rc,rd->cd", slopes, x, working) if wanted[1] else None
        return (losses, dx), (dw, slopes.sum(0, working) if wanted[2] else None)

    def add_chunk(turn: jax.Array, carry: Any) -> Any:
        # The last chunk reaches back into the one before, and ignores those rows. So it goes first.
        first = (count - 1 - turn) * size
        start = jnp.minimum(first, rows - size)
        part, own, factors = jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, start, size), (x, labels, weights))
        parts, terms = of_chunk(part, jnp.where(start + jnp.arange(size) < first, IGNORED, own), factors)
        by_row = jax.tree.map(lambda a, new: lax.dynamic_update_slice_in_dim(a, new, start, 0), carry[0], parts)
        return by_row, jax.tree.map(jnp.add, carry[1], terms)

    if is_fixed and count <= 1:
        (losses, dx), sums = of_chunk(x, labels, weights)
    else:
        by_row = jnp.zeros(rows, working), jnp.zeros_like(x) if wanted[0] else None
        sums = tuple(
            jnp.zeros(a.shape, working) if flag else None for a, flag in zip((w, bias), wanted[1:], strict=True)
        )
        (losses, dx), sums = lax.fori_loop(0, count, add_chunk, (by_row, sums))
    sums = jax.tree.map(lambda total: total[:classes] if unit is None else total[:classes] * unit, sums)
    return [losses.reshape(shape[:-1]), None if dx is None else dx.reshape(shape), *sums]
