"""Ragged batches that all have one shape, so that one compiled program serves them all.

A *contest* is a row of pair numbers: the first pair's query is scored against the body of each, its own first.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

import apitensor as xp
from apitensor import ragged
from apitensor.demo.corpus import Pair, Words


class Batch(NamedTuple):
    """Word numbers: ``queries[i]`` is to be matched with ``bodies[i]``. Places left over hold empty sequences."""

    queries: ragged.Ragged
    bodies: ragged.Ragged


def draw_contests(pairs: int, candidates: int, rng: np.random.Generator) -> np.ndarray:
    """A contest for each pair, in order, against distinct rivals drawn at random: ``[pairs, candidates]``."""
    distances = [[0, *1 + rng.choice(pairs - 1, candidates - 1, replace=False)] for _ in range(pairs)]
    return (np.arange(pairs)[:, None] + distances) % pairs


class Packer:
    """Packs contests into batches with room for ``contests`` of average length."""

    def __init__(self, pairs: Sequence[Pair], vocabulary: Mapping[str, int], *, candidates: int, contests: int) -> None:
        def numbered(words: Words) -> np.ndarray:
            return np.array([vocabulary[word] for word in words], np.int32)

        self._queries = [numbered(pair.query) for pair in pairs]
        self._bodies = [numbered(pair.body) for pair in pairs]
        lengths = np.array([(len(pair.query), len(pair.body)) for pair in pairs])
        average, longest = (
            _needs(query, candidates, candidates * body) for query, body in (lengths.mean(0), lengths.max(0))
        )
        self._room = np.maximum(contests * average, longest).astype(int)
        # An empty sequence costs almost nothing, so rows are what should run out.
        self._room[0] = 2 * contests * candidates

    def pack(self, contests: Iterable[np.ndarray]) -> Iterator[Batch]:
        """The contests in order, with as many in each batch as fit."""
        taken: list[np.ndarray] = []
        used = np.zeros_like(self._room)
        for contest in contests:
            needs = _needs(len(self._queries[contest[0]]), len(contest), sum(len(self._bodies[i]) for i in contest))
            if any(used + needs > self._room):
                yield self._batch(taken)
                taken, used = [], np.zeros_like(used)
            taken.append(contest)
            used += needs
        if taken:
            yield self._batch(taken)

    def _batch(self, contests: Sequence[np.ndarray]) -> Batch:
        sequences, query_rows, body_rows = self._room.tolist()
        queries = [self._queries[contest[0]] for contest in contests for _ in contest]
        bodies = [self._bodies[i] for contest in contests for i in contest]
        return Batch(_ragged(queries, sequences, query_rows), _ragged(bodies, sequences, body_rows))


def _needs(query_length: float, candidates: int, body_rows: float) -> np.ndarray:
    """What one contest takes up: sequences, query rows and body rows."""
    return np.array([candidates, candidates * query_length, body_rows])


def _ragged(arrays: list[np.ndarray], sequences: int, capacity: int) -> ragged.Ragged:
    texts = ragged.Ragged.from_list([*arrays, *[arrays[0][:0]] * (sequences - len(arrays))], capacity=capacity)
    return texts.with_values(xp.asarray(texts.values))
