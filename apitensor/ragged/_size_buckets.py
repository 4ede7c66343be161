"""The size buckets of an eager call on sequences.

A size is rounded up with spare rows or empty sequences, and the result is cut back. The sizes decide the order in which
XLA or a kernel adds floats, so a call with such sums always rounds them, but for a very large array. Any other call
gives the same bits at every size, and saves itself the copy once a size has come often enough.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from apitensor._array.eager.size_buckets import SizeHistory, bucket_of
from apitensor._array.execution import Formula, execute, is_on_one_device
from apitensor._array.staging import is_staged
from apitensor._primitive.sharding import is_on_mesh
from apitensor.ragged._programs import execute_bounded
from apitensor.ragged._resize import resized

_LARGEST_COPIED = 2**26  # bytes, in every call that sums
_FEWEST_ROWS = 8

_history = SizeHistory(first=2, calls=256, most=4)


def tight_bucket(size: int, smallest: int = _FEWEST_ROWS) -> int:
    """The next of four steps towards the next power of two."""
    power = bucket_of(size, smallest)
    step = max(min(power, _FEWEST_ROWS), power // 8)
    return -(-size // step) * step


def _fewest_sequences(count: int) -> int:
    """One sequence, such as a single query, stays one."""
    return 1 if count == 1 else 4


def buckets_of(rows: int, sequences: int) -> tuple[int, int]:
    return bucket_of(rows, _FEWEST_ROWS), bucket_of(sequences, _fewest_sequences(sequences))


class SizeBuckets:
    """For one call. Inside a larger program, on several devices, and with traced offsets, nothing is rounded.

    Take each operand through `rows` and `offsets`, `execute` the formula, and cut its results with `resized`. Say
    whether the formula ``sums`` floats in an order that follows from the sizes. Any derivative is taken to.
    """

    def __init__(self, *operands: Any, sums: bool = False, exact: bool = False) -> None:
        self._staged = is_staged()
        self._exact = exact or self._staged or not all(map(_can_grow, operands))
        self._sums = sums or any(isinstance(x, Tracer) for x in operands)

    def size(
        self, counted: str, size: int, bytes_each: int, *, smallest: int = _FEWEST_ROWS, tight: bool = False
    ) -> int:
        """The size to compute ``size`` things at. With ``tight``, spare ones take about as long as real ones."""
        if self._exact or not size or (bucket := (tight_bucket if tight else bucket_of)(size, smallest)) == size:
            return size
        copied = size * max(bytes_each, 1)
        is_rounded = copied <= _LARGEST_COPIED if self._sums else _history.is_rare((counted, bucket), size, copied)
        return bucket if is_rounded else size

    def rows(self, values: jax.Array, *, results_each: int = 0, tight: bool = False) -> jax.Array:
        """``values`` with spare rows. ``results_each`` is how many elements the call makes for each."""
        each = max(math.prod(values.shape[1:]), results_each) * values.dtype.itemsize
        return resized(values, self.size("rows", len(values), each, tight=tight))

    def sequences(self, count: int, bytes_each: int, *, tight: bool = False) -> int:
        """`size` for a number of sequences."""
        return self.size("sequences", count, bytes_each, smallest=_fewest_sequences(count), tight=tight)

    def offsets(self, *sides: Any, results_each: int = 1, tight: bool = False) -> list[Any]:
        """The offsets of operands that hold equally many sequences, with empty sequences after those."""
        count = len(sides[0]) - 1
        if (bucket := self.sequences(count, 4 * max(results_each, 1), tight=tight)) == count:
            return list(sides)
        return [np.asarray(x).take(np.arange(bucket + 1), mode="clip") for x in sides]

    def execute(self, formula: Formula, operands: Sequence[Any], options: dict[str, Any]) -> Any:
        return (execute if self._staged else execute_bounded)(formula, operands, options)


def _can_grow(x: Any) -> bool:
    if isinstance(x, Tracer):  # of `grad` or `vmap`. The host cannot extend traced offsets.
        return jnp.issubdtype(x.dtype, jnp.inexact) and not is_on_mesh(x)
    return isinstance(x, np.ndarray) or (is_on_one_device(x) and not is_on_mesh(x))


def ends_past(offsets: Any, capacity: int) -> bool:
    """Whether concrete offsets end past the capacity. Spare rows would hide that, and the NaN that it must give."""
    return not isinstance(offsets, Tracer) and bool(np.asarray(offsets)[-1] > capacity)
