"""Arrays in global and shared memory, with loads, stores and asynchronous copies at any position.

A Pallas ref is read and written in whole slices. It has no mask, no index for each thread (a gather or a scatter) and
no vector that is cut short. `DeviceBuffer` has these in PTX, and `InterpretedBuffer` is its twin.
"""

import abc
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from apitensor._arithmetic import Index, all_of
from apitensor.pallas.gpu.grid import Shape
from apitensor.pallas.gpu.ptx.registers import VECTOR_BYTES

# The range [low, high) of each vector's elements that is moved, or None for all. The bounds may lie outside the vector.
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
    """Asks `launch` for ``count`` barriers, each of which completes after that many ``arrivals`` of TMA copies."""

    count: int
    arrivals: int


@dataclasses.dataclass(frozen=True)
class Buffer(abc.ABC):
    """An array in global or shared memory. An index has one integer, or one array of them, for each axis.

    An access with a ``length`` above 1 moves vectors, whose addresses must be multiples of their size. A strided index
    gives the first element of each vector. An index that is a fragment gives every element, and ``length`` may then be
    2. A store of a `Part` that is less than the vector goes element by element, which is slow but needs no alignment.
    """

    shape: tuple[int, ...]
    dtype: jnp.dtype
    alignment: int  # of its first element, in bytes

    def __len__(self) -> int:
        return self.shape[0]

    def max_length(self, *strides: int) -> int:
        """The longest vector that is aligned at every position which is a sum of multiples of ``strides``."""
        return math.gcd(min(self.alignment, VECTOR_BYTES) // self.dtype.itemsize, *strides)

    def used_once(self) -> "Buffer":
        """The same array in global memory, with loads and stores whose lines the caches evict before any others."""
        return self

    def load(self, *index: Index, mask: jax.Array | None = None, length: int = 1, fill: Any = 0) -> jax.Array:
        """Where ``mask`` is false, nothing is read and the result is the constant ``fill``."""
        result = Shape(_shape_of(index, mask, length), self.dtype)
        return self._load(index, mask, result, length, np.asarray(fill, self.dtype))

    @abc.abstractmethod
    def load_into(self, values: jax.Array, at: jax.Array, part: tuple[Index, Index]) -> jax.Array:
        """Replace ``part`` of each vector of ``values`` by loading single elements. Empty parts cost little."""

    def store(
        self, *index: Index, value: Any, mask: jax.Array | None = None, length: int = 1, part: Part = None
    ) -> None:
        value = jnp.broadcast_to(jnp.asarray(value).astype(self.dtype), _shape_of(index, mask, length))
        self._store(index, mask, part, value, length)

    def copy(
        self, at: jax.Array, source: "Buffer", *index: Index, count: jax.Array, length: int, mask: Any = None
    ) -> None:
        """Start a ``cp.async`` of vectors from ``source[index]`` to ``at`` in this flat array in shared memory.

        Each vector gets ``count`` elements, from 0 to ``length``, and zeros after them. The data may be read after
        `commit_copies` and `wait_for_copies`.
        """
        if length * self.dtype.itemsize < 4:  # cp.async moves at least 4 bytes.
            value = source.load(*index, mask=all_of(count > 0, mask), length=length)
            self.store(at, value=value, mask=mask, length=length)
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
