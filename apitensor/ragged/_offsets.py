"""Offsets and lengths: checked on the host when they are concrete, and turned into a status when they are traced."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import Tracer

from apitensor._array.arguments.checks import as_count, as_int
from apitensor._array.arguments.intake import as_jax, storable
from apitensor._array.boundary import unwrap
from apitensor._array.dtypes import SCALAR_RANKS, DType, common_dtype, int32, missing_value
from apitensor._array.execution import is_traced
from apitensor._array.indexing.positions import saturated
from apitensor._descriptions.pairs import MOST_ENTRIES, PairShape
from apitensor._primitive.report import report_unless

Integers = np.ndarray | jax.Array  # NumPy when concrete, int32 when traced
_MOST_COMPARED = 10_000  # ids, each with all the others. A GPU takes longer to sort so few.


def as_integers(function: str, argument: str, value: Any) -> Integers:
    """A vector of integers of any width."""
    value = unwrap(value)
    if isinstance(value, list | tuple):
        value = [unwrap(entry) for entry in value]
        traced = any(isinstance(entry, Tracer) for entry in value)
        value = jnp.asarray(value) if traced else np.asarray(value, None if value else np.int32)
    if not isinstance(value, Tracer):
        value = np.asarray(value)
    if not jnp.issubdtype(value.dtype, jnp.integer):
        raise TypeError(f"{function}: {argument} has dtype {value.dtype}; it must hold integers")
    if value.ndim != 1:
        raise ValueError(f"{function}: {argument} has shape {value.shape}; it must have one axis")
    return saturated(value, int32) if isinstance(value, Tracer) else value


def on_device(offsets: Integers) -> jax.Array:
    """Checked offsets as an int32 array that stays concrete, if it was, inside a transformation."""
    if isinstance(offsets, jax.Array):
        return offsets
    with jax.ensure_compile_time_eval():
        return jax.device_put(offsets.astype(np.int32))


def check_count(function: str, what: str, count: int) -> None:
    if count > MOST_ENTRIES:
        raise ValueError(
            f"{function}: {what} would be {count:,}; at most {MOST_ENTRIES:,} is supported, so split the batch"
        )


def dtype_of_rows(parts: Sequence[Any]) -> DType:
    """What these arrays promote to. One with no rows has no say, since `jnp.array([])` is float32 by mere default."""
    return common_dtype(*([part for part in parts if len(part)] or parts))


def as_capacity(function: str, capacity: int | None, rows: int) -> int:
    capacity = rows if capacity is None else as_count(function, "capacity", capacity)
    if capacity < rows:
        raise ValueError(f"{function}: capacity is {capacity}; it must be at least {rows}, the number of rows")
    check_count(function, "the capacity", capacity)
    return capacity


def as_filler(function: str, argument: str, value: Any, dtype: jnp.dtype) -> jax.Array | np.ndarray:
    """A scalar that stands in for elements of ``dtype``, refused if that would change its kind or range."""
    value = unwrap(value)
    if type(value) in SCALAR_RANKS:
        return np.zeros((), dtype) if value == 0 else storable(f"{function}: {argument}", value, dtype)
    value = as_jax(function, argument, value)
    if value.ndim:
        raise ValueError(f"{function}: {argument} has shape {value.shape}; it must be a scalar")
    return storable(f"{function}: {argument}", value, dtype)


def check_offsets(function: str, argument: str, offsets: np.ndarray, capacity: int) -> None:
    if offsets[0] != 0:
        raise ValueError(f"{function}: {argument} start at {offsets[0]}; they must start at 0")
    if (falls := np.flatnonzero(offsets[1:] < offsets[:-1])).size:
        at = falls[0]
        raise ValueError(
            f"{function}: {argument} fall from {offsets[at]} to {offsets[at + 1]} at index {at + 1}; "
            "they must never fall"
        )
    if offsets[-1] > capacity:
        raise ValueError(f"{function}: {argument} end at {offsets[-1]}, past the capacity of {capacity} rows")


def _negative_id(function: str, found: int, count: int) -> IndexError:
    return IndexError(
        f"{function}: an id is {found}, but ids never count from the end, since -1 is padding; use take(ids), which "
        f"gives an empty sequence for -1, or ids % {count} to count from the end"
    )


def sequence_index(function: str, index: Any, *offsets: jax.Array) -> int:
    """``index`` counted from the front, for picking one sequence, whose length must be known."""
    if is_traced(offsets):
        raise TypeError(f"{function}: the offsets are traced, so a sequence has no known length; use to_padded")
    is_id = hasattr(index, "dtype")  # as an element of an array of ids has
    index, count = as_int(function, "the index", index), len(offsets[0]) - 1
    if is_id and index < 0:
        raise _negative_id(function, index, count)
    if not -count <= index < count:
        raise IndexError(f"{function}: index {index} is out of range for {count} sequences")
    return index % count


def selected_ids(function: str, index: Any, offsets: jax.Array) -> np.ndarray | None:
    """The sequences that a slice, a vector of ids or a mask selects; None for what can only be one integer."""
    if not (isinstance(index, slice | list | range) or getattr(index, "ndim", 0) > 0):
        return None
    if is_traced((offsets, index)):
        raise TypeError(f"{function}: the index or the offsets are traced, so the result has no known size; use take")
    count = len(offsets) - 1
    if isinstance(index, slice):
        return np.arange(*index.indices(count))
    ids = np.asarray(unwrap(index), None if len(index) else np.int32)
    if ids.dtype.kind == "i" and (lowest := ids.min(initial=0)) < 0:
        raise _negative_id(function, lowest, count)
    if ids.dtype != bool:
        return ids
    if ids.shape != (count,):
        raise IndexError(
            f"{function}: the mask has shape {ids.shape}; it must have one entry for each of {count} sequences"
        )
    return np.flatnonzero(ids)


def offsets_hold(offsets: jax.Array, capacity: int) -> jax.Array:
    return (offsets[0] == 0) & jnp.all(offsets[1:] >= offsets[:-1]) & (offsets[-1] <= capacity)


def report_offsets(function: str, argument: str, offsets: jax.Array, capacity: int) -> None:
    report_unless(offsets[0] == 0, f"{function}: {argument} do not start at 0")
    report_unless(offsets[1:] >= offsets[:-1], f"{function}: {argument} fall")
    report_unless(offsets[-1] <= capacity, f"{function}: {argument} end past the capacity of {capacity} rows")


def running_total(counts: jax.Array) -> jax.Array:
    """Offsets from lengths."""
    return jnp.concatenate([jnp.zeros(1, jnp.int32), jnp.cumsum(counts, dtype=jnp.int32)])


def grouped(ids: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """The places that hold 0, then those that hold 1, and so on below ``count``, with the offsets of these groups."""
    ids = jnp.where(ids < 0, count, ids)
    offsets = running_total(jnp.zeros(count, jnp.int32).at[ids].add(1, mode="drop"))
    if len(ids) > _MOST_COMPARED:
        return jnp.argsort(ids, stable=True).astype(jnp.int32), offsets
    places = lax.iota(jnp.int32, len(ids))
    earlier = ((ids[:, None] == ids[None]) & (places[:, None] > places[None])).sum(1, dtype=jnp.int32)
    return jnp.zeros_like(places).at[offsets.at[ids].get(mode="clip") + earlier].set(places, mode="drop"), offsets


def offsets_of_lengths(function: str, lengths: jax.Array, longest: int, capacity: int) -> tuple[jax.Array, jax.Array]:
    """Offsets, and whether the lengths were good. If not, the offsets are bad too, so nothing made from them passes."""
    offsets = running_total(lengths)
    in_range, fits = jnp.all((lengths >= 0) & (lengths <= longest)), offsets_hold(offsets, capacity)
    report_unless(in_range, f"{function}: a length is negative or above {longest}")
    report_unless(fits, f"{function}: the lengths add up to more than the capacity of {capacity} rows")
    return jnp.where(in_range & fits, offsets, -1), in_range & fits


def locate(offsets: jax.Array, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The sequence that each position lies in, which is B past the last, and the position within it."""
    # The loop in `jnp.searchsorted` fails under a vmap over an explicit mesh axis.
    sequence, last = jnp.zeros_like(positions, jnp.int32), len(offsets) - 1
    for bit in reversed(range(last.bit_length())):
        later = jnp.minimum(sequence + (1 << bit), last)
        sequence = jnp.where(offsets.at[later].get(mode="promise_in_bounds") <= positions, later, sequence)
    return sequence, positions - offsets[sequence]


