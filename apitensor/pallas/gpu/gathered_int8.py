"""`GatheredMatmul` of packed codes in int8, which takes half the instructions and almost no decoding."""

import abc
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from apitensor._arithmetic import Index
from apitensor._descriptions.codes import WORD_BITS
from apitensor.pallas.gpu.gathered_matmul import LANES_PER_ROW, GatheredMatmul
from apitensor.pallas.gpu.ptx.barriers import commit_copies
from apitensor.pallas.gpu.ptx.buffer import Buffer
from apitensor.pallas.gpu.ptx.elementwise import convert
from apitensor.pallas.gpu.ptx.mma import BYTE_PAIRS, sum_of_chosen
from apitensor.pallas.gpu.ptx.registers import (
    as_int16,
    as_steps,
    element_iota,
    permute_registers,
    repeat_elements,
    split,
    steps_and_threads,
    thread_index,
    where,
)
from apitensor.pallas.gpu.ptx.tiles import Tile, Tiles, repeat

_PLANE_BITS = 7  # of a quantised element's magnitude, for each plane
_LEAST_EXPONENT = -100
_DEEPEST_IN_INT32 = 1024  # With fewer features than this, the two planes' sums combine without overflow.


class _Int8Matmul(GatheredMatmul, abc.ABC):
    """XLA quantises the right side and puts it in order, so that a kernel only copies it."""

    bits: int

    @abc.abstractmethod
    def _arrange(self, whole: jax.Array, factors: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The quantised rows as bytes ``[rows * planes, elements, 2]``, and the scales that go with those."""

    def prepare_right(self, right: jax.Array) -> tuple[jax.Array, jax.Array]:
        right = right.astype(jnp.float32)
        largest = jnp.abs(right).max(1, initial=0)
        # The step is a power of two, so 16-bit floats stay exact unless they are much smaller than the largest.
        exponent = jnp.maximum(jnp.frexp(largest)[1], _LEAST_EXPONENT)
        steps = lax.bitcast_convert_type((exponent + (127 - _PLANE_BITS * self.planes)) << 23, jnp.float32)
        whole = jnp.round(right / steps[:, None]).astype(jnp.int32)
        whole = jnp.pad(whole, ((0, 0), (0, self.pieces * self.depth - right.shape[1])))
        pairs, factors = self._arrange(whole, jnp.where(jnp.isfinite(largest), steps, jnp.nan))
        return lax.bitcast_convert_type(pairs, BYTE_PAIRS), factors

    def _fill(self, tiles: Tiles, right: Buffer, first: Index, count: Index) -> None:
        repeat(self.pieces, lambda piece: tiles.fetch(piece, right, self.planes * first, self.planes * count, piece))
        commit_copies()


class ByteMatmul(_Int8Matmul):
    """Each row of the right side is quantised to 15 bits, and split into a row of high bytes and one of low bytes."""

    planes = 2

    def _arrange(self, whole: jax.Array, factors: jax.Array) -> tuple[jax.Array, jax.Array]:
        # The features are (vector, lane, word, byte, code in the byte). Put them in the order that `_decode` leaves.
        whole = whole.reshape(len(whole), -1, self.lanes, self._length, 4, 8 // self.bits).transpose(0, 1, 3, 5, 2, 4)
        planes = jnp.stack([(whole + 128) >> 8, whole], axis=1).astype(jnp.int8)
        return planes.reshape(2 * len(whole), -1, 2), factors / (256 >> self.bits)

    def _decode(self, loaded: jax.Array) -> jax.Array:
        """The i-th word made from a word has the i-th code of each byte at that byte's top.

        That scales a code by a power of two, which `_arrange` undoes.
        """
        if (bits := self.bits) == 8:
            return as_int16(loaded)
        words, ones = repeat_elements(loaded, 8 // bits), 0x01010101
        words <<= 8 - bits - (element_iota(words.shape) & (8 // bits - 1)) * bits
        return as_int16(words & np.uint32(ones * (256 - (256 >> bits))).view(np.int32))

    def _join_planes(self, acc: jax.Array, shape: tuple[int, ...], order: np.ndarray) -> jax.Array:
        dtype = jnp.int32 if self._features < _DEEPEST_IN_INT32 else jnp.float32
        high, low = (convert(permute_registers(acc, shape, order[..., plane]), dtype) for plane in (0, 1))
        return high * 256 + low

    def result_columns(self, places: jax.Array) -> jax.Array:
        return places * LANES_PER_ROW + (steps_and_threads(len(places))[1] & 3)


class SignMatmul(_Int8Matmul):
    """Signs are not decoded at all. They are so coarse that 8 bits of the right side serve them as well as 15.

    Each of its features is stored as a byte and its negative, and a sparse matmul takes the signs as its choice.
    """

    lanes = 2

    @property
    def _length(self) -> int:
        """Signs are loaded faster than multiplied, so both lanes must get some."""
        return 1 if self.source.shape[1] % (2 * self._longest) else self._longest

    def _arrange(self, whole: jax.Array, factors: jax.Array) -> tuple[jax.Array, jax.Array]:
        # The features are (vector, lane, word, pair of bits, bit). Put them in the order of `sum_of_chosen`.
        whole = jnp.clip(whole, -127, 127).reshape(len(whole), -1, self.lanes, self._length, WORD_BITS // 2, 2)
        whole = whole.transpose(0, 1, 3, 5, 2, 4).reshape(len(whole), -1)
        return jnp.stack([whole, -whole], axis=2).astype(jnp.int8), factors

    def _loaded_rows(self, rows: jax.Array) -> jax.Array:
        """Even lanes load the upper row, and odd lanes the lower."""
        return where(thread_index() & 1 == 0, *split(rows, 0))

    def _lane(self, thread: jax.Array) -> jax.Array:
        return (thread & 3) >> 1

    def _as_left(self, loaded: jax.Array) -> jax.Array:
        return as_steps(loaded)

    def _add_product(self, left: jax.Array, right: Tile, acc: jax.Array | None, precision: Any) -> jax.Array:
        return sum_of_chosen(left, right, acc)
