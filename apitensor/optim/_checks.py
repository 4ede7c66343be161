"""Checks of hyperparameters, and of trees against the state that was made for them."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from apitensor._array.boundary import unwrap
from apitensor.optim._layout import TRAINABLE, Layout
from apitensor.optim._packed import is_packed
from apitensor.optim._trees import as_array, flatten, is_leaf, paths

_FLOATS = "float16, bfloat16, float32 or float64"


def as_scalar(function: str, argument: str, value: Any) -> Any:
    """One real number: a `jax.Array` as it is, so that nothing waits for the device, and any other as a float."""
    value = unwrap(value)
    is_array = isinstance(value, jax.Array | np.ndarray | np.generic)
    if is_array and value.shape:
        raise ValueError(f"{function}: {argument} has shape {value.shape}; it must be one number")
    dtype = value.dtype if is_array else type(value)
    if not (is_array or isinstance(value, int | float)) or not (
        jnp.issubdtype(dtype, jnp.floating) or jnp.issubdtype(dtype, jnp.integer)
    ):
        raise TypeError(f"{function}: {argument} is {value!r}; it must be a real number")
    return value if isinstance(value, jax.Array) else float(value)


def as_number(function: str, argument: str, value: Any, most: float | None = None) -> Any:
    """A float from 0 to ``most`` (by default, any finite one), or a traced scalar, which cannot be checked."""
    value = as_scalar(function, argument, value)
    if isinstance(value, Tracer):
        return value
    value = float(value)
    if not (0 <= value < math.inf if most is None else 0 <= value <= most):
        allowed = "finite and at least 0" if most is None else f"from 0 to {most}"
        raise ValueError(f"{function}: {argument} is {value}; it must be {allowed}")
    return value


def as_flag(function: str, argument: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{function}: {argument} is {value!r}; it must be True or False")
    return bool(value)


def as_moment_dtype(function: str, argument: str, value: Any) -> jnp.dtype:
    try:
        dtype = jnp.dtype(value)
    except TypeError:
        dtype = None
    if dtype not in TRAINABLE:
        raise TypeError(f"{function}: {argument} is {value!r}; it must be None, {_FLOATS}")
    if dtype == jnp.float64 and not jax.enable_x64.value:
        raise TypeError(f"{function}: {argument} is float64, which needs jax_enable_x64; turn that on or use float32")
    return jnp.dtype(dtype)


def parameter_arrays(function: str, leaves: list[Any], structure: Any) -> list[Any]:
    arrays = [None if x is None else as_array(function, "params", structure, i, x) for i, x in enumerate(leaves)]
    for i, x in enumerate(arrays):
        if x is not None and x.dtype not in TRAINABLE and jnp.issubdtype(x.dtype, jnp.inexact):
            raise TypeError(
                f"{function}: params{paths(structure)[i]} has dtype {x.dtype}; it must be {_FLOATS}, "
                "or an integer or boolean dtype to pass through"
            )
    return arrays


def check_params(function: str, params: Any, layout: Layout) -> tuple[list[Any], list[Any]]:
    """The leaves as they were given, and as arrays."""
    leaves, structure = flatten(params)
    if structure != layout.structure:
        raise ValueError(_other_structure(function, "params", structure, layout))
    arrays = parameter_arrays(function, leaves, structure)
    for i, (x, shape, dtype) in enumerate(zip(arrays, layout.shapes, layout.dtypes, strict=True)):
        if getattr(x, "shape", None) != shape or (x is not None and x.dtype != dtype):
            given = "None" if x is None else _describe(x.shape, x.dtype)
            raise ValueError(
                f"{function}: params{paths(structure)[i]} is {given}; state was made for {_describe(shape, dtype)}"
            )
    return leaves, arrays


def check_grads(function: str, grads: Any, layout: Layout) -> tuple[list[Any], list[Any]]:
    """The leaves as they were given, and as arrays. What stands for the gradient of an integer is ignored."""
    leaves, structure = flatten(grads)
    if structure != layout.structure:
        raise ValueError(_other_structure(function, "grads", structure, layout))
    arrays: list[Any] = []
    for i, (leaf, shape, dtype) in enumerate(zip(leaves, layout.shapes, layout.dtypes, strict=True)):
        x = None if leaf is None else as_array(function, "grads", structure, i, leaf)
        if getattr(x, "shape", None) != shape and (x is not None or dtype in TRAINABLE):
            given = "None" if x is None else _describe(x.shape, x.dtype)
            raise ValueError(
                f"{function}: grads{paths(structure)[i]} is {given}; its parameter is {_describe(shape, dtype)}"
            )
        if x is not None and dtype in TRAINABLE and x.dtype not in TRAINABLE:
            raise TypeError(f"{function}: grads{paths(structure)[i]} has dtype {x.dtype}; it must be {_FLOATS}")
        arrays.append(x)
    return leaves, arrays


def _describe(shape: tuple[int, ...] | None, dtype: Any) -> str:
    return "None" if shape is None else f"{dtype} of shape {shape}"


def _unpacked_shapes(structure: Any) -> dict[str, Any]:
    """The path of every leaf, with its shape if it is packed; the shapes of the others are no part of a structure."""
    tree = structure.unflatten([0] * structure.num_leaves)
    found: dict[str, Any] = {}
    for keys, node in jax.tree.leaves_with_path(tree, is_leaf=lambda node: is_leaf(node) or is_packed(node)):
        path = jax.tree_util.keystr(keys)
        if is_packed(node):
            inner = zip(paths(node.contents.structure), node.contents.slots, strict=True)
            found |= {path + rest: slot and slot.shape for rest, slot in inner}
        else:
            found[path] = None
    return found


def _other_structure(function: str, argument: str, structure: Any, layout: Layout) -> str:
    given, wanted = _unpacked_shapes(structure), _unpacked_shapes(layout.structure)
    problems = [
        *(f"{argument}{path} is missing" for path in wanted if path not in given),
        *(f"{argument}{path} is one leaf too many" for path in given if path not in wanted),
        *(
            f"{argument}{path} has shape {shape}, not {wanted[path]}"
            for path, shape in given.items()
            if None not in (shape, wanted.get(path)) and shape != wanted[path]
        ),
        f"{argument} has the right leaves ({argument}{next(iter(given), '')} is the first), "
        "but in other containers or packed in another way",
    ]
    return f"{function}: {problems[0]}; {argument} must have the structure of the parameters that state was made for"
