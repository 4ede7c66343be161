"""Like in, like out: between `Array` and the JAX arrays that the code inside works on."""

from typing import Any, TypeAlias

import jax
import numpy as np

from apitensor._array.array import Array, wrap

ArrayLike: TypeAlias = Array | jax.Array | np.ndarray


def unwrap(x: Any) -> Any:
    """The `jax.Array` of an `Array`, which counts as an export; anything else as it is."""
    return x._export() if isinstance(x, Array) else x


def wrap_like(result: Any, *arguments: Any) -> Any:
    """`result` as an `Array` if any of `arguments` is one, else as it is."""
    for argument in arguments:
        if isinstance(argument, Array):
            return wrap(result)
    return result
