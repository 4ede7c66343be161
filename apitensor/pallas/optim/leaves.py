"""Many flat arrays in one launch: which tile of which array a block owns.

The arrays are cut into pieces, and a block finds its piece in a table by bisection. Pallas cannot choose among
references as it does among values, so each array needs a branch of its own. A branch holds nothing but its loads or
its store, and the arithmetic between them is there once. Where they can, loads go by address and need no branch.

Accesses are 16 bytes wide only under a mask that is provably aligned. So the last few elements of an array whose
length is no multiple of `GROUP` are a piece of their own, which a second, narrow copy of the body takes.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from apitensor.pallas.arithmetic import ceil_div
from apitensor.pallas.triton.addresses import load_among
from apitensor.pallas.triton.launch import Buffer, lanes, launch

GROUP = 32  # elements; one for each bit of `Piece.marks`

Ranges = Sequence[tuple[int, int]]


class Piece(NamedTuple):
    """A column of the table."""

    first_block: Any
    source: Any
    # The same leaf. Given one number for both, the compiler keeps every comparison alive from the loads to the store.
    destination: Any
    start: Any  # in groups
    stop: Any  # in elements
    offset: Any  # of the leaf in the buffers that all share, in groups
    marks: Any  # bit i is set if element i of each group is marked


class Tuning(NamedTuple):
    width: int  # of a tile, in elements
    warps: int
    digit_bits: int  # Fewer mean fewer branches for a block to pass, but deeper ones, which compile more slowly.


class Tile(NamedTuple):
    """What one block owns."""

    leaves: Sequence[int]  # those that it can lie in
    digit_bits: int
    is_tail: bool
    by_address: bool
    block: jax.Array
    source: jax.Array
    destination: jax.Array
    marks: jax.Array
    position: jax.Array  # in the leaf
    shared_position: jax.Array
    mask: jax.Array

    @property
    def marked(self) -> jax.Array:
        return (self.marks >> (lanes(len(self.mask)) & (GROUP - 1))) & 1 != 0

    def load(self, *operands: Sequence[Buffer]) -> list[jax.Array]:
        """This tile of each operand, which has a buffer for every leaf. Lanes past the leaf's end hold 0."""
        if self.by_address:
            return [load_among(operand, self.source, self.position, self.mask) for operand in operands]
        dtypes = [jnp.result_type(*{buffer.dtype for buffer in operand}) for operand in operands]

        def load(leaf: int) -> list[jax.Array]:
            return [
                x[leaf].load(self.position, mask=self.mask).astype(t) for x, t in zip(operands, dtypes, strict=True)
            ]

        return self._on_leaf(self.source, load, [jnp.zeros(self.mask.shape, dtype) for dtype in dtypes])

    def store(self, result: Sequence[Buffer], value: jax.Array) -> None:
        def store(leaf: int) -> None:
            result[leaf].store(self.position, value=value, mask=self.mask)

        self._on_leaf(self.destination, store, None)

    def _on_leaf(self, chosen: jax.Array, access: Callable[[int], Any], default: Any) -> Any:
        """``access(leaf)`` for the ``chosen`` leaf, found by a row of branches for each digit of its number."""

        def among(leaves: Sequence[int], shift: int) -> Any:
            if shift < 0:
                return access(leaves[0])
            prefix, result = chosen >> np.int32(shift), default
            for key, part in itertools.groupby(leaves, lambda leaf: leaf >> shift):
                descend = functools.partial(among, list(part), shift - self.digit_bits)
                result = lax.cond(lax.eq(prefix, np.int32(key)), descend, functools.partial(lambda x: x, result))
            return result

        return among(self.leaves, (max(self.leaves).bit_length() - 1) // self.digit_bits * self.digit_bits)


def apart(block: jax.Array, function: Callable[[], Any]) -> Any:
    """``function()``, in a branch that LLVM removes.

    For every load and store, Triton's coalescing pass walks from each operation that feeds it to all the others.
    A branch counts as one operation, which makes a kernel of a hundred leaves compile several times faster.
    """
    return lax.cond(block >= 0, function, function)


def _cuts(size: int, marked: Ranges) -> Iterator[tuple[int, int, int]]:
    """Start, stop and marks of the pieces of one leaf. A group in which the marking changes is a piece of its own."""
    edges = [0, size, *itertools.chain.from_iterable(marked)]
    around = {min(size, edge + distance) for edge in edges for distance in (-(edge % GROUP), -edge % GROUP)}
    for start, stop in itertools.pairwise(sorted(around)):
        bits = [(max(low - start, 0), min(high - start, GROUP)) for low, high in marked]
        yield start, stop, sum(2**high - 2**low for low, high in bits if low < high)


class Plan:
    """The blocks of one launch over leaves of ``sizes``, none of them empty.

    ``offsets``, all multiples of `GROUP`, place the leaves in shared buffers; ``marked`` gives ranges of each leaf.
    """

    def __init__(
        self, sizes: Sequence[int], tuning: Tuning, offsets: Sequence[int] = (), marked: Sequence[Ranges] = ()
    ):
        offsets, marked = offsets or [0] * len(sizes), marked or [()] * len(sizes)
        self._sizes, self._tuning, self.blocks = sizes, tuning, 0
        pieces = []
        for leaf, size in enumerate(sizes):
            for start, stop, marks in _cuts(size, marked[leaf]):
                pieces.append(Piece(self.blocks, leaf, leaf, start // GROUP, stop, offsets[leaf] // GROUP, marks))
                self.blocks += ceil_div(stop - start, tuning.width)
        pieces += [Piece(self.blocks, 0, 0, 0, 0, 0, 0)] * (pl.next_power_of_2(len(pieces)) - len(pieces))
        self._wide = max(map(sum, zip(offsets, sizes, strict=True))) + tuning.width >= 2**31
        self.table = np.array(pieces, np.int64).T.astype(np.int64 if self._wide else np.int32, order="C")

    def launch(
        self,
        name: str,
        body: Callable[..., None],
        sources: Sequence[Sequence[jax.Array]],
        shared: Sequence[Any],
        results: Any,
        *,
        members: int,
        interpret: bool,
        aliases: dict[int, int] | None = None,
    ) -> Any:
        """Run ``body(tile, *sources, *shared, *results)`` in each block. It reads ``sources`` with `Tile.load`."""
        operands = [*sources, *shared]
        alike = all(len({leaf.dtype for leaf in leaves}) <= 1 for leaves in sources)
        by_address = alike and len(self._sizes) > 1 and members == 1 and not interpret

        def kernel(*buffers: Any) -> None:
            table, others = buffers[len(operands)], buffers[: len(operands)] + buffers[len(operands) + 1 :]
            self._run(table, by_address, lambda tile: body(tile, *others))

        with jax.enable_x64(self._wide):
            return launch(
                name,
                kernel,
                [*operands, jnp.asarray(self.table)],
                results,
                blocks=self.blocks,
                interpret=interpret,
                warps=self._tuning.warps,
                aliases=aliases,
                by_address=len(sources) if by_address else 0,
            )

    def _run(self, table: Buffer, by_address: bool, body: Callable[[Tile], None]) -> None:
        block = pl.program_id(0).astype(table.dtype)
        group = np.asarray(GROUP, table.dtype)

        def find() -> Piece:
            column = jnp.zeros((), np.int32)
            for level in reversed(range(table.shape[1].bit_length() - 1)):
                further = column + np.int32(2**level)
                column = lax.select(table.load(0, further) <= block, further, column)
            return Piece(*(table.load(field, column) for field in range(len(Piece._fields))))

        piece = apart(block, find)

        def take(leaves: Sequence[int], is_tail: bool) -> None:
            def place() -> tuple[jax.Array, ...]:
                first = piece.start * group + (block - piece.first_block) * self._tuning.width
                position = first + lanes(GROUP if is_tail else self._tuning.width).astype(table.dtype)
                stop = piece.stop if is_tail else lax.div(piece.stop, group) * group
                return position, piece.offset * group + position, position < stop

            numbers = (x.astype(np.int32) for x in (piece.source, piece.destination, piece.marks))
            body(Tile(leaves, self._tuning.digit_bits, is_tail, by_address, block, *numbers, *apart(block, place)))

        with_groups = [leaf for leaf, size in enumerate(self._sizes) if size >= GROUP]
        with_tail = [leaf for leaf, size in enumerate(self._sizes) if size % GROUP]
        if with_groups and with_tail:
            lax.cond(lax.rem(piece.stop, group) == 0, lambda: take(with_groups, False), lambda: take(with_tail, True))
        else:
            take(with_groups or with_tail, not with_groups)
