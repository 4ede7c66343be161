"""Searching the pieces of an `Index`. One program on each device scores its pieces and picks the best of them all."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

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


class Launched(NamedTuple):
    """One device's search for one group of queries, which may still be running."""

    numbers: list[int]  # of its pieces
    starts: list[int]  # of each piece, among the places
    candidates: np.ndarray | None  # the slot of each place, if that is not its distance from the start
    best: jax.Array  # the keys, the places and the bits of the scores: one array, since each transfer takes time


def launch(
    pieces: Sequence[Piece], tokens: np.ndarray, offsets: np.ndarray, k: int, allowed: np.ndarray | None
) -> list[tuple[int, list[Launched]]]:
    """For each group of queries, their number and their searches. ``allowed`` is sorted serials of live documents."""
    by_device: dict[Any, list[int]] = {}
    for number, piece in enumerate(pieces):
        if piece.used:
            by_device.setdefault(piece.device, []).append(number)
    is_few = allowed is not None and len(allowed) <= _MOST_GATHERED * sum(piece.live_count for piece in pieces)
    shares = [(own, *_operands([pieces[n] for n in own], allowed, is_few)) for own in by_device.values()]
    # A kernel takes as long for one token as for 32, so a GPU need not compile for fewer.
    fewest = _FEWEST_TOKENS if any(device.platform != "cpu" for device in by_device) else 8
    widest = max((max(sizes) for _, sizes, *_ in shares), default=1)
    most = min(_MOST_TOKENS, bucket_of(_MAXIMA_BYTES // (8 * widest), _FEWEST_TOKENS))
    groups = []
    for count, queries in _groups(tokens, offsets, fewest, most):
        searches = []
        for numbers, sizes, candidates, operands in shares:
            starts, row_format = [0, *itertools.accumulate(sizes)], pieces[numbers[0]].row_format
            leaves, tree = jax.tree.flatten((queries, operands, candidates))
            options = {"tree": tree, "row_format": row_format, "k": min(bucket_of(k, _FEWEST_PLACES), starts[-1])}
            searches.append(Launched(numbers, starts, candidates, execute_bounded(_search, leaves, options)))
        groups.append((count, searches))
    return groups


def results(
    pieces: Sequence[Piece], groups: list[tuple[int, list[Launched]]], k: int
) -> tuple[list[list[float]], list[list[Id]]]:
    """Wait for the devices, and merge what they found. Pieces and slots are in the order of adding."""
    all_scores: list[list[float]] = []
    all_ids: list[list[Id]] = []
    for count, searches in groups:
        found = [_located(search, count) for search in searches]
        for query in range(count):
            best = sorted(itertools.chain(*(own[query] for own in found)))[:k]
            all_scores.append([score for _, _, _, score in best])
            all_ids.append([pieces[number].ids[slot] for _, number, slot, _ in best])
    return all_scores, all_ids


def _located(search: Launched, count: int) -> list[list[tuple[int, int, int, float]]]:
    """For each query, what was found: a key by which the best sorts first, the piece, the slot and the score.

    For a query or two, NumPy would take longer to start than Python takes to do this.
    """

    def locate(key: int, place: int, score: float) -> tuple[int, int, int, float]:
        own = bisect.bisect(search.starts, place) - 1
        slot = place - search.starts[own] if search.candidates is None else search.candidates.item(place)
        return -key, search.numbers[own], slot, score

    best = np.asarray(search.best)[:, :count]
    queries = map(zip, *best[:2].tolist(), best[2].view(f"float{8 * best.itemsize}").tolist())
    return [[locate(*entry) for entry in query if entry[1] != PADDING] for query in queries]


def _operands(pieces: list[Piece], allowed: np.ndarray | None, is_few: bool) -> tuple[list[int], Any, list[Any]]:
    """For one device: each piece's number of places, the candidates or None, and each piece's arrays and mask."""
    masks: list[Any] = [piece.tables[1] for piece in pieces]
    sizes, candidates = [piece.slots for piece in pieces], None
    if allowed is not None:
        chosen = [slots[piece.lengths[slots] > 0] for piece in pieces for slots in [piece.slots_of(allowed)]]
        if is_few:
            size = bucket_of(max(map(len, chosen)), _FEWEST_CANDIDATES)
            sizes, candidates = [size] * len(pieces), np.full((len(pieces), size), PADDING, int32)
            masks = [None] * len(pieces)
            for row, slots in zip(candidates, chosen, strict=True):
                row[: len(slots)] = slots
        else:
            masks = [np.bincount(slots, minlength=size) > 0 for slots, size in zip(chosen, sizes, strict=True)]
    return sizes, candidates, [((*x.arrays, x.tables[0]), mask) for x, mask in zip(pieces, masks, strict=True)]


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
def _keys(queries: Ragged, documents: Any, mask: Any, candidates: jax.Array | None) -> jax.Array:
    if candidates is not None:
        mask, candidates = candidates != PADDING, jnp.broadcast_to(candidates, (len(queries), len(candidates)))
    keys = to_key(maxsim(queries, documents, candidates=candidates))
    return jnp.where(mask[None], keys, jnp.iinfo(keys.dtype).min)


def _search(*leaves: jax.Array, tree: Any, row_format: RowFormat, k: int) -> jax.Array:
    (queries, pieces, candidates), (width, bits, _) = tree.unflatten(leaves), row_format

    def documents(arrays: Any) -> Ragged | Quantized:
        return Ragged.tree_unflatten(None, arrays) if bits is None else Quantized.tree_unflatten((bits, width), arrays)

    each = [
        _keys(Ragged.tree_unflatten(None, queries), documents(arrays), mask, own)
        for (arrays, mask), own in zip(pieces, [None] * len(pieces) if candidates is None else candidates, strict=True)
    ]
    keys, places = largest_keys(jnp.concatenate(each, axis=1), k=k)
    places = jnp.where(keys > jnp.iinfo(keys.dtype).min, places, PADDING)
    return jnp.stack([keys, places.astype(keys.dtype), from_key(keys).view(keys.dtype)])