def per_row(flags: jax.Array, like: jax.Array) -> jax.Array:
    """``flags`` for the leading axes of ``like``, shaped to broadcast against it."""
    return flags.reshape(flags.shape + (1,) * (like.ndim - flags.ndim))


def take_rows(values: jax.Array, rows: jax.Array, real: jax.Array, fill: Any = 0) -> jax.Array:
    """``values[rows]`` where ``real`` is true and ``fill`` elsewhere, in value and in gradient."""
    if not len(values):
        values = jnp.zeros((1, *values.shape[1:]), values.dtype)
    taken = values.at[rows].get(mode="clip", wrap_negative_indices=False)
    return jnp.where(per_row(real, taken), taken, jnp.asarray(fill, values.dtype))


def missing_unless(valid: jax.Array, values: jax.Array) -> jax.Array:
    return jnp.where(valid, values, missing_value(values.dtype))


def map_rows(function: Callable[[Any], jax.Array], values: Any, count: jax.Array) -> jax.Array:
    """``function(values)`` in the first ``count`` rows and 0 in the others, which reach no gradient.

    ``values`` is an array, or a pytree of equally long ones.
    """
    real = lax.iota(jnp.int32, len(jax.tree.leaves(values)[0])) < count

    def made_safe(x: jax.Array) -> jax.Array:
        # Zeros could give the function's own parameters a gradient of 0 × inf. A real row is as safe as the data.
        return jnp.where(per_row(real, x), x, jnp.where(count > 0, lax.stop_gradient(x[:1]), jnp.ones((), x.dtype)))

    results = function(jax.tree.map(made_safe, values))
    return jnp.where(per_row(real, results), results, jnp.zeros((), results.dtype))


