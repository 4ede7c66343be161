"""The containers of a tree as JSON, from which `load` builds a ``like`` when it is given none.

Only Python's containers and those with a stored form are ever built, so a file cannot choose what code runs.
"""

from collections import OrderedDict
from typing import Any

import jax

from apitensor import optim, ragged  # noqa: F401 (they register their stored forms)
from apitensor._array.boundary import unwrap
from apitensor._saving import leaves
from apitensor._stored_form import STORED_FORMS, Json, key_of


class UnknownContainer(Exception):
    """A node's type, for which this release has no stored form."""


def describe(node: Any) -> Json:
    if node is None:
        return {"type": "none"}
    if leaves.is_value(node):
        return {"type": "value", "python": type(node).__name__}
    if leaves.is_array(node):
        dtype = leaves.dtype_name(node.dtype)
        return {"type": "array", "kind": leaves.kind_of(node), "dtype": dtype, "shape": unwrap(node).shape}
    if form := STORED_FORMS.get(type(node)):
        return {"type": form.name, **form.describe(node, describe)}
    children = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    items = [describe(child) for _, child in children]
    if type(node) in (list, tuple):
        return {"type": type(node).__name__, "items": items}
    keys = [key_of(key) for (key,), _ in children]
    return {"type": "ordered_dict" if type(node) is OrderedDict else "dict", "keys": keys, "items": items}


def build(outline: Json) -> Any:
    """A tree of stand-ins."""
    items = map(build, outline.get("items", ()))
    match outline["type"]:
        case "none":
            return None
        case "value":
            return "" if outline["python"] == "str" else 0
        case "array":
            return leaves.stand_in(outline["kind"], tuple(outline["shape"]), leaves.dtype_named(outline["dtype"]))
        case "list":
            return list(items)
        case "tuple":
            return tuple(items)
        case "dict":
            return dict(zip(as_tuples(outline["keys"]), items, strict=True))
        case "ordered_dict":
            return OrderedDict(zip(as_tuples(outline["keys"]), items, strict=True))
    for form in STORED_FORMS.values():
        if form.name == outline["type"]:
            return form.build(outline, build)
    raise UnknownContainer(outline["type"])


def as_tuples(keys: Any) -> Any:
    """Keys as they were before JSON made lists of their tuples."""
    return tuple(map(as_tuples, keys)) if isinstance(keys, list) else keys
