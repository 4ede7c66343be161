"""`batches`: any stream of sequences, in batches of one shape."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from apitensor._array.arguments.checks import as_count
from apitensor._descriptions.search import PADDING
from apitensor.ragged import _arrow, _sources
from apitensor.ragged._offsets import check_count, dtype_of_rows
from apitensor.ragged._ragged import Ragged
from apitensor.ragged._resize import joined


def batches(
    sequences: Iterable[Any], *, capacity: int, count: int, max_length: int | None = None
) -> Iterator[tuple[Ragged, np.ndarray]]:
    """Cut ``sequences`` into batches of ``capacity`` rows and ``count`` sequences, so that one program serves them all.

    They are read lazily and in order, and may be what `Ragged.from_list` takes, or an Arrow column. With each batch
    come its ``ids``: each sequence's place in the input, and -1 for the empty ones that fill the batch up. A sequence
    of more than ``capacity`` rows raises, unless ``max_length`` cuts it.

    >>> [(batch.tolist(), ids.tolist()) for batch, ids in batches([[1, 2, 3], [4], [5]], capacity=4, count=2)]
    [([[1, 2, 3], [4]], [0, 1]), ([[5], []], [2, -1])]
    """
    capacity, count = as_count("batches", "capacity", capacity, 1), as_count("batches", "count", count, 1)
    check_count("batches", "the capacity", capacity)
    most = None if max_length is None else as_count("batches", "max_length", max_length)
    is_arrow = _arrow.is_column(sequences) and hasattr(sequences, "type")  # A pandas column needs no pyarrow.
    source = _of_column(sequences) if is_arrow else iter(sequences)
    return _filled(_groups(source, capacity, count, most), capacity, count)


def _of_column(column: Any) -> Iterator[np.ndarray]:
    for values, lengths in _arrow.chunks("batches", column):
        ends = itertools.accumulate(map(int, lengths), initial=0)
        yield from (values[start:end] for start, end in itertools.pairwise(ends))


def _groups(sequences: Iterator[Any], capacity: int, count: int, most: int | None) -> Iterator[list[Any]]:
    """The sequences of each batch. They are copies, since a reader may use its buffer again."""
    group: list[Any] = []
    rows = 0
    for place, sequence in enumerate(sequences):
        if type(sequence) is list:
            sequence = sequence[:most]
        else:
            sequence = np.asarray(_sources.as_array("batches", f"sequence {place}", sequence))[:most].copy()
        if len(sequence) > capacity:
            raise ValueError(
                f"batches: sequence {place} has {len(sequence)} rows, and capacity is {capacity}; raise that, or cut "
                "the sequences with a max_length of no more"
            )
        if rows + len(sequence) > capacity:
            yield group
            group, rows = [], 0
        group.append(sequence)
        rows += len(sequence)
        if len(group) == count:
            yield group
            group, rows = [], 0
    if group:
        yield group


def _filled(groups: Iterator[list[Any]], capacity: int, count: int) -> Iterator[tuple[Ragged, np.ndarray]]:
    first, parts = 0, list[Any]()
    for group in groups:
        places, spare = range(first, first + len(group)), count - len(group)
        offsets = np.cumsum([0, *map(len, group), *[0] * spare])
        if offsets[-1] or not parts:
            parts = _sources.as_parts("batches", [f"sequence {place}" for place in places], group)
        else:  # Empty lists say nothing of the rows, so these are like the last batch's.
            parts = [np.zeros((0, *parts[0].shape[1:]), dtype_of_rows(parts))]
        batch = Ragged._of((joined("batches", parts, capacity, dtype_of_rows(parts)), offsets))
        yield batch, np.array([*places, *[PADDING] * spare])
        first = places.stop
