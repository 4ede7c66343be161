"""Operations that treat the rows along the last axis apart, as primitives. They serve the norms and the losses.

The tangent and the gradient of such an operation are again such operations, which JAX derives from its XLA path. So
derivatives of every order exist and can be sharded over rows, and an operation supplies only those that have a kernel.
"""

import abc
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from apitensor._array.dtypes import WIDE, float64
from apitensor._formula.scalar_function import without_mesh
from apitensor._primitive.definition import Rules, Shape, define_primitive, jvp_through
from apitensor._primitive.sharding import Axes

Flags = tuple[bool, ...]
Arrays = Sequence[Any]  # with None for an operand or a result that is absent, and for a tangent that is zero

_CACHED_SHAPES = 1024


@dataclasses.dataclass(frozen=True)
class Rowwise(abc.ABC):
    """An operation whose first operand is rows. A result that has no rows must be a sum over them."""

    name: str
    rank: int  # the number of leading axes, which count the rows

    @abc.abstractmethod
    def has_rows(self) -> tuple[Flags, Flags]:
        """For each operand, and for each result."""

    @abc.abstractmethod
    def xla(self, *operands: Any) -> Arrays: ...

    def loops_over_rows(self) -> bool:
        return False

    def jvp(self, operands: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
        return apply(self, *operands), self.tangents(operands, tangents)

    def tangents(self, operands: Arrays, tangents: Arrays) -> Arrays:
        return apply(_Tangent(f"{self.name}_tangent", self.rank, self), *operands, *tangents)

    def gradients(self, operands: Arrays, cotangents: Arrays, wanted: Flags) -> Arrays:
        return apply(_Gradient(f"{self.name}_pullback", self.rank, self, wanted), *operands, *cotangents)

    def transpose(self, operands: Arrays, cotangents: Arrays) -> Arrays:
        """The operation is linear in the operands that are a `Shape`, so its gradient is the same at any point."""
        linear = tuple(isinstance(x, Shape) for x in operands)
        return self.gradients([jnp.zeros_like(x) if isinstance(x, Shape) else x for x in operands], cotangents, linear)


class RowwiseWithKernel(Rowwise):
    @abc.abstractmethod
    def kernel(self, *operands: Any) -> Arrays: ...

    @abc.abstractmethod
    def slower(self, rows: int) -> str | None:
        """Why "auto" prefers XLA for so many rows."""


@dataclasses.dataclass(frozen=True)
class _Derivative(Rowwise):
    of: Rowwise

    def loops_over_rows(self) -> bool:
        return self.of.loops_over_rows()

    def _split(self, operands: Arrays) -> tuple[Arrays, Arrays]:
        """The operands of the operation itself, and the tangents or cotangents after them."""
        count = len(self.of.has_rows()[0])
        return operands[:count], operands[count:]


class _Tangent(_Derivative):
    def has_rows(self) -> tuple[Flags, Flags]:
        operands, results = self.of.has_rows()
        return 2 * operands, results

    def xla(self, *operands: Any) -> Arrays:
        return jvp_through(self.of.xla, *self._split(operands))[1]

    def transpose(self, operands: Arrays, cotangents: Arrays) -> Arrays:
        primals, tangents = self._split(operands)
        wanted = tuple(isinstance(x, Shape) for x in tangents)
        return [None] * len(primals) + list(self.of.gradients(primals, cotangents, wanted))


@dataclasses.dataclass(frozen=True)
class _Gradient(_Derivative):
    wanted: Flags

    def has_rows(self) -> tuple[Flags, Flags]:
        operands, results = self.of.has_rows()
        return operands + results, operands

    def xla(self, *operands: Any) -> Arrays:
        primals, cotangents = self._split(operands)

        def of_wanted(*moving: jax.Array) -> Arrays:
            given = _spread(self.wanted, moving)
            return tuple(self.of.xla(*(old if new is None else new for old, new in zip(primals, given, strict=True))))

        return _spread(self.wanted, jax.vjp(of_wanted, *itertools.compress(primals, self.wanted))[1](tuple(cotangents)))


def apply(operation: Rowwise, *operands: Any) -> Arrays:
    call = _Call(operation, _are_present(operands))
    bind = _primitive(operation.name, isinstance(operation, RowwiseWithKernel), operation.loops_over_rows())
    arrays = _present(operands)
    return _spread(_are_present(call.result_shapes(arrays)), bind(*arrays, call=call))


def _are_present(arrays: Arrays) -> Flags:
    return tuple(x is not None for x in arrays)


def _present(arrays: Arrays) -> list[Any]:
    return [x for x in arrays if x is not None]


def _spread(flags: Flags, items: Arrays) -> list[Any]:
    """The items in the places that are flagged, and None in the others."""
    remaining = iter(items)
    return [next(remaining) if flag else None for flag in flags]


@functools.lru_cache(maxsize=_CACHED_SHAPES)
def _result_shapes(operation: Rowwise, *operands: Shape | None) -> Arrays:
    with without_mesh(), jax.enable_x64(any(x.dtype in WIDE for x in _present(operands))):
        return jax.tree.map(lambda x: Shape(x.shape, x.dtype), jax.eval_shape(operation.xla, *operands))


@dataclasses.dataclass(frozen=True)
class _Call:
    """The rules of a primitive, whose operands and results are those of the operation that are present."""

    operation: Any
    present: Flags

    def result_shapes(self, operands: Arrays) -> Arrays:
        return _result_shapes(self.operation, *_spread(self.present, [Shape(x.shape, x.dtype) for x in operands]))

    def shape(self, *operands: Shape) -> list[Shape]:
        return _present(self.result_shapes(operands))

    def xla(self, *operands: jax.Array) -> list[jax.Array]:
        return _present(self.operation.xla(*_spread(self.present, operands)))

    def kernel(self, *operands: jax.Array) -> list[jax.Array]:
        if any(x.size == 0 for x in operands):
            return self.xla(*operands)
        return _present(self.operation.kernel(*_spread(self.present, operands)))

    def unsupported(self, *operands: Shape) -> str | None:
        from apitensor.pallas.gpu.devices import why_no_kernels

        if any(x.dtype == float64 for x in operands):
            return "the kernel takes bfloat16, float16 and float32, not float64"
        return why_no_kernels()

    def slower(self, first: Shape, members: int) -> str | None:
        return self.operation.slower(members * math.prod(first.shape[: self.operation.rank]))

    def jvp(self, operands: Arrays, tangents: Arrays) -> tuple[list[Any], list[Any]]:
        results, changes = self.operation.jvp(_spread(self.present, operands), _spread(self.present, tangents))
        return _present(results), list(itertools.compress(changes, _are_present(results)))

    def transpose(self, cotangents: Arrays, operands: Arrays) -> list[Any]:
        cotangents = _spread(_are_present(self.result_shapes(operands)), cotangents)
        gradients = self.operation.transpose(_spread(self.present, operands), cotangents)
        pairs = zip(itertools.compress(gradients, self.present), operands, strict=True)
        return [gradient.astype(x.dtype) if isinstance(x, Shape) else None for gradient, x in pairs]

    def axes(self, *operands: Shape) -> Axes:
        def labels(arrays: Arrays, has_rows: Flags) -> list[tuple[int | None, ...]]:
            return [
                tuple(axis if flag and axis < self.operation.rank else None for axis in range(x.ndim))
                for x, flag in zip(arrays, has_rows, strict=True)
                if x is not None
            ]

        sides = _spread(self.present, operands), self.result_shapes(operands)
        return Axes(*map(labels, sides, self.operation.has_rows()))


@functools.cache
def _primitive(name: str, has_kernel: bool, has_loops: bool) -> Callable[..., Any]:
    def rule(method: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *arguments, call, members=1: method(call, *arguments)

    rules = Rules(
        shape=rule(_Call.shape),
        xla=rule(_Call.xla),
        kernel=rule(_Call.kernel) if has_kernel else None,
        jvp=rule(_Call.jvp),
        transpose=rule(_Call.transpose),
        unsupported=rule(_Call.unsupported),
        slower=lambda *operands, call, members: call.slower(operands[0], members),
        axes=rule(_Call.axes),
        multiple_results=True,
        counts_members=True,
        has_loops=has_loops,
    )
    return define_primitive(name, rules)
