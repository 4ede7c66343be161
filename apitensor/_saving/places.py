"""Where each leaf of a tree goes in a file.

A file knows arrays only by their paths. Packed parameters and optimiser state keep many parameters in one buffer, so
such a leaf is cut into one array for each parameter, and the way that buffers are shared never reaches the file.
"""

import enum
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jax import tree_util

from apitensor._array.array import Array, wrap
from apitensor._array.boundary import unwrap
from apitensor.optim._layout import Layout, State
from apitensor.optim._packed import Packed, Slot

TreePath: TypeAlias = tuple[Any, ...]
Shape: TypeAlias = tuple[int, ...]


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
        if self.parts is None:
            yield self.path, host
            return
        stack = _without(host.shape, self.shape)
        flat = host.reshape(*stack, math.prod(self.shape))
        for start, shape, place in self.parts:
            yield from place.split(flat[..., start : start + math.prod(shape)].reshape(stack + shape))

    def join(self, read: Callable[[TreePath], np.ndarray]) -> np.ndarray:
        """The inverse of `split`, with zeros between the parts."""
        if self.parts is None:
            return read(self.path)
        arrays = [part.place.join(read) for part in self.parts]
        stack = _without(arrays[0].shape, self.parts[0].shape)
        flat = np.zeros((*stack, math.prod(self.shape)), arrays[0].dtype)
        for (start, shape, _), array in zip(self.parts, arrays, strict=True):
            flat[..., start : start + math.prod(shape)] = array.reshape(*stack, math.prod(shape))
        return flat.reshape(stack + self.shape)


def _without(shape: Shape, end: Shape) -> Shape:
    return shape[: len(shape) - len(end)]


def key_of(entry: Any) -> Any:
    """One step of a JAX key path, in the terms that JSON has: a name, a number or a tuple of them."""
    match entry:
        case tree_util.DictKey(key=key) | tree_util.FlattenedIndexKey(key=key):
            return key_of(key)
        case tree_util.GetAttrKey(name=key) | tree_util.SequenceKey(idx=key):
            return key
        case enum.Enum():
            return entry.name
        case np.generic():
            return key_of(entry.item())
        case tuple():
            return tuple(map(key_of, entry))
        case str() | int() | float() | None:
            return entry
    raise TypeError(
        f"a tree has the key {entry!r}; a file can hold strings, numbers, enum members and tuples of them as keys"
    )


def dotted(path: TreePath) -> str:
    """The name of a tensor, as in PyTorch: ``layers.0.weight``."""
    return ".".join(dotted(key) if isinstance(key, tuple) else str(key) for key in path) if path else "array"


def is_handle(node: Any) -> bool:
    return isinstance(node, Array)


def places(tree: Any, root: TreePath = ()) -> list[Place]:
    """One for each leaf of ``jax.tree.leaves(tree, is_leaf=is_handle)``."""
    found = []
    for keys, node in jax.tree.leaves_with_path(tree, is_leaf=lambda node: isinstance(node, Array | Packed | State)):
        path = root + tuple(map(key_of, keys))
        if isinstance(node, Packed):
            found += _of_packed(node, path)
        elif isinstance(node, State):
            found += _of_state(node, path)
        else:
            found.append(Place(path))
    return found


def unpacked_shapes(packed: Packed) -> Any:
    """The tree that was packed, with shapes for leaves."""

    def leaf(slot: Slot | None) -> Any:
        if slot is None or (buffer := packed.buffers[slot.buffer]) is None:
            return None
        struct = jax.ShapeDtypeStruct(slot.shape, buffer.dtype)
        return wrap(struct) if slot.wrapped else struct

    return packed.contents.structure.unflatten(map(leaf, packed.contents.slots))


def parameter_shapes(layout: Layout) -> Any:
    """The tree that a state was made for, with shapes for leaves."""
    pairs = zip(layout.shapes, layout.dtypes, strict=True)
    return layout.structure.unflatten(None if shape is None else jax.ShapeDtypeStruct(shape, d) for shape, d in pairs)


def _of_packed(packed: Packed, path: TreePath) -> list[Place]:
    shapes = {i: (sum(packed.contents.sizes(i)),) for i, buffer in enumerate(packed.buffers) if buffer is not None}
    for i, shape in shapes.items():
        _check_buffer(path, packed.buffers[i], shape)
    parameters = iter(places(unpacked_shapes(packed), path))
    parts: dict[int, list[Part]] = {i: [] for i in shapes}
    filled = dict.fromkeys(shapes, 0)
    for slot in packed.contents.slots:
        if slot is not None and slot.buffer in shapes:
            parts[slot.buffer].append(Part(filled[slot.buffer], slot.shape, next(parameters)))
            filled[slot.buffer] += math.prod(slot.shape)
    return [Place(path, shape, tuple(parts[i])) for i, shape in shapes.items()]


def _of_state(state: State, path: TreePath) -> list[Place]:
    """The counters under their names, and a moment of a parameter under the moment's name and the parameter's path."""
    layout = state.layout
    found = [Place((*path, name)) for name in ("count", "skipped", "grad_norm") if getattr(state, name) is not None]
    shapes = {i: shape for i, shape in enumerate(layout.shapes) if shape is not None}
    parameters = {
        name: dict(zip(shapes, places(parameter_shapes(layout), (*path, name)), strict=True))
        for name in {name for moments in state.moments for name in moments}
    }
    for bank, moments in zip(layout.banks, state.moments, strict=True):
        for name, buffer in sorted(moments.items()):
            _check_buffer((*path, name), buffer, bank.shape)
            members = zip(bank.members, bank.offsets, strict=True)
            parts = tuple(Part(start, shapes[i], _not_empty(parameters[name][i])) for i, start in members)
            found.append(Place((*path, name), bank.shape, parts))
    return found


def _not_empty(place: Place) -> Place:
    """An empty parameter has no moments, whether it is packed or not."""
    return place._replace(parts=place.parts and tuple(part for part in place.parts if math.prod(part.shape)))


def _check_buffer(path: TreePath, buffer: Any, shape: Shape) -> None:
    given = getattr(unwrap(buffer), "shape", None)
    if given is None or _without(given, shape) + shape != given:
        found = f"is of type {type(buffer).__name__}" if given is None else f"has shape {given}"
        raise ValueError(f"a flat buffer under {dotted(path)!r} {found}; it must be an array that ends in {shape}")
