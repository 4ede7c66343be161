"""Which threads work on which rows, for operations along each sequence.

A team lies within a warp, and owns a strip of columns of one unit: a sequence, or a chunk. Chunks are runs of rows of
one fixed size, and those that lie wholly within a sequence are taken out of it, so that no team has much to do however
long a sequence is. A small launch first finds each chunk's sequence, and checks the offsets: bad ones leave no team any
rows.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from apitensor.pallas.arithmetic import ceil_div, div_rem, power_of_two_from, quotient
from apitensor.pallas.mosaic import exchange
from apitensor.pallas.mosaic.assembly import THREADS, Shape
from apitensor.pallas.mosaic.launch import launch
from apitensor.pallas.mosaic.memory import Buffer
from apitensor.pallas.mosaic.registers import VECTOR_BYTES, WARP, full, lanes, repeated, steps_and_threads, where
from apitensor.pallas.ragged.spare import fill_spare

_CHECKING_BLOCKS = THREADS  # Each gives a verdict, and a warp reads them all at once.
_CHECKS_AT_ONCE = 4


class Tuning(NamedTuple):
    steps: int = 4  # vectors of each array that a thread has in flight
    across: int = 8  # threads along a row, at most
    length: int = 8  # elements in a vector, at most
    turns: int = 16  # that a team takes for a chunk
    usual_turns: int = 2  # that it should take for a sequence of the mean length, at least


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


class Share(NamedTuple):
    """What a team has of a sequence."""

    sequence: jax.Array
    start: jax.Array
    length: jax.Array  # of the whole sequence
    rows: Span
    chunks: tuple[jax.Array, jax.Array]  # the first of the sequence's, and their end
    exists: jax.Array


class Survey(NamedTuple):
    offsets: Any
    verdicts: Any  # 1 where a block found the offsets bad
    owners: Any  # the sequence that each chunk lies in, or -1

    def holds(self) -> jax.Array:
        each = _CHECKING_BLOCKS // WARP
        return exchange.largest(self.verdicts.load((lanes() & (WARP - 1)) * each, length=each)) == 0


def cut(start: jax.Array, end: jax.Array, size: int) -> tuple[Span, tuple[jax.Array, jax.Array]]:
    """The positions that lie in no whole, aligned run of ``size``; and the first of those runs, and their end."""
    low = ceil_div(start, size)
    high = jnp.maximum(quotient(end, size), low)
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
    steps: int
    chunk: int  # rows

    @classmethod
    def plan(cls, rows: Any, sequences: int, tuning: Tuning) -> "Teams":
        """``rows`` has the shape of the rows, and the widest of the dtypes in which they are moved."""
        capacity, width = rows.shape
        length = min(tuning.length, VECTOR_BYTES // rows.dtype.itemsize, width & -width)
        across = min(tuning.across, power_of_two_from(width // length))
        usual = capacity // (max(sequences, 1) * tuning.steps * tuning.usual_turns)
        depth = min(WARP // across, power_of_two_from(usual))
        return cls(capacity, sequences, width, length, across, depth, tuning.steps, depth * tuning.steps * tuning.turns)

    @property
    def chunks(self) -> int:
        return self.capacity // self.chunk

    @property
    def strips(self) -> int:
        return ceil_div(self.width, self.across * self.length)

    def blocks(self, units: int) -> int:
        return ceil_div(max(units, 1) * self.strips * self.across * self.depth, THREADS)

    def team(self, block: jax.Array) -> Team:
        rest, vector = div_rem(lanes(), self.across)
        team, place = div_rem(rest, self.depth)
        unit, strip = div_rem(block * (THREADS // (self.across * self.depth)) + team, self.strips)
        column = (strip * self.across + vector) * self.length
        return Team(unit, column, place, column < self.width)

    def share(self, team: Team, survey: Survey, valid: jax.Array, *, chunks: bool, sequences: bool) -> Share:
        """In a launch whose units are the chunks, the sequences, or the first and then the second."""
        first_sequence = self.chunks * chunks
        sequence, is_chunk = team.unit - first_sequence, team.unit < first_sequence
        if first_sequence:
            sequence = where(is_chunk, survey.owners.load(team.unit, mask=is_chunk), sequence if sequences else -1)
        exists = team.has_columns & (sequence >= 0) & (sequence < self.sequences)
        start, end = (where(exists & valid, survey.offsets.load(sequence + i, mask=exists), 0) for i in (0, 1))
        rows, whole = cut(start, end, self.chunk)
        if first_sequence:
            of_chunk = Span(team.unit * self.chunk, where(exists & valid, self.chunk, 0), rows.head, 0 * start)
            rows = Span(*(where(is_chunk, *choices) for choices in zip(of_chunk, rows, strict=True)))
        return Share(sequence, start, end - start, rows, whole, exists)

    def walk(
        self,
        team: Team,
        span: Span,
        visit: Callable[..., Any],
        state: Any = None,
        *,
        steps: int | None = None,
        backwards: bool = False,
    ) -> Any:
        """``state = visit(positions, columns, mask, state)``, for lanes of ``steps``, until the span is covered."""
        steps = steps or self.steps
        turns = ceil_div(exchange.largest(span.size), steps * self.depth)
        place, column, (first, size, head, gap) = jax.tree.map(
            lambda x: repeated(x, 1, steps), (team.place, team.column, span)
        )
        place += steps_and_threads(steps)[0] * self.depth

        def turn(number: jax.Array, state: Any) -> Any:
            index = place + (turns - 1 - number if backwards else number) * (steps * self.depth)
            position = first + index if gap is None else first + index + where(index >= head, gap, 0)
            return visit(position, column, index < size, state)

        return lax.fori_loop(jnp.int32(0), turns, turn, state)

    def fill_spare(self, out: Buffer, survey: Survey, valid: jax.Array, block: jax.Array, blocks: int) -> None:
        fill_spare(out, where(valid, survey.offsets.load(self.sequences), 0), valid, block, blocks)

    def survey(self, offsets: jax.Array) -> Survey:
        def check(block: jax.Array, offsets: Buffer, verdicts: Buffer, scratch: Buffer) -> None:
            size = _CHECKS_AT_ONCE * THREADS

            def falls(turn: jax.Array, found: jax.Array) -> jax.Array:
                at = (turn * _CHECKING_BLOCKS + block) * size + lanes(size)
                start, end = (offsets.load(at + i, mask=at < self.sequences) for i in (0, 1))
                return where(end < start, 1, found)

            turns = ceil_div(self.sequences, _CHECKING_BLOCKS * size)
            found = lax.fori_loop(jnp.int32(0), jnp.int32(turns), falls, full(lanes(size).shape, 0, jnp.int32))
            ((_, total),) = exchange.running_sums([full(lanes().shape, exchange.largest(found), jnp.int32)], scratch)
            is_bad = (total > 0) | (offsets.load(0) != 0) | (offsets.load(self.sequences) > self.capacity)
            verdicts.store(block, value=where(is_bad, 1, 0), mask=lanes() == 0)

        def find(block: jax.Array, offsets: Buffer, owners: Buffer) -> None:
            chunk, bits = block * THREADS + lanes(), self.sequences.bit_length()

            def halve(turn: jax.Array, sequence: jax.Array) -> jax.Array:
                later = sequence + jnp.minimum(self.sequences - sequence, (1 << bits >> 1) >> turn)
                return where(offsets.load(later) <= chunk * self.chunk, later, sequence)

            sequence = lax.fori_loop(jnp.int32(0), jnp.int32(bits), halve, full(chunk.shape, 0, jnp.int32))
            is_whole = offsets.load(sequence + 1, mask=sequence < self.sequences) >= (chunk + 1) * self.chunk
            owners.store(chunk, value=where(is_whole, sequence, -1), mask=chunk < self.chunks)

        def kernel(block: jax.Array, offsets: Buffer, verdicts: Buffer, owners: Buffer, scratch: Buffer) -> None:
            pl.when(block >= finding)(lambda: check(block - finding, offsets, verdicts, scratch))
            if finding:
                pl.when(block < finding)(lambda: find(block, offsets, owners))

        finding = ceil_div(self.chunks, THREADS)
        results = [Shape((_CHECKING_BLOCKS,), jnp.int32), Shape((max(self.chunks, 1),), jnp.int32)]
        blocks = finding + _CHECKING_BLOCKS
        return Survey(offsets, *launch("survey", kernel, [offsets], results, blocks=blocks, scratch=[exchange.SCRATCH]))
