"""The one way that kernels touch memory: masked loads, stores and asynchronous copies at any position."""

import abc
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from apitensor._arithmetic import Index, all_of
from apitensor.pallas.gpu.ptx.assembly import Shape
from apitensor.pallas.gpu.ptx.registers import VECTOR_BYTES

# Of each vector in lanes, the first element that is moved and the end of them. They may lie outside it.
Part = tuple[Index, Index] | None


@dataclasses.dataclass(frozen=True)
class Shared:
    """Asks `launch` for an array in shared memory. A ``swizzled`` one has rows of 128 bytes, which TMA can fill."""

    shape: tuple[int, ...]
    dtype: Any
    swizzled: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * jnp.dtype(self.dtype).itemsize


@dataclasses.dataclass(frozen=True)
class Barriers:
    """Asks `launch` for ``count`` barriers, each of which waits for that many copies by TMA."""

    count: int
    arrivals: int


@dataclasses.dataclass(frozen=True)
class Buffer(abc.ABC):
    """An array in global or shared memory, addressed by one integer or array of them for each axis.

    An access of a ``length`` above 1 moves that many neighbours from an address that is a multiple of their size. For
    lanes the index names the first of them. For a fragment, whose length may be 2, it names both. A store of a
    `Part` short of the whole goes element by element, which is slow and needs no alignment.
    """

    shape: tuple[int, ...]
    dtype: jnp.dtype
    alignment: int  # of its first element, in bytes

    def __len__(self) -> int:
        return self.shape[0]

    def max_length(self, *steps: int) -> int:
        """The greatest ``length`` for positions that are sums of multiples of ``steps``."""
        return math.gcd(min(self.alignment, VECTOR_BYTES) // self.dtype.itemsize, *steps)

    def load(self, *index: Index, mask: jax.Array | None = None, length: int = 1, fill: Any = 0) -> jax.Array:
        """The constant ``fill`` where the mask is false."""
        result = Shape(_shape_of(index, mask, length), self.dtype)
        return self._load(index, mask, result, length, np.asarray(fill, self.dtype))

    @abc.abstractmethod
    def load_into(self, values: jax.Array, at: jax.Array, part: tuple[Index, Index]) -> jax.Array:
        """Lanes with that part of each replaced, element by element. It costs little if all are empty."""

    def store(
        self, *index: Index, value: Any, mask: jax.Array | None = None, length: int = 1, part: Part = None
    ) -> None:
        value = jnp.broadcast_to(jnp.asarray(value).astype(self.dtype), _shape_of(index, mask, length))
        self._store(index, mask, part, value, length)

    def copy(
        self, at: jax.Array, source: "Buffer", *index: Index, count: jax.Array, length: int, mask: Any = None
    ) -> None:
        """Start to fill lanes of this flat shared array with ``count`` elements each, 0 to ``length``, and then zeros.

        They are there after `commit_copies` and `wait_for_copies`.
        """
        if length * self.dtype.itemsize < 4:  # Nothing so short can be copied asynchronously.
            self.store(
                at, value=source.load(*index, mask=all_of(count > 0, mask), length=length), mask=mask, length=length
            )
        else:
            self._copy(at, mask, source, index, count, length)

    @abc.abstractmethod
    def prefetch(self, *index: Index, mask: jax.Array) -> None:
        """Start to bring these elements' sectors into the L2 cache."""

    @abc.abstractmethod
    def _load(self, index: Sequence[Index], mask: Any, result: Shape, length: int, fill: np.ndarray) -> jax.Array: ...

    @abc.abstractmethod
    def _store(self, index: Sequence[Index], mask: Any, part: Part, value: jax.Array, length: int) -> None: ...

    @abc.abstractmethod
    def _copy(self, at: Any, mask: Any, source: Any, index: Sequence[Index], count: Any, length: int) -> None: ...


def _shape_of(index: Sequence[Index], mask: jax.Array | None, length: int) -> tuple[int, ...]:
    shape = jnp.broadcast_shapes(*map(jnp.shape, index), () if mask is None else mask.shape)
    return (*shape[:2], length) if len(shape) == 3 else shape
