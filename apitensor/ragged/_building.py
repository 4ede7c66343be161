"""Values and offsets from lists, Arrow columns, lengths and padded batches, and the way back to padding."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from apitensor._array.arguments.checks import as_count, check_ndim
from apitensor._array.arguments.intake import as_jax, storable
from apitensor._array.arguments.operands import concrete
from apitensor._array.boundary import unwrap
from apitensor._array.dtypes import SCALAR_RANKS, as_dtype
from apitensor.ragged import _arrow, _padding, _sources
from apitensor.ragged._offsets import (
    Integers,
    as_capacity,
    as_filler,
    as_integers,
    check_count,
    dtype_of_rows,
    offsets_of_lengths,
    on_device,
)
from apitensor.ragged._resize import joined, resized
from apitensor.ragged._size_buckets import SizeBuckets, ends_past

Parts = tuple[jax.Array, Integers]  # values and offsets


def as_rows(function: str, values: Any) -> jax.Array:
    rows = as_jax(function, "values", values)
    check_ndim(function, "values", rows.shape, 1)
    check_count(function, "the number of rows", len(rows))
    return rows


def from_list(arrays: Sequence[Any], capacity: int | None, max_length: int | None, dtype: Any) -> Parts:
    if not arrays:
        raise ValueError("from_list: arrays is empty, so a row has no shape; use Ragged(values, [0]) for no sequences")
    labels, narrow = [f"arrays[{index}]" for index in range(len(arrays))], dtype is None
    sequences = [
        x if type(x) is list else _sources.as_array("from_list", label, x, narrow=narrow)
        for label, x in zip(labels, arrays, strict=True)
    ]
    if max_length is not None:
        most = as_count("from_list", "max_length", max_length)
        sequences = [resized(x, min(len(x), most)) if isinstance(x, jax.Array) else x[:most] for x in sequences]
    parts = _sources.as_parts("from_list", labels, sequences, narrow=narrow)
    if dtype is None:
        dtype = dtype_of_rows(parts)
    else:
        dtype = as_dtype("from_list", dtype)
        parts = [storable("from_list: dtype", x, dtype) if len(x) else x for x in parts]
    offsets = np.cumsum([0, *map(len, sequences)])
    return joined("from_list", parts, as_capacity("from_list", capacity, int(offsets[-1])), dtype), offsets


def from_arrow(column: Any, capacity: int | None) -> Parts:
    values, lengths = zip(*_arrow.chunks("from_arrow", column), strict=True)
    labels = [f"the chunk from row {first} on" for first in np.cumsum([0, *map(len, lengths[:-1])])]
    filled = [index for index, rows in enumerate(values) if len(rows)] or [0]
    parts = _sources.with_rows_alike("from_arrow", [labels[i] for i in filled], [values[i] for i in filled])
    offsets = np.cumsum(np.concatenate([[0], *lengths]), dtype=np.int64)
    return joined("from_arrow", parts, as_capacity("from_arrow", capacity, int(offsets[-1])), parts[0].dtype), offsets


def from_lengths(values: Any, lengths: Any) -> Parts:
    rows, counts = as_rows("from_lengths", values), as_integers("from_lengths", "lengths", lengths)
    if not isinstance(counts, np.ndarray):
        return rows, offsets_of_lengths("from_lengths", counts, len(rows), len(rows))[0]
    offsets = _offsets_of("from_lengths", counts, len(rows))
    if offsets[-1] > len(rows):
        raise ValueError(f"from_lengths: lengths add up to {offsets[-1]}, past the capacity of {len(rows)} rows")
    return rows, offsets


def from_padded(padded: Any, lengths: Any, capacity: int | None) -> Parts:
    batch, counts = _as_batch("from_padded", padded), as_integers("from_padded", "lengths", lengths)
    if len(counts) != len(batch):
        raise ValueError(f"from_padded: lengths has {len(counts)} entries; padded holds {len(batch)} sequences")
    known = _offsets_of("from_padded", counts, batch.shape[1]) if isinstance(counts, np.ndarray) else None
    return _unpad(_padding.from_padded, batch, on_device(counts), known, capacity)


def from_mask(padded: Any, mask: Any, capacity: int | None) -> Parts:
    batch = _as_batch("from_mask", padded)
    keep: Any = mask if isinstance(mask, np.ndarray) else as_jax("from_mask", "mask", mask)
    if keep.dtype != bool:
        raise TypeError(f"from_mask: mask has dtype {keep.dtype}; it must be bool, so pass mask != 0")
    if keep.shape != batch.shape[:2]:
        raise ValueError(f"from_mask: mask has shape {keep.shape}; it must be {batch.shape[:2]}, as padded starts")
    flags = concrete(keep)
    known = None if flags is None else _offsets_of("from_mask", flags.sum(1), batch.shape[1])
    return _unpad(_padding.from_mask, batch, keep, known, capacity)


def to_padded(rows: jax.Array, offsets: jax.Array, width: int | None, fill: Any) -> jax.Array:
    if width is None:
        if (known := concrete(offsets)) is None:
            raise TypeError("to_padded: the offsets are traced, so width must be given")
        width = int(np.diff(known).max(initial=0))
    width, count = as_count("to_padded", "width", width), len(offsets) - 1
    check_width("width", width, offsets)
    check_count("to_padded", "the number of padded rows", count * width)
    buckets, row_size = SizeBuckets(rows, offsets, exact=ends_past(offsets, len(rows))), math.prod(rows.shape[1:])
    is_zero = type(unwrap(fill)) in SCALAR_RANKS and fill == 0
    filler = [] if is_zero else [as_filler("to_padded", "fill", fill, rows.dtype)]
    operands = (buckets.rows(rows), *buckets.offsets(offsets, results_each=width * row_size), *filler)
    options = {"width": buckets.size("width", width, count * row_size * rows.dtype.itemsize)}
    return resized(buckets.execute(_padding.to_padded, operands, options), count, width)


def check_width(argument: str, width: int, offsets: jax.Array) -> None:
    known = concrete(offsets)
    if known is not None and (longest := np.diff(known).max(initial=0)) > width:
        raise ValueError(f"to_padded: {argument} is {width}; it must be at least {longest}, the longest sequence")


def _as_batch(function: str, padded: Any) -> jax.Array:
    batch = as_jax(function, "padded", padded)
    check_ndim(function, "padded", batch.shape, 2)
    check_count(function, "the number of padded rows", batch.shape[0] * batch.shape[1])
    return batch


def _offsets_of(function: str, lengths: np.ndarray, longest: int) -> np.ndarray:
    if (bad := np.flatnonzero((lengths < 0) | (lengths > longest))).size:
        raise ValueError(f"{function}: lengths[{bad[0]}] is {lengths[bad[0]]}; it must be from 0 to {longest}")
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def _unpad(
    formula: Callable[..., Any], batch: jax.Array, selection: Any, known: np.ndarray | None, capacity: int | None
) -> Parts:
    """The values and offsets that ``formula`` selects. ``known`` is the offsets, if the host has them."""
    count, width = batch.shape[:2]
    if known is None and capacity is None:
        capacity = count * width
    capacity = as_capacity(formula.__name__, capacity, 0 if known is None else int(known[-1]))
    buckets, row_bytes = SizeBuckets(batch, selection), math.prod(batch.shape[2:]) * batch.dtype.itemsize
    sizes = buckets.sequences(count, width * row_bytes), buckets.size("width", width, count * row_bytes)
    operands = resized(batch, *sizes), resized(selection, *sizes[: selection.ndim])
    values, offsets = buckets.execute(formula, operands, {"capacity": buckets.size("rows", capacity, row_bytes)})
    return resized(values, capacity), offsets if known is None else known
