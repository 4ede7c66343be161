"""Primitives that are the three partial derivatives of one form that is linear in each of three arrays.

Each takes two of the arrays and gives one like the third. Its tangent is itself, twice, and its transpose is one of the
other two, so derivatives of every order run on the same three kernels.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from apitensor._array.arguments.operands import KERNEL_FLOATS
from apitensor._primitive.definition import Rules, Shape, define_primitive


def why_no_product_kernel(*operands: Shape, precision: Any, **_: Any) -> str | None:
    from apitensor.pallas.gpu.devices import why_no_kernels

    if wide := [x.dtype for x in operands if jnp.issubdtype(x.dtype, jnp.floating) and x.dtype not in KERNEL_FLOATS]:
        return f"the kernel takes bfloat16, float16 and float32, not {wide[0]}"
    if not isinstance(precision, tuple | None):
        return f"the kernel takes the precisions default, high and highest, not {precision}"
    return why_no_kernels()


def bilinear_tangent(operation: Callable[..., jax.Array], operands: Sequence[Any], tangents: Sequence[Any]) -> Any:
    """The tangent of an operation that is linear in each of its first two operands; None stands for zero."""
    (a, b, *rest), (da, db, *_) = operands, tangents
    terms = [
        operation(left, right, *rest) for left, right in ((da, b), (a, db)) if left is not None and right is not None
    ]
    return functools.reduce(jnp.add, terms) if terms else None


class TrilinearForm:
    """Its three arrays are known by a letter each. Every primitive has the parameter ``result``, a `Shape`."""

    def __init__(self) -> None:
        self._derivatives: dict[str, tuple[str, Callable[..., jax.Array]]] = {}

    def define(self, name: str, signature: str, **paths: Any) -> Callable[..., jax.Array]:
        """``signature`` is as in ``"ab->c"``. Integer operands may follow the two arrays. ``paths`` are `Rules`."""
        roles, result_role = signature.split("->")

        def jvp(operands: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[jax.Array, jax.Array]:
            return bind(*operands, **params), bilinear_tangent(functools.partial(bind, **params), operands, tangents)

        def transpose(cotangent: jax.Array, operands: Sequence[Any], *, result: Shape, **params: Any) -> list[Any]:
            arrays, rest = dict(zip(roles, operands, strict=False)) | {result_role: cotangent}, operands[2:]

            def derivative(role: str) -> jax.Array:
                others, operation = self._derivatives[role]
                return operation(*(arrays[other] for other in others), *rest, result=arrays[role], **params)

            return [derivative(role) if isinstance(arrays[role], Shape) else None for role in roles] + [None] * len(
                rest
            )

        paths.setdefault("unsupported", why_no_product_kernel)
        rules = Rules(
            shape=lambda *operands, result, **params: result,
            jvp=jvp,
            transpose=transpose,
            **paths,
        )
        bind = define_primitive(name, rules)
        self._derivatives[result_role] = (roles, bind)
        return bind
