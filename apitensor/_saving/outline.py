"""The containers of a tree as JSON, from which `load` builds a ``like`` when it is given none.

Only the types that are named here are ever built, so a file cannot choose what code runs.
"""

from collections import OrderedDict
from typing import Any

import jax

from apitensor._array.boundary import unwrap
from apitensor._saving import leaves
from apitensor._saving.places import key_of, parameter_shapes, unpacked_shapes
from apitensor.optim._layout import State, lay_out
from apitensor.optim._packed import Packed, pack
from apitensor.optim._trees import flatten
from apitensor.ragged import Ragged

Json = dict[str, Any]


def describe(node: Any) -> Json:
    if node is None:
        return {"type": "none"}
    if leaves.is_value(node):
        return {"type": "value", "python": type(node).__name__}
    if leaves.is_array(node):
        dtype = leaves.dtype_name(node.dtype)
        return {"type": "array", "kind": leaves.kind_of(node), "dtype": dtype, "shape": unwrap(node).shape}
    if isinstance(node, Packed):
        stack = next((buffer.shape[:-1] for buffer in node.buffers if buffer is not None), ())
        return {"type": "packed", "stack": stack, "tree": describe(unpacked_shapes(node))}
    if isinstance(node, State):
        moments = {
            bank.dtype.name: {name: buffer.dtype.name for name, buffer in sorted(buffers.items())}
            for bank, buffers in zip(node.layout.banks, node.moments, strict=True)
        }
        return {
            "type": "optimizer_state",
            "params": describe(parameter_shapes(node.layout)),
            "moments": dict(sorted(moments.items())),
            **{name: describe(getattr(node, name)) for name in ("count", "skipped", "grad_norm")},
        }
    children = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    items = [describe(child) for _, child in children]
    if type(node) in (list, tuple, Ragged):
        return {"type": type(node).__name__.lower(), "items": items}
    keys = [key_of(key) for (key,), _ in children]
    return {"type": "ordered_dict" if type(node) is OrderedDict else "dict", "keys": keys, "items": items}


def build(outline: Json) -> Any:
    """A tree of stand-ins."""
    items = [build(item) for item in outline.get("items", ())]
    match outline["type"]:
        case "none":
            return None
        case "value":
            return "" if outline["python"] == "str" else 0
        case "array":
            return leaves.stand_in(outline["kind"], tuple(outline["shape"]), leaves.dtype_named(outline["dtype"]))
        case "list":
            return items
        case "tuple":
            return tuple(items)
        case "dict":
            return dict(zip(as_tuples(outline["keys"]), items, strict=True))
        case "ordered_dict":
            return OrderedDict(zip(as_tuples(outline["keys"]), items, strict=True))
        case "ragged":
            return Ragged.tree_unflatten(None, items)
        case "packed":
            with jax.enable_x64(True):
                packed = jax.eval_shape(pack, build(outline["tree"]))
            return jax.tree.map(lambda x: jax.ShapeDtypeStruct((*outline["stack"], *x.shape), x.dtype), packed)
        case "optimizer_state":
            return _build_state(outline)
    raise ValueError(f"no node has type {outline['type']!r}")


def as_tuples(keys: Any) -> Any:
    """Keys as they were before JSON made lists of their tuples."""
    return tuple(map(as_tuples, keys)) if isinstance(keys, list) else keys


def _build_state(outline: Json) -> State:
    """In the layout that `init` would choose here and now."""
    parameters, structure = flatten(build(outline["params"]))
    layout = lay_out(structure, list(map(unwrap, parameters)))
    count, skipped, grad_norm = (build(outline[name]) for name in ("count", "skipped", "grad_norm"))
    moments: Any = tuple(
        {
            name: jax.ShapeDtypeStruct(count.shape + bank.shape, leaves.dtype_named(dtype))
            for name, dtype in outline["moments"][bank.dtype.name].items()
        }
        for bank in layout.banks
    )
    return State(count, skipped, grad_norm, moments, layout)
