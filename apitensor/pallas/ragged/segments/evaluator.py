"""A `SegmentFormula` as teams compute it: loading rows, reducing them to totals, and writing rows from those.

A long sequence is reduced in levels. One launch gives the totals of each of its chunks. If the chunks are many,
further launches give the totals of groups of 64. The sequence's own team then adds the few that cover it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from apitensor._array.dtypes import HALF
from apitensor._descriptions.segment_formula import SegmentFormula, Terms
from apitensor.pallas.gpu.grid import Shape
from apitensor.pallas.gpu.ptx.assembly import THREADS
from apitensor.pallas.gpu.ptx.barriers import wait_for_own_copies
from apitensor.pallas.gpu.ptx.buffer import Buffer, Shared
from apitensor.pallas.gpu.ptx.elementwise import map_approximately, map_elements
from apitensor.pallas.gpu.ptx.launch import launch
from apitensor.pallas.gpu.ptx.registers import broadcast, full, split, strided_iota, where
from apitensor.pallas.gpu.reductions import block_reduce
from apitensor.pallas.ragged.offsets import HAS_LONG, worst_status
from apitensor.pallas.ragged.segments.teams import Prepass, Segment, Span, Team, Teams, split_at_multiples

_GROUP = 64  # totals of one level in each total of the next
_MOST_UNGROUPED = 1024  # totals in the highest level
_STEPS_OF_TOTALS = 2, 1  # for the first and the second reduction. Totals take more registers than rows do.


class Scratch(NamedTuple):
    reductions: list[Any]  # for `block_reduce`, one for each reduction
    stash: list[Any]


class Source(NamedTuple):
    """What a reduction reads: rows of the values, or the totals of a level."""

    arrays: Sequence[Buffer]
    span: Span
    are_rows: bool = False
    stash: Sequence[Buffer] = ()  # a copy of each thread's first vectors, in shared memory


Add = Callable[[Source, jax.Array], jax.Array]  # (source, a thread's total) -> its total with the source


class Evaluator:
    def __init__(self, formula: SegmentFormula, teams: Teams, dtype: Any) -> None:
        self.formula, self.teams = formula, teams
        # A 16-bit softmax takes the fast exp.
        self._apply = map_approximately if dtype in HALF and formula.weigh is not None else map_elements

    def scratch(self, values: Sequence[jax.Array] = (), *, writes: bool = False) -> Scratch:
        """There is a stash only if ``values`` are read twice: for a second reduction, or to write rows."""
        length, is_read_again = self.teams.length, values and (writes or self.formula.weigh)
        count = self.teams.tuning.stashed[len(values) - 1] if is_read_again else 0
        stash = [Shared((count * THREADS * length,), x.dtype) for x in values if count]
        return Scratch([Shared((THREADS, length), x.dtype) for x in self.formula.identities], stash)

    def _in_stash(self, before: jax.Array, steps: int) -> jax.Array:
        """Where a thread keeps the ``steps`` vectors that follow its first ``before``."""
        return (before * THREADS + strided_iota(steps * THREADS)) * self.teams.length

    def rows(self, team: Team, span: Span, values: Sequence[Buffer], stash: Sequence[Buffer]) -> Source:
        """The span's rows as a source. It first copies as many as fit into the stash."""
        length, steps = self.teams.length, self.teams.tuning.steps

        def visit(before: jax.Array, row: jax.Array, column: jax.Array, mask: jax.Array, _: None) -> None:
            at, count = self._in_stash(before, steps), full(row.shape, length, jnp.int32)
            for memory, x in zip(stash, values, strict=True):
                memory.copy(at, x, row, column, count=count, length=length, mask=mask)

        if stash:
            self.teams.walk(team, span, steps, visit, between=(0, len(stash[0]) // (THREADS * length)))
            wait_for_own_copies()
        return Source(values, span, True, stash)

    def _walk(self, team: Team, source: Source, steps: int, use: Callable, state: Any, backwards: bool) -> Any:
        """Loop over the source with ``state = use(rows, columns, mask, values, state)``."""
        fills = [self.formula.padding] * len(source.arrays) if source.are_rows else self.formula.identities
        length = self.teams.length

        def visit(is_stashed: bool, before: jax.Array, row: Any, column: Any, mask: jax.Array, state: Any) -> Any:
            index = [self._in_stash(before, steps)] if is_stashed else [row, column]
            pairs = zip(source.stash if is_stashed else source.arrays, fills, strict=True)
            return use(row, column, mask, [x.load(*index, mask=mask, length=length, fill=y) for x, y in pairs], state)

        walk = functools.partial(self.teams.walk, team, source.span, steps)
        stashed = len(source.stash[0]) // (THREADS * length) if source.stash else 0
        state = walk(functools.partial(visit, False), state, backwards, (stashed, None))
        return walk(functools.partial(visit, True), state, between=(0, stashed)) if stashed else state

    def load(self, sources: Sequence[Buffer], team: Team, row: jax.Array, mask: jax.Array) -> list[jax.Array]:
        return [x.load(row, team.column, mask=mask, length=self.teams.length) for x in sources]

    def store(self, outputs: Sequence[Buffer], team: Team, row: jax.Array, values: Terms, mask: jax.Array) -> None:
        for out, value in zip(outputs, values, strict=True):
            out.store(row, team.column, value=value, mask=mask & (team.place == 0), length=self.teams.length)

    def shapes_of_totals(self, units: int) -> list[Shape]:
        return [Shape((units, self.teams.width), x.dtype) for x in self.formula.identities if units]

    def _add(self, team: Team, earlier: Terms, source: Source, total: jax.Array) -> jax.Array:
        """Add a thread's part of the source to its ``total``, for the reduction that follows the ``earlier`` totals."""
        formula, length, tuning, are_rows = self.formula, self.teams.length, self.teams.tuning, source.are_rows

        def merge(total: jax.Array, earlier: Terms, rows: Sequence[jax.Array], values: Sequence[Any]) -> jax.Array:
            assert formula.terms is not None
            items = map(formula.terms, rows, *values) if are_rows else zip(*values, strict=True)
            operation = getattr(lax, formula.reductions[len(earlier)])
            return functools.reduce(operation, (formula.counted(x, earlier) for x in items), total)

        def visit(row: jax.Array, _: jax.Array, mask: jax.Array, loaded: Terms, total: jax.Array) -> jax.Array:
            values = [split(x, 0) for x in loaded]
            rows = split(broadcast(where(mask, row, 2**31 - 1), length), 0)
            return self._apply(merge, total, earlier, rows, values)

        steps = ((tuning.steps, tuning.steps_again) if are_rows else _STEPS_OF_TOTALS)[len(earlier)]
        # A second pass goes backwards, so that it starts with the rows that are still in the cache.
        return self._walk(team, source, steps, visit, total, backwards=bool(earlier))

    def _reduce(self, team: Team, add_all: Callable[[Add, jax.Array], jax.Array], scratch: Scratch) -> Terms:
        """The team's totals, for one reduction after another. ``add_all(add, total)`` adds each source."""
        formula, teams, totals = self.formula, self.teams, list[jax.Array]()
        for reduction, identity, memory in zip(formula.reductions, formula.identities, scratch.reductions, strict=True):
            start = full((1, THREADS, teams.length), identity, identity.dtype)
            total = add_all(functools.partial(self._add, team, totals), start)
            totals = [*totals, block_reduce(getattr(lax, reduction), total, teams.across, teams.depth, memory)]
        return totals

    def levels(self, prepass: Prepass, values: Sequence[jax.Array]) -> list[list[jax.Array]]:
        """Launch the levels: the totals of each chunk of a long sequence, of each group of those, and so on."""
        levels: list[list[jax.Array]] = []
        units, planned = self.teams.chunks, self.teams.planned_for[0] // self.teams.chunk
        while units and (not levels or planned // _GROUP ** (len(levels) - 1) > _MOST_UNGROUPED):
            levels.append(self._level(prepass, levels[-1] if levels else values, units, len(levels)))
            units //= _GROUP
        return levels

    def _level(self, prepass: Prepass, sources: Sequence[jax.Array], units: int, height: int) -> list[jax.Array]:
        teams, size, chunks = self.teams, _GROUP if height else self.teams.chunk, _GROUP**height

        def kernel(block: jax.Array, prepass: Prepass, sources: Any, outputs: Any, scratch: Scratch) -> None:
            def visit(team: Team) -> None:
                exists = team.has_columns & (team.unit < units)
                first, last = (prepass.owners.load(team.unit * chunks + i, mask=exists) for i in (0, chunks - 1))
                exists &= (first >= 0) & (first == last)
                span = Span(team.unit * size, where(exists, size, 0))
                source = Source(sources, span) if height else self.rows(team, span, sources, scratch.stash)
                totals = self._reduce(team, lambda add, total: add(source, total), scratch)
                self.store(outputs, team, team.unit, totals, exists)

            teams.each_team(block, worst_status(prepass.statuses), units, visit)

        name, blocks = f"{self.formula.name}_{'groups' if height else 'chunks'}", teams.blocks(units)
        results, scratch = self.shapes_of_totals(units), [self.scratch(() if height else sources)]
        return launch(name, kernel, (prepass, sources), [results], blocks=blocks, scratch=scratch)[0]

    def totals(
        self, team: Team, segment: Segment, status: jax.Array, rows: Source, levels: Any, scratch: Scratch
    ) -> Terms:
        """The totals of a whole sequence: of its own ``rows``, and of the chunks that were taken out of it."""

        def add_levels(add: Add, total: jax.Array) -> jax.Array:
            start, end = segment.chunks
            for level in levels[:-1]:
                span, (start, end) = split_at_multiples(start, end, _GROUP)
                total = add(Source(level, span), total)
            return add(Source(levels[-1], Span(start, end - start)), total)

        def add_all(add: Add, total: jax.Array) -> jax.Array:
            total = add(rows, total)
            return lax.cond(status == HAS_LONG, lambda: add_levels(add, total), lambda: total) if levels else total

        return self._reduce(team, add_all, scratch)

    def summarise(self, segment: Segment, totals: Terms) -> Terms:
        return self._apply(self.formula.summarise, broadcast(segment.length, self.teams.length), *totals)

    def write(self, team: Team, segment: Segment, totals: Terms, rows: Source, out: Buffer, steps: int) -> None:
        """Store the formula's result for each of ``rows``."""
        length, spread = self.teams.length, self.formula.spread
        assert spread is not None
        summary = [broadcast(x, length, steps) for x in self.summarise(segment, totals)]

        def visit(row: jax.Array, column: jax.Array, mask: jax.Array, loaded: Terms, _: None) -> None:
            value = self._apply(lambda *x: spread(*x).astype(out.dtype), broadcast(row, length), *summary, *loaded)
            out.store(row, column, value=value, mask=mask, length=length)

        self._walk(team, rows, steps, visit, None, backwards=len(self.formula.reductions) == 1)
