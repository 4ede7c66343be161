"""`Matches`: the matrices of a batch of pairs, end to end in one array."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import GetAttrKey

from apitensor._array.arguments.checks import as_count
from apitensor._array.arguments.operands import concrete
from apitensor._array.boundary import unwrap, updated_in_place, wrap_like
from apitensor._descriptions.pairs import PairShape
from apitensor.ragged import _padding
from apitensor.ragged._building import check_width
from apitensor.ragged._offsets import as_filler, sequence_index
from apitensor.ragged._resize import block, on_host_if_eager, resized
from apitensor.ragged._size_buckets import SizeBuckets, ends_past


class Matches:
    """What `match_matrix` returns, a pytree. ``m[i]`` has shape ``[T, len(x[i]), len(y[i])]``."""

    __slots__ = ("_shape", "_values", "_x_offsets", "_y_offsets")

    _values: Any
    _x_offsets: jax.Array
    _y_offsets: jax.Array
    _shape: PairShape

    def __init__(self) -> None:
        raise TypeError("Matches cannot be made directly; match_matrix returns one")

    @updated_in_place
    def values(self) -> Any:
        """Each pair's matrices in row-major order, end to end, and then zeros."""
        return self._values

    @property
    def offsets(self) -> Any:
        """Where each pair's entries start in `values`, and where the last one's end."""

        def starts(space: Any, x_offsets: Any, y_offsets: Any) -> Any:
            entries = self._shape.entries(space.diff(x_offsets), space.diff(y_offsets))
            return space.cumsum(space.pad(entries, (1, 0)), dtype=jnp.int32)

        return wrap_like(on_host_if_eager(starts, self._x_offsets, self._y_offsets), self._values)

    def to_padded(self, rows: int, columns: int, *, fill: Any = 0) -> Any:
        """The matrices as one array of shape ``[B, T, rows, columns]``, with ``fill`` around each."""
        rows, columns = as_count("to_padded", "rows", rows), as_count("to_padded", "columns", columns)
        check_width("rows", rows, self._x_offsets)
        check_width("columns", columns, self._y_offsets)
        channels, dtype = self._shape.channels, self._values.dtype
        buckets, operands, shape = self._in_buckets(results_each=channels * rows * columns)
        line_bytes = len(self) * channels * dtype.itemsize
        sides = {
            "rows": buckets.size("width", rows, columns * line_bytes),
            "columns": buckets.size("width", columns, rows * line_bytes),
        }
        operands = (*operands, as_filler("to_padded", "fill", fill, dtype))
        padded = buckets.execute(_padding.matches_to_padded, operands, {"shape": shape, **sides})
        return wrap_like(resized(padded, len(self), channels, rows, columns), self._values, fill)

    def _in_buckets(
        self, results_each: int = 1, *, sums: bool = False
    ) -> tuple[SizeBuckets, tuple[Any, ...], PairShape]:
        """The values and both offsets, and their shape, at the sizes to compute with."""
        values, offsets, shape = unwrap(self._values), (self._x_offsets, self._y_offsets), self._shape
        buckets = SizeBuckets(values, *offsets, sums=sums, exact=self._overflows())
        values, row_bytes = buckets.rows(values), shape.channels * values.dtype.itemsize
        x_capacity, y_capacity = (
            buckets.size("rows", rows, row_bytes) for rows in (shape.x_capacity, shape.y_capacity)
        )
        rounded = PairShape(shape.channels, x_capacity, y_capacity, len(values))
        return buckets, (values, *buckets.offsets(*offsets, results_each=results_each)), rounded

    def _overflows(self) -> bool:
        """Whether concrete offsets ask for more than there is, as those that came out of `jit` may."""
        x, y, shape = concrete(self._x_offsets), concrete(self._y_offsets), self._shape
        if x is None or y is None:
            return False
        entries = shape.entries(np.diff(x).astype(np.int64), np.diff(y)).sum()
        return ends_past(x, shape.x_capacity) or ends_past(y, shape.y_capacity) or entries > len(self._values)

    def __len__(self) -> int:
        return self._x_offsets.shape[-1] - 1

    def __getitem__(self, index: int) -> Any:
        """One pair's matrices. The offsets must be concrete."""
        index = sequence_index("Matches", index, self._x_offsets, self._y_offsets)
        heights, widths = (np.diff(np.asarray(x)[: index + 2]) for x in (self._x_offsets, self._y_offsets))
        entries = self._shape.entries(heights, widths)
        start = int(entries[:-1].sum())
        shape = (self._shape.channels, int(heights[-1]), int(widths[-1]))
        return block(self._values, start, start + int(entries[-1]), shape)

    def __repr__(self) -> str:
        return f"Matches(values={self._values!r}, x_offsets={self._x_offsets!r}, y_offsets={self._y_offsets!r})"


def assemble_matches(shape: PairShape, children: Any) -> Matches:
    matches = object.__new__(Matches)
    matches._values, matches._x_offsets, matches._y_offsets = children
    matches._shape = shape
    return matches


def _flatten(m: Matches) -> tuple[Any, PairShape]:
    children = {"values": m._values, "x_offsets": m._x_offsets, "y_offsets": m._y_offsets}
    return [(GetAttrKey(name), child) for name, child in children.items()], m._shape


jax.tree_util.register_pytree_with_keys(Matches, _flatten, assemble_matches)
