"""Sequences as the functions of this folder take them, and a call of a formula on them in size buckets."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from apitensor._array.execution import Formula
from apitensor.ragged._offsets import Integers, as_integers, check_offsets, on_device
from apitensor.ragged._resize import resized
from apitensor.ragged._size_buckets import SizeBuckets


class Rows(NamedTuple):
    values: jax.Array
    offsets: jax.Array
    known: np.ndarray | None  # the offsets, if the host has them

    @classmethod
    def checked(cls, function: str, values: jax.Array, offsets: jax.Array, argument: str = "the offsets") -> "Rows":
        """A pytree can be rebuilt from any leaves, so the checks of `Ragged` itself are not enough."""
        integers: Integers = as_integers(function, argument, offsets)
        if not isinstance(integers, np.ndarray):
            return cls(values, integers, None)
        check_offsets(function, argument, integers, len(values))
        is_ready = isinstance(offsets, jax.Array) and offsets.dtype == np.int32
        return cls(values, offsets if is_ready else on_device(integers), integers)

    @property
    def sequences(self) -> int:
        return len(self.offsets) - 1

    @property
    def width(self) -> int:
        return math.prod(self.values.shape[1:])

    def in_buckets(self, buckets: SizeBuckets) -> tuple[jax.Array, ...]:
        return buckets.rows(self.values), *buckets.offsets(self.offsets, results_each=self.width)

    def run(
        self, formula: Formula, *others: Any, per_sequence: bool = False, sums: bool = False, **options: Any
    ) -> jax.Array:
        """``formula(values, offsets, *others)``, which gives a row for each row, or else for each sequence."""
        buckets = SizeBuckets(self.values, self.offsets, *others, sums=sums)
        result = buckets.execute(formula, (*self.in_buckets(buckets), *others), options)
        return resized(result, self.sequences if per_sequence else len(self.values))


def check_same_count(function: str, sides: Mapping[str, Rows]) -> None:
    """Each of the named ``sides`` against the first."""
    (first, model), *others = sides.items()
    for name, rows in others:
        if rows.sequences != model.sequences:
            raise ValueError(
                f"{function}: {name} holds {rows.sequences} sequences and {first} holds {model.sequences}; "
                "the counts must be equal"
            )


def check_same_offsets(function: str, sides: Mapping[str, Rows]) -> None:
    """Of two named ``sides``, as far as the host knows them."""
    check_same_count(function, sides)
    (first, expected), (name, known) = ((name, rows.known) for name, rows in sides.items())
    if known is not None and expected is not None and (differences := np.flatnonzero(known != expected)).size:
        at = differences[0]
        raise ValueError(
            f"{function}: {name}'s offsets hold {known[at]} at index {at}, and {first}'s hold {expected[at]}; "
            "they must be equal"
        )


def as_matrix(x: jax.Array) -> jax.Array:
    return x.reshape(len(x), math.prod(x.shape[1:]))


def in_rows_like(matrix: jax.Array, like: jax.Array) -> jax.Array:
    return matrix.reshape(len(matrix), *like.shape[1:])
