"""The reductions, the softmax and their derivatives. 16-bit floats are summed in float32."""

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from apitensor._array.dtypes import DType, int32, working_dtype
from apitensor._descriptions.segment_formula import SegmentFormula, Terms

Kind = Literal["sum", "mean", "max", "min"]
Softmax = Literal["softmax", "log_softmax"]
Slope = Literal["softmax_slope", "log_softmax_tangent", "log_softmax_gradient"]

NO_WINNER = np.asarray(np.iinfo(int32).max, int32)


def _as_they_are(_: jax.Array, *totals: jax.Array) -> Terms:
    return totals


def mean_of_total(length: jax.Array, total: jax.Array) -> Terms:
    dtype = working_dtype(total.dtype)
    return [total.astype(dtype) / jnp.maximum(length, 1).astype(dtype)]


def _bound(dtype: DType, kind: Kind) -> Any:
    """What no element of the dtype can beat."""
    if jnp.issubdtype(dtype, jnp.floating):
        return -np.inf if kind == "max" else np.inf
    low, high = (0, 1) if dtype == jnp.bool_ else (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
    return low if kind == "max" else high


@functools.cache
def reduction(kind: Kind, dtype: DType, with_winners: bool) -> SegmentFormula:
    """With a result of ``dtype``. The winner is the first row that holds the extreme, or a NaN."""
    held = int32 if dtype.kind in "biu" and dtype.itemsize < 4 else dtype
    held = working_dtype(held) if kind in ("sum", "mean") else held

    def terms(row: jax.Array, x: jax.Array) -> Terms:
        return [x.astype(held), row][: 1 + with_winners]

    def if_it_wins(x: jax.Array, row: jax.Array, best: jax.Array) -> jax.Array:
        return jnp.where((x == best) | (x != x), row, NO_WINNER)

    if kind in ("sum", "mean"):
        return SegmentFormula(
            kind, mean_of_total if kind == "mean" else _as_they_are, terms, ("add",), (np.zeros((), held),)
        )
    bound = np.asarray(_bound(dtype, kind), held)
    if not with_winners:
        return SegmentFormula(kind, _as_they_are, terms, (kind,), (bound,), bound)  # type: ignore[arg-type]
    return SegmentFormula(kind, _as_they_are, terms, (kind, "min"), (bound, NO_WINNER), bound, if_it_wins)  # type: ignore[arg-type]


def _to_the_winner(row: jax.Array, value: jax.Array, winner: jax.Array) -> jax.Array:
    return jnp.where(row == winner, value, jnp.zeros((), value.dtype))


# The transpose of each reduction.
BROADCASTS: dict[Kind, SegmentFormula] = {
    "sum": SegmentFormula("broadcast", _as_they_are, spread=lambda _, value: value),
    "mean": SegmentFormula("mean_gradient", mean_of_total, spread=lambda _, value: value),
    "max": SegmentFormula("max_gradient", _as_they_are, spread=_to_the_winner),
}


@functools.cache
def softmax(kind: Softmax, dtype: DType) -> SegmentFormula:
    held = working_dtype(dtype)

    def terms(_: jax.Array, x: jax.Array) -> Terms:
        return [x, jnp.ones((), held)]

    def weigh(x: jax.Array, weight: jax.Array, top: jax.Array) -> jax.Array:
        top = jnp.maximum(top.astype(held), jnp.finfo(held).min)  # A start of -inf alone must not give NaN.
        return weight * jnp.exp(x.astype(held) - top)

    def summarise(_: jax.Array, top: jax.Array, total: jax.Array) -> Terms:
        return [top.astype(held), jnp.reciprocal(total) if kind == "softmax" else jnp.log(total)]

    def spread(_: jax.Array, top: jax.Array, scale: jax.Array, x: jax.Array) -> jax.Array:
        below = x.astype(held) - top
        return jnp.exp(below) * scale if kind == "softmax" else below - scale

    return SegmentFormula(
        kind, summarise, terms, ("max", "add"), (np.asarray(-np.inf, dtype), np.zeros((), held)), -np.inf, weigh, spread
    )


# From the result y and a tangent or cotangent t: what is summed along a sequence, and the rows that follow from it.
_SLOPES: dict[Slope, tuple[Any, Any]] = {
    "softmax_slope": (lambda y, t: y * t, lambda total, y, t: y * (t - total)),
    "log_softmax_tangent": (lambda y, t: jnp.exp(y) * t, lambda total, y, t: t - total),
    "log_softmax_gradient": (lambda y, t: t, lambda total, y, t: t - jnp.exp(y) * total),
}


@functools.cache
def slope(kind: Slope, dtype: DType) -> SegmentFormula:
    held, (term, row) = working_dtype(dtype), _SLOPES[kind]
    return SegmentFormula(
        kind,
        _as_they_are,
        lambda _, y, t: [term(y.astype(held), t.astype(held))],
        ("add",),
        (np.zeros((), held),),
        spread=lambda _, total, y, t: row(total, y.astype(held), t.astype(held)),
    )
