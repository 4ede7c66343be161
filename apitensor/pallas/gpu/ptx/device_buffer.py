"""A `Buffer` on the GPU: ``ld``, ``st`` and ``cp.async`` with an address and a predicate for each thread.

Pallas has no masked or gathered access, and emits ``cp.async`` only before Hopper, with no check of bounds.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from apitensor._arithmetic import Index
from apitensor.pallas.gpu.grid import Shape
from apitensor.pallas.gpu.ptx.assembly import batched, braced, inline_ptx, per_thread
from apitensor.pallas.gpu.ptx.buffer import Buffer, Part
from apitensor.pallas.gpu.ptx.elementwise import convert
from apitensor.pallas.gpu.ptx.registers import VECTOR_BYTES, where


@dataclasses.dataclass(frozen=True)
class DeviceBuffer(Buffer):
    start: jax.Array  # its address
    space: str  # PTX's state space: "shared", "global", or "global.nc" if no block writes to it
    ref: Any  # Pallas's ref, for TMA. In global memory its first axis numbers the members of a vmap.
    member: Index = 0
    evict_first: bool = False  # Not for cp.async: with a cache hint, ptxas can make an illegal instruction of it.

    def used_once(self) -> Buffer:
        return dataclasses.replace(self, evict_first=True)

    def address(self, *index: Index) -> jax.Array:
        address = self.start
        with jax.enable_x64(True):
            for axis in sorted(range(len(index)), key=lambda axis: jnp.ndim(index[axis])):  # scalars first
                stride = math.prod(self.shape[axis + 1 :]) * self.dtype.itemsize
                address += jnp.asarray(index[axis]).astype(address.dtype) * stride
        return address

    def _load(self, index: Sequence[Index], mask: Any, result: Shape, length: int, fill: np.ndarray) -> jax.Array:
        def text(words: list[str], address: list[str], mask: Sequence[str] = ()) -> str:
            bits = int.from_bytes(fill.tobytes() * (length // len(words)), "little")
            filled = _moves(words, [str(bits)] * len(words) * len(mask), length * self.dtype.itemsize)
            return filled + self._vector_access("ld", words, address[0], length, mask)

        operands, stored = [self.address(*index), *_optional(mask)], Shape(result.shape, self._stored_dtype)
        return convert(inline_ptx(text, operands, [stored], times=per_thread(result.shape) // length)[0], self.dtype)

    def load_into(self, values: jax.Array, at: jax.Array, part: tuple[Index, Index]) -> jax.Array:
        def text(words: list[str], old: list[str], address: list[str], low: list[str], high: list[str]) -> str:
            start = _moves(words, old, length * self.dtype.itemsize)
            start += f".reg .pred on; setp.ge.s32 on, {low[0]}, {high[0]};"
            return start + self._element_accesses("ld", words, address[0], length, low[0], high[0])

        values, length = convert(values, self._stored_dtype), values.shape[2]
        operands = [values, self.address(at), *_bounds(part, None)]
        (values,) = inline_ptx(text, operands, [Shape(values.shape, values.dtype)], times=len(values))
        return convert(values, self.dtype)

    def _store(self, index: Sequence[Index], mask: Any, part: Part, value: jax.Array, length: int) -> None:
        def masked(words: list[str], address: list[str], mask: Sequence[str] = ()) -> str:
            return self._vector_access("st", words, address[0], length, mask)

        def in_part(words: list[str], address: list[str], low: list[str], high: list[str]) -> str:
            start = f".reg .pred on; setp.le.s32 on, {low[0]}, 0; setp.ge.and.s32 on, {high[0]}, {length}, on;"
            start += f"{masked(words, address, ['on'])} setp.ge.or.s32 on, {low[0]}, {high[0]}, on;"
            return start + self._element_accesses("st", words, address[0], length, low[0], high[0])

        text, conditions = (masked, _optional(mask)) if part is None else (in_part, _bounds(part, mask))
        operands = [convert(value, self._stored_dtype), self.address(*index), *conditions]
        inline_ptx(text, operands, times=per_thread(value.shape) // length)

    def _copy(self, at: Any, mask: Any, source: Any, index: Sequence[Index], count: Any, length: int) -> None:
        size = length * self.dtype.itemsize
        instruction = f"cp.async.{'cg' if size == VECTOR_BYTES else 'ca'}.shared.global"

        def text(to: list[str], address: list[str], filled: list[str], mask: Sequence[str] = ()) -> str:
            return f"{_guard(mask)}{instruction} [{to[0]}], [{address[0]}], {size}, {filled[0]};"

        operands = [self.address(at), source.address(*index), count * self.dtype.itemsize, *_optional(mask)]
        inline_ptx(text, operands, times=len(at))

    def prefetch(self, *index: Index, mask: jax.Array) -> None:
        operands = [self.address(*index), mask]
        inline_ptx(lambda at, on: f"@{on[0]} prefetch.global.L2 [{at[0]}];", operands, times=len(mask))

    @property
    def _stored_dtype(self) -> jnp.dtype:
        return jnp.dtype(jnp.uint8) if self.dtype == jnp.bool_ else self.dtype

    def _access(self, opcode: str, registers: Sequence[str], size: int, address: str, offset: int) -> str:
        operands = [braced(registers), f"[{address}+{offset}]"][:: 1 if opcode == "ld" else -1]
        space = self.space.replace("global", "global.cs") if self.evict_first else self.space
        return f"{opcode}.{space}{f'.v{len(registers)}' * (len(registers) > 1)}.b{8 * size} {', '.join(operands)};"

    def _vector_access(self, opcode: str, words: Sequence[str], address: str, length: int, mask: Sequence[str]) -> str:
        size = length * self.dtype.itemsize // len(words)
        vectors = enumerate(batched(words, VECTOR_BYTES // size))  # A long vector takes several instructions.
        return " ".join(_guard(mask) + self._access(opcode, x, size, address, VECTOR_BYTES * i) for i, x in vectors)

    def _element_accesses(self, opcode: str, words: list[str], address: str, length: int, low: str, high: str) -> str:
        """PTX that moves the elements from ``low`` to ``high`` singly, unless the predicate ``on`` is set."""
        size, word_size = self.dtype.itemsize, length * self.dtype.itemsize // len(words)
        lines = [".reg .b32 one; @on bra done;"]
        for i in range(length):
            word, bits = words[i * size // word_size], f"{8 * (i * size % word_size)}, {8 * size}"
            steps = [self._access(opcode, [word if size == word_size else "one"], size, address, i * size)]
            if size < word_size and opcode == "st":
                steps.insert(0, f"bfe.u32 one, {word}, {bits};")
            elif size < word_size:
                steps.append(f"bfi.b32 {word}, one, {word}, {bits};")
            lines += [f"setp.le.s32 on, {low}, {i}; setp.gt.and.s32 on, {high}, {i}, on;", *(f"@on {x}" for x in steps)]
        return " ".join([*lines, "done:"])


def _moves(words: Sequence[str], values: Sequence[str], size: int) -> str:
    bits = max(16, 8 * size // len(words))
    return "".join(f"mov.b{bits} {word}, {value}; " for word, value in zip(words, values, strict=False))


def _optional(mask: jax.Array | None) -> list[jax.Array]:
    return [] if mask is None else [mask]


def _bounds(part: tuple[Index, Index], mask: jax.Array | None) -> list[jax.Array]:
    low, high = (jnp.asarray(end).astype(jnp.int32) for end in part)
    return [low, high if mask is None else where(mask, high, low)]


def _guard(mask: Sequence[str]) -> str:
    return f"@{mask[0]} " if mask else ""
