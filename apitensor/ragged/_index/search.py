"""Searching the pieces of an `Index`. One program on each device scores its pieces and picks the best of them all."""

import functools
import itertools
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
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
from apitensor.ragged._index.rows import RowFormat, keeping_width
from apitensor.ragged._maxsim.best import largest_keys
from apitensor.ragged._maxsim.functions import maxsim
from apitensor.ragged._quantized.quantized import Quantized
from apitensor.ragged._ragged import Ragged
from apitensor.ragged._size_buckets import tight_bucket

_MOST_GATHERED = 1 / 8  # of the documents. For more, a scan of all is quicker, since it serves many queries at once.
_FEWEST_CANDIDATES, _FEWEST_PLACES = 32, 16
# Queries go in groups, for which the kernels hold a maximum for each token and each document of a piece.
_FEWEST_TOKENS, _MOST_TOKENS, _MAXIMA_BYTES = 32, 2048, 2**27
_MOST_PROGRAMS = 64
# What was found, by the bytes of a score: a key by which the best sorts first, the piece, the slot and the score.
_RECORDS = {size: np.dtype(f"i{size}, i{size}, i{size}, f{size}") for size in (4, 8)}


class Sequences(NamedTuple):
    values: jax.Array
    offsets: jax.Array
    host_offsets: np.ndarray


def launch(
    pieces: Sequence[Piece], queries: Sequences, k: int, allowed: np.ndarray | None
) -> list[tuple[int, list[jax.Array]]]:
    """For each group of queries, their number and each device's `_search`. ``allowed`` is from `serials_of`."""
    by_device: dict[Any, dict[int, Piece]] = {}
    for number, piece in enumerate(pieces):
        if piece.used:
            by_device.setdefault(piece.device, {})[number] = piece
    is_few = allowed is not None and len(allowed) <= _MOST_GATHERED * sum(piece.live_count for piece in pieces)
    shares = [(own, None if allowed is None else _chosen(own.values(), allowed, is_few)) for own in by_device.values()]
    sizes = [x.shape[1] for _, x in shares if x is not None] if is_few else [piece.slots for piece in pieces]
    most = min(_MOST_TOKENS, bucket_of(_MAXIMA_BYTES // (8 * max(sizes, default=1)), _FEWEST_TOKENS))
    # A kernel takes as long for one token as for 32, so a GPU need not compile for fewer.
    fewest = _FEWEST_TOKENS if any(device.platform != "cpu" for device in by_device) else 8

    def start(group: tuple[Any, Any], own: dict[int, Piece], chosen: np.ndarray | None) -> jax.Array:
        row_format, dtype = own[min(own)].row_format, group[0].dtype
        layout = [(piece.capacity, piece.slots) for piece in own.values()]
        types = (dtype, *map(len, group), chosen is None or chosen.shape, *layout)
        program = _program(types, tuple(own), row_format, bucket_of(k, _FEWEST_PLACES))
        with keeping_width(dtype, row_format.dtype):
            return program(group, [(piece.arrays, piece.tables) for piece in own.values()], chosen)

    return [(count, [start(group, *share) for share in shares]) for count, group in _groups(queries, fewest, most)]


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


def _chosen(pieces: Collection[Piece], allowed: np.ndarray, is_few: bool) -> np.ndarray:
    """A row of candidates for each piece, or else a mask over the slots of all."""
    each = [piece.slots_of(allowed) for piece in pieces]
    if not is_few:
        return np.concatenate([np.bincount(own, minlength=x.slots) > 0 for own, x in zip(each, pieces, strict=True)])
    candidates = np.full((len(pieces), bucket_of(max(map(len, each)), _FEWEST_CANDIDATES)), PADDING, int32)
    for row, slots in zip(candidates, each, strict=True):
        row[: len(slots)] = slots
    return candidates


def _groups(queries: Sequences, fewest: int, most: int) -> Iterator[tuple[int, tuple[Any, Any]]]:
    """Values and offsets for about ``most`` tokens at a time, in size buckets. With each, the real queries' count."""
    offsets, count, most_queries = queries.host_offsets, len(queries.host_offsets) - 1, max(most // _FEWEST_TOKENS, 1)
    is_bucket = len(queries.values) == tight_bucket(max(offsets.item(-1), fewest)) and count == bucket_of(count)
    is_one_group = len(queries.values) <= most and count <= most_queries
    if is_bucket and is_one_group and not (queries.values.committed or queries.offsets.committed):
        yield count, queries[:2]  # They need no trip through the host, and JAX may take them to any device.
        return
    tokens, first = np.asarray(queries.values), 0
    while first < count:
        end = int(offsets.searchsorted(int(offsets[first]) + most, side="right")) - 1
        end = max(first + 1, min(end, first + most_queries))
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


@functools.lru_cache(maxsize=_MOST_PROGRAMS)
def _program(types: Hashable, *options: Any) -> Callable[..., jax.Array]:
    """As for `execute_bounded`, which takes too long to look at the type of every array of every piece."""

    def search(*operands: Any) -> jax.Array:
        return _search(*operands, *options)

    return jax.jit(search, keep_unused=True)


def _search(group: Any, pieces: Any, chosen: Any, numbers: tuple[int, ...], row_format: RowFormat, k: int) -> jax.Array:
    """The best `_RECORDS` of each query in the pieces with these ``numbers``, in any order.

    They go straight into the host's memory. On a GPU, a transfer after the program takes as long as the search.
    """
    (width, bits, _), queries = row_format, Ragged.tree_unflatten(None, group)
    candidates = chosen if chosen is not None and chosen.ndim == 2 else None

    def documents(arrays: Any) -> Ragged | Quantized:
        return Ragged.tree_unflatten(None, arrays) if bits is None else Quantized.tree_unflatten((bits, width), arrays)

    each = [
        _keys(queries, documents((*arrays, offsets)), mask, None if candidates is None else candidates[index])
        for index, (arrays, (offsets, mask)) in enumerate(pieces)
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
