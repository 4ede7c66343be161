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
from apitensor._primitive.definition import Shape, jvp_through
from apitensor._primitive.sharding import Axes
from apitensor._primitive.trees import define_on_trees
from apitensor.pallas.gpu.devices import why_no_kernels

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


def apply(rowwise: Rowwise, *operands: Any) -> Arrays:
    bind = _primitive(rowwise.name, isinstance(rowwise, RowwiseWithKernel), rowwise.loops_over_rows())
    return _spread([x is not None for x in _result_shapes(rowwise, operands)], bind(*operands, rowwise=rowwise))


def _spread(flags: Sequence[bool], items: Arrays) -> list[Any]:
    """The items in the places that are flagged, and None in the others."""
    remaining = iter(items)
    return [next(remaining) if flag else None for flag in flags]


def _where_present(items: Arrays, arrays: Arrays) -> list[Any]:
    return [item for item, x in zip(items, arrays, strict=True) if x is not None]


def _shapes(arrays: Arrays) -> Arrays:
    return jax.tree.map(lambda x: Shape(x.shape, x.dtype), tuple(arrays))


def _result_shapes(rowwise: Rowwise, operands: Arrays) -> Arrays:
    return _traced_shapes(rowwise, _shapes(operands))


@functools.lru_cache(maxsize=_CACHED_SHAPES)
def _traced_shapes(rowwise: Rowwise, operands: Arrays) -> Arrays:
    with without_mesh(), jax.enable_x64(any(x.dtype in WIDE for x in jax.tree.leaves(operands))):
        return _shapes(jax.eval_shape(rowwise.xla, *operands))


def _kernel(*operands: Any, rowwise: RowwiseWithKernel, members: int) -> list[jax.Array]:
    is_empty = any(x.size == 0 for x in jax.tree.leaves(operands))
    return jax.tree.leaves((rowwise.xla if is_empty else rowwise.kernel)(*operands))


def _unsupported(*operands: Shape | None, **_: Any) -> str | None:
    is_wide = any(x.dtype == float64 for x in jax.tree.leaves(operands))
    return "the kernel takes bfloat16, float16 and float32, not float64" if is_wide else why_no_kernels()


def _jvp(operands: Arrays, tangents: Arrays, *, rowwise: Rowwise) -> tuple[list[Any], list[Any]]:
    results, changes = rowwise.jvp(operands, tangents)
    return jax.tree.leaves(results), _where_present(changes, results)


def _transpose(cotangents: Arrays, operands: Arrays, *, rowwise: Rowwise) -> list[Any]:
    cotangents = _spread([x is not None for x in _result_shapes(rowwise, operands)], cotangents)
    pairs = zip(rowwise.transpose(operands, cotangents), operands, strict=True)
    return [gradient.astype(x.dtype) if isinstance(x, Shape) else None for gradient, x in pairs if x is not None]


def _axes(*operands: Shape | None, rowwise: Rowwise) -> Axes:
    def labels(arrays: Arrays, has_rows: Flags) -> list[tuple[int | None, ...]]:
        present = zip(jax.tree.leaves(arrays), _where_present(has_rows, arrays), strict=True)
        return [tuple(i if flag and i < rowwise.rank else None for i in range(x.ndim)) for x, flag in present]

    return Axes(*map(labels, (operands, _result_shapes(rowwise, operands)), rowwise.has_rows()))


@functools.cache
def _primitive(name: str, has_kernel: bool, has_loops: bool) -> Callable[..., Any]:
    return define_on_trees(
        name,
        shape=lambda *operands, rowwise: jax.tree.leaves(_result_shapes(rowwise, operands)),
        xla=lambda *operands, rowwise, members: jax.tree.leaves(rowwise.xla(*operands)),
        kernel=_kernel if has_kernel else None,
        jvp=_jvp,
        transpose=_transpose,
        unsupported=_unsupported,
        slower=lambda x, *_, rowwise, members: rowwise.slower(members * math.prod(x.shape[: rowwise.rank])),
        axes=_axes,
        counts_members=True,
        has_loops=has_loops,
    )
