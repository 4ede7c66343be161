"""A multi-tensor launch: one launch over many flat arrays of any sizes, in which each block gets a tile of one of them.

Pallas cannot choose among refs by a traced number, so a kernel would repeat its body for each array. Here a block
finds its array's address by a binary search in branches on its own number. No table is read from memory, and the
body is there once. The twin joins the arrays end to end.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from apitensor._arithmetic import Index, ceil_div
from apitensor.pallas.gpu.devices import interpreting
from apitensor.pallas.gpu.grid import InPlace, Shape
from apitensor.pallas.gpu.interpreter import STRAY, InterpretedBuffer
from apitensor.pallas.gpu.ptx.assembly import inline_ptx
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
        """The first block of each array, and then the number of all blocks."""
        return [*itertools.accumulate((ceil_div(x.size, self.length) for x in self.shapes), initial=0)]


class TensorBlock(NamedTuple):
    number: jax.Array  # among all blocks
    tensor: jax.Array  # the index of its arrays in the lists
    count: Any  # the elements of its tile of the first list that exist


def launch_multi_tensor(name: str, kernel: Callable[..., None], operands: Sequence[Any], results: list[Any]) -> Any:
    """Like `launch`, with ``kernel(TensorBlock, *operands, *results)``. A `TensorList` result gives a list of arrays.

    In place of a `TensorList` the kernel gets the block's own tile. The first operand must be one. In all the lists,
    the i-th arrays must have the same number of tiles.
    """

    def on_leaves(block: TensorBlock, *buffers: Buffer) -> None:
        kernel(block, *jax.tree.unflatten(jax.tree.structure([*operands, *results]), buffers))

    run = _in_interpreter if interpreting() else _on_gpu
    outputs = run(name, on_leaves, jax.tree.leaves(operands), jax.tree.leaves(results))
    return jax.tree.unflatten(jax.tree.structure(results), outputs)


def _on_gpu(name: str, kernel: Callable[..., None], operands: Sequence[Any], results: Sequence[Any]) -> list[Any]:
    arguments = [*operands, *results]
    lists = [list(x.arrays) if isinstance(x, TensorList) else [x] for x in arguments]

    def body(block: jax.Array, *grouped: Sequence[Buffer]) -> None:
        tensors = {i: x for i, x in enumerate(grouped) if isinstance(arguments[i], TensorList)}
        number, found, starts = _find(block, arguments[0], list(tensors.values()))
        tiles = {
            i: _tile(tensors[i], start, number, arguments[i].length) for i, start in zip(tensors, starts, strict=True)
        }
        kernel(found, *(tiles.get(i, x[0]) for i, x in enumerate(grouped)))

    outputs = launch(name, body, lists[: len(operands)], lists[len(operands) :], blocks=arguments[0].first_blocks()[-1])
    return [x if isinstance(argument, TensorList) else x[0] for x, argument in zip(outputs, results, strict=True)]


def _find(block: jax.Array, tensors: TensorList, buffers: Sequence[Sequence[Any]]) -> tuple[Any, Any, list[jax.Array]]:
    """The index of the block's tile in its array, the `TensorBlock`, and the array's address in each of the lists."""
    firsts, last_counts = tensors.first_blocks(), [(x.size - 1) % tensors.length + 1 for x in tensors.shapes]

    def text(*registers: list[str]) -> str:
        results, (block, *starts) = ([x for (x,) in part] for part in (registers[:outputs], registers[outputs:]))

        def among(low: int, high: int) -> str:
            if high - low > 1:
                middle = (low + high) // 2
                branch = f"setp.ge.s32 later, {block}, {firsts[middle]}; @later bra.uni from{middle};"
                return f"{branch} {among(low, middle)} from{middle}: {among(middle, high)}"
            values = [firsts[low], firsts[high] - 1, last_counts[low], low, *starts[low :: len(last_counts)]]
            moves = (f"mov.b{32 if i < 4 else 64} {results[i]}, {value};" for i, value in enumerate(values))
            return " ".join([*moves, "bra.uni found;"])

        return f".reg .pred later; {among(0, len(last_counts))} found:"

    outputs = 4 + len(buffers)
    with jax.enable_x64(True):
        shapes = [Shape((), jnp.int32 if i < 4 else jnp.int64) for i in range(outputs)]
        addresses = [x.start for x in itertools.chain(*buffers)]
        first, last, last_count, tensor, *starts = inline_ptx(text, [block, *addresses], shapes)
    count = lax.select(block == last, last_count, np.int32(tensors.length))
    return block - first, TensorBlock(block, tensor, count), starts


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
        positions = super()._positions(*arguments)
        return jnp.where(positions > self.member * len(self) + self.count, STRAY, positions)


def _in_interpreter(name: str, kernel: Any, operands: Sequence[Any], results: Sequence[Any]) -> list[Any]:
    arguments, firsts = [*operands, *results], operands[0].first_blocks()

    def counts(tensors: TensorList) -> np.ndarray:
        length = tensors.length
        return np.concatenate([np.minimum(np.arange(x.size, 0, -length), length) for x in tensors.shapes])

    def joined(argument: Any) -> Any:
        if not isinstance(argument, TensorList):
            return argument
        if isinstance(argument.arrays[0], Shape):
            return Shape((firsts[-1] * argument.length,), argument.arrays[0].dtype)
        array = jnp.concatenate([jnp.pad(x, (0, -x.size % argument.length)) for x in argument.shapes])
        return InPlace(array) if isinstance(argument.arrays[0], InPlace) else array

    def tile(block: jax.Array, argument: TensorList, whole: Any) -> _InterpretedTile:
        # On a GPU, the members of a vmap follow each other with no gap.
        steps = [argument.length, *(x.size for x in argument.shapes if isinstance(whole.member, jax.Array))]
        alignment = math.gcd(VECTOR_BYTES, math.gcd(*steps) * whole.dtype.itemsize)
        member, count = whole.member * firsts[-1] + block, jnp.asarray(counts(argument), jnp.int32)[block]
        return _InterpretedTile((argument.length,), whole.dtype, alignment, whole.ref, member, whole.marks, count)

    def body(block: jax.Array, *buffers: Any) -> None:
        tiles = [tile(block, a, x) if isinstance(a, TensorList) else x for a, x in zip(arguments, buffers, strict=True)]
        tensor = (block >= np.array(firsts[1:], np.int32)).sum(dtype=jnp.int32)
        kernel(TensorBlock(block, tensor, tiles[0].count), *tiles)

    def taken_apart(argument: TensorList, whole: jax.Array) -> list[jax.Array]:
        return [whole[first * argument.length :][: x.size] for first, x in zip(firsts, argument.shapes, strict=False)]

    outputs = launch(name, body, [*map(joined, operands)], [*map(joined, results)], blocks=firsts[-1])
    return [taken_apart(a, x) if isinstance(a, TensorList) else x for a, x in zip(results, outputs, strict=True)]
