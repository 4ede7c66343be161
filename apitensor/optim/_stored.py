"""Packed parameters and optimiser state in a file: one array for each parameter, whatever buffers they share."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from apitensor._array.array import wrap
from apitensor._array.boundary import unwrap
from apitensor._stored_form import STORED_FORMS, Json, Part, Place, Shape, StoredForm, TreePath, dotted, places
from apitensor.optim._layout import Layout, State, lay_out
from apitensor.optim._packed import Packed, Slot, pack
from apitensor.optim._trees import flatten

_COUNTERS = ("count", "skipped", "grad_norm")


def _unpacked_shapes(packed: Packed) -> Any:
    """The tree that was packed, with shapes for leaves."""

    def leaf(slot: Slot | None) -> Any:
        if slot is None or (buffer := packed.buffers[slot.buffer]) is None:
            return None
        struct = jax.ShapeDtypeStruct(slot.shape, buffer.dtype)
        return wrap(struct) if slot.wrapped else struct

    return packed.contents.structure.unflatten(map(leaf, packed.contents.slots))


def _parameter_shapes(layout: Layout) -> Any:
    """The tree that a state was made for, with shapes for leaves."""
    pairs = zip(layout.shapes, layout.dtypes, strict=True)
    return layout.structure.unflatten(None if shape is None else jax.ShapeDtypeStruct(shape, d) for shape, d in pairs)


def _places_of_packed(packed: Packed, path: TreePath) -> list[Place]:
    shapes = {i: (sum(packed.contents.sizes(i)),) for i, buffer in enumerate(packed.buffers) if buffer is not None}
    for i, shape in shapes.items():
        _check_buffer(path, packed.buffers[i], shape)
    parameters = iter(places(_unpacked_shapes(packed), path))
    parts: dict[int, list[Part]] = {i: [] for i in shapes}
    filled = dict.fromkeys(shapes, 0)
    for slot in packed.contents.slots:
        if slot is not None and slot.buffer in shapes:
            parts[slot.buffer].append(Part(filled[slot.buffer], slot.shape, next(parameters)))
            filled[slot.buffer] += math.prod(slot.shape)
    return [Place(path, shape, tuple(parts[i])) for i, shape in shapes.items()]


def _places_of_state(state: State, path: TreePath) -> list[Place]:
    """The counters under their names, and a moment of a parameter under the moment's name and the parameter's path."""
    layout = state.layout
    found = [Place((*path, name)) for name in _COUNTERS if getattr(state, name) is not None]
    shapes = {i: shape for i, shape in enumerate(layout.shapes) if shape is not None}
    parameters = {
        name: dict(zip(shapes, places(_parameter_shapes(layout), (*path, name)), strict=True))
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
    if given is None or given[len(given) - len(shape) :] != shape:
        found = f"is of type {type(buffer).__name__}" if given is None else f"has shape {given}"
        raise ValueError(f"a flat buffer under {dotted(path)!r} {found}; it must be an array that ends in {shape}")


def _describe_packed(packed: Packed, describe: Callable[[Any], Json]) -> Json:
    stack = next((buffer.shape[:-1] for buffer in packed.buffers if buffer is not None), ())
    return {"stack": stack, "tree": describe(_unpacked_shapes(packed))}


def _build_packed(node: Json, build: Callable[[Json], Any]) -> Packed:
    with jax.enable_x64(True):
        packed = jax.eval_shape(pack, build(node["tree"]))
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((*node["stack"], *x.shape), x.dtype), packed)


def _describe_state(state: State, describe: Callable[[Any], Json]) -> Json:
    moments = {
        bank.dtype.name: {name: buffer.dtype.name for name, buffer in sorted(buffers.items())}
        for bank, buffers in zip(state.layout.banks, state.moments, strict=True)
    }
    return {
        "params": describe(_parameter_shapes(state.layout)),
        "moments": dict(sorted(moments.items())),
        **{name: describe(getattr(state, name)) for name in _COUNTERS},
    }


def _build_state(node: Json, build: Callable[[Json], Any]) -> State:
    """In the layout that `init` would choose here and now."""
    parameters, structure = flatten(build(node["params"]))
    layout = lay_out(structure, list(map(unwrap, parameters)))
    count, skipped, grad_norm = (build(node[name]) for name in _COUNTERS)
    moments: Any = tuple(
        {
            name: jax.ShapeDtypeStruct(count.shape + bank.shape, jnp.dtype(dtype))
            for name, dtype in node["moments"][bank.dtype.name].items()
        }
        for bank in layout.banks
    )
    return State(count, skipped, grad_norm, moments, layout)


STORED_FORMS[Packed] = StoredForm("packed", _describe_packed, _build_packed, _places_of_packed)
STORED_FORMS[State] = StoredForm("optimizer_state", _describe_state, _build_state, _places_of_state)
