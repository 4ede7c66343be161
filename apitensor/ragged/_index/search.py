"""Searching the pieces of an `Index`. One program on each device scores its pieces and picks the best of them all."""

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
    starts: np.ndarray  # of each piece, among the places
    candidates: np.ndarray | None  # the slot of each place, if that is not its distance from the start
    best: jax.Array  # the bits of the scores, and the places: one array, since each transfer takes time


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
    widest = max((int(np.diff(starts).max()) for _, starts, *_ in shares), default=1)
    most = min(_MOST_TOKENS, bucket_of(_MAXIMA_BYTES // (8 * widest), _FEWEST_TOKENS))
    groups = []
    for count, queries in _groups(tokens, offsets, fewest, most):
        searches = []
        for numbers, starts, candidates, operands in shares:
            leaves, tree = jax.tree.flatten((queries, operands, candidates))
            options = {"tree": tree, "k": min(bucket_of(k, _FEWEST_PLACES), int(starts[-1]))}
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
        found = [_located(search, count) for search in searches] or [[np.zeros((count, 0), int)] * 3]
        scores, numbers, slots = (np.concatenate(parts, axis=1) for parts in zip(*found, strict=True))
        order = np.lexsort((slots, numbers, -scores, slots < 0))[:, :k]
        for query, best in enumerate(order):
            best = best[slots[query, best] >= 0]
            all_scores.append(scores[query, best].tolist())
            places = zip(numbers[query, best].tolist(), slots[query, best].tolist(), strict=True)
            all_ids.append([pieces[number].ids[slot] for number, slot in places])
    return all_scores, all_ids


def _located(search: Launched, count: int) -> list[np.ndarray]:
    """The scores, and the piece and the slot of each. The slot is -1 where nothing was found."""
    bits, places = np.asarray(search.best)[:, :count]
    scores = bits.view(f"float{8 * bits.itemsize}")
    own = search.starts.searchsorted(places, side="right") - 1
    slots = places - search.starts[own] if search.candidates is None else search.candidates.ravel()[places]
    return [scores, np.take(search.numbers, own), np.where(places < 0, PADDING, slots)]


def _operands(pieces: list[Piece], allowed: np.ndarray | None, is_few: bool) -> tuple[np.ndarray, Any, list[Any]]:
    """For one device: where each piece's places start, the candidates or None, and each piece's documents and mask."""
    documents = [_as_documents(piece) for piece in pieces]
    masks: list[Any] = [piece.tables[1] for piece in pieces]
    sizes, candidates = [piece.slots for piece in pieces], None
    if allowed is not None:
        chosen = [slots[piece.lengths[slots] > 0] for piece in pieces for slots in [piece.slots_of(allowed)]]
        if is_few:
            size = bucket_of(max(map(len, chosen)), _FEWEST_CANDIDATES)
            sizes, candidates = [size] * len(pieces), np.full((len(pieces), size), PADDING, int32)
            for row, slots in zip(candidates, chosen, strict=True):
                row[: len(slots)] = slots
        else:
            masks = [np.bincount(slots, minlength=size) > 0 for slots, size in zip(chosen, sizes, strict=True)]
    return np.cumsum([0, *sizes]), candidates, [documents, masks]


def _as_documents(piece: Piece) -> Ragged | Quantized:
    (width, bits, _), leaves = piece.row_format, (*piece.arrays, piece.tables[0])
    return Ragged.tree_unflatten(None, leaves) if bits is None else Quantized.tree_unflatten((bits, width), leaves)


def _groups(tokens: np.ndarray, offsets: np.ndarray, fewest: int, most: int) -> Iterator[tuple[int, Ragged]]:
    """The queries, about ``most`` tokens at a time, in size buckets on the host. With each, how many are real."""
    first = 0
    while first < len(offsets) - 1:
        end = int(offsets.searchsorted(int(offsets[first]) + most, side="right")) - 1
        end = max(first + 1, min(end, first + max(most // _FEWEST_TOKENS, 1)))
        own = tokens[offsets[first] : offsets[end]]
        values = np.zeros((tight_bucket(max(len(own), fewest)), tokens.shape[1]), tokens.dtype)
        values[: len(own)] = own
        bounds = (offsets[first : end + 1] - offsets[first]).take(np.arange(bucket_of(end - first) + 1), mode="clip")
        yield end - first, Ragged.tree_unflatten(None, (values, bounds.astype(int32)))
        first = end


@jax.jit  # so that pieces of one shape are traced and lowered once
def _keys(queries: Ragged, documents: Any, mask: jax.Array, candidates: jax.Array | None) -> jax.Array:
    if candidates is not None:
        mask, candidates = candidates != PADDING, jnp.broadcast_to(candidates, (len(queries), len(candidates)))
    keys = to_key(maxsim(queries, documents, candidates=candidates))
    return jnp.where(mask[None], keys, jnp.iinfo(keys.dtype).min)


def _search(*leaves: jax.Array, tree: Any, k: int) -> jax.Array:
    queries, (documents, masks), candidates = tree.unflatten(leaves)
    each = zip(documents, masks, [None] * len(masks) if candidates is None else candidates, strict=True)
    keys, places = largest_keys(jnp.concatenate([_keys(queries, *piece) for piece in each], axis=1), k=k)
    places = jnp.where(keys > jnp.iinfo(keys.dtype).min, places, PADDING)
    return jnp.stack([from_key(keys).view(keys.dtype), places.astype(keys.dtype)])
