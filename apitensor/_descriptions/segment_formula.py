"""What is computed along each sequence, in a form that the kernels and the XLA path share."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

Reduction = Literal["add", "max", "min"]
Terms = Sequence[jax.Array]


class SegmentFormula(NamedTuple):
    """A reduction along each sequence, for each column by itself, and perhaps rows that are computed from it.

    Each row gives terms, which are reduced to totals. The totals give the sequence's summary, and `spread` may compute
    each row of a result from that. There is one reduction, or there are two and the second depends on the first: a
    softmax takes the maximum, and then sums exponentials that `weigh` computes from it.
    """

    name: str
    summarise: Callable[..., Terms]  # (length, *totals, or what was given for the sequence) -> summary
    terms: Callable[..., Terms] | None = None  # (row number, *values) -> a term for each reduction
    reductions: tuple[Reduction, ...] = ()
    identities: tuple[np.ndarray, ...] = ()  # in the dtypes of the terms
    padding: Any = 0  # what masked rows load. With the largest row number, its terms change no total.
    weigh: Callable[..., jax.Array] | None = None  # (first term, second term, first total) -> what the second counts as
    spread: Callable[..., jax.Array] | None = None  # (row number, *summary, *values) -> the row of the result
    planned_for: tuple[int, int] | None = None  # rows and sequences, if not the real ones. They fix the order of sums.

    def counted(self, terms: Terms, earlier: Terms) -> jax.Array:
        """What a row's terms, or the totals of some rows, add to the reduction that follows the ``earlier`` totals."""
        return self.weigh(*terms, *earlier) if self.weigh and earlier else terms[0]
