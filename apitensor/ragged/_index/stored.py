"""An `Index` in a file: its ids and lengths in the order of adding, and the rows, cut between documents."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from apitensor._stored_form import STORED_FORMS, Contents, StoredArray, StoredForm, TreePath
from apitensor.ragged._index import rows
from apitensor.ragged._index.index import Index
from apitensor.ragged._index.pieces import Documents

_ENCODING = "utf-8", "surrogatepass"  # The name of a file may hold lone surrogates.


def _names(row_format: rows.RowFormat) -> list[str]:
    """As for a `Quantized`, the name of the codes says how to read them."""
    return ["values"] if row_format.bits is None else [f"codes_{row_format.width}x{row_format.bits}", "scales"]


def _arrays(index: Index) -> Iterator[tuple[TreePath, np.ndarray]]:
    """On a CPU the rows are views, which later changes leave alone."""
    with index._changing:
        index._pieces.repack()  # so that nothing of a deleted document reaches the file
        pieces, ids = index._pieces.all, list(index)
        held = [[rows.to_host(x)[: piece.used] for x in piece.arrays] for piece in pieces if piece.used]
    yield ("lengths",), np.concatenate([np.zeros(0, np.int32), *(piece.lengths for piece in pieces)])
    if ids and isinstance(ids[0], str):
        yield ("id_text",), np.frombuffer("".join(ids).encode(*_ENCODING), np.uint8)  # type: ignore[arg-type]
        yield ("id_lengths",), np.fromiter(map(len, ids), np.int32, len(ids))  # type: ignore[arg-type]
    else:
        yield ("ids",), np.array(ids, np.int64)
    for number, arrays in enumerate(held):
        yield from (((number, name), x) for name, x in zip(_names(pieces[0].row_format), arrays, strict=True))


def _vector(stored: Mapping[TreePath, StoredArray], name: str, dtype: str) -> np.ndarray:
    if (entry := stored.get((name,))) is None or entry.dtype != dtype or len(entry.shape) != 1:
        raise ValueError(f"it lacks {name!r}, a vector of {dtype}")
    return entry.read()


def _ids(stored: Mapping[TreePath, StoredArray]) -> list[Any]:
    if ("id_text",) not in stored:
        return _vector(stored, "ids", "int64").tolist()
    text = _vector(stored, "id_text", "uint8").tobytes().decode(*_ENCODING)
    bounds = [0, *np.cumsum(_vector(stored, "id_lengths", "int32"), dtype=np.int64).tolist()]
    return [text[start:end] for start, end in itertools.pairwise(bounds)]


def _blocks(stored: Mapping[TreePath, StoredArray], row_format: rows.RowFormat) -> tuple[rows.RowFormat, list[Any]]:
    """The format of the file's rows, and for each block of them, its arrays."""
    names, numbers = _names(row_format), {path[0] for path in stored if len(path) > 1}
    blocks: list[Any] = [[stored.get((number, name)) for name in names] for number in range(len(numbers))]
    if row_format.bits is None and blocks and blocks[0][0] and jnp.issubdtype(blocks[0][0].dtype, jnp.floating):
        row_format = row_format._replace(dtype=jnp.dtype(blocks[0][0].dtype))
    for block in blocks:
        for entry, (shape, dtype) in zip(block, row_format.parts, strict=True):
            if entry is None or (entry.shape, entry.dtype) != ((*block[0].shape[:1], *shape), dtype.name):
                raise ValueError(f"its rows are not those of width={row_format.width} and bits={row_format.bits}")
    return row_format, blocks


def _restore(like: Index, stored: Mapping[TreePath, StoredArray]) -> Index:
    """Reads a block at a time, and deals the documents out afresh."""
    index = Index(like.width, bits=like.bits, devices=like._pieces.devices)
    ids, lengths = _ids(stored), _vector(stored, "lengths", "int32")
    row_format, blocks = _blocks(stored, index._pieces.row_format)
    offsets = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
    cuts = np.cumsum([0, *(block[0].shape[0] for block in blocks)])
    if len(ids) != len(lengths) or lengths.min(initial=0) < 0 or cuts[-1] != offsets[-1]:
        raise ValueError("its ids, lengths and rows do not agree")
    ends = offsets.searchsorted(cuts, side="right") - 1
    if (offsets[ends] != cuts).any():
        raise ValueError("its rows are cut within a document")
    index._pieces.use(row_format)
    index._pieces.reserve(lengths)
    blocks.insert(0, [])  # Empty documents may come before any row.
    for block, first, end in zip(blocks, [0, *ends[:-1]], ends, strict=True):
        index._pieces.add(Documents(ids[first:end], lengths[first:end], rows.reader_of([x.read() for x in block])))
    if len(index) != len(ids) or len(index._pieces.serials) != len(ids):
        raise ValueError("an id comes twice")
    return index


STORED_FORMS[Index] = StoredForm(
    "index",
    describe=lambda index, _: {"width": index.width, "bits": index.bits},
    build=lambda node, _: Index(node["width"], bits=node["bits"]),
    contents=Contents(_arrays, _restore),
)
