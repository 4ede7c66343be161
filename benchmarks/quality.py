"""How much a compressed index changes a ranking: ``python -m benchmarks.quality``.

Each of the demo's docstrings is searched for among all the function bodies, on the token embeddings of a pretrained
encoder, which is downloaded from Hugging Face. That needs the `examples` extra.
"""

import argparse
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import apitensor as xp
from apitensor import nn, ragged
from apitensor.demo.corpus import Words, read_pairs
from examples import bert

_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_CAPACITY, _COUNT, _TOP, _RERANKED = 2048, 128, 10, 100


def _embed(texts: Sequence[Words]) -> ragged.Ragged:
    """A unit vector for each token, in bfloat16."""
    encoder, tokenizer = bert.load(_MODEL)
    tokens = (tokenizer.encode(" ".join(text)).ids for text in texts)
    embed = jax.jit(lambda encoder, batch: encoder(batch).map(nn.normalize).astype(jnp.bfloat16))
    rows = []
    for batch, ids in ragged.batches(tokens, capacity=_CAPACITY, count=_COUNT, max_length=encoder.max_length):
        rows += np.split(np.asarray(embed(encoder, batch).values), np.asarray(batch.offsets)[1:])[: sum(ids >= 0)]
    return ragged.Ragged.from_list(rows)


def _report(name: str, row_bytes: float, ids: Any, answers: np.ndarray, expected: Any) -> None:
    ids, expected = np.asarray(ids)[:, :_TOP], np.asarray(expected)[:, :_TOP]
    reciprocal_ranks = (ids == answers[:, None]) @ (1 / np.arange(1, _TOP + 1))
    overlap = (ids[:, :, None] == expected[:, None, :]).any(2).mean()
    print(f"| {name} | {row_bytes:.0f} | {reciprocal_ranks.mean():.3f} | {overlap:.3f} |", flush=True)


def _compare(queries: ragged.Ragged, documents: ragged.Ragged, answers: np.ndarray) -> None:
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


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    parser.add_argument("--queries", type=int, default=500, metavar="N", help="drawn at random (default: %(default)s)")
    parser.add_argument("--documents", type=int, metavar="N", help="search only so many, with the queries' own")
    parser.add_argument(
        "--search",
        nargs="+",
        default=["auto"],
        choices=["auto", "xla", "pallas", "interpret"],
        help="a table for each of these implementations. The kernels round the queries, in the interpreter too",
    )
    arguments = parser.parse_args()
    pairs = read_pairs(Path(sysconfig.get_path("stdlib")))
    drawn = np.random.default_rng(0).permutation(len(pairs))[: arguments.documents]
    kept, asked = np.sort(drawn), drawn[: arguments.queries]
    queries, documents = _embed([pairs[i].query for i in asked]), _embed([pairs[i].body for i in kept])
    print(f"{len(queries):,} queries, {len(documents):,} documents, {documents.capacity:,} rows", flush=True)
    for name in arguments.search:
        print(f"\n{name}, on {jax.devices()[0].device_kind}:\n")
        with xp.implementation(name):
            _compare(queries, documents, kept.searchsorted(asked))


if __name__ == "__main__":
    main()
