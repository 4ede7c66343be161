"""Which threads work on which rows, for operations along each sequence.

A team is some threads of a warp, or up to a whole block, and owns a strip of columns of one unit: a sequence, or a
chunk. Chunks are runs of rows of one fixed size, and those that lie wholly within a long sequence are taken out of it,
so that no team has much to do. A small launch first finds each chunk's sequence, and checks the offsets: bad ones leave
no team any rows. A few blocks take the chunks in turn, and end at once if no sequence is long.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from apitensor._arithmetic import ceil_div, div_rem, power_of_two_from, quotient
from apitensor.pallas.gpu.ptx.assembly import THREADS, Shape
from apitensor.pallas.gpu.ptx.barriers import no_unroll
from apitensor.pallas.gpu.ptx.buffer import Buffer
from apitensor.pallas.gpu.ptx.launch import launch, resident_blocks
from apitensor.pallas.gpu.ptx.registers import VECTOR_BYTES, broadcast, full, steps_and_threads, thread_index, where
from apitensor.pallas.gpu.ptx.shuffles import warp_max
from apitensor.pallas.gpu.spare_rows import fill_spare
from apitensor.pallas.ragged.offsets import BAD, HAS_LONG, blocks_to_check, check_offsets, sequences_at

_USUAL_CHUNK = 16  # vectors for each thread
_SHORTEST_CHUNK = 64  # rows. Shorter ones would have too many totals.


class Tuning(NamedTuple):
    steps: int = 4  # vectors of each array that a thread has in flight
    steps_again: int = 2  # and when they come from the cache
    across: int = 8  # threads along a row, at most
    length: int = 8  # elements in a vector, at most
    usual: int = 8  # vectors that a thread should take of a sequence of the mean length, at most
    chunk: int = _USUAL_CHUNK  # vectors that it takes of a chunk
    longest: int = 64  # and of a sequence that is not long, if those are rare
    stashed: tuple[int, int] = (0, 0)  # whole turns of vectors that it keeps in shared memory, of one array or of two
    blocks_per_sm: int = 14  # blocks that take chunks


WRITING = Tuning(across=32, usual=16, longest=32, blocks_per_sm=32)  # for rows that need no reduction; tuned on an H200


class Team(NamedTuple):
    """In lanes."""

    unit: jax.Array
    column: jax.Array
    place: jax.Array  # among the rows that the team takes at once
    has_columns: jax.Array


class Span(NamedTuple):
    """``size`` positions from ``first``, which jump by ``gap`` after the first ``head``."""

    first: jax.Array
    size: jax.Array
    head: jax.Array | None = None
    gap: jax.Array | None = None


class Segment(NamedTuple):
    """What a team has of a sequence."""

    sequence: jax.Array
    start: jax.Array
    length: jax.Array  # of the whole sequence
    rows: Span
    chunks: tuple[jax.Array, jax.Array]  # the first of the sequence's, and their end
    exists: jax.Array


class Prepass(NamedTuple):
    offsets: Any
    statuses: Any
    owners: Any  # the long sequence that each chunk lies in, or -1


def split_at_multiples(
    start: jax.Array, end: jax.Array, size: int, longest: int = 0
) -> tuple[Span, tuple[jax.Array, jax.Array]]:
    """The positions outside whole, aligned runs of ``size``; and the first of those runs, and their end.

    Up to ``longest`` positions have no runs.
    """
    low = ceil_div(start, size)
    high = where(end - start > longest, jnp.maximum(quotient(end, size), low), low)
    gap = (high - low) * size
    return Span(start, end - start - gap, low * size - start, gap), (low, high)


@dataclasses.dataclass(frozen=True)
class Teams:
    capacity: int
    sequences: int
    width: int
    length: int  # of a vector
    across: int
    depth: int  # rows that a team's threads take side by side
    tuning: Tuning

    @classmethod
    def plan(cls, rows: Any, sequences: int, tuning: Tuning) -> "Teams":
        """``rows`` has the shape of the rows, and the widest of the dtypes in which they are moved."""
        capacity, width = rows.shape
        length = min(tuning.length, VECTOR_BYTES // rows.dtype.itemsize, width & -width)
        across = min(tuning.across, power_of_two_from(width // length))
        depth = min(THREADS // across, power_of_two_from(capacity // (max(sequences, 1) * tuning.usual)))
        return cls(capacity, sequences, width, length, across, depth, tuning)

    @property
    def _has_many_long(self) -> bool:
        return self.capacity > self.sequences * self.depth * _USUAL_CHUNK

    @property
    def chunk(self) -> int:
        vectors = min(self.tuning.chunk, _USUAL_CHUNK) if self._has_many_long else self.tuning.chunk
        return max(_SHORTEST_CHUNK, self.depth * vectors)

    @property
    def longest(self) -> int:
        """Of a sequence that is not long. Many of that length would not stay in the cache, and would end far apart."""
        return self.chunk if self._has_many_long else max(self.chunk, self.depth * self.tuning.longest)

    @property
    def chunks(self) -> int:
        return self.capacity // self.chunk if self.capacity > self.longest else 0

    @property
    def strips(self) -> int:
        return ceil_div(self.width, self.across * self.length)

    def _blocks_of(self, units: int) -> int:
        return ceil_div(units * self.strips * self.across * self.depth, THREADS)

    def blocks(self, long_units: int = 0, *, sequences: bool = False) -> int:
        """Of a launch. Its long units are chunks, or groups of them."""
        walkers = min(self._blocks_of(long_units), resident_blocks((), self.tuning.blocks_per_sm))
        return walkers + self._blocks_of(max(self.sequences, 1)) * sequences

    def _team(self, block: jax.Array) -> Team:
        rest, vector = div_rem(thread_index(), self.across)
        team, place = div_rem(rest, self.depth)
        unit, strip = div_rem(block * (THREADS // (self.across * self.depth)) + team, self.strips)
        column = (strip * self.across + vector) * self.length
        return Team(unit, column, place, column < self.width)

    def each_team(self, block: jax.Array, status: jax.Array, long_units: int, visit: Callable[[Team], None]) -> None:
        """The first blocks take the long units in turn, and each of the others some sequences."""
        if not (walkers := self.blocks(long_units)):
            return visit(self._team(block))
        turns = where(status == HAS_LONG, ceil_div(self._blocks_of(long_units) - block, walkers), 0)
        first, turns = where(block < walkers, block, block - walkers), where(block < walkers, turns, 1)
        pl.loop(0, turns)(lambda turn: visit(self._team(first + turn * walkers)))

    def each_share(
        self,
        block: jax.Array,
        prepass: Prepass,
        status: jax.Array,
        visit: Callable[[Team, Segment], None],
        chunks: int = 0,
    ) -> None:
        def visit_share(team: Team) -> None:
            sequence = team.unit
            if chunks:
                is_chunk = full(sequence.shape, block < self.blocks(chunks), bool)
                owner = prepass.owners.load(team.unit, mask=is_chunk & (team.unit < chunks), fill=-1)
                sequence = where(is_chunk, owner, sequence)
            exists = team.has_columns & (sequence >= 0) & (sequence < self.sequences)
            start, end = (prepass.offsets.load(sequence + i, mask=exists) for i in (0, 1))
            start, end = (where(exists & (status != BAD), x, 0) for x in (start, end))
            rows, whole = split_at_multiples(start, end, self.chunk, self.longest)
            if chunks:
                of_chunk = Span(team.unit * self.chunk, where(exists, self.chunk, 0), rows.head, 0 * start)
                rows = Span(*(where(is_chunk, *choices) for choices in zip(of_chunk, rows, strict=True)))
            visit(team, Segment(sequence, start, end - start, rows if self.chunks else Span(*rows[:2]), whole, exists))

        self.each_team(block, status, chunks, visit_share)

    def walk(
        self,
        team: Team,
        span: Span,
        steps: int,
        visit: Callable[..., Any],
        state: Any = None,
        backwards: bool = False,
        between: tuple[int, int | None] = (0, None),
    ) -> Any:
        """``state = visit(steps before, positions, columns, mask, state)``, for lanes of ``steps``.

        It covers the span, or as much of it as lies ``between`` two numbers of steps.
        """
        low, high = between[0] // steps, ceil_div(warp_max(span.size), steps * self.depth)
        high = high if between[1] is None else jnp.minimum(high, between[1] // steps)
        place, column, (first, size, head, gap) = jax.tree.map(
            lambda x: broadcast(x, 1, steps), (team.place, team.column, span)
        )
        place += steps_and_threads(steps)[0] * self.depth

        def turn(number: jax.Array, state: Any) -> Any:
            no_unroll()
            before = (high + low - 1 - number if backwards else number) * steps
            index = place + before * self.depth
            position = first + index if gap is None else first + index + where(index >= head, gap, 0)
            return visit(before, position, column, index < size, state)

        return lax.fori_loop(jnp.int32(low), high, turn, state)

    def fill_spare(self, out: Buffer, prepass: Prepass, status: jax.Array, block: jax.Array, blocks: int) -> None:
        fill_spare(out, where(status != BAD, prepass.offsets.load(self.sequences), 0), status != BAD, block, blocks)

    def prepass(self, offsets: jax.Array) -> Prepass:
        def find(block: jax.Array, offsets: Buffer, owners: Buffer) -> None:
            chunk = block * THREADS + thread_index()
            sequence = sequences_at(offsets, chunk * self.chunk)
            start, end = (offsets.load(sequence + i, mask=sequence < self.sequences) for i in (0, 1))
            is_owned = (end >= (chunk + 1) * self.chunk) & (end - start > self.longest)
            owners.store(chunk, value=where(is_owned, sequence, -1), mask=chunk < self.chunks)

        def kernel(block: jax.Array, offsets: Buffer, statuses: Buffer, owners: Buffer) -> None:
            side = offsets, self.capacity
            pl.when(block >= finding)(lambda: check_offsets(statuses, block - finding, side, long=self.longest))
            if finding:
                pl.when(block < finding)(lambda: find(block, offsets, owners))

        finding, checking = ceil_div(self.chunks, THREADS), blocks_to_check(offsets)
        results = [Shape((checking,), jnp.int32), Shape((max(self.chunks, 1),), jnp.int32)]
        return Prepass(offsets, *launch("prepass", kernel, [offsets], results, blocks=finding + checking))
