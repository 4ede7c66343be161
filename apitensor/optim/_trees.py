"""Trees of parameters as lists of leaves, in which an `Array` and None each count as a leaf."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from apitensor._array.arguments.intake import as_jax
from apitensor._array.arguments.operands import KERNEL_FLOATS
from apitensor._array.array import Array
from apitensor._array.boundary import unwrap

TRAINABLE = KERNEL_FLOATS | {jnp.dtype("float64")}
FLOATS = "float16, bfloat16, float32 or float64"


def is_leaf(node: Any) -> bool:
    return node is None or isinstance(node, Array)


def flatten(tree: Any) -> tuple[list[Any], Any]:
    return jax.tree.flatten(tree, is_leaf=is_leaf)


def paths(structure: Any, *, simple: bool = False) -> list[str]:
    """The path of each leaf, as in ``['layers'][0].weight`` or, if ``simple``, ``layers/0/weight``."""
    numbered = structure.unflatten(range(structure.num_leaves))
    return [
        jax.tree_util.keystr(x, simple=simple, separator="/" * simple) for x, _ in jax.tree.leaves_with_path(numbered)
    ]


def as_array(function: str, argument: str, structure: Any, index: int, leaf: Any) -> Any:
    """Leaf ``index`` of a tree as a JAX array. A Python number is taken as `jit` takes it."""
    leaf = unwrap(leaf)
    if isinstance(leaf, jax.Array) or getattr(leaf, "dtype", None) == jax.dtypes.float0:
        return leaf
    if isinstance(leaf, np.ndarray | np.generic) and _is_numeric(leaf):
        return as_jax(function, argument, leaf)
    if isinstance(leaf, int | float | complex):
        return jnp.asarray(leaf)
    raise TypeError(
        f"{function}: {argument}{paths(structure)[index]} is of type {type(leaf).__name__}; it must be a numeric array"
    )


def _is_numeric(array: np.ndarray | np.generic) -> bool:
    return jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool
