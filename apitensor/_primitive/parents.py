"""Where an operand comes from, in the lowered program.

It may be cut from a parent, as q is from a fused projection. XLA would copy the cut for a kernel. A kernel that is told
of the parent can read its columns where they lie.
"""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np
from jax.extend.mlir import ir

_ARITHMETIC = frozenset(f"stablehlo.{name}" for name in ("add", "subtract", "multiply", "divide"))


class Cut(NamedTuple):
    """How an operand follows from its parent. Each step keeps the rows whole."""

    parent: Any
    # For each step, a shape to give each row, and then the start, stop and step of a slice of each of those axes.
    steps: tuple[tuple[tuple[int, ...], tuple[tuple[int, ...], ...]], ...] = ()

    def of(self, like_parent: Any) -> Any:
        """The same cut of another array with rows of the parent's size."""
        for shape, slices in self.steps:
            like_parent = like_parent.reshape(len(like_parent), *shape)[:, *itertools.starmap(slice, slices)]
        return like_parent

    @property
    def columns(self) -> np.ndarray:
        """Where each element of a row lies in the parent's row."""
        return self.of(np.arange(math.prod(self.parent.shape[1:]))[None]).ravel()


def find_cut(operand: Any) -> Cut:
    """Follow a value of the lowered program back through reshapes and slices. Without a slice it is its own parent."""
    value, cut = operand, Cut(operand)
    while isinstance(value.owner, ir.Operation | ir.OpView):
        producer = value.owner.operation
        if producer.name not in ("stablehlo.reshape", "stablehlo.slice"):
            break
        value, shape = producer.operands[0], producer.operands[0].type.shape
        if shape[:1] != operand.type.shape[:1]:
            break
        if producer.name == "stablehlo.slice":
            bounds: Any = producer.attributes
            _, *slices = zip(bounds["start_indices"], bounds["limit_indices"], bounds["strides"], strict=True)
            cut = Cut(value, ((tuple(shape[1:]), tuple(slices)), *cut.steps))
    return cut


def is_fusible(operand: Any) -> bool:
    """Whether elementwise arithmetic computes this value. XLA could fuse that, but must store it for a kernel."""
    while isinstance(operand.owner, ir.Operation | ir.OpView):
        producer = operand.owner.operation
        if producer.name != "stablehlo.reshape":
            return producer.name in _ARITHMETIC
        operand = producer.operands[0]
    return False
