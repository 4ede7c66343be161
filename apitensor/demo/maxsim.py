"""``--model maxsim``: each side is encoded by itself and scored by `maxsim`, as in ColBERT, with in-batch negatives."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import apitensor as xp
from apitensor import nn, ragged
from apitensor.demo.batches import Batch
from apitensor.demo.corpus import Pair
from apitensor.demo.features import log_lengths, normal, rarities, unit_vectors

# Tuned on the training modules alone, with a sixth of them set aside.
_WIDTH = 64
_HIDDEN = 32
_EMBEDDING_SCALE = 16.0  # Adam moves every number at about one speed, so large ones are slow to learn pairs by heart.


class Weigher(NamedTuple):
    """A network that gives a word's vector its length."""

    hidden: Any  # [features, hidden]
    hidden_bias: Any  # [hidden]
    output: Any  # [hidden]


class Params(NamedTuple):
    embedding: Any  # [words, width], for queries and bodies alike
    queries: Weigher
    bodies: Weigher


class MaxSim:
    """Scores a body by the sum of each query word's best product with a word of that body."""

    candidates = 1  # The rivals are the bodies of the batch's other queries.
    queries_per_batch = 48
    learning_rate = 0.01

    def __init__(self, words: Sequence[str], training_pairs: Sequence[Pair]) -> None:
        self._rarity = rarities(words, training_pairs)

    def init(self, rng: np.random.Generator) -> Params:
        words, sides = self._rarity.shape

        def weigher() -> Weigher:
            hidden, output = normal(rng, sides + 1, _HIDDEN, scale=0.5), normal(rng, _HIDDEN, scale=0.05)
            return Weigher(hidden, xp.zeros(_HIDDEN, dtype=xp.float32), output)

        return Params(normal(rng, words, _WIDTH, scale=_EMBEDDING_SCALE), weigher(), weigher())

    def score(self, params: Params, batch: Batch) -> xp.Array:
        return ragged.maxsim(*self.encode(params, batch), paired=True)

    def choices(self, params: Params, batch: Batch) -> tuple[xp.Array, xp.Array]:
        # A place left over holds an empty body, which scores -inf and so is no rival.
        scores = ragged.maxsim(*self.encode(params, batch))
        return scores, xp.asarray(xp.linalg.diagonal(scores))

    def match(self, params: Params, batch: Batch) -> ragged.Matches:
        queries, bodies = self.encode(params, batch)
        return ragged.match_matrix(queries, xp.eye(_WIDTH, dtype=xp.float32)[:, None, :], bodies)

    def encode(self, params: Params, batch: Batch) -> tuple[ragged.Ragged, ragged.Ragged]:
        def encode(texts: ragged.Ragged, weigher: Weigher) -> ragged.Ragged:
            features = xp.concat([self._rarity[texts.values], log_lengths(texts, for_rows_of=texts)], axis=1)
            weights: Any = nn.softplus(nn.relu(features @ weigher.hidden, bias=weigher.hidden_bias) @ weigher.output)
            # Spare rows hold a real word's number, so they are finite, and `maxsim` gives them no gradient.
            return texts.with_values(weights[:, None] * unit_vectors(params.embedding, texts.values))

        return encode(batch.queries, params.queries), encode(batch.bodies, params.bodies)
