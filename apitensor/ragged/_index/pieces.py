"""The documents of an `Index`, in the order in which they were added, in a few pieces of one capacity.

A new document is written in place after the last. A deleted one is only marked, until enough are for a repacking to be
worth its time. Rows that are in use never change, so a search needs only the tuple of pieces that it began with.

A document's serial is its place among all, the dead ones included. A repacking renumbers the documents that it moves.

A piece holds a tenth to a fifth of the rows. That bounds the spare rows, and what a repacking needs at once, and leaves
a search few launches.
"""

import dataclasses
import functools
import itertools
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from apitensor._arithmetic import ceil_div, round_up
from apitensor._array.eager.size_buckets import bucket_of
from apitensor.ragged._index import rows
from apitensor.ragged._index.ids import Id
from apitensor.ragged._index.rows import Reader, RowFormat

_FEWEST_PIECES = 5  # on each device, of a large index
# A smaller index is one piece on each device, which grows eightfold, since every new layout compiles a search.
_SMALL_BYTES, _SMALL_GROWTH, _SMALL_SIZES = 2**24, 8, 3
_MOST_DEAD = 1 / 8  # of the rows, which a search still reads
_SLOT_GROUP = 32  # XLA then scores every piece in groups of one size, so equal documents get equal scores.


class Documents(NamedTuple):
    """On their way into a piece."""

    ids: Sequence[Id]
    lengths: np.ndarray
    read: Reader


@dataclasses.dataclass(frozen=True, eq=False)
class Piece:
    """A change makes a new `Piece`, which shares the two lists. Of those, only what lies past the end is written."""

    row_format: RowFormat
    capacity: int
    device: Any
    arrays: list[jax.Array]  # A write donates them, so they are used only under `Pieces.lock`.
    ids: list[Id]
    slots: int  # the number of documents that a search is compiled for
    first: int  # the serial of the document in slot 0
    offsets: np.ndarray
    alive: np.ndarray

    @property
    def used(self) -> int:
        return int(self.offsets[-1])

    @property
    def end(self) -> int:
        return self.first + len(self.alive)

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    @functools.cached_property
    def live_rows(self) -> int:
        return int(self.lengths.sum(where=self.alive))

    @functools.cached_property
    def live_count(self) -> int:
        return int(np.count_nonzero(self.alive))

    @functools.cached_property
    def tables(self) -> list[jax.Array]:
        """On the device, for each slot: the offsets, and whether a search may find it."""
        spare = 0, self.slots - len(self.alive)
        offsets = self.offsets.take(np.arange(self.slots + 1), mode="clip")
        return jax.device_put([offsets, np.pad(self.alive & (self.lengths > 0), spare)], self.device)

    def slots_of(self, serials: np.ndarray) -> np.ndarray:
        """Of those among the sorted serials of live documents that are here."""
        return serials[serials.searchsorted(self.first) : serials.searchsorted(self.end)] - self.first

    def without(self, serials: np.ndarray) -> "Piece":
        if not len(slots := self.slots_of(serials)):
            return self
        alive = self.alive.copy()
        alive[slots] = False
        return dataclasses.replace(self, alive=alive)

    def live_documents(self) -> Documents:
        slots = np.flatnonzero(self.alive)
        lengths = self.lengths[slots]
        distances = np.repeat(self.offsets[slots + 1] - np.cumsum(lengths, dtype=np.int32), lengths)

        def read(first: int, count: int, size: int) -> rows.Arrays:
            return rows.gather(self.arrays, np.arange(first, first + count) + distances[first : first + count], size)

        return Documents([self.ids[slot] for slot in slots.tolist()], lengths, read)


