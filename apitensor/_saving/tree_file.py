"""A tree into a safetensors file, and out of one or several."""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from apitensor._array.boundary import unwrap
from apitensor._saving import foreign, leaves, metadata, outline, tensor_file
from apitensor._saving.metadata import Stored
from apitensor._saving.tensor_file import TensorFile, UnusableFile
from apitensor._stored_form import Place, StoredArray, TreePath, by_enum_names, contents_of, dotted, is_handle, places


def _placed(tree: Any) -> list[tuple[Place, Any]]:
    return list(zip(places(tree), jax.tree.leaves(tree, is_leaf=is_handle), strict=True))


def write(path: Path, tree: Any) -> None:
    placed: list[tuple[Place, Any]] = []
    for place, leaf in _placed(tree):
        contents = contents_of(leaf)
        placed += [(Place(place.path + own), x) for own, x in contents.arrays(leaf)] if contents else [(place, leaf)]
    for place, leaf in placed:
        leaves.check_storable(repr(dotted(place.path)) if place.path else "tree", leaf)
    tensors: dict[str, np.ndarray] = {}
    records: list[dict[str, Any]] = []
    for place, leaf in placed:
        if leaves.is_value(leaf):
            records.append({"path": place.path, "python": type(leaf).__name__, "text": str(leaf)})
            continue
        dtype = leaves.dtype_name(leaf.dtype)
        weak = {"weak": True} if getattr(unwrap(leaf), "weak_type", False) else {}
        for tree_path, part in place.split(leaves.to_host(leaf)):
            name = _unused_name(dotted(tree_path), tensors)
            if dtype == tensor_file.FLOAT4 and (not part.ndim or part.shape[-1] % 2):
                raise ValueError(f"save: {name!r} is {dtype}{list(part.shape)}; its last axis must have an even size")
            tensors[name] = leaves.to_tensor(part, dtype)
            checksum = tensor_file.checksum(tensors[name])
            records.append({"path": tree_path, "tensor": name, "dtype": dtype, **weak, "crc32": checksum})
    if len({record["path"] for record in records}) < len(records):
        raise ValueError("save: two leaves of tree have the same path; the children of a node need distinct keys")
    tensor_file.write(path, tensors, metadata.encode(records, outline.describe(tree)))


def _unused_name(name: str, taken: dict[str, Any]) -> str:
    """``{"a.b": x, "a": {"b": y}}`` asks for one name twice, and the format keeps one for itself."""
    candidates = itertools.chain([name], (f"{name}#{n}" for n in itertools.count(2)))
    return next(x for x in candidates if x not in taken and x != "__metadata__")


def read(path: Path, like: Any, partial: bool, cast: bool) -> Any:
    with contextlib.ExitStack() as streams:

        def open_file(path: Path) -> TensorFile:
            return TensorFile(path, streams.enter_context(path.open("rb")))

        stored: dict[Any, Stored]
        if foreign.is_index(path):
            wanted = {dotted(x) for tree_path, _ in _expected(like) for x in _spellings(tree_path)} if partial else None
            stored = foreign.in_shards(path, wanted, open_file)
        elif own := metadata.decode(file := open_file(path), partial=partial):
            stored, tree = own
            listed = {entry.tensor for entry in stored.values()}
            added = {name: entry for name, entry in foreign.tensors_in(file).items() if name not in listed}
            if like is None:
                like = _with_added(path, metadata.stand_ins(file, tree), added)
            return _fill(path, like, stored | added, partial, cast)
        else:
            stored = foreign.in_file(file)
        return _as_dict(path, stored) if like is None else _fill(path, like, stored, partial, cast)


def _stand_ins(stored: dict[str, Stored]) -> dict[str, Any]:
    """A ``like`` for tensors by name."""
    like = {}
    for name, entry in stored.items():
        if entry.file is not None and name == entry.tensor:
            entry.file.check_loadable(name)
            like[name] = leaves.stand_in("apitensor", entry.shape, leaves.dtype_named(entry.dtype))
    return like


def _with_added(path: Path, like: Any, added: dict[str, Stored]) -> Any:
    """Tensors that another tool has put into a file of ours join its dict, under their names."""
    if not added:
        return like
    if not isinstance(like, dict) or any(not isinstance(key, str) or key in added for key in like):
        raise UnusableFile(
            path,
            f"holds the tensor {next(iter(added))!r}, which was added after it was saved and has no place in its tree; "
            "give a like that names it, or one that does not and partial=True",
        )
    return like | _stand_ins(added)


def _as_dict(path: Path, stored: dict[str, Stored]) -> dict[str, Any]:
    """The names of a tied weight get one `Array`."""
    loaded = _fill(path, _stand_ins(stored), stored, partial=False, cast=False)
    return {name: loaded[entry.tensor] for name, entry in stored.items()}


def _spellings(path: TreePath) -> tuple[TreePath, TreePath]:
    return path, by_enum_names(path)


def _find(stored: dict[Any, Stored], path: TreePath) -> Stored | None:
    """``stored`` has our own leaves by path, and other writers' tensors by name."""
    keys = (key for spelling in _spellings(path) for key in (spelling, dotted(spelling)))
    return next((stored[key] for key in keys if key in stored), None)


