"""The schedule of the segment kernels: which threads work on which rows.

A team is a few lanes of a warp, or up to a whole block. It owns some columns of one unit, which is a sequence or a
chunk. Chunks are aligned runs of rows of one fixed size. Those that lie wholly within a long sequence are taken out of
it and given to teams of their own, so that no team has much to do.

A small launch, the prepass, finds each chunk's sequence and checks the offsets. Bad ones leave no team any rows. In the
main launch a few persistent blocks take the chunks in turn, and end at once if no sequence is long.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from apitensor._arithmetic import ceil_div, div_rem, power_of_two_from, quotient
from apitensor.pallas.gpu.grid import Shape
from apitensor.pallas.gpu.ptx.assembly import THREADS
from apitensor.pallas.gpu.ptx.barriers import no_unroll
from apitensor.pallas.gpu.ptx.buffer import Buffer
from apitensor.pallas.gpu.ptx.launch import launch, resident_blocks
from apitensor.pallas.gpu.ptx.registers import VECTOR_BYTES, broadcast, full, steps_and_threads, thread_index, where
from apitensor.pallas.gpu.ptx.shuffles import warp_max
from apitensor.pallas.gpu.spare_rows import fill_spare
from apitensor.pallas.ragged.offsets import BAD, HAS_LONG, blocks_to_check, check_offsets, sequences_at

_LONGEST_VECTOR = 8  # elements
_USUAL_CHUNK = 16  # vectors for each thread
_SHORTEST_CHUNK = 64  # rows; shorter chunks would give too many partial totals


class Tuning(NamedTuple):
    """Counts of vectors are for one thread."""

    steps: int = 4  # vectors of each array in flight
    steps_again: int = 2  # the same, when rows are read again from the cache
    across: int = 8  # the most threads along a row
    usual: int = 8  # the most vectors from a sequence of the mean length; a team grows until that holds
    chunk: int = _USUAL_CHUNK  # vectors from a chunk
    longest: int = 64  # the most vectors from a sequence that is not cut into chunks, where long sequences are rare
    stashed: tuple[int, int] = (0, 0)  # vectors kept in shared memory, for one array and for two; multiples of `steps`
    blocks_per_sm: int = 14  # of the persistent blocks that take chunks


WRITING = Tuning(across=32, usual=16, longest=32, blocks_per_sm=32)  # for rows that need no reduction; tuned on an H200


class Team(NamedTuple):
    """Where each thread stands in its team, as strided arrays."""

    unit: jax.Array  # the number of the team's sequence or chunk
    column: jax.Array  # the first of the thread's vector
    place: jax.Array  # which of the rows that the team takes at once is this thread's
    has_columns: jax.Array  # whether the column exists


class Span(NamedTuple):
    """``size`` rows from ``first`` on, which skip ``gap`` rows after the first ``head``."""

    first: jax.Array
    size: jax.Array
    head: jax.Array | None = None
    gap: jax.Array | None = None


class Segment(NamedTuple):
    """A team's sequence, and the ``rows`` of it that the team takes."""

    sequence: jax.Array
    start: jax.Array
    length: jax.Array  # of the whole sequence
    rows: Span
    chunks: tuple[jax.Array, jax.Array]  # the range of chunks that were taken out of the sequence
    exists: jax.Array


class Prepass(NamedTuple):
    offsets: Any
    statuses: Any
    owners: Any  # for each chunk, the long sequence that it lies in, or -1


