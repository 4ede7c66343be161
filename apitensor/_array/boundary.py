"""Like in, like out: between `Array` and the JAX arrays that the code inside works on."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import numpy as np

from apitensor._array.array import Array, wrap_result, wrap_view
from apitensor._array.indexing.access import export, read_now
from apitensor._array.indexing.views import View, read_only

ArrayLike: TypeAlias = Array | jax.Array | np.ndarray


def unwrap(x: Any) -> Any:
    """The `jax.Array` of an `Array`, which counts as an export; anything else as it is."""
    return export(x) if isinstance(x, Array) else x


def view_like(view: View, x: Any) -> Any:
    """A view of `x` as an `Array` that aliases it, or for any other kind of `x`, its elements."""
    return wrap_view(view) if isinstance(x, Array) else read_now(view)


def wrap_like(result: Any, *arguments: Any) -> Any:
    """`result` as an `Array` if any of `arguments` is one, else as it is."""
    for argument in arguments:
        if isinstance(argument, Array):
            return wrap_result(result)
    return result


def read_only_like(value: Any, model: Any, reason: str, remedy: str) -> Any:
    """`wrap_like` for an array that a container holds, and that a write could not reach."""
    if isinstance(model, Array) and isinstance(value := unwrap(value), jax.Array):
        return wrap_view(read_only(View(wrap_result(value)), reason, remedy))
    return wrap_like(value, model)


def updated_in_place(get: Callable[[Any], Any]) -> Any:
    """A property for an array that a container holds, which `container.values *= 2` may update if it is an `Array`.

    Python ends that statement by assigning the array, and a plain property would raise after the write.
    """

    def assign(container: Any, value: Any) -> None:
        if value is not get(container):
            raise AttributeError(
                f"{type(container).__name__}.{get.__name__} cannot be replaced, though an xp.Array there can be "
                "written into; for other values make a new container, as Ragged.with_values does"
            )

    return property(get, assign)
