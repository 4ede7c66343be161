"""`Ragged`: sequences of different lengths, end to end in one array."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.tree_util import GetAttrKey

from apitensor._array.arguments.intake import as_jax
from apitensor._array.boundary import ArrayLike, read_only_like, unwrap, updated_in_place, wrap_like
from apitensor._array.dtypes import SCALAR_RANKS, DType, as_dtype
from apitensor._array.execution import is_traced, keeping_width
from apitensor._stored_form import STORED_FORMS, StoredForm
from apitensor.ragged import _arrow, _building
from apitensor.ragged._offsets import (
    as_integers,
    check_offsets,
    map_rows,
    missing_unless,
    offsets_hold,
    on_device,
    report_offsets,
    selected_ids,
    sequence_index,
)
from apitensor.ragged._resize import block, lengths_of
from apitensor.ragged._segments import arithmetic, editing, pooling, within
from apitensor.ragged._segments.rows import Rows

IntegersLike: TypeAlias = ArrayLike | Sequence[int]


def _operator(name: str, *, reflected: bool = False) -> Callable[[Ragged, Any], Ragged]:
    def method(self: Ragged, other: Any, /) -> Ragged:
        if isinstance(other, Ragged):
            results = arithmetic.with_rows(name, self._rows(name), other._rows(name, "the other operand's offsets"))
            return self._with(results, other._values)
        if not isinstance(other, (ArrayLike, np.generic, *SCALAR_RANKS)):  # type: ignore[arg-type]
            return NotImplemented
        return self._with(arithmetic.with_constant(name, self._rows(name), other, reflected=reflected), other)

    method.__doc__ = "With a `Ragged` of equal offsets, or with what broadcasts against one row."
    return method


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
    __array_ufunc__ = None  # so that NumPy leaves an operator to the methods here

    def __init__(self, values: ArrayLike, offsets: IntegersLike) -> None:
        rows, bounds = _building.as_rows("Ragged", values), as_integers("Ragged", "offsets", offsets)
        if not len(bounds):
            raise ValueError("Ragged: offsets is empty; it must hold one integer more than there are sequences")
        if isinstance(bounds, np.ndarray):
            check_offsets("Ragged", "offsets", bounds, len(rows))
        self._values, self._offsets = wrap_like(rows, values, offsets), on_device(bounds)

    @classmethod
    def from_list(
        cls,
        arrays: Iterable[Any],
        *,
        capacity: int | None = None,
        max_length: int | None = None,
        dtype: Any = None,
    ) -> Ragged:
        """One sequence for each list or array, of any library, cut to ``max_length``.

        ``capacity`` is exact by default, and spare rows are 0. Dtypes are as `xp.asarray` gives them.

        >>> Ragged.from_list([[1, 2, 3], [], [4]], max_length=2).tolist()
        [[1, 2], [], [4]]
        """
        arrays = list(arrays)
        return cls._of(_building.from_list(arrays, capacity, max_length, dtype), *arrays)

    @classmethod
    def from_arrow(cls, column: Any, *, capacity: int | None = None) -> Ragged:
        """One sequence for each list of an Arrow array, chunked or not. It may hold no null.

        Lists within those lists become the axes of a row, so they must be equally long.
        """
        return cls._of(_building.from_arrow(column, capacity))

    @classmethod
    def from_lengths(cls, values: ArrayLike, lengths: IntegersLike) -> Ragged:
        """Cut ``values`` into sequences of the given lengths; rows left over are spare."""
        return cls._of(_building.from_lengths(values, lengths), values, lengths)

    @classmethod
    def from_padded(cls, padded: ArrayLike, lengths: IntegersLike, *, capacity: int | None = None) -> Ragged:
        """The first ``lengths[i]`` rows of each ``padded[i]``.

        ``capacity`` is exact by default, and B × width when the lengths are traced.
        """
        return cls._of(_building.from_padded(padded, lengths, capacity), padded, lengths)

    @classmethod
    def from_mask(cls, padded: ArrayLike, mask: ArrayLike, *, capacity: int | None = None) -> Ragged:
        """The rows of each ``padded[i]`` where the boolean ``mask[i]`` is true, in order.

        ``capacity`` is exact by default, and B × width when the mask is traced.
        """
        return cls._of(_building.from_mask(padded, mask, capacity), padded, mask)

    @classmethod
    def _of(cls, parts: _building.Parts, *arguments: Any) -> Ragged:
        return cls.tree_unflatten(None, (wrap_like(parts[0], *arguments), on_device(parts[1])))

    def _with(self, values: jax.Array, *arguments: Any) -> Ragged:
        return self.tree_unflatten(None, (wrap_like(values, self._values, *arguments), self._offsets))

    def _rows(self, function: str, argument: str = "the offsets") -> Rows:
        return Rows.checked(function, as_jax(function, "values", self._values), unwrap(self._offsets), argument)

    def _on_host(self, function: str) -> tuple[np.ndarray, np.ndarray]:
        if is_traced(rows := self._rows(function)):
            raise TypeError(f"{function}: the sequences are traced; call it outside jit and the other transformations")
        return np.asarray(rows.values), np.asarray(rows.offsets)

    @updated_in_place
    def values(self) -> Any:
        """The rows of all the sequences, and then the spare ones."""
        return self._values

    @property
    def offsets(self) -> Any:
        """Where each sequence starts, and where the last one ends, as int32. They are read-only."""
        return read_only_like(self._offsets, self._values, "it is the offsets of a Ragged", "make a new Ragged")

    @property
    def lengths(self) -> Any:
        """The number of rows in each sequence."""
        return wrap_like(lengths_of(self._offsets), self._values)

    @property
    def capacity(self) -> int:
        """The number of rows, the spare ones included."""
        return self._values.shape[self._offsets.ndim - 1]

    @property
    def dtype(self) -> DType:
        """That of the values."""
        return self._values.dtype

    @property
    def segment_ids(self) -> Any:
        """The sequence of each row, as int32. That of a spare row is ``len(self)``."""
        return wrap_like(editing.numbers(self._rows("segment_ids"), "segment_ids"), self._values)

    @property
    def positions(self) -> Any:
        """The place of each row in its sequence, as int32. That of a spare row is 0."""
        return wrap_like(editing.numbers(self._rows("positions"), "positions"), self._values)

    def with_values(self, values: ArrayLike) -> Ragged:
        """The same offsets with other rows, as many as there are now."""
        rows = _building.as_rows("with_values", values)
        if len(rows) != self.capacity:
            raise ValueError(f"with_values: values has shape {rows.shape}; it must have {self.capacity} rows")
        return self._with(rows, values)

    def astype(self, dtype: Any) -> Ragged:
        """The same sequences in another dtype."""
        return self._with(arithmetic.unary("astype", self._rows("astype"), as_dtype("astype", dtype)))

    def map(self, fn: Callable[[Any], ArrayLike]) -> Ragged:
        """The same sequences with ``fn(values)`` for values. ``fn`` must treat each row by itself.

        Spare rows reach neither the result, where they are 0, nor the gradient of anything that ``fn`` uses.

        >>> Ragged(jnp.array([1.0, 2.0, jnp.nan]), [0, 2]).map(lambda v: 10 * v).values.tolist()
        [10.0, 20.0, 0.0]
        """
        rows, given = unwrap(self._values), []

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
        return self._with(results, *given)

    def to_padded(self, width: int | None = None, *, fill: Any = 0) -> Any:
        """The sequences as one array of shape ``[B, width, ...]``, with ``fill`` after the end of each.

        ``width`` is the longest length by default, which needs concrete offsets.
        """
        return wrap_like(_building.to_padded(unwrap(self._values), self._offsets, width, fill), self._values, fill)

    def tolist(self) -> list[list[Any]]:
        """The sequences as nested lists of Python numbers."""
        values, offsets = self._on_host("tolist")
        return [values[start:end].tolist() for start, end in itertools.pairwise(offsets.tolist())]

    def to_arrow(self) -> Any:
        """The sequences as a ``pyarrow.ListArray``, with a list of fixed size for each axis of a row."""
        return _arrow.to_column(*self._on_host("to_arrow"))

    def filter(self, keep: Ragged | ArrayLike) -> Ragged:
        """The rows of each sequence for which ``keep`` is true, at the same capacity.

        ``keep`` has a boolean for each row: it is a `Ragged` of equal offsets, or an array of ``capacity``.

        >>> r = Ragged.from_list([[1, 0, 3], [0]])
        >>> r.filter(r != 0).tolist()
        [[1, 3], []]
        """
        flags = keep._rows("filter", "the offsets of keep") if isinstance(keep, Ragged) else keep
        return self._of(within.filtered(self._rows("filter"), flags), self._values, getattr(keep, "_values", keep))

    def take(self, ids: IntegersLike, *, capacity: int | None = None) -> Ragged:
        """The sequences that ``ids`` names, repeats too. An id of -1 is padding, and gives an empty sequence.

        ``capacity`` must be given if the ids or offsets are traced.

        >>> [sequence.tolist() for sequence in Ragged(jnp.arange(3), [0, 2, 3]).take([1, 0, 1, -1])]
        [[2], [0, 1], [2], []]
        """
        return self._of(editing.take(self._rows("take"), ids, capacity), self._values, ids)

    def shift(self, n: int, *, fill: Any = 0) -> Ragged:
        """Row ``i`` of each sequence gets its row ``i - n``, or ``fill`` if it has none."""
        return self._with(editing.shift(self._rows("shift"), n, fill), fill)

    def sum(self) -> Any:
        """The sum of each sequence's rows, ``[B, ...]``.

        >>> Ragged(jnp.arange(5), [0, 2, 2, 4]).sum().tolist()
        [1, 0, 5]
        """
        return wrap_like(pooling.reduce("sum", self._rows("sum")), self._values)

    def mean(self, *, empty: Any = 0) -> Any:
        """The mean of each sequence's rows, or ``empty`` if it has none."""
        return wrap_like(pooling.reduce("mean", self._rows("mean"), empty), self._values, empty)

    def max(self, *, empty: Any = None) -> Any:
        """The largest in each sequence, for each feature. By default an empty one gives the dtype's lowest value."""
        return wrap_like(pooling.reduce("max", self._rows("max"), empty), self._values, empty)

    def min(self, *, empty: Any = None) -> Any:
        """The smallest in each sequence, for each feature. By default an empty one gives the dtype's highest value."""
        return wrap_like(pooling.reduce("min", self._rows("min"), empty), self._values, empty)

    def argmax(self) -> Any:
        """The place in each sequence of its first largest row or NaN, for each feature, as int32; -1 if it is empty."""
        return wrap_like(pooling.place_of_extreme("max", self._rows("argmax")), self._values)

    def argmin(self) -> Any:
        """Like `argmax`, for the smallest."""
        return wrap_like(pooling.place_of_extreme("min", self._rows("argmin")), self._values)

    def softmax(self) -> Ragged:
        """The softmax along each sequence, for each feature.

        >>> Ragged(jnp.array([1000.0, 1000.0, 5.0]), [0, 2, 3]).softmax().values.tolist()
        [0.5, 0.5, 1.0]
        """
        return self._with(pooling.softmax("softmax", self._rows("softmax")))

    def log_softmax(self) -> Ragged:
        """The logarithm of `softmax`, which stays finite where that underflows."""
        return self._with(pooling.softmax("log_softmax", self._rows("log_softmax")))

    def broadcast(self, per_sequence: ArrayLike) -> Ragged:
        """These offsets, with ``per_sequence[i]`` in every row of sequence ``i``."""
        return self._with(pooling.broadcast(self._rows("broadcast"), per_sequence), per_sequence)

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", reflected=True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", reflected=True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", reflected=True)
    __and__, __rand__ = _operator("bitwise_and"), _operator("bitwise_and", reflected=True)
    __or__, __ror__ = _operator("bitwise_or"), _operator("bitwise_or", reflected=True)
    __xor__, __rxor__ = _operator("bitwise_xor"), _operator("bitwise_xor", reflected=True)
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __hash__ = object.__hash__  # Defining `==` would otherwise remove it.

    def __bool__(self) -> bool:
        """Whether there is any sequence. For booleans it raises, or `if r == s:` would always pass."""
        if self._values.dtype == bool:
            raise ValueError("a Ragged of booleans has no one truth value; use r.min().all() or r.max().any()")
        return len(self) > 0

    def __invert__(self) -> Ragged:
        return self._with(arithmetic.unary("bitwise_invert", self._rows("bitwise_invert")))

    def __neg__(self) -> Ragged:
        return self._with(arithmetic.unary("negative", self._rows("negative")))

    def __abs__(self) -> Ragged:
        return self._with(arithmetic.unary("abs", self._rows("abs")))

    def __matmul__(self, w: ArrayLike, /) -> Ragged:
        """Each row times a matrix or a vector."""
        return self._with(arithmetic.matmul(self._rows("matmul"), w), w)

    def __len__(self) -> int:
        return self._offsets.shape[-1] - 1

    def __getitem__(self, index: Any) -> Any:
        """One sequence for an integer; a `Ragged` for a slice, ids or a mask. Index and offsets must be concrete.

        Only Python's integers and slices count from the end: in an array of ids, -1 is padding, which `take` accepts.

        A second index works within each sequence, and also traced. ``r[:, a:b]`` is a `Ragged` of the same capacity,
        and ``r[:, i]`` an array ``[B, ...]``. A sequence with no place ``i`` raises, or if traced gives NaN for itself.

        >>> r = Ragged.from_list([[1, 2, 3], [4]])
        >>> r[:, 1:].tolist(), r[:, -1].tolist()
        ([[2, 3], []], [3, 4])
        """
        if isinstance(index, tuple):
            return self._within(index)
        if (ids := selected_ids("Ragged", index, self._offsets)) is not None:
            return self.take(ids)
        index = sequence_index("Ragged", index, self._offsets)
        start, end = np.asarray(self._offsets)[index : index + 2].tolist()
        return block(self._values, start, end, (end - start, *self._values.shape[1:]))

    def _within(self, index: tuple[Any, ...]) -> Any:
        if len(index) != 2:
            raise IndexError(
                f"Ragged: there are {len(index)} indices; there may be one for the sequences and one within them. "
                "For the axes of a row, use r.map(lambda rows: rows[:, ...])"
            )
        chosen = self if isinstance(index[0], slice) and index[0] == slice(None) else self[index[0]]
        if not isinstance(chosen, Ragged):
            return chosen[index[1]]
        if isinstance(index[1], slice):
            return self._of(within.sliced(chosen._rows("Ragged"), index[1]), chosen._values)
        return wrap_like(within.pick(chosen._rows("Ragged"), index[1]), chosen._values)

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
