"""Where each leaf of a tree goes in a file, and how a family tells `save` and `load` about a container of its own.

A file knows arrays only by their paths. A leaf that holds many parameters in one buffer is cut into one array for each,
so the way that buffers are shared never reaches the file.
"""

import enum
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jax import tree_util

from apitensor._array.array import Array

TreePath: TypeAlias = tuple[Any, ...]
Shape: TypeAlias = tuple[int, ...]
Json: TypeAlias = dict[str, Any]


class Part(NamedTuple):
    start: int  # among the flattened elements of the buffer
    shape: Shape
    place: "Place"


class Place(NamedTuple):
    """A path or, for a buffer, its parts. Axes before ``shape`` are those of a stack, and every part gets them too."""

    path: TreePath
    shape: Shape = ()
    parts: tuple[Part, ...] | None = None

    def shapes(self, shape: Shape) -> Iterator[tuple[TreePath, Shape]]:
        """What a file holds for a leaf of ``shape``."""
        if self.parts is None:
            yield self.path, shape
        for part in self.parts or ():
            yield from part.place.shapes(_without(shape, self.shape) + part.shape)

    def split(self, host: np.ndarray) -> Iterator[tuple[TreePath, np.ndarray]]:
        """The arrays of a file, which are views of ``host`` if that is contiguous."""
        if self.parts is None:
            yield self.path, host
            return
        stack = _without(host.shape, self.shape)
        flat = host.reshape(*stack, math.prod(self.shape))
        for start, shape, place in self.parts:
            yield from place.split(flat[..., start : start + math.prod(shape)].reshape(stack + shape))


class StoredArray(NamedTuple):
    """An array of an open file."""

    shape: Shape
    dtype: str
    read: Callable[[], np.ndarray]


class Contents(NamedTuple):
    """How a class that is no pytree is stored. Only the file knows its arrays, whose paths start from the object."""

    arrays: Callable[[Any], Iterable[tuple[TreePath, np.ndarray]]]
    restore: Callable[[Any, Mapping[TreePath, StoredArray]], Any]  # (like, arrays) -> a new object, or ValueError


class StoredForm(NamedTuple):
    """How a class is stored. A new one needs no new format version, but every later release must build it."""

    name: str  # the `type` of its node in the metadata
    describe: Callable[[Any, Callable[[Any], Json]], Json]  # (container, how to describe a tree) -> the node's fields
    build: Callable[[Json, Callable[[Json], Any]], Any]  # (the node, how to build a tree) -> a container of stand-ins
    places: Callable[[Any, TreePath], list[Place]] | None = None  # (container, its path), unless they are the pytree's
    contents: Contents | None = None


# A family adds its classes when it is imported.
STORED_FORMS: dict[type, StoredForm] = {}


def _without(shape: Shape, end: Shape) -> Shape:
    return shape[: len(shape) - len(end)]


def key_of(entry: Any) -> Any:
    """One step of a JAX key path, in the terms that JSON has: a name, a number or a tuple of them."""
    match entry:
        case tree_util.DictKey(key=key) | tree_util.FlattenedIndexKey(key=key):
            return key_of(key)
        case tree_util.GetAttrKey(name=key) | tree_util.SequenceKey(idx=key):
            return key
        case enum.Enum() if not isinstance(entry, str | int | float):
            return entry.name
        case np.generic():
            return key_of(entry.item())
        case tuple():
            return tuple(map(key_of, entry))
        case str() | int() | float() | None:  # also a member of such an enum, of which JSON takes the value
            return entry
    raise TypeError(
        f"a tree has the key {entry!r}; a file can hold strings, numbers, enum members and tuples of them as keys"
    )


def dotted(path: TreePath) -> str:
    """The name of a tensor, as in PyTorch: ``layers.0.weight``."""
    keys = (dotted(key) if isinstance(key, tuple) else str(getattr(key, "value", key)) for key in path)
    return ".".join(keys) if path else "array"


def by_enum_names(path: TreePath) -> TreePath:
    """The path under which files before release 0.2.0 have it: every member of an enum by its name."""
    return tuple(by_enum_names(key) if isinstance(key, tuple) else getattr(key, "name", key) for key in path)


def is_handle(node: Any) -> bool:
    return isinstance(node, Array)


def contents_of(leaf: Any) -> Contents | None:
    return STORED_FORMS[type(leaf)].contents if type(leaf) in STORED_FORMS else None


def _places_itself(node: Any) -> bool:
    return type(node) in STORED_FORMS and STORED_FORMS[type(node)].places is not None


def places(tree: Any, root: TreePath = ()) -> list[Place]:
    """One for each leaf of ``jax.tree.leaves(tree, is_leaf=is_handle)``."""
    found = []
    for keys, node in jax.tree.leaves_with_path(tree, is_leaf=lambda node: is_handle(node) or _places_itself(node)):
        path, form = root + tuple(map(key_of, keys)), STORED_FORMS.get(type(node))
        found += form.places(node, path) if form and form.places else [Place(path)]
    return found
