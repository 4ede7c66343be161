"""Telling ``flax.serialization`` about our containers, without importing flax, which is slow and may be absent."""

import importlib.machinery
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from apitensor._array.array import Array, wrap
from apitensor._array.boundary import unwrap
from apitensor._array.execution import put

_MODULE = "flax.serialization"
# For each class: what flax should store for an instance, and how to make one like a given instance from that.
_forms: dict[type, tuple[Callable[[Any], Any], Callable[[Any, Any], Any]]] = {}


def serialise_with_flax(cls: type, contents: Callable[[Any], Any], restore: Callable[[Any, Any], Any]) -> None:
    """``contents`` gives an array, or a tree that flax knows. It takes effect whenever flax is imported."""
    _forms[cls] = contents, restore
    if _MODULE in sys.modules:
        _register(sys.modules[_MODULE], cls)


def _register(flax: ModuleType, cls: type) -> None:
    contents, restore = _forms[cls]
    flax.register_serialization_state(
        cls,
        lambda x: flax.to_state_dict(contents(x)),
        lambda like, stored: restore(like, flax.from_state_dict(contents(like), stored)),
        override=True,
    )


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        for cls in _forms:
            _register(module, cls)


class _Finder:
    """It leaves every other module to the finders behind it."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == _MODULE else None
        if spec is None or not isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            return None
        spec.loader = _Loader(name, spec.loader.path)
        return spec


if _MODULE not in sys.modules:
    sys.meta_path.insert(0, _Finder())

serialise_with_flax(Array, unwrap, lambda _, stored: wrap(put("from_state_dict", unwrap(stored))))