class Pairs(NamedTuple):
    """Where the pairs of a batch lie. After the B pairs comes an empty one; all are empty if the offsets are bad."""

    valid: jax.Array
    x_starts: jax.Array
    x_lengths: jax.Array
    y_starts: jax.Array
    y_lengths: jax.Array
    entry_starts: jax.Array


def entries_fit(x_offsets: jax.Array, y_offsets: jax.Array, shape: PairShape) -> jax.Array:
    x_lengths, y_lengths = jnp.diff(x_offsets), jnp.diff(y_offsets)
    rough = shape.entries(x_lengths.astype(jnp.float32), y_lengths.astype(jnp.float32))
    return shape.has_room(shape.entries(x_lengths, y_lengths).sum(dtype=jnp.int32), rough.sum())


def pairs_hold(x_offsets: jax.Array, y_offsets: jax.Array, shape: PairShape) -> jax.Array:
    valid = offsets_hold(x_offsets, shape.x_capacity) & offsets_hold(y_offsets, shape.y_capacity)
    return valid if shape.size is None else valid & entries_fit(x_offsets, y_offsets, shape)


def lay_out_pairs(x_offsets: jax.Array, y_offsets: jax.Array, shape: PairShape) -> Pairs:
    valid = pairs_hold(x_offsets, y_offsets, shape)
    x_starts, y_starts = jnp.where(valid, x_offsets, 0), jnp.where(valid, y_offsets, 0)
    x_lengths, y_lengths = (jnp.diff(starts, append=starts[-1:]) for starts in (x_starts, y_starts))
    entry_starts = running_total(shape.entries(x_lengths, y_lengths)[:-1])
    return Pairs(valid, x_starts, x_lengths, y_starts, y_lengths, entry_starts)
