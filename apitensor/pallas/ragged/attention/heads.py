"""q, k and v as the kernels address them: columns of a matrix."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from apitensor._arithmetic import Index
from apitensor._primitive.parents import Cut

_ALIGNMENT = 8  # columns, which are the 16 bytes that an asynchronous copy moves at least
_MOST_TILE_ROWS = 128


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Heads:
    """Evenly spaced runs of ``width`` columns. The matrix may be a fused projection, which holds others too."""

    matrix: Any
    count: int = dataclasses.field(metadata={"static": True})
    width: int = dataclasses.field(metadata={"static": True})
    first_column: int = dataclasses.field(metadata={"static": True})
    stride: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, x: jax.Array, cut: Cut | None = None) -> "Heads":
        """``x`` is ``[rows, ..., width]``. It is read inside the parent that it was cut from, if copies can do that."""
        count, width = math.prod(x.shape[1:-1]), x.shape[-1]
        if cut is not None and cut.steps:
            columns = cut.columns
            stride = int(columns[width] - columns[0]) if count > 1 else width
            inside = cls(_as_matrix(cut.parent), count, width, int(columns[0]), stride)
            is_aligned = math.gcd(inside.matrix.shape[1], inside.first_column, stride) % _ALIGNMENT == 0
            if is_aligned and np.array_equal(inside.columns, columns):
                return inside
        return cls(_as_matrix(x), count, width, 0, width)

    def column_of(self, head: Index) -> Any:
        return head * self.stride + self.first_column

    @property
    def columns(self) -> np.ndarray:
        return np.add.outer(self.column_of(np.arange(self.count)), np.arange(self.width)).ravel()  # type: ignore[arg-type]

    def alone(self) -> "Heads":
        """These heads in a matrix that is yet to be written, and that holds no others."""
        shape = jax.ShapeDtypeStruct((len(self.matrix), self.count * self.width), self.matrix.dtype)
        return Heads(shape, self.count, self.width, 0, self.width)

    def within(self, matrix: Any) -> "Heads":
        return dataclasses.replace(self, matrix=matrix)


def _as_matrix(x: jax.Array) -> jax.Array:
    """Pallas refuses a tile that is larger than its matrix."""
    return jnp.pad(x.reshape(len(x), -1), ((0, max(0, _MOST_TILE_ROWS - len(x))), (0, 0)))