class Pieces:
    """One thread at a time may change it. Any may read `all` and `serials`, and launch programs, under `lock`."""

    def __init__(self, row_format: RowFormat, devices: Sequence[Any]) -> None:
        self.row_format, self.devices = row_format, devices
        self.all: tuple[Piece, ...] = ()
        self.serials: dict[Id, int] = {}  # of the live documents
        self.lock = threading.Lock()
        self._capacity = self._slots = 0  # of a new piece

    def serials_of(self, ids: Sequence[Id]) -> np.ndarray:
        """Of those that are there, sorted, and each once."""
        serials = np.fromiter(itertools.chain([-1], map(self.serials.get, ids, itertools.repeat(-1))), np.int64)
        serials.sort()
        return serials[1:][serials[1:] > serials[:-1]]

    def add(self, documents: Documents) -> None:
        """Write the documents, and then show them and hide those that they replace, in one step."""
        replaced = self.serials_of(documents.ids)
        self._insert(tuple(piece.without(replaced) for piece in self.all), documents, ())
        self._tidy()

    def delete(self, ids: Sequence[Id]) -> None:
        dead = self.serials_of(ids)
        pieces, removals = tuple(piece.without(dead) for piece in self.all), map(self.serials.pop, ids)
        with self.lock:
            self.all = pieces
            list(removals)  # Unlike a loop, a Ctrl-C cannot stop this halfway.
        del pieces  # A repacking frees each piece as it goes.
        self._tidy()

    def use(self, row_format: RowFormat) -> None:
        """Take another format, which only an index with no rows may."""
        if row_format != self.row_format:
            self.row_format = row_format
            self._capacity, self._slots = self._plan(np.zeros(0, np.int32))
            self.repack()

    def reserve(self, lengths: np.ndarray) -> None:
        """Before documents of these lengths come, move to larger pieces if the index will have outgrown its own."""
        if self.all and self.all[-1].used + lengths.sum() <= self.all[-1].capacity:
            return
        capacity, slots = self._plan(lengths)
        if capacity > self._capacity or not self.all:
            self._capacity, self._slots = capacity, slots
            self.repack()

    def _tidy(self) -> None:
        """Repack if many documents are dead. Each counts as one row more, so that empty ones count too."""
        held = sum(piece.used + len(piece.alive) for piece in self.all)
        if held - sum(piece.live_rows + piece.live_count for piece in self.all) > held * _MOST_DEAD:
            capacity, slots = self._plan(np.zeros(0, np.int32))
            if 2 * capacity < self._capacity:
                self._capacity, self._slots = capacity, slots
            self.repack()

    def repack(self) -> None:
        """Drop the dead documents. The index is whole after each piece, and that piece's memory is free."""
        done, layout = 0, (self._capacity, self.row_format)
        while done < len(self.all) and self.all[done].alive.all():
            if (self.all[done].capacity, self.all[done].row_format) != layout:
                break
            done += 1
        while done < len(self.all):
            done = self._insert(self.all[:done], self.all[done].live_documents(), self.all[done + 1 :])

    def _insert(self, pieces: tuple[Piece, ...], documents: Documents, rest: tuple[Piece, ...]) -> int:
        """Make the index ``pieces``, then the documents, then ``rest``. Returns the number of pieces before those."""
        serial = pieces[-1].end if pieces else 0
        offsets, first = np.concatenate([[0], np.cumsum(documents.lengths, dtype=np.int64)]), 0
        while first < len(documents.ids):
            if not pieces or pieces[-1].used + documents.lengths[first] > pieces[-1].capacity:
                pieces += (self._new_piece(self.devices[len(pieces) % len(self.devices)], serial + first),)
            last = pieces[-1]
            end = int(offsets.searchsorted(offsets[first] + last.capacity - last.used, side="right")) - 1
            self._copy(documents.read, int(offsets[first]), int(offsets[end] - offsets[first]), last)
            last.ids[len(last.alive) :] = documents.ids[first:end]
            ends = (offsets[first + 1 : end + 1] - offsets[first] + last.used).astype(np.int32)
            last = dataclasses.replace(
                last,
                slots=bucket_of(len(last.ids), last.slots),
                offsets=np.concatenate([last.offsets, ends]),
                alive=np.concatenate([last.alive, np.ones(end - first, bool)]),
            )
            pieces, first = (*pieces[:-1], last), end
        additions = zip(documents.ids, itertools.count(serial))
        with self.lock:
            self.all = pieces + rest
            self.serials.update(additions)
        return len(pieces)

    def _copy(self, read: Reader, first: int, count: int, piece: Piece) -> None:
        size = piece.row_format.chunk_size(count)
        for done in range(0, count, size):
            chunk = read(first + done, min(size, count - done), size)
            with self.lock:
                rows.write(piece.arrays, chunk, piece.used + done, min(size, count - done))
            if size > rows.SMALLEST_CHUNK:  # Chunks that wait in JAX's queue would take memory.
                jax.block_until_ready(piece.arrays)

    def _new_piece(self, device: Any, first: int) -> Piece:
        arrays = rows.allocate(self.row_format, self._capacity, device)
        tables = np.zeros(1, np.int32), np.zeros(0, bool)
        return Piece(self.row_format, self._capacity, device, arrays, [], self._slots, first, *tables)

    def _plan(self, coming: np.ndarray) -> tuple[int, int]:
        """The capacity and the slots of a piece, for the live documents and for more of these lengths."""
        lengths = np.concatenate([coming, *(piece.lengths[piece.alive] for piece in self.all)])
        total = int(lengths.sum(dtype=np.int64))
        share, small = ceil_div(total, len(self.devices)), bucket_of(_SMALL_BYTES // self.row_format.row_bytes)
        capacity = bucket_of(min(share, small), max(small // _SMALL_GROWTH ** (_SMALL_SIZES - 1), 1), _SMALL_GROWTH)
        capacity = max(capacity, bucket_of(share // (2 * _FEWEST_PIECES)), bucket_of(int(lengths.max(initial=0))))
        # An empty slot costs a search little, and running out of slots compiles it again.
        expected = capacity * np.count_nonzero(lengths) // max(total, 1)
        slots = int(expected + expected // 16 + 4 * expected**0.5) + 1
        return capacity, round_up(slots, max(_SLOT_GROUP, bucket_of(slots) // 64))
