"""Checks of the trees that a step is given, against each other."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from apitensor._array.boundary import unwrap
from apitensor.optim._moments import Moments
from apitensor.optim._packed import is_packed
from apitensor.optim._state import RESIDUAL, State, trees_of
from apitensor.optim._step import Leaf
from apitensor.optim._trees import FLOATS, TRAINABLE, as_array, flatten, is_leaf, paths


class Flat(NamedTuple):
    """The trees of a call as lists of their leaves, which are as they were given."""

    structure: Any
    grads: list[Any]
    params: list[Any] | None
    kept: dict[str, list[Any]]  # by the field of the state


def parameter_array(function: str, structure: Any, index: int, leaf: Any) -> Any:
    x = None if leaf is None else as_array(function, "params", structure, index, leaf)
    if x is not None and x.dtype not in TRAINABLE and jnp.issubdtype(x.dtype, jnp.inexact):
        raise TypeError(
            f"{function}: params{paths(structure)[index]} has dtype {x.dtype}; it must be {FLOATS}, "
            "or an integer or boolean dtype to pass through"
        )
    return x


def check_state(function: str, state: Any, moments: Moments) -> None:
    if not isinstance(state, State):
        raise TypeError(f"{function}: state is of type {type(state).__name__}; it must be what init or a step gave")
    for name in ("count", "skipped"):
        if (shape := jnp.shape(unwrap(getattr(state, name)))) != ():
            raise ValueError(f"{function}: state.{name} has shape {shape}; it must be one number, or use vmap")
    if (given := tuple(trees_of(state))) not in (allowed := moments.possible_fields()):
        raise ValueError(f"{function}: state holds {', '.join(given)}; this optimiser needs {', '.join(allowed[0])}")


def flatten_alike(function: str, grads: Any, params: Any, state: State) -> Flat:
    trees = {f"state.{name}": tree for name, tree in trees_of(state).items() if name != RESIDUAL or tree is not None}
    trees |= {"grads": grads} if params is None else {"params": params, "grads": grads}
    leaves, expected = {}, None
    for argument, tree in trees.items():
        leaves[argument], structure = flatten(tree)
        expected = structure if expected is None else expected
        if structure != expected:
            raise ValueError(_other_structure(function, argument, structure, expected))
    gradients, parameters = leaves.pop("grads"), leaves.pop("params", None)
    return Flat(expected, gradients, parameters, {name.removeprefix("state."): x for name, x in leaves.items()})


def trained_leaves(function: str, flat: Flat, moments: Moments, *, as_update: bool) -> Iterator[tuple[int, Leaf]]:
    """Each with its place in the tree. What stands for the gradient of an integer is ignored."""

    def name(argument: str) -> str:
        return argument + paths(flat.structure)[i]

    for i, gradient in enumerate(flat.grads):
        kept = {
            field: as_array(function, f"state.{field}", flat.structure, i, leaves[i])
            for field, leaves in flat.kept.items()
            if leaves[i] is not None
        }
        like: Any
        g: Any = None if gradient is None else as_array(function, "grads", flat.structure, i, gradient)
        if flat.params is not None:
            # An equinox model may come whole, with functions and numbers that were filtered out of the other trees.
            is_filtered = as_update and g is None and not hasattr(flat.params[i], "dtype")
            p = like = None if is_filtered else parameter_array(function, flat.structure, i, flat.params[i])
        elif RESIDUAL in kept:
            raise ValueError(
                f"{function}: params is None, but {name('params')} has 16 bits, so rounding would lose its small "
                "updates; call update(updates, state, params)"
            )
        else:
            p, like = None, moments.parameter_of(kept, g)
        is_trained = like is not None and like.dtype in TRAINABLE
        if not (moments.fit(kept, like) if is_trained else not kept):
            wanted = moments.types(like, moments.is_narrow(kept)) if is_trained else {}
            raise ValueError(
                f"{function}: {name('params')} is {_describe(like)}, so this optimiser needs {_listed(wanted)} for it; "
                f"state holds {_listed(kept)}"
            )
        if getattr(g, "shape", None) != getattr(like, "shape", None) and (g is not None or is_trained):
            raise ValueError(f"{function}: {name('grads')} is {_describe(g)}; its parameter is {_describe(like)}")
        if is_trained and g.dtype not in TRAINABLE:
            raise TypeError(f"{function}: {name('grads')} has dtype {g.dtype}; it must be {FLOATS}")
        if is_trained:
            yield i, Leaf(g, p, kept, like.dtype)


def _describe(x: Any) -> str:
    return "None" if x is None else f"{x.dtype} of shape {x.shape}"


def _listed(arrays: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {x.dtype}{list(x.shape)}" for name, x in arrays.items()) or "nothing"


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


def _other_structure(function: str, argument: str, structure: Any, expected: Any) -> str:
    given, wanted = _unpacked_shapes(structure), _unpacked_shapes(expected)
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
