"""How the threads of a block hold its tile of a leaf."""

from collections.abc import Sequence

import jax

from apitensor.pallas.gpu.ptx.assembly import THREADS
from apitensor.pallas.gpu.ptx.barriers import sync_warp
from apitensor.pallas.gpu.ptx.buffer import Buffer
from apitensor.pallas.gpu.ptx.registers import VECTOR_BYTES, strided_iota, where


class LeafTile:
    """The first ``count`` elements of each of ``buffers``, as strided arrays. Past those, loads give 0."""

    def __init__(self, buffers: Sequence[Buffer], count: jax.Array, sizes: Sequence[int], min_length: int = 1) -> None:
        """``sizes`` are those of all the leaves. If they are aligned, a vector has at least ``min_length``."""
        is_aligned = all(buffer.alignment >= VECTOR_BYTES for buffer in buffers)
        self.length = max(min(buffer.max_length() for buffer in buffers), min_length if is_aligned else 1)
        self.count, self._sizes = count, sizes
        self.shape = (len(buffers[0]) // (THREADS * self.length), THREADS, self.length)
        self.starts = strided_iota(len(buffers[0]) // self.length) * self.length
        self._is_whole = self.starts + self.length <= count

    def ends_within(self, length: int) -> bool:
        """Whether the size of any leaf is no multiple of ``length``."""
        return any(size % length for size in self._sizes)

    def load(self, buffers: Sequence[Buffer], early: int = 0) -> list[jax.Array]:
        """Load from all the buffers at once, since a branch between the loads would keep them from overlapping.

        A barrier follows the first ``early`` loads. In a long formula, ptxas would put one off until its value is used.
        """
        values: list[jax.Array] = []
        for buffer in buffers:
            if 0 < early == len(values):
                sync_warp()
            values.append(buffer.load(self.starts, mask=self._is_whole, length=self.length))
        if not self.ends_within(self.length):
            return values
        rest = (0, where(self._is_whole, 0, self.count - self.starts))
        return [buffer.load_into(x, self.starts, rest) for buffer, x in zip(buffers, values, strict=True)]

    def store(self, buffer: Buffer, value: jax.Array) -> None:
        if self.ends_within(self.length):
            buffer.store(self.starts, value=value, length=self.length, part=(0, self.count - self.starts))
        else:
            buffer.store(self.starts, value=value, length=self.length, mask=self._is_whole)
