"""One launch over many flat arrays of any sizes. Each block gets a tile of one of them.

On a card a block finds its array by branching on its own number, down to where the array's address is named. So no
table is read from memory, and a kernel's loads and stores are there once. The twin joins the arrays end to end.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from apitensor._arithmetic import Index, ceil_div
from apitensor.pallas.gpu.devices import interpreting
from apitensor.pallas.gpu.grid import InPlace
from apitensor.pallas.gpu.interpreter import InterpretedBuffer
from apitensor.pallas.gpu.ptx.assembly import Shape, inline_ptx
from apitensor.pallas.gpu.ptx.buffer import Buffer
from apitensor.pallas.gpu.ptx.launch import launch
from apitensor.pallas.gpu.ptx.registers import VECTOR_BYTES


@dataclasses.dataclass(frozen=True)
class TensorList:
    """Flat arrays of one dtype, none of them empty, in tiles of ``length``. Results are shapes or `InPlace` arrays."""

    arrays: Sequence[Any]
    length: int

    @property
    def shapes(self) -> list[Any]:
        return [x.array if isinstance(x, InPlace) else x for x in self.arrays]

    def first_blocks(self) -> list[int]:
        """Of each array, and then the number of all blocks."""
        return [*itertools.accumulate((ceil_div(x.size, self.length) for x in self.shapes), initial=0)]


def launch_multi_tensor(
    name: str, kernel: Callable[..., None], operands: Sequence[Any], results: Sequence[Any]
) -> list[Any]:
    """Like `launch`, with ``kernel(block, count, *operands, *results)``. A `TensorList` result is a list.

    For a `TensorList` the kernel gets the block's own tile. The first operand is one, and ``count`` of its elements
    exist. The arrays of the others have as many tiles as its arrays.
    """
    return (_in_interpreter if interpreting() else _on_gpu)(name, kernel, operands, results)


def _on_gpu(name: str, kernel: Callable[..., None], operands: Sequence[Any], results: Sequence[Any]) -> list[Any]:
    ports = [*operands, *results]
    lists = [list(x.arrays) if isinstance(x, TensorList) else [x] for x in ports]

    def body(block: jax.Array, *buffers: Any) -> None:
        flat = iter(jax.tree.leaves(buffers))
        grouped = [list(itertools.islice(flat, len(arrays))) for arrays in lists]
        tiled = {i: x for i, x in enumerate(grouped) if isinstance(ports[i], TensorList)}
        number, count, starts = _find(block, ports[0], list(tiled.values()))
        tiles = {i: _tile(tiled[i], start, number, ports[i].length) for i, start in zip(tiled, starts, strict=True)}
        kernel(block, count, *(tiles.get(i, x[0]) for i, x in enumerate(grouped)))

    outputs = launch(name, body, lists[: len(operands)], lists[len(operands) :], blocks=ports[0].first_blocks()[-1])
    return [x if isinstance(port, TensorList) else x[0] for x, port in zip(outputs, results, strict=True)]


def _find(block: jax.Array, tiled: TensorList, buffers: Sequence[Sequence[Any]]) -> tuple[Any, Any, list[jax.Array]]:
    """The number of the block's tile in its array, its count, and the array's address in each list of buffers."""
    firsts, rests = tiled.first_blocks(), [(x.size - 1) % tiled.length + 1 for x in tiled.shapes]

    def text(*registers: list[str]) -> str:
        results, (block, *starts) = ([x for (x,) in part] for part in (registers[:outputs], registers[outputs:]))

        def among(low: int, high: int) -> str:
            if high - low > 1:
                middle = (low + high) // 2
                branch = f"setp.ge.s32 later, {block}, {firsts[middle]}; @later bra.uni from{middle};"
                return f"{branch} {among(low, middle)} from{middle}: {among(middle, high)}"
            values = [firsts[low], firsts[high] - 1, rests[low], *starts[low :: len(rests)]]
            moves = (f"mov.b{32 if i < 3 else 64} {results[i]}, {value};" for i, value in enumerate(values))
            return " ".join([*moves, "bra.uni found;"])

        return f".reg .pred later; {among(0, len(rests))} found:"

    outputs = 3 + len(buffers)
    with jax.enable_x64(True):
        shapes = [Shape((), jnp.int32 if i < 3 else jnp.int64) for i in range(outputs)]
        first, last, rest, *starts = inline_ptx(text, [block, *(x.start for x in itertools.chain(*buffers))], shapes)
    return block - first, lax.select(block == last, rest, np.int32(tiled.length)), starts


def _tile(buffers: Sequence[Any], start: jax.Array, number: jax.Array, length: int) -> Buffer:
    size = length * buffers[0].dtype.itemsize
    with jax.enable_x64(True):
        start += number.astype(jnp.int64) * size
    alignment = math.gcd(size, *(x.alignment for x in buffers))
    return dataclasses.replace(buffers[0], shape=(length,), alignment=alignment, start=start, ref=None)


@dataclasses.dataclass(frozen=True)
class _InterpretedTile(InterpretedBuffer):
    count: Index  # of its elements that exist

    def _positions(self, *arguments: Any) -> jax.Array:  # type: ignore[override]
        positions, zero = super()._positions(*arguments), self.ref.shape[0] - 2
        return jnp.where((positions < zero) & (positions >= self.member * len(self) + self.count), zero + 1, positions)


def _in_interpreter(name: str, kernel: Any, operands: Sequence[Any], results: Sequence[Any]) -> list[Any]:
    ports, firsts = [*operands, *results], operands[0].first_blocks()

    def counts(tiled: TensorList) -> np.ndarray:
        return np.concatenate([np.minimum(np.arange(x.size, 0, -tiled.length), tiled.length) for x in tiled.shapes])

    def joined(port: Any) -> Any:
        if not isinstance(port, TensorList):
            return port
        if isinstance(port.arrays[0], Shape):
            return Shape((firsts[-1] * port.length,), port.arrays[0].dtype)
        array = jnp.concatenate([jnp.pad(x, (0, -x.size % port.length)) for x in port.shapes])
        return InPlace(array) if isinstance(port.arrays[0], InPlace) else array

    def tile(block: jax.Array, port: TensorList, whole: Any) -> _InterpretedTile:
        # On a card, the members of a vmap follow each other with no gap.
        steps = [port.length, *(x.size for x in port.shapes if isinstance(whole.member, jax.Array))]
        alignment = math.gcd(VECTOR_BYTES, math.gcd(*steps) * whole.dtype.itemsize)
        member, count = whole.member * firsts[-1] + block, jnp.asarray(counts(port), jnp.int32)[block]
        return _InterpretedTile((port.length,), whole.dtype, alignment, whole.ref, member, whole.marks, count)

    def body(block: jax.Array, *buffers: Any) -> None:
        tiles = [
            tile(block, port, x) if isinstance(port, TensorList) else x for port, x in zip(ports, buffers, strict=True)
        ]
        kernel(block, tiles[0].count, *tiles)

    def parted(port: TensorList, whole: jax.Array) -> list[jax.Array]:
        return [whole[first * port.length :][: x.size] for first, x in zip(firsts, port.shapes, strict=False)]

    outputs = launch(name, body, [*map(joined, operands)], [*map(joined, results)], blocks=firsts[-1])
    return [parted(port, x) if isinstance(port, TensorList) else x for port, x in zip(results, outputs, strict=True)]
