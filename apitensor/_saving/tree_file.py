"""A tree in a safetensors file. docs/saving.md defines the format, and every release must read version 1."""

import contextlib
import itertools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from apitensor._array.boundary import unwrap
from apitensor._saving import leaves, outline, tensor_file
from apitensor._saving.places import Place, TreePath, dotted, is_handle, places
from apitensor._saving.tensor_file import TensorFile, UnusableFile

VERSION = 1
# All in one entry of the metadata: the library writes several in any order, and equal trees should give equal bytes.
_METADATA_KEY = "apitensor"


def write(path: Path, tree: Any) -> None:
    placed = list(zip(places(tree), jax.tree.leaves(tree, is_leaf=is_handle), strict=True))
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
            tensors[name] = leaves.to_tensor(part, dtype)
            records.append({"path": tree_path, "tensor": name, "dtype": dtype, **weak})
    if len({record["path"] for record in records}) < len(records):
        raise ValueError("save: two leaves of tree have the same path; the children of a node need distinct keys")
    contents = {"version": VERSION, "leaves": records, "tree": outline.describe(tree)}
    tensor_file.write(path, tensors, {_METADATA_KEY: json.dumps(contents, separators=(",", ":"))})


def _unused_name(name: str, taken: dict[str, Any]) -> str:
    """``{"a.b": x, "a": {"b": y}}`` asks for one name twice, and the format keeps one for itself."""
    candidates = itertools.chain([name], (f"{name}#{n}" for n in itertools.count(2)))
    return next(x for x in candidates if x not in taken and x != "__metadata__")


class _Stored(NamedTuple):
    """What a file has at one path: a tensor, or else a Python value."""

    tensor: str | None
    dtype: str = ""
    shape: tuple[int, ...] = ()
    weak: bool = False
    value: Any = None

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}" if self.tensor is not None else f"a Python {type(self.value).__name__}"


def read(path: Path, like: Any) -> Any:
    try:
        with tensor_file.opened(path) as file:
            return _read_own(file, like) if _METADATA_KEY in file.metadata else _read_foreign(file, like)
    except UnusableFile as problem:
        raise ValueError(f"load: {path} {problem}") from problem.__cause__


def _read_foreign(file: TensorFile, like: Any) -> Any:
    stored = {name: _Stored(name, file.dtype(name), file.shape(name)) for name in sorted(file.names)}
    if like is None:
        like = {name: leaves.stand_in("apitensor", x.shape, leaves.dtype_named(x.dtype)) for name, x in stored.items()}
    return _fill(like, file, stored, dotted)


def _read_own(file: TensorFile, like: Any) -> Any:
    with _parsing():
        contents = json.loads(file.metadata[_METADATA_KEY])
        if contents["version"] != VERSION:
            raise UnusableFile(
                f"has format version {contents['version']!r}; this release reads version {VERSION}, "
                "so upgrade apitensor"
            )
        stored = {outline.as_tuples(record["path"]): _stored(file, record) for record in contents["leaves"]}
        if like is None:
            like = outline.build(contents["tree"])
    return _fill(like, file, stored, lambda path: path)


@contextlib.contextmanager
def _parsing() -> Iterator[None]:
    try:
        yield
    except UnusableFile:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise UnusableFile(f"has damaged {_METADATA_KEY!r} metadata ({type(error).__name__}: {error})") from error


def _stored(file: TensorFile, record: dict[str, Any]) -> _Stored:
    if "python" in record:
        return _Stored(None, value=leaves.VALUES[record["python"]](record["text"]))
    name, dtype = record["tensor"], record["dtype"]
    if name not in file.names:
        raise UnusableFile(f"lacks the tensor {name!r}, which its metadata lists")
    held, shape = file.dtype(name), file.shape(name)
    element, last_axis = leaves.stored_as(dtype)
    if held != element or shape[len(shape) - len(last_axis) :] != last_axis:
        raise UnusableFile(f"holds {name!r} as {held}{list(shape)}, but its metadata says {dtype}")
    return _Stored(name, dtype, shape[: len(shape) - len(last_axis)], record.get("weak", False))


def _fill(like: Any, file: TensorFile, stored: dict[Any, _Stored], key: Callable[[TreePath], Any]) -> Any:
    """``like`` with the file's leaves. Nothing is read before all of them are known to fit."""
    targets, structure = jax.tree.flatten(like, is_leaf=is_handle)
    placed = list(zip(places(like), targets, strict=True))
    problems = list(_mismatches(placed, stored, key))
    if problems:
        more = f"; and {len(problems) - 3} more" if len(problems) > 3 else ""
        raise UnusableFile(f"does not fit like: {'; '.join(problems[:3])}{more}")

    def host(path: TreePath) -> np.ndarray:
        entry = stored[key(path)]
        return leaves.from_tensor(file.read(str(entry.tensor)), entry.dtype)

    def leaf(place: Place, target: Any) -> Any:
        if place.parts is not None:
            return leaves.from_host(place.join(host), leaves.dtype_name(target.dtype), False, target)
        entry = stored[key(place.path)]
        if entry.tensor is None:
            return entry.value
        return leaves.from_host(host(place.path), entry.dtype, entry.weak, target)

    return jax.tree.unflatten(structure, itertools.starmap(leaf, placed))


def _mismatches(
    placed: list[tuple[Place, Any]], stored: dict[Any, _Stored], key: Callable[[TreePath], Any]
) -> Iterator[str]:
    wanted = set()
    for place, target in placed:
        if not (leaves.is_value(target) or leaves.is_array(target)):
            raise TypeError(
                f"load: like has a leaf of type {type(unwrap(target)).__name__} at {dotted(place.path)!r}; "
                "it must be an array, a jax.ShapeDtypeStruct, a Python number or a string"
            )
        for path, shape in place.shapes(getattr(target, "shape", ())):
            wanted.add(key(path))
            expected = _Stored(None, value=target)
            if leaves.is_array(target):
                weak = getattr(unwrap(target), "weak_type", False)
                expected = _Stored("", leaves.dtype_name(target.dtype), shape, weak)
            if (found := stored.get(key(path))) is None:
                yield f"the file lacks {dotted(path)!r}"
            elif not _fits(found, expected):
                yield f"{dotted(path)!r} is {found} in the file and {expected} in like"
    for extra in stored:
        if extra not in wanted:
            yield f"like lacks {extra if isinstance(extra, str) else dotted(extra)!r}"


def _fits(found: _Stored, expected: _Stored) -> bool:
    if found.tensor is not None and expected.tensor is not None:
        return (found.dtype, found.shape) == (expected.dtype, expected.shape)
    if isinstance(found.value, str) != isinstance(expected.value, str):
        return False
    # A step count starts as a Python number and is a 0-d array after `jit`, so one may stand for the other.
    return found.shape == expected.shape == () and (expected.tensor is None or expected.weak)
