"""`Ragged`: sequences of different lengths, end to end in one array."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import GetAttrKey

from apitensor._array.arguments import as_count, check_ndim
from apitensor._array.boundary import ArrayLike, unwrap, wrap_like
from apitensor._array.execution import keeping_width
from apitensor._array.intake import as_jax
from apitensor._array.operands import concrete
from apitensor._stored_form import STORED_FORMS, StoredForm
from apitensor.ragged import _padding
from apitensor.ragged._offsets import (
    Integers,
    as_integers,
    check_count,
    check_offsets,
    map_rows,
    missing_unless,
    offsets_hold,
    on_device,
    report_offsets,
    sequence_index,
)
from apitensor.ragged._resize import block, joined, resized
from apitensor.ragged._room import Room, ends_past

IntegersLike: TypeAlias = ArrayLike | Sequence[int]


@jax.tree_util.register_pytree_with_keys_class
class Ragged:
    """B sequences of rows: sequence ``i`` is ``values[offsets[i]:offsets[i + 1]]``.

    ``values`` has shape ``[capacity, ...]``, and ``offsets`` holds B + 1 integers that start at 0 and never fall. Rows
    past ``offsets[-1]`` are spare: whatever they hold reaches no result, and their gradient is 0. Both arrays are
    leaves of this pytree, so one compiled program serves every batch of one capacity.

    >>> r = Ragged(jnp.arange(5), [0, 2, 2, 4])
    >>> [sequence.tolist() for sequence in r]
    [[0, 1], [], [2, 3]]
    """

    __slots__ = ("_offsets", "_values")

    def __init__(self, values: ArrayLike, offsets: IntegersLike) -> None:
        rows, bounds = _as_rows("Ragged", values), as_integers("Ragged", "offsets", offsets)
        if not len(bounds):
            raise ValueError("Ragged: offsets is empty; it must hold one integer more than there are sequences")
        if isinstance(bounds, np.ndarray):
            check_offsets("Ragged", "offsets", bounds, len(rows))
        self._values, self._offsets = wrap_like(rows, values, offsets), on_device(bounds)

    @classmethod
    def from_list(cls, arrays: Iterable[ArrayLike], *, capacity: int | None = None) -> Ragged:
        """One sequence for each array, with zeros in the spare rows. ``capacity`` is exact by default."""
        arrays = list(arrays)
        if not arrays:
            raise ValueError(
                "from_list: arrays is empty, so a row has no shape; use Ragged(values, [0]) for no sequences"
            )
        parts = [
            x if isinstance(x, np.ndarray) else as_jax("from_list", f"arrays[{i}]", x) for i, x in enumerate(arrays)
        ]
        for index, part in enumerate(parts):
            check_ndim("from_list", f"arrays[{index}]", part.shape, 1)
            if part.shape[1:] != parts[0].shape[1:]:
                raise ValueError(
                    f"from_list: arrays[{index}] has rows of shape {part.shape[1:]} and arrays[0] of "
                    f"{parts[0].shape[1:]}; all rows must have one shape"
                )
        offsets = np.cumsum([0, *map(len, parts)])
        values = joined(parts, _capacity("from_list", capacity, int(offsets[-1])))
        return cls(wrap_like(values, *arrays), offsets)

    @classmethod
    def from_lengths(cls, values: ArrayLike, lengths: IntegersLike) -> Ragged:
        """Cut ``values`` into sequences of the given lengths; rows left over are spare."""
        rows, counts = _as_rows("from_lengths", values), as_integers("from_lengths", "lengths", lengths)
        if isinstance(counts, np.ndarray):
            offsets: Any = _offsets_of("from_lengths", counts, len(rows))
            if offsets[-1] > len(rows):
                raise ValueError(
                    f"from_lengths: lengths add up to {offsets[-1]}, past the capacity of {len(rows)} rows"
                )
        else:
            offsets, _ = _padding.offsets_of_lengths("from_lengths", counts, len(rows), len(rows))
        return cls(wrap_like(rows, values, lengths), offsets)

    @classmethod
    def from_padded(cls, padded: ArrayLike, lengths: IntegersLike, *, capacity: int | None = None) -> Ragged:
        """The first ``lengths[i]`` rows of each ``padded[i]``.

        ``capacity`` is exact by default, and B × width when the lengths are traced.
        """
        batch, counts = _as_batch("from_padded", padded), as_integers("from_padded", "lengths", lengths)
        if len(counts) != len(batch):
            raise ValueError(f"from_padded: lengths has {len(counts)} entries; padded holds {len(batch)} sequences")
        known = _offsets_of("from_padded", counts, batch.shape[1]) if isinstance(counts, np.ndarray) else None
        values, offsets = _unpad(_padding.from_padded, batch, on_device(counts), known, capacity)
        return cls(wrap_like(values, padded, lengths), offsets)

    @classmethod
    def from_mask(cls, padded: ArrayLike, mask: ArrayLike, *, capacity: int | None = None) -> Ragged:
        """The rows of each ``padded[i]`` where the boolean ``mask[i]`` is true, in order.

        ``capacity`` is exact by default, and B × width when the mask is traced.
        """
        batch = _as_batch("from_mask", padded)
        keep: Any = mask if isinstance(mask, np.ndarray) else as_jax("from_mask", "mask", mask)
        if keep.dtype != bool:
            raise TypeError(f"from_mask: mask has dtype {keep.dtype}; it must be bool, so pass mask != 0")
        if keep.shape != batch.shape[:2]:
            raise ValueError(f"from_mask: mask has shape {keep.shape}; it must be {batch.shape[:2]}, as padded starts")
        flags = concrete(keep)
        known = None if flags is None else _offsets_of("from_mask", flags.sum(1), batch.shape[1])
        values, offsets = _unpad(_padding.from_mask, batch, keep, known, capacity)
        return cls(wrap_like(values, padded, mask), offsets)

    @property
    def values(self) -> Any:
        """The rows of all the sequences, and then the spare ones."""
        return self._values

    @property
    def offsets(self) -> Any:
        """Where each sequence starts, and where the last one ends, as int32."""
        return wrap_like(self._offsets, self._values)

    @property
    def lengths(self) -> Any:
        """The number of rows in each sequence."""
        return wrap_like(jnp.diff(self._offsets), self._values)

    def map(self, fn: Callable[[Any], ArrayLike]) -> Ragged:
        """The same sequences with ``fn(values)`` for values. ``fn`` must treat each row by itself.

        Spare rows reach neither the result, where they are 0, nor the gradient of anything that ``fn`` uses.

        >>> Ragged(jnp.array([1.0, 2.0, jnp.nan]), [0, 2]).map(lambda v: 10 * v).values.tolist()
        [10.0, 20.0, 0.0]
        """
        rows, given = unwrap(self._values), [self._values]

        def checked(rows: jax.Array) -> jax.Array:
            given.append(fn(wrap_like(rows, self._values)))
            results = as_jax("map", "the result of fn", given[-1])
            if results.shape[:1] != rows.shape[:1]:
                raise ValueError(f"map: fn gave shape {results.shape}; it must keep the {len(rows)} rows")
            return results

        report_offsets("map", "the offsets", self._offsets, len(rows))
        valid = offsets_hold(self._offsets, len(rows))
        results = keeping_width(
            "map", lambda rows: missing_unless(valid, map_rows(checked, rows, self._offsets[-1])), rows
        )
        return self.tree_unflatten(None, (wrap_like(results, *given), self._offsets))

    def to_padded(self, width: int, *, fill: Any = 0) -> Any:
        """The sequences as one array of shape ``[B, width, ...]``, with ``fill`` after the end of each."""
        rows, width = unwrap(self._values), as_count("to_padded", "width", width)
        check_width("width", width, self._offsets)
        room = Room(rows, self._offsets, exact=ends_past(self._offsets, len(rows)))
        row_size = math.prod(rows.shape[1:])
        offsets = room.offsets(self._offsets, results_each=width * row_size)
        operands = (room.rows(rows), *offsets, _padding.as_fill(fill, rows.dtype))
        options = {"width": room.size("width", width, len(self) * row_size * rows.dtype.itemsize)}
        padded = room.execute(_padding.to_padded, operands, options)
        return wrap_like(resized(padded, len(self), width), self._values, fill)

    def __len__(self) -> int:
        return self._offsets.shape[-1] - 1

    def __getitem__(self, index: int) -> Any:
        """One sequence. The offsets must be concrete."""
        index = sequence_index("Ragged", index, self._offsets)
        start, end = np.asarray(self._offsets)[index : index + 2].tolist()
        return block(self._values, start, end, (end - start, *self._values.shape[1:]))

    def __repr__(self) -> str:
        return f"Ragged(values={self._values!r}, offsets={self._offsets!r})"

    def tree_flatten_with_keys(self) -> tuple[Any, None]:
        return ((GetAttrKey("values"), self._values), (GetAttrKey("offsets"), self._offsets)), None

    @classmethod
    def tree_unflatten(cls, _: None, children: Any) -> Ragged:
        ragged = object.__new__(cls)  # JAX passes leaves that are no arrays, so nothing is checked.
        ragged._values, ragged._offsets = children
        return ragged


STORED_FORMS[Ragged] = StoredForm(
    "ragged",
    describe=lambda ragged, describe: {"items": [describe(ragged._values), describe(ragged._offsets)]},
    build=lambda node, build: Ragged.tree_unflatten(None, map(build, node["items"])),
)


def check_width(argument: str, width: int, offsets: jax.Array) -> None:
    known = concrete(offsets)
    if known is not None and (longest := np.diff(known).max(initial=0)) > width:
        raise ValueError(f"to_padded: {argument} is {width}; it must be at least {longest}, the longest sequence")


def _as_rows(function: str, values: Any) -> jax.Array:
    rows = as_jax(function, "values", values)
    check_ndim(function, "values", rows.shape, 1)
    check_count(function, "the number of rows", len(rows))
    return rows


def _as_batch(function: str, padded: Any) -> jax.Array:
    batch = as_jax(function, "padded", padded)
    check_ndim(function, "padded", batch.shape, 2)
    check_count(function, "the number of padded rows", batch.shape[0] * batch.shape[1])
    return batch


def _offsets_of(function: str, lengths: np.ndarray, longest: int) -> np.ndarray:
    if (bad := np.flatnonzero((lengths < 0) | (lengths > longest))).size:
        raise ValueError(f"{function}: lengths[{bad[0]}] is {lengths[bad[0]]}; it must be from 0 to {longest}")
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def _capacity(function: str, capacity: int | None, rows: int) -> int:
    capacity = rows if capacity is None else as_count(function, "capacity", capacity)
    if capacity < rows:
        raise ValueError(f"{function}: capacity is {capacity}; it must be at least {rows}, the number of rows")
    check_count(function, "the capacity", capacity)
    return capacity


def _unpad(
    formula: Callable[..., Any], batch: jax.Array, selection: Any, known: np.ndarray | None, capacity: int | None
) -> tuple[jax.Array, Integers]:
    """The values and offsets that ``formula`` selects. ``known`` is the offsets, if the host has them."""
    count, width = batch.shape[:2]
    if known is None and capacity is None:
        capacity = count * width
    capacity = _capacity(formula.__name__, capacity, 0 if known is None else int(known[-1]))
    room, row_bytes = Room(batch, selection), math.prod(batch.shape[2:]) * batch.dtype.itemsize
    sizes = room.size("sequences", count, width * row_bytes, batch), room.size("width", width, count * row_bytes, batch)
    operands = resized(batch, *sizes), resized(selection, *sizes[: selection.ndim])
    values, offsets = room.execute(formula, operands, {"capacity": room.size("rows", capacity, row_bytes)})
    return resized(values, capacity), offsets if known is None else known
