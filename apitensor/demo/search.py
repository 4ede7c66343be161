"""``--search``: the functions that best match some words, from an 8-bit index of all the bodies."""

from collections.abc import Mapping, Sequence

import jax
import numpy as np

import apitensor as xp
from apitensor import ragged
from apitensor.demo.batches import Batch
from apitensor.demo.corpus import Pair, Words
from apitensor.demo.maxsim import MaxSim
from apitensor.demo.model import Params

_SHOWN = 5


def print_best(
    model: MaxSim, params: Params, pairs: Sequence[Pair], vocabulary: Mapping[str, int], query: Words
) -> None:
    def numbered(*texts: Words) -> ragged.Ragged:
        words = np.array([vocabulary[word] for text in texts for word in text], np.int32)
        return ragged.Ragged.from_lengths(xp.asarray(words), [len(text) for text in texts])

    queries, bodies = jax.jit(model.encode)(params, Batch(numbered(query), numbered(*(pair.body for pair in pairs))))
    index = ragged.quantize(bodies, bits=8)
    scores, ids = ragged.maxsim_topk(queries, index, _SHOWN)
    print(
        f'Best for "{" ".join(query)}" among {len(index):,} functions (an 8-bit index of {index.nbytes / 1e6:.1f} MB):'
    )
    for score, pair in zip(scores.tolist()[0], (pairs[number] for number in ids.tolist()[0]), strict=True):
        print(f"  {score:5.2f}  {pair.module}: {pair.name}")
