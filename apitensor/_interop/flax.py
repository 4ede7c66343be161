"""Telling flax about our containers, without importing flax, which is slow and may be absent."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

from apitensor._array.array import Array, wrap
from apitensor._array.boundary import unwrap
from apitensor._array.execution import put


def serialise_with_flax(cls: type, contents: Callable[[Any], Any], restore: Callable[[Any, Any], Any]) -> None:
    """``contents`` gives what flax should store, and ``restore`` makes one like a given instance from that."""

    @wrapt.when_imported("flax.serialization")
    def _(flax: ModuleType) -> None:
        flax.register_serialization_state(
            cls,
            lambda x: flax.to_state_dict(contents(x)),
            lambda like, stored: restore(like, flax.from_state_dict(contents(like), stored)),
            override=True,
        )


serialise_with_flax(Array, unwrap, lambda _, stored: wrap(put("from_state_dict", unwrap(stored))))


@wrapt.when_imported("flax.nnx")
def _(nnx: ModuleType) -> None:
    nnx.register_data_type(Array)  # so that a module may hold one in a plain attribute, as `Conv` holds its mask