def vector_length(rows: Any) -> int:
    """The longest vector that divides a row of this matrix."""
    return min(_LONGEST_VECTOR, VECTOR_BYTES // rows.dtype.itemsize, rows.shape[1] & -rows.shape[1])


def split_at_multiples(
    start: jax.Array, end: jax.Array, size: int, longest: int = 0
) -> tuple[Span, tuple[jax.Array, jax.Array]]:
    """Take the whole, aligned runs of ``size`` out of [start, end). Returns what is left, and the range of those runs.

    Nothing is taken out of ``longest`` positions or fewer.
    """
    low = ceil_div(start, size)
    high = where(end - start > longest, jnp.maximum(quotient(end, size), low), low)
    gap = (high - low) * size
    return Span(start, end - start - gap, low * size - start, gap), (low, high)


@dataclasses.dataclass(frozen=True)
class Teams:
    """The static part of the schedule. A team is ``across`` × ``depth`` threads."""

    capacity: int
    sequences: int
    width: int
    length: int  # of a vector
    across: int  # threads along a row
    depth: int  # rows that a team's threads take side by side
    tuning: Tuning
    planned_for: tuple[int, int]  # the capacity and the number of sequences that the order of the sums follows from

    @classmethod
    def plan(cls, rows: Any, sequences: int, tuning: Tuning, planned_for: tuple[int, int] | None = None) -> "Teams":
        """``rows`` has the shape of the rows, and the widest of the dtypes in which they are moved."""
        (capacity, width), length = rows.shape, vector_length(rows)
        across = min(tuning.across, power_of_two_from(width // length))
        planned = planned_for or (capacity, sequences)
        depth = min(THREADS // across, power_of_two_from(planned[0] // (max(planned[1], 1) * tuning.usual)))
        return cls(capacity, sequences, width, length, across, depth, tuning, planned)

    @property
    def _has_many_long(self) -> bool:
        capacity, sequences = self.planned_for
        return capacity > sequences * self.depth * _USUAL_CHUNK

    @property
    def chunk(self) -> int:
        vectors = min(self.tuning.chunk, _USUAL_CHUNK) if self._has_many_long else self.tuning.chunk
        return max(_SHORTEST_CHUNK, self.depth * vectors)

    @property
    def longest(self) -> int:
        """The most rows of a sequence that is not long. If many had more, they would overflow the cache."""
        return self.chunk if self._has_many_long else max(self.chunk, self.depth * self.tuning.longest)

    @property
    def chunks(self) -> int:
        return self.capacity // self.chunk if self.capacity > self.longest else 0

    @property
    def column_tiles(self) -> int:
        return ceil_div(self.width, self.across * self.length)

    def _blocks_for(self, units: int) -> int:
        return ceil_div(units * self.column_tiles * self.across * self.depth, THREADS)

    def blocks(self, long_units: int = 0, *, sequences: bool = False) -> int:
        """The grid of a launch over ``long_units`` chunks or groups of chunks, and maybe over the sequences."""
        persistent = min(self._blocks_for(long_units), resident_blocks((), self.tuning.blocks_per_sm))
        return persistent + self._blocks_for(max(self.sequences, 1)) * sequences

    def _team(self, block: jax.Array) -> Team:
        rest, vector = div_rem(thread_index(), self.across)
        team, place = div_rem(rest, self.depth)
        unit, column_tile = div_rem(block * (THREADS // (self.across * self.depth)) + team, self.column_tiles)
        column = (column_tile * self.across + vector) * self.length
        return Team(unit, column, place, column < self.width)

    def each_team(self, block: jax.Array, status: jax.Array, long_units: int, visit: Callable[[Team], None]) -> None:
        """Call ``visit`` for this block's teams. The first blocks loop over long units, the rest take sequences."""
        if not (persistent := self.blocks(long_units)):
            return visit(self._team(block))
        turns = where(status == HAS_LONG, ceil_div(self._blocks_for(long_units) - block, persistent), 0)
        first, turns = where(block < persistent, block, block - persistent), where(block < persistent, turns, 1)
        pl.loop(0, turns)(lambda turn: visit(self._team(first + turn * persistent)))

    def each_segment(
        self, block: jax.Array, prepass: Prepass, status: jax.Array, visit: Callable, *, with_chunks: bool = False
    ) -> None:
        """Like `each_team`, with ``visit(team, segment)``. ``with_chunks`` also visits long sequences' chunks."""
        chunks = self.chunks if with_chunks else 0

        def visit_segment(team: Team) -> None:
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

        self.each_team(block, status, chunks, visit_segment)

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
        """Loop over the span with ``state = visit(steps so far, rows, columns, mask, state)``.

        Each turn takes ``steps`` vectors for each thread. ``between`` limits the loop to a range of a thread's steps.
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
        """Launch the prepass. Its first blocks find the chunks' owners, and the others check the offsets."""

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
