"""How much a compressed index changes a ranking: ``python -m benchmarks.quality``. It needs torch and transformers.

Each of the demo's docstrings is searched for among all the function bodies, on the token embeddings of a pretrained
encoder, which is downloaded from Hugging Face.
"""

import argparse
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from apitensor import ragged
from apitensor.demo.corpus import Words, read_pairs

_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_BATCH, _TOP, _RERANKED = 32, 10, 100


def _embed(texts: Sequence[Words]) -> ragged.Ragged:
    """A unit vector for each token, in bfloat16."""
    import torch
    import transformers

    tokenizer, model = (kind.from_pretrained(_MODEL) for kind in (transformers.AutoTokenizer, transformers.AutoModel))
    order, rows = np.argsort([len(text) for text in texts]), {}
    for members in np.split(order, range(_BATCH, len(order), _BATCH)):
        batch = tokenizer([" ".join(texts[i]) for i in members], padding=True, truncation=True, return_tensors="pt")
        with torch.inference_mode():
            tokens = torch.nn.functional.normalize(model(**batch).last_hidden_state, dim=-1)
        rows |= {i: x[real].numpy() for i, x, real in zip(members, tokens, batch.attention_mask.bool(), strict=True)}
    return ragged.Ragged.from_list([rows[i] for i in range(len(texts))], dtype=jnp.bfloat16)


def _report(name: str, row_bytes: float, ids: Any, answers: np.ndarray, expected: Any) -> None:
    ids, expected = np.asarray(ids)[:, :_TOP], np.asarray(expected)[:, :_TOP]
    reciprocal_ranks = (ids == answers[:, None]) @ (1 / np.arange(1, _TOP + 1))
    overlap = (ids[:, :, None] == expected[:, None, :]).any(2).mean()
    print(f"| {name} | {row_bytes:.0f} | {reciprocal_ranks.mean():.3f} | {overlap:.3f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    parser.add_argument("--queries", type=int, default=500, metavar="N", help="drawn at random (default: %(default)s)")
    count = parser.parse_args().queries
    pairs = read_pairs(Path(sysconfig.get_path("stdlib")))
    answers = np.random.default_rng(0).permutation(len(pairs))[:count]
    queries, documents = _embed([pairs[i].query for i in answers]), _embed([pair.body for pair in pairs])
    print(f"{len(queries):,} queries, {len(documents):,} documents, {documents.capacity:,} rows\n")
    print(f"| index | bytes for a row | MRR@{_TOP} | overlap of the top {_TOP} |\n|---|---|---|---|")

    _, expected = ragged.maxsim_topk(queries, documents, _TOP)
    _report("bfloat16", documents.values[0].nbytes, expected, answers, expected)
    indexes = {bits: ragged.quantize(documents, bits=bits) for bits in (8, 4, 1)}
    sizes = {bits: index.nbytes / documents.capacity for bits, index in indexes.items()}
    for bits, index in indexes.items():
        _, ids = ragged.maxsim_topk(queries, index, _RERANKED)
        _report(f"{bits}-bit", sizes[bits], ids, answers, expected)
    order = jnp.argsort(ragged.maxsim(queries, indexes[8], candidates=ids), descending=True)
    reranked = jnp.take_along_axis(ids, order, axis=1)
    _report(f"1-bit, its best {_RERANKED} reranked at 8", sizes[1] + sizes[8], reranked, answers, expected)


if __name__ == "__main__":
    main()
