"""Primitives that are the three partial derivatives of one form that is linear in each of three arrays.

Each takes two of the arrays and gives one like the third. Its tangent is itself, twice, and its transpose is one of the
other two, so derivatives of every order run on the same three kernels.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from apitensor._array.arguments.operands import KERNEL_FLOATS
from apitensor._primitive.definition import Rules, Shape, define_primitive, jvp_through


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


def _transpose_through(function: Callable[..., Any], cotangent: Any, operands: Sequence[Any], **params: Any) -> Any:
    """The transpose of ``function``, which is linear in the operands that come as a `Shape`."""
    zeros = {i: jnp.zeros_like(x) for i, x in enumerate(operands) if isinstance(x, Shape)}
    _, pull_back = jax.vjp(lambda linear: function(*(dict(enumerate(operands)) | linear).values(), **params), zeros)
    return [*map(pull_back(cotangent)[0].get, range(len(operands)))]


class _Derivative(NamedTuple):
    roles: str  # of its two operands
    bind: Callable[..., jax.Array]
    rules: Rules


class TrilinearForm:
    """Its three arrays are known by a letter each. Every primitive has the parameter ``result``, a `Shape`."""

    def __init__(self) -> None:
        self._derivatives: dict[str, _Derivative] = {}

    def define(self, name: str, signature: str, **paths: Any) -> Callable[..., jax.Array]:
        """``signature`` is as in ``"ab->c"``. Integer operands may follow the two arrays. ``paths`` are `Rules`."""
        roles, result_role = signature.split("->")

        def jvp(operands: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[jax.Array, jax.Array]:
            return bind(*operands, **params), bilinear_tangent(functools.partial(bind, **params), operands, tangents)

        def transpose(cotangent: jax.Array, operands: Sequence[Any], *, result: Shape, **params: Any) -> list[Any]:
            arrays, rest = dict(zip(roles, operands, strict=False)) | {result_role: cotangent}, operands[2:]

            def derivative(role: str) -> jax.Array:
                others, operation, _ = self._derivatives[role]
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
        self._derivatives[result_role] = _Derivative(roles, bind, rules)
        return bind

    def define_tangent(self, name: str, role: str, *, gradients_kernel: Callable[..., Any]) -> Callable[..., Any]:
        """`bilinear_tangent` for the primitive that gives ``role``, with a transpose that is one launch.

        ``gradients_kernel(cotangent, a, b, *rest)`` gives the cotangents of that primitive's operands a and b. Each
        needs the other operand, and is left out if that is None. Where both move, two more primitives stand for the
        tangent and for that kernel. Their own derivatives take them apart.
        """
        roles, bind, rules = self._derivatives[role]

        def tangent(path: Any, a: jax.Array, b: jax.Array, da: Any, db: Any, *rest: Any, **params: Any) -> jax.Array:
            return bilinear_tangent(functools.partial(path, **params), (a, b, *rest), (da, db))

        def gradients(path: Any, g: Any, a: Any, b: Any, *rest: Any, wanted: Any, **params: Any) -> list[Any]:
            arrays = dict(zip(role + roles, (g, a, b), strict=True))

            def gradient(of: str) -> jax.Array:
                derivative, result = self._derivatives[of], Shape(arrays[of].shape, arrays[of].dtype)
                return path(derivative)(*map(arrays.get, derivative.roles), *rest, result=result, **params)

            return [gradient(of) for of in compress(roles, wanted)]

        def in_one_launch(g: Any, a: Any, b: Any, *rest: Any, wanted: Any, **params: Any) -> list[Any]:
            return gradients_kernel(g, a if wanted[1] else None, b if wanted[0] else None, *rest, **params)

        def transpose(cotangent: jax.Array, operands: Sequence[Any], *, result: Shape, **params: Any) -> list[Any]:
            a, b, da, db, *rest = operands
            if not (isinstance(da, Shape) and isinstance(db, Shape)):
                return _transpose_through(tangent_apart, cotangent, operands, result=result, **params)
            cotangents = both_gradients(cotangent, a, b, *rest, wanted=(True, True), **params)
            return [None, None, *cotangents, *[None] * len(rest)]

        tangent_apart = functools.partial(tangent, bind)
        gradients_apart = functools.partial(gradients, lambda derivative: derivative.bind)
        both_tangents = define_primitive(
            f"{name}_tangent",
            dataclasses.replace(
                rules,
                xla=functools.partial(tangent, rules.xla),
                kernel=functools.partial(tangent, rules.kernel),
                jvp=functools.partial(jvp_through, tangent_apart),
                transpose=transpose,
            ),
        )
        both_gradients = define_primitive(
            f"{name}_gradients",
            dataclasses.replace(
                rules,
                shape=lambda g, a, b, *rest, wanted, **params: [*compress((a, b), wanted)],
                xla=functools.partial(gradients, lambda derivative: derivative.rules.xla),
                kernel=in_one_launch,
                jvp=functools.partial(jvp_through, gradients_apart),
                transpose=functools.partial(_transpose_through, gradients_apart),
                multiple_results=True,
                drops_results=True,
            ),
        )

        def tangent_of(operands: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
            (a, b, *rest), (da, db) = operands, tangents
            return (tangent_apart if da is None or db is None else both_tangents)(a, b, da, db, *rest, **params)

        return tangent_of
