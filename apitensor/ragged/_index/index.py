"""`Index`."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from apitensor._array.arguments.checks import as_count
from apitensor._array.dtypes import DType
from apitensor._array.eager.size_buckets import bucket_of
from apitensor._array.execution import is_traced, put
from apitensor._array.staging import is_staged
from apitensor._descriptions.search import PADDING
from apitensor.ragged._checks import check_sequences
from apitensor.ragged._index import rows, search
from apitensor.ragged._index.ids import Id, as_id, as_ids, check_distinct, check_kind, check_range
from apitensor.ragged._index.pieces import Documents, Pieces
from apitensor.ragged._quantized.quantized import as_bits
from apitensor.ragged._ragged import Ragged


class Index:
    """Documents under ids of your own, to add to, delete from and search by late interaction.

    Rows of ``width`` features are kept as `quantize` gives them, at 8, 4 or 1 ``bits``. With None they keep their own
    dtype, which the first documents decide. With several ``devices``, the documents are dealt out among them.

    It is a mutable object for eager code, and no pytree. Threads may share it: a search sees each change whole or not
    at all. A call that is refused changes nothing. `xp.save` and `xp.load` take it, and ``like`` gives the devices.

    >>> index = Index(2, bits=None)
    >>> index.add(Ragged.from_list([[[1.0, 0.0]], [[0.0, 2.0], [3.0, 0.0]]]), ["a", "b"])
    >>> index.search(Ragged.from_list([[[1.0, 1.0]]]), 5)
    ([[3.0, 1.0]], [['b', 'a']])
    """

    def __init__(self, width: int, *, bits: int | None = 8, devices: Sequence[Any] | None = None) -> None:
        bits = None if bits is None else as_bits("Index", bits)
        self._pieces = Pieces(rows.RowFormat(as_count("Index", "width", width, 1), bits), _as_devices(devices))
        self._changing = threading.Lock()  # held through a whole change, while searches go on

    @property
    def width(self) -> int:
        """The number of features in a row."""
        return self._pieces.row_format.width

    @property
    def bits(self) -> int | None:
        """Of each feature, or None if rows are not compressed."""
        return self._pieces.row_format.bits

    @property
    def nbytes(self) -> int:
        """The memory that it holds on its devices, with the room for more documents."""
        return sum(x.capacity * x.row_format.row_bytes + 5 * x.slots + 4 for x in self._pieces.all)

    def add(self, documents: Ragged, ids: Iterable[Id]) -> None:
        """Add one document for each id. Ids are all integers or all strings.

        A document whose id is there replaces the old one, and counts as added now. An empty document is kept, but never
        found. The id -1 is padding, as `batches` gives it: its document must be empty, and is left out.
        """
        values, _, offsets = _concrete_rows("add", "documents", documents)
        names, lengths = as_ids("add", "ids", ids), np.diff(offsets)
        if len(names) != len(lengths):
            raise ValueError(f"add: there are {len(lengths)} documents and {len(names)} ids; each needs one id")
        if values.shape[1] != self.width:
            which = f"document {names[0]!r} has" if names else "the documents have"
            raise ValueError(f"add: {which} rows of width {values.shape[1]}; the index has width {self.width}")
        if PADDING in names:
            is_real = np.array([name != PADDING for name in names])
            if (filled := np.flatnonzero(~is_real & (lengths > 0))).size:
                raise ValueError(f"add: ids[{filled[0]}] is -1, which is padding, but its document is not empty")
            names, lengths = list(itertools.compress(names, is_real)), lengths[is_real]
        check_range("add", names)
        check_distinct("add", names)
        values = rows.staged(values)
        with self._changing:
            check_kind("add", names, self._pieces.serials)
            row_format = self._format_for(values.dtype, names) if offsets[-1] else self._pieces.row_format
            if (bad := rows.first_bad_row(values, int(offsets[-1]), row_format.dtype)) is not None:
                place = int(np.cumsum(lengths).searchsorted(bad, side="right"))
                raise ValueError(
                    f"add: row {bad - lengths[:place].sum()} of document {names[place]!r} holds NaN or infinity, or a "
                    f"number too large for {row_format.dtype}; every row must be finite"
                )
            if names:
                self._pieces.use(row_format)
                self._pieces.reserve(lengths)
                self._pieces.add(Documents(names, lengths, rows.encoding_reader(values, row_format)))

    def delete(self, ids: Iterable[Id]) -> None:
        """Remove the documents with these ids, each of which must be there. -1 is padding, and is skipped."""
        _check_eager("delete")
        names = [name for name in as_ids("delete", "ids", ids) if name != PADDING]
        check_distinct("delete", names)
        with self._changing:
            check_kind("delete", names, self._pieces.serials)
            if (unknown := next((name for name in names if name not in self._pieces.serials), None)) is not None:
                raise KeyError(f"delete: no document has the id {unknown!r}")
            self._pieces.delete(names)

    def search(
        self, queries: Ragged, k: int, *, allowed: Iterable[Id] | None = None
    ) -> tuple[list[list[float]], list[list[Id]]]:
        """The `maxsim` scores and the ids of each query's best documents: ``k`` at most, best first.

        Ties go to the document added first. Only the ids in ``allowed`` are found, and if those are few, only their
        documents are read. It may name ids that are not there.
        """
        checked = values, _, offsets = _concrete_rows("search", "queries", queries)
        k, names = as_count("search", "k", k, 1), None if allowed is None else as_ids("search", "allowed", allowed)
        if values.shape[1] != self.width:
            raise ValueError(f"search: queries have width {values.shape[1]}; the index has width {self.width}")
        with self._pieces.lock:
            check_kind("search", names or (), self._pieces.serials)
            pieces, serials = self._pieces.all, None if names is None else self._pieces.serials_of(names)
            groups = search.launch(pieces, checked, k, serials)
        if not (is_finite := np.isfinite(np.asarray(values)[: offsets[-1]])).all():  # while the devices work
            query = offsets.searchsorted(is_finite.all(1).argmin(), side="right") - 1
            raise ValueError(f"search: query {query} holds NaN or infinity; every row must be finite")
        return search.results(pieces, groups, k)

    def __getitem__(self, id: Id) -> jax.Array:
        """A document's rows, as a search sees them."""
        _check_eager("Index")
        name = as_id("Index", "the id", id)
        with self._pieces.lock:
            if name not in self._pieces.serials:
                raise KeyError(f"Index: no document has the id {name!r}")
            serials = self._pieces.serials_of([name])
            ((piece, slot),) = [(piece, slot) for piece in self._pieces.all for slot in piece.slots_of(serials)]
            places = np.arange(*piece.offsets[slot : slot + 2])
            chunk = rows.gather(piece.arrays, places, bucket_of(len(places), rows.SMALLEST_CHUNK))
        return put("Index", np.asarray(rows.decoded(chunk, piece.row_format))[: len(places)], copy=True)

    def __contains__(self, id: Id) -> bool:
        name = as_id("Index", "the id", id)
        with self._pieces.lock:
            return name in self._pieces.serials

    def __iter__(self) -> Iterator[Id]:
        """The ids that are there now, in the order of adding."""
        return itertools.chain(*(itertools.compress(x.ids, x.alive.tolist()) for x in self._pieces.all))

    def __len__(self) -> int:
        return sum(piece.live_count for piece in self._pieces.all)

    def __repr__(self) -> str:
        return f"<Index of {len(self):,} documents, width={self.width}, bits={self.bits}>"

    def _format_for(self, dtype: DType, names: list[Id]) -> rows.RowFormat:
        present = self._pieces.row_format
        if present.bits is not None:
            return present
        if not any(piece.used for piece in self._pieces.all):
            return present._replace(dtype=dtype)
        if dtype != present.dtype and dtype.itemsize >= present.dtype.itemsize:
            raise TypeError(
                f"add: document {names[0]!r} has dtype {dtype}, and the index holds {present.dtype}; "
                f"to round it, pass documents.astype({present.dtype.name!r})"
            )
        return present


def _as_devices(devices: Any) -> list[Any]:
    if devices is None:
        with jax.core.eval_context():
            return list(jax.device_put(np.False_).devices())[:1]
    local = list(np.ravel(devices))
    if not local or len(set(local)) < len(local) or not all(isinstance(x, jax.Device) for x in local):
        raise ValueError(f"Index: devices is {devices!r}; it must list distinct devices, as jax.local_devices() does")
    if foreign := [x for x in local if x.process_index != jax.process_index()]:
        raise ValueError(f"Index: {foreign[0]} belongs to another process; choose from jax.local_devices()")
    return local


def _check_eager(function: str, *operands: Any) -> None:
    if is_staged() or is_traced(operands):
        raise TypeError(
            f"{function}: an Index is for eager code; inside jit, vmap or grad, use maxsim_topk on a Quantized"
        )


def _concrete_rows(function: str, argument: str, sequences: Ragged) -> search.Sequences:
    values, offsets = check_sequences(function, argument, sequences)
    _check_eager(function, values, offsets)
    return search.Sequences(values, offsets, np.asarray(offsets))
