"""What both models know about a word: its vector, how rare it is, and how long its text is."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import apitensor as xp
from apitensor import ragged
from apitensor.demo.bm25 import BM25
from apitensor.demo.corpus import Pair


def normal(rng: np.random.Generator, *shape: int, scale: float) -> xp.Array:
    return xp.asarray(rng.normal(scale=scale, size=shape).astype(np.float32))


def unit_vectors(embedding: xp.Array, words: xp.Array) -> Any:
    vectors = embedding[words]
    return vectors / xp.linalg.vector_norm(vectors, axis=-1, keepdims=True)


def rarities(words: Sequence[str], training_pairs: Sequence[Pair]) -> xp.Array:
    """How rare each word is among queries and among bodies, from -1 to 1: ``[words, 2]``."""
    sides = BM25([pair.query for pair in training_pairs]), BM25([pair.body for pair in training_pairs])
    idf = np.array([[side.idf(word) for side in sides] for word in words], np.float32)
    return xp.asarray(2 * idf / idf.max() - 1)


def log_lengths(texts: ragged.Ragged, *, for_rows_of: ragged.Ragged) -> Any:
    """A column with the logarithm of ``len(texts[i])``, roughly centred, in each row of ``for_rows_of[i]``."""
    return for_rows_of.broadcast(xp.log1p(texts.lengths.astype(xp.float32))[:, None] - 3).values
