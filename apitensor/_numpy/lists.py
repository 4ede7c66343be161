"""Nested lists as arrays, which NumPy's functions take and the standard's do not."""

from typing import Any

import jax

from apitensor._array.array import Array
from apitensor._array.boundary import unwrap
from apitensor._standard.conversion import asarray


def listed_as_array(x: Any) -> Any:
    """A nested sequence as an array, which is an `Array` only if it holds one; anything else as it is."""
    if not isinstance(x, list | tuple | range):
        return x
    leaves = jax.tree.leaves(x, is_leaf=lambda node: isinstance(node, Array))
    return asarray(x) if Array in map(type, leaves) else unwrap(asarray(x))
