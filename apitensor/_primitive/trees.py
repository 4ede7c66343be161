"""Primitives whose operands are pytrees."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from apitensor._primitive.definition import Rules, define_primitive


def define_on_trees(name: str, **rules: Any) -> Callable[..., list[jax.Array]]:
    """`define_primitive` for `Rules` that take pytrees and give lists.

    ``transpose`` and ``axes`` answer for each leaf.
    """

    def on_leaves(role: str, rule: Any) -> Any:
        def jvp(operands: Sequence[Any], tangents: Sequence[Any], *, tree: Any, **params: Any) -> Any:
            return rule(tree.unflatten(operands), tree.unflatten(tangents), **params)

        def transpose(cotangents: Any, operands: Sequence[Any], *, tree: Any, **params: Any) -> Any:
            return rule(cotangents, tree.unflatten(operands), **params)

        def other(*leaves: Any, tree: Any, **params: Any) -> Any:
            return rule(*tree.unflatten(leaves), **params)

        special: dict[str, Any] = {"jvp": jvp, "transpose": transpose}
        return special.get(role, other) if callable(rule) else rule

    flat = {role: on_leaves(role, rule) for role, rule in rules.items()}
    bind = define_primitive(name, Rules(multiple_results=True, **flat))
    return lambda *operands, **params: bind(*jax.tree.leaves(operands), tree=jax.tree.structure(operands), **params)
