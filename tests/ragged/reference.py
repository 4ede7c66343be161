"""Random batches, and what a float64 NumPy loop makes of them."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from apitensor import ragged
from tests.support import rounded

# Twice the unit roundoff of a 16-bit type, for the projection and the result; float32 is asked for at full precision.
TOLERANCE = {"float32": 4e-6, "bfloat16": 2**-7, "float16": 2**-10}


class Batch(NamedTuple):
    x: np.ndarray
    w: np.ndarray
    y: np.ndarray
    x_offsets: np.ndarray
    y_offsets: np.ndarray

    def on_device(self, dtype):
        return (*(jnp.asarray(a, dtype) for a in self[:3]), *map(jnp.asarray, self[3:]))

    def pairs(self):
        for i in range(len(self.x_offsets) - 1):
            yield slice(*self.x_offsets[i : i + 2]), slice(*self.y_offsets[i : i + 2])

    @property
    def size(self):
        return self.w.shape[1] * int(np.diff(self.x_offsets) @ np.diff(self.y_offsets))


def random_rows(rng, lengths, width, dtype, capacity=None):
    """Values whose spare rows are NaN, and offsets."""
    offsets = np.cumsum([0, *lengths], dtype=np.int32)
    values = np.full((offsets[-1] + 3 if capacity is None else capacity, width), np.nan)
    values[: offsets[-1]] = rounded(rng.standard_normal((offsets[-1], width)), dtype)
    return values, offsets


def random_batch(seed, x_lengths, y_lengths, *, hx=5, channels=2, hy=7, dtype="float32", capacities=(None, None)):
    rng = np.random.default_rng(seed)
    x, x_offsets = random_rows(rng, x_lengths, hx, dtype, capacities[0])
    y, y_offsets = random_rows(rng, y_lengths, hy, dtype, capacities[1])
    w = rounded(rng.standard_normal((hx, channels, hy)) / np.sqrt(max(hx * hy, 1)), dtype)
    return Batch(x, w, y, x_offsets, y_offsets)


def matrices(batch):
    return [np.einsum("ia,atb->tib", batch.x[xs], batch.w) @ batch.y[ys].T for xs, ys in batch.pairs()]


def flat(blocks, size):
    values = np.concatenate([np.zeros(0), *(block.ravel() for block in blocks)])
    return np.pad(values, (0, size - len(values)))


def gradients(batch, cotangent):
    """Of ``cotangent · values``, with respect to x, w and y."""
    dx, dw, dy = (np.zeros(a.shape) for a in batch[:3])
    start = 0
    for xs, ys in batch.pairs():
        x, y = batch.x[xs], batch.y[ys]
        shape = (batch.w.shape[1], len(x), len(y))
        g = cotangent[start : start + np.prod(shape)].reshape(shape)
        start += g.size
        gy = g @ y
        dx[xs] = np.einsum("tib,atb->ia", gy, batch.w, optimize=True)
        dw += np.einsum("ia,tib->atb", x, gy, optimize=True)
        dy[ys] = np.einsum("tij,tib->jb", g, np.einsum("ia,atb->tib", x, batch.w, optimize=True), optimize=True)
    return dx, dw, dy


def pooled(batch, ks, blocks=None):
    """The top-k means, and for a cotangent of them, the cotangent of the flat matrices."""
    blocks = matrices(batch) if blocks is None else blocks
    channels = batch.w.shape[1]
    means = np.zeros((len(batch.x), channels, len(ks)))
    ranks = [np.argsort(np.argsort(-block, axis=-1, kind="stable"), axis=-1) for block in blocks]
    for (xs, _), block, rank in zip(batch.pairs(), blocks, ranks, strict=True):
        for j, k in enumerate(ks):
            means[xs, :, j] = np.where(rank < k, block, 0).sum(-1).T / k

    def pull_back(cotangent):
        cotangent = cotangent.reshape(means.shape)
        spread = [
            sum((rank < k) * cotangent[xs, :, j].T[:, :, None] / k for j, k in enumerate(ks))
            for (xs, _), rank in zip(batch.pairs(), ranks, strict=True)
        ]
        return flat(spread, batch.size)

    return means.reshape(len(batch.x), channels * len(ks)), pull_back


def match(x, w, y, x_offsets, y_offsets, **options):
    options.setdefault("precision", "highest")
    return ragged.match_matrix(ragged.Ragged(x, x_offsets), w, ragged.Ragged(y, y_offsets), **options)


def numpy_maxsim(queries, query_offsets, documents, document_offsets, cotangent, candidates=None):
    """The scores, and the gradients of ``cotangent · scores``."""
    scores, dq, dd = np.full(cotangent.shape, -np.inf), np.zeros(queries.shape), np.zeros(documents.shape)
    for q, place in np.ndindex(cotangent.shape):
        if (d := place if candidates is None else candidates[q, place]) == -1:
            continue
        tokens, rows = slice(*query_offsets[q : q + 2]), slice(*document_offsets[d : d + 2])
        products = queries[tokens] @ documents[rows].T
        scores[q, place] = products.max(axis=1, initial=-np.inf).sum()
        if products.size:
            winners = rows.start + products.argmax(axis=1)
            dq[tokens] += cotangent[q, place] * documents[winners]
            np.add.at(dd, winners, cotangent[q, place] * queries[tokens])
    return scores, dq, dd


def numpy_best(scores, allowed, k):
    """The k best allowed scores of each row and their ids: NaN first, and ties to the lower id."""
    best, ids = np.full((len(scores), k), -np.inf), np.full((len(scores), k), -1)
    for q, (row, is_allowed) in enumerate(zip(scores, np.broadcast_to(allowed, scores.shape), strict=True)):
        order = np.lexsort((-np.nan_to_num(row, neginf=-np.inf, posinf=np.inf), ~np.isnan(row)))
        chosen = order[is_allowed[order]][:k]
        best[q, : len(chosen)], ids[q, : len(chosen)] = row[chosen], chosen
    return best, ids


def numpy_dequantized(rows, bits):
    """What rows become in an index."""
    if bits == 1:
        return np.where(rows < 0, -1, 1) * np.abs(rows).mean(1, keepdims=True)
    step = np.abs(rows).max(1, keepdims=True) / (2 ** (bits - 1) - 1)
    return np.round(rows / np.where(step > 0, step, 1)) * step