def _fill(path: Path, like: Any, stored: dict[Any, Stored], partial: bool, cast: bool) -> Any:
    """``like`` with the file's leaves. Nothing is read before all of them are known to fit."""
    if problems := list(_mismatches(like, stored, partial, cast)):
        more = f"; and {len(problems) - 3} more" if len(problems) > 3 else ""
        raise UnusableFile(path, f"does not fit like: {'; '.join(problems[:3])}{more}")

    def leaf(place: Place, target: Any) -> Any:
        if contents_of(target):
            return _restored(path, target, place.path, _within(stored, place.path))
        whole: Any = _find(stored, place.path) if place.parts is None else Stored("", shape=target.shape)
        if whole.tensor is None:
            return whole.value
        dtype = whole.dtype if leaves.is_value(target) else leaves.dtype_name(target.dtype)
        host = leaves.zeros(whole.shape, dtype)
        for tree_path, part in place.split(host):
            _read_into(part, dtype, _find(stored, tree_path))
        return leaves.from_host(host, dtype, whole.weak, target)

    return jax.tree.unflatten(jax.tree.structure(like, is_leaf=is_handle), itertools.starmap(leaf, _placed(like)))


def _within(stored: dict[Any, Stored], root: TreePath) -> dict[TreePath, Stored]:
    """Our own tensors below ``root``, by their paths from there."""
    own = ((path, entry) for path, entry in stored.items() if isinstance(path, tuple) and entry.tensor is not None)
    return {path[len(root) :]: entry for path, entry in own if path[: len(root)] == root}


def _restored(path: Path, like: Any, root: TreePath, stored: dict[TreePath, Stored]) -> Any:
    """An object that is no pytree. It reads its arrays itself, so it need not hold them all at once."""

    def read_array(entry: Stored) -> np.ndarray:
        _read_into(host := leaves.zeros(entry.shape, entry.dtype), entry.dtype, entry)
        return host

    contents: Any = contents_of(like)
    arrays = {own: StoredArray(x.shape, x.dtype, functools.partial(read_array, x)) for own, x in stored.items()}
    try:
        return contents.restore(like, arrays)
    except UnusableFile:
        raise
    except ValueError as error:
        where = f" at {dotted(root)!r}" if root else ""
        raise UnusableFile(path, f"holds no such {type(like).__name__}{where}: {error}") from None


def _read_into(out: np.ndarray, dtype: str, entry: Any) -> None:
    if entry.dtype == dtype:
        entry.file.read(entry.tensor, leaves.in_file_order(out, dtype), entry.checksum)
        return
    entry.file.read(entry.tensor, values := leaves.zeros(entry.shape, entry.dtype), entry.checksum)
    if values.itemsize == 1:  # NumPy cannot convert between all of these.
        values = values.astype(np.float32)
    if leaves.exceeds(values, out.dtype):
        problem = f"does not fit like: {entry.tensor!r} holds numbers beyond the range of {dtype}; choose a wider one"
        raise UnusableFile(entry.file.path, problem)
    out[...] = values


def _expected(like: Any) -> Iterator[tuple[TreePath, Stored]]:
    """What a file must have for ``like``."""
    for place, target in _placed(like):
        if leaves.is_value(target):
            yield place.path, Stored(None, value=target)
        elif leaves.is_array(target):
            dtype = leaves.dtype_name(target.dtype)
            weak = place.parts is None and getattr(unwrap(target), "weak_type", False)
            yield from ((path, Stored("", dtype, shape, weak)) for path, shape in place.shapes(target.shape))
        elif not contents_of(target):
            raise TypeError(
                f"load: like has a leaf of type {type(unwrap(target)).__name__} at {dotted(place.path)!r}; "
                "it must be an array, a jax.ShapeDtypeStruct, a Python number or a string"
            )


def _mismatches(like: Any, stored: dict[Any, Stored], partial: bool, cast: bool) -> Iterator[str]:
    taken: set[int] = set()  # by identity, so that one name of a tied weight is enough
    for place, target in _placed(like):
        taken.update(map(id, _within(stored, place.path).values()) if contents_of(target) else ())
    for path, expected in _expected(like):
        taken.add(id(found := _find(stored, path)))
        if found is None:
            yield f"the file lacks {dotted(path)!r}"
        elif not _fits(found, expected):
            can_cast = found.shape == expected.shape and leaves.can_cast(found.dtype, expected.dtype)
            if not (cast and can_cast):
                remedy = ", which cast=True would convert" * can_cast
                yield f"{dotted(path)!r} is {found} in the file and {expected} in like{remedy}"
    if extras := [] if partial else [name for name, entry in stored.items() if id(entry) not in taken]:
        first, *others = (name if isinstance(name, str) else dotted(name) for name in extras)
        yield f"like lacks {first!r}{f' and {len(others)} more' * bool(others)}, which partial=True would leave out"


def _fits(found: Stored, expected: Stored) -> bool:
    if found.tensor is not None and expected.tensor is not None:
        return (found.dtype, found.shape) == (expected.dtype, expected.shape)
    if isinstance(found.value, str) != isinstance(expected.value, str):
        return False
    # A step count starts as a Python number and is a 0-d array after `jit`, so one may stand for the other.
    return found.shape == expected.shape == () and (expected.tensor is None or expected.weak)
