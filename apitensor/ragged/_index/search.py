"""Searching the pieces of an `Index`. One program on each device scores its pieces and picks the best of them all."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from apitensor._array.dtypes import int32
from apitensor._array.eager.size_buckets import bucket_of
from apitensor._descriptions.ranking import from_key, to_key
from apitensor._descriptions.search import PADDING
from apitensor.ragged._index.ids import Id
from apitensor.ragged._index.pieces import Piece
from apitensor.ragged._index.rows import RowFormat
from apitensor.ragged._maxsim.best import largest_keys
from apitensor.ragged._maxsim.functions import maxsim
from apitensor.ragged._programs import execute_bounded
from apitensor.ragged._quantized.quantized import Quantized
from apitensor.ragged._ragged import Ragged
from apitensor.ragged._size_buckets import tight_bucket

_MOST_GATHERED = 1 / 8  # of the documents. For more, a scan of all is quicker, since it serves many queries at once.
_FEWEST_CANDIDATES, _FEWEST_PLACES = 32, 16
# Queries go in groups, for which the kernels hold a maximum for each token and each document of a piece.
_FEWEST_TOKENS, _MOST_TOKENS, _MAXIMA_BYTES = 32, 2048, 2**27
# What was found, by the bytes of a score: a key by which the best sorts first, the piece, the slot and the score.
_RECORDS = {size: np.dtype(f"i{size}, i{size}, i{size}, f{size}") for size in (4, 8)}


def launch(
    pieces: Sequence[Piece], tokens: np.ndarray, offsets: np.ndarray, k: int, allowed: np.ndarray | None
) -> list[tuple[int, list[jax.Array]]]:
    """For each group of queries, their number and each device's `_search`. ``allowed`` is from `serials_of`."""
    by_device: dict[Any, dict[int, Piece]] = {}
    for number, piece in enumerate(pieces):
        if piece.used:
            by_device.setdefault(piece.device, {})[number] = piece
    is_few = allowed is not None and len(allowed) <= _MOST_GATHERED * sum(piece.live_count for piece in pieces)
    shares, widest = [], 1
    for own in by_device.values():
        operands: list[Any] = [x for piece in own.values() for x in (*piece.arrays, *piece.tables)]
        if allowed is not None:
            operands.append(_chosen(list(own.values()), allowed, is_few))
        widest = max(widest, operands[-1].shape[1] if is_few else max(piece.slots for piece in own.values()))
        options = {"numbers": tuple(own), "row_format": own[min(own)].row_format, "k": bucket_of(k, _FEWEST_PLACES)}
        shares.append((operands, options))
    # A kernel takes as long for one token as for 32, so a GPU need not compile for fewer.
    fewest = _FEWEST_TOKENS if any(device.platform != "cpu" for device in by_device) else 8
    most = min(_MOST_TOKENS, bucket_of(_MAXIMA_BYTES // (8 * widest), _FEWEST_TOKENS))
    return [
        (count, [execute_bounded(_search, (*queries, *operands), options) for operands, options in shares])
        for count, queries in _groups(tokens, offsets, fewest, most)
    ]


def results(
    pieces: Sequence[Piece], groups: list[tuple[int, list[jax.Array]]], k: int
) -> tuple[list[list[float]], list[list[Id]]]:
    """Wait for the devices, and merge what they found. Pieces and slots are in the order of adding."""
    all_scores: list[list[float]] = []
    all_ids: list[list[Id]] = []
    for count, searches in groups:
        found = [x.view(_RECORDS[x.itemsize])[:count, :, 0].tolist() for x in map(np.asarray, searches)]
        for query in range(count):
            best = [x for x in sorted([x for own in found for x in own[query]])[:k] if x[1] != PADDING]
            all_scores.append([score for _, _, _, score in best])
            all_ids.append([pieces[number].ids[slot] for _, number, slot, _ in best])
    return all_scores, all_ids


def _chosen(pieces: list[Piece], allowed: np.ndarray, is_few: bool) -> np.ndarray:
    """A row of candidates for each piece, or else a mask over the slots of all."""
    each = [piece.slots_of(allowed) for piece in pieces]
    if not is_few:
        return np.concatenate([np.bincount(own, minlength=x.slots) > 0 for own, x in zip(each, pieces, strict=True)])
    candidates = np.full((len(pieces), bucket_of(max(map(len, each)), _FEWEST_CANDIDATES)), PADDING, int32)
    for row, slots in zip(candidates, each, strict=True):
        row[: len(slots)] = slots
    return candidates


def _groups(tokens: np.ndarray, offsets: np.ndarray, fewest: int, most: int) -> Iterator[tuple[int, Any]]:
    """Values and offsets for about ``most`` tokens at a time, in size buckets. With each, the real queries' count."""
    first = 0
    while first < len(offsets) - 1:
        end = int(offsets.searchsorted(int(offsets[first]) + most, side="right")) - 1
        end = max(first + 1, min(end, first + max(most // _FEWEST_TOKENS, 1)))
        own = tokens[offsets[first] : offsets[end]]
        values = np.zeros((tight_bucket(max(len(own), fewest)), tokens.shape[1]), tokens.dtype)
        values[: len(own)] = own
        bounds = (offsets[first : end + 1] - offsets[first]).take(np.arange(bucket_of(end - first) + 1), mode="clip")
        yield end - first, (values, bounds.astype(int32))
        first = end


@jax.jit  # so that pieces of one shape are traced and lowered once
def _keys(queries: Ragged, documents: Any, mask: jax.Array, candidates: jax.Array | None) -> jax.Array:
    if candidates is not None:
        mask = mask[candidates] & (candidates != PADDING)
        candidates = jnp.broadcast_to(candidates, (len(queries), len(candidates)))
    keys = to_key(maxsim(queries, documents, candidates=candidates))
    return jnp.where(mask[None], keys, jnp.iinfo(keys.dtype).min)


def _search(*operands: jax.Array, numbers: tuple[int, ...], row_format: RowFormat, k: int) -> jax.Array:
    """From the queries, the arrays and tables of the pieces with these ``numbers``, and perhaps the `_chosen`.

    The result is ``[queries, k]`` `_RECORDS` in the host's memory. A transfer after the program would take a GPU as
    long as the search does.
    """
    (width, bits, _), rest = row_format, iter(operands[2:])
    pieces = [[next(rest) for _ in range(len(row_format.parts) + 2)] for _ in numbers]
    queries, chosen = Ragged.tree_unflatten(None, operands[:2]), next(rest, None)
    candidates = chosen if chosen is not None and chosen.ndim == 2 else None

    def documents(arrays: Any) -> Ragged | Quantized:
        return Ragged.tree_unflatten(None, arrays) if bits is None else Quantized.tree_unflatten((bits, width), arrays)

    each = [
        _keys(queries, documents(arrays), mask, None if candidates is None else candidates[index])
        for index, (*arrays, mask) in enumerate(pieces)
    ]
    keys, nothing = jnp.concatenate(each, axis=1), jnp.iinfo(each[0].dtype).min
    if chosen is not None and candidates is None:
        keys = jnp.where(chosen[None], keys, nothing)
    keys, places = largest_keys(keys, k=min(k, keys.shape[1]))
    starts = jnp.array([0, *itertools.accumulate(x.shape[1] for x in each[:-1])], int32)
    own = jnp.searchsorted(starts, places, side="right", method="compare_all") - 1
    slots = places - starts[own] if candidates is None else candidates.ravel()[places]
    fields = ~keys, jnp.where(keys > nothing, jnp.array(numbers, int32)[own], PADDING), slots
    records = jnp.stack([*(x.astype(keys.dtype) for x in fields), from_key(keys).view(keys.dtype)], axis=2)
    return jax.device_put(records, jax.memory.Space.Host)
