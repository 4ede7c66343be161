"""The default model: embedding → `match_topk` → scorer, trained against rivals drawn at random."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import apitensor as xp
from apitensor import nn, ragged
from apitensor.demo.batches import Batch
from apitensor.demo.corpus import Pair
from apitensor.demo.features import log_lengths, normal, rarities, unit_vectors

# Tuned on the training modules alone, with a sixth of their pairs set aside.
_WIDTH = 64
_CHANNELS = 2
_KS = (1, 2, 4)
_HIDDEN = 32
# Adam moves every number at about one speed. These scales slow the two parts that could learn the pairs by heart.
_EMBEDDING_SCALE = 6.0
_BILINEAR_SCALE = 1 / 64


class Params(NamedTuple):
    embedding: Any  # [words, width], for queries and bodies alike
    bilinear: Any  # [width, channels, width]: how each channel departs from the cosine
    hidden: Any  # [features, hidden]
    hidden_bias: Any  # [hidden]
    output: Any  # [hidden]


class TopK:
    """Scores a body by how well it matches each word of the query, and by how rare that word is."""

    candidates = 8
    queries_per_batch = 32
    learning_rate = 0.01

    def __init__(self, words: Sequence[str], training_pairs: Sequence[Pair]) -> None:
        self._rarity = rarities(words, training_pairs)

    def init(self, rng: np.random.Generator) -> Params:
        words, sides = self._rarity.shape
        return Params(
            embedding=normal(rng, words, _WIDTH, scale=_EMBEDDING_SCALE),
            bilinear=normal(rng, _WIDTH, _CHANNELS, _WIDTH, scale=0.1),
            hidden=normal(rng, _CHANNELS * len(_KS) + sides + 1, _HIDDEN, scale=0.5),
            hidden_bias=xp.zeros(_HIDDEN, dtype=xp.float32),
            output=normal(rng, _HIDDEN, scale=0.05),
        )

    def score(self, params: Params, batch: Batch) -> xp.Array:
        def score_words(features: xp.Array) -> Any:
            return nn.relu(features @ params.hidden, bias=params.hidden_bias) @ params.output

        best = ragged.match_topk(*_operands(params, batch), _KS)
        # A long body holds a good match for any word by chance, so the scorer is told its length.
        length = log_lengths(batch.bodies, for_rows_of=best)
        features = xp.concat([4 * best.values - 2, self._rarity[batch.queries.values], length], axis=1)
        return best.with_values(features).map(score_words).sum()

    def choices(self, params: Params, batch: Batch) -> tuple[xp.Array, xp.Array]:
        scores = self.score(params, batch).reshape((-1, self.candidates))
        return scores, scores[:, 0]

    def match(self, params: Params, batch: Batch) -> ragged.Matches:
        return ragged.match_matrix(*_operands(params, batch))


def _operands(params: Params, batch: Batch) -> tuple[ragged.Ragged, xp.Array, ragged.Ragged]:
    queries, bodies = (texts.map(lambda words: unit_vectors(params.embedding, words)) for texts in batch)
    # Near the cosine, a word matches itself even if training never saw it.
    w = xp.eye(_WIDTH, dtype=xp.float32)[:, None, :] + _BILINEAR_SCALE * params.bilinear
    return queries, w, bodies
