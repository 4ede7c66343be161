"""Packed parameters and optimiser state in a file: one array for each parameter, whether they are packed or not."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from apitensor._array.array import wrap
from apitensor._array.boundary import unwrap, wrap_like
from apitensor._stored_form import (
    STORED_FORMS,
    Json,
    Part,
    Place,
    Shape,
    StoredForm,
    TreePath,
    dotted,
    is_handle,
    key_of,
    places,
)
from apitensor.optim._narrow import BYTE, scales_shape
from apitensor.optim._packed import Contents, Packed, Slot, contents_of
from apitensor.optim._rules import MOMENTS
from apitensor.optim._state import COUNTERS, RESIDUAL, State, holds_scales, make_state, scales_name, trees_of
from apitensor.optim._trees import TRAINABLE, flatten


def _unpacked_shapes(packed: Packed) -> Any:
    """The tree that was packed, with shapes for leaves. Those of a buffer that is None are boolean."""

    def leaf(slot: Slot | None) -> Any:
        if slot is None:
            return None
        struct = jax.ShapeDtypeStruct(slot.shape, getattr(packed.buffers[slot.buffer], "dtype", bool))
        return wrap(struct) if slot.wrapped else struct

    return packed.contents.structure.unflatten(map(leaf, packed.contents.slots))


def _places_of_packed(packed: Packed, path: TreePath) -> list[Place]:
    parts: list[list[Part]] = [[] for _ in packed.buffers]
    filled = [0] * len(parts)
    for slot, place in zip(filter(None, packed.contents.slots), places(_unpacked_shapes(packed), path), strict=True):
        parts[slot.buffer].append(Part(filled[slot.buffer], slot.shape, place))
        filled[slot.buffer] += math.prod(slot.shape)
    present = [i for i, buffer in enumerate(packed.buffers) if buffer is not None]
    for i in present:
        _check_buffer(path, packed.buffers[i], (filled[i],))
    return [Place(path, (filled[i],), tuple(parts[i])) for i in present]


def _check_buffer(path: TreePath, buffer: Any, shape: Shape) -> None:
    given = getattr(unwrap(buffer), "shape", None)
    if given is None or given[len(given) - len(shape) :] != shape:
        found = f"is of type {type(buffer).__name__}" if given is None else f"has shape {given}"
        raise ValueError(f"a flat buffer under {dotted(path)!r} {found}; it must be an array that ends in {shape}")


def _describe_packed(packed: Packed, describe: Callable[[Any], Json]) -> Json:
    stack = next((buffer.shape[:-1] for buffer in packed.buffers if buffer is not None), ())
    node, dtypes = (
        {"stack": stack, "tree": describe(_unpacked_shapes(packed))},
        [getattr(x, "dtype", None) for x in packed.buffers],
    )
    if len({dtype for dtype in dtypes if dtype is not None}) == len(dtypes):
        return node
    # As in the moments of mixed parameters, the dtypes do not tell the buffers apart.
    members: list[list[str]] = [[] for _ in dtypes]
    for slot, place in zip(filter(None, packed.contents.slots), places(_unpacked_shapes(packed)), strict=True):
        members[slot.buffer].append(repr(place.path))
    return node | {"buffers": [{"paths": x, "none": dtype is None} for x, dtype in zip(members, dtypes, strict=True)]}


def _build_packed(node: Json, build: Callable[[Json], Any]) -> Packed:
    tree = build(node["tree"])
    leaves, structure = flatten(tree)
    present, buffers = [x for x in leaves if x is not None], node.get("buffers")
    labels = [x.dtype for x in present]
    if buffers is not None:
        numbers = {path: i for i, buffer in enumerate(buffers) for path in buffer["paths"]}
        labels = [numbers[repr(place.path)] for place in places(tree)]
    contents: Contents = contents_of(structure, leaves, labels)
    dtypes = {label: x.dtype for label, x in zip(labels, present, strict=True)}
    shapes = (
        None
        if buffers is not None and buffers[label]["none"]
        else jax.ShapeDtypeStruct((*node["stack"], sum(contents.sizes(i))), dtype)
        for i, (label, dtype) in enumerate(dtypes.items())
    )
    return Packed(tuple(shapes), contents)


def _places_of_state(state: State, path: TreePath) -> list[Place]:
    """Each tree under its name. The scales of packed parameters belong to a whole buffer, and go by its key."""
    found = []
    for name, tree in zip(state._fields, state, strict=True):
        leaves = jax.tree.leaves_with_path(tree, is_leaf=is_handle)
        if holds_scales(name):
            found += [Place((*path, name, *map(key_of, keys))) for keys, _ in leaves]
        else:
            found += [_not_empty(place, x) for place, (_, x) in zip(places(tree, (*path, name)), leaves, strict=True)]
    return found


def _not_empty(place: Place, leaf: Any) -> Place:
    """A file has no moments for an empty parameter, whether it is packed or not."""
    if place.parts is None:
        return place if math.prod(getattr(leaf, "shape", ())) else Place(place.path, leaf.shape, ())
    return place._replace(parts=tuple(part for part in place.parts if math.prod(part.shape)))


def _describe_state(state: State, describe: Callable[[Any], Json]) -> Json:
    trees = {name: describe(tree) for name, tree in trees_of(state).items() if not holds_scales(name)}
    counters = {name: describe(getattr(state, name)) for name in COUNTERS}
    return counters | {"trees": trees, "scales": any(map(holds_scales, state._fields))}


def _build_state(node: Json, build: Callable[[Json], Any]) -> State:
    counters = [build(node[name]) for name in COUNTERS]
    stack = getattr(counters[0], "shape", ())
    if "trees" not in node:
        return make_state(counters, _trees_of_version_1(build(node["params"]), node["moments"], stack))

    def scales(x: Any) -> Any:
        if x.dtype != BYTE:
            return None
        return wrap_like(jax.ShapeDtypeStruct(stack + scales_shape(x.shape[len(stack) :]), BYTE), x)

    trees = {name: build(tree) for name, tree in node["trees"].items()}
    narrow = [name for name in trees if node["scales"] and name != RESIDUAL]
    return make_state(
        counters, trees | {scales_name(x): jax.tree.map(scales, trees[x], is_leaf=is_handle) for x in narrow}
    )


def _trees_of_version_1(params: Any, dtypes: Json, stack: Shape) -> dict[str, Any]:
    """``dtypes`` gives those of the moments by that of the parameter, unless all such parameters were empty."""
    names = {name for moments in dtypes.values() for name in moments}

    def tree(name: str) -> Any:
        def leaf(x: Any) -> Any:
            if x.dtype not in TRAINABLE or (name == RESIDUAL and x.dtype.itemsize > 2):
                return None
            dtype = dtypes.get(x.dtype.name, {}).get(name, jnp.promote_types(x.dtype, jnp.float32))
            return jax.ShapeDtypeStruct(stack + x.shape, jnp.dtype(dtype))

        return jax.tree.map(leaf, params)

    residual = tree(RESIDUAL)
    return {name: tree(name) for name in MOMENTS if name in names} | {
        RESIDUAL: residual if jax.tree.leaves(residual) else None
    }


STORED_FORMS[Packed] = StoredForm("packed", _describe_packed, _build_packed, _places_of_packed)
STORED_FORMS[State] = StoredForm("optimizer_state", _describe_state, _build_state, _places_of_state)
