"""What is computed along each sequence, in a form that the kernels and the XLA path share."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

Reduction = Literal["add", "max", "min"]
Terms = Sequence[jax.Array]


class SegmentFormula(NamedTuple):
    """For each column by itself: rows give terms, terms give totals, totals give a summary, and that may give rows.

    There is one reduction, or two, of which the second depends on the result of the first.
    """

    name: str
    summarise: Callable[..., Terms]  # (length, *totals, or what was given for the sequence) -> summary
    terms: Callable[..., Terms] | None = None  # (row number, *values) -> a term for each reduction
    reductions: tuple[Reduction, ...] = ()
    identities: tuple[np.ndarray, ...] = ()  # in the dtypes of the terms
    padding: Any = 0  # a value whose terms change no total, in a row with the largest number
    weigh: Callable[..., jax.Array] | None = None  # (first term, second term, first total) -> what the second counts as
    spread: Callable[..., jax.Array] | None = None  # (row number, *summary, *values) -> the row of the result

    def counted(self, terms: Terms, earlier: Terms) -> jax.Array:
        """What a row's terms, or the totals of some rows, give to the reduction after the ``earlier`` one."""
        return self.weigh(*terms, *earlier) if self.weigh and earlier else terms[0]
