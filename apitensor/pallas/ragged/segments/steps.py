"""The steps that the kernels of `segments` are made of."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from apitensor._array.dtypes import HALF
from apitensor._descriptions.segment_formula import SegmentFormula, Terms
from apitensor._formula.approximation import approximately
from apitensor.pallas.gpu.ptx.assembly import THREADS, Shape
from apitensor.pallas.gpu.ptx.barriers import wait_for_own_copies
from apitensor.pallas.gpu.ptx.buffer import Buffer, Shared
from apitensor.pallas.gpu.ptx.elementwise import map_elements
from apitensor.pallas.gpu.ptx.launch import launch
from apitensor.pallas.gpu.ptx.registers import broadcast, full, split, strided_iota, where
from apitensor.pallas.gpu.reductions import block_reduce
from apitensor.pallas.ragged.offsets import HAS_LONG, worst_status
from apitensor.pallas.ragged.segments.teams import Prepass, Segment, Span, Team, Teams, split_at_multiples

_GROUP = 64  # chunks, or groups of the level below
_MOST_UNGROUPED = 1024
_STEPS_OF_TOTALS = 2, 1  # for each reduction. They take several times the registers of rows.


class Source(NamedTuple):
    """Rows, or the totals of a level."""

    arrays: Sequence[Buffer]
    span: Span
    are_rows: bool = False
    stash: Sequence[Buffer] = ()  # each thread's first vectors


Add = Callable[[Source, jax.Array], jax.Array]  # to a total


class Work:
    """A formula, as some teams compute it."""

    def __init__(self, formula: SegmentFormula, teams: Teams, dtype: Any) -> None:
        self.formula, self.teams, self.is_approximate = formula, teams, dtype in HALF

    def scratch(self, values: Sequence[jax.Array] = (), *, writes: bool = False) -> tuple[list[Shared], list[Shared]]:
        """For `totals`, and a stash for `rows` if those values are read again."""
        length, is_read_again = self.teams.length, values and (writes or self.formula.weigh)
        count = self.teams.tuning.stashed[len(values) - 1] if is_read_again else 0
        stash = [Shared((count * THREADS * length,), x.dtype) for x in values if count]
        return [Shared((THREADS, length), x.dtype) for x in self.formula.identities], stash

    def rows(self, team: Team, span: Span, values: Sequence[Buffer], stash: Sequence[Buffer]) -> Source:
        length, steps = self.teams.length, self.teams.tuning.steps

        def visit(before: jax.Array, row: jax.Array, column: jax.Array, mask: jax.Array, _: None) -> None:
            at, count = (before * THREADS + strided_iota(steps * THREADS)) * length, full(row.shape, length, jnp.int32)
            for memory, x in zip(stash, values, strict=True):
                memory.copy(at, x, row, column, count=count, length=length, mask=mask)

        if stash:
            self.teams.walk(team, span, steps, visit, between=(0, len(stash[0]) // (THREADS * length)))
            wait_for_own_copies()
        return Source(values, span, True, stash)

    def _walk(
        self, team: Team, source: Source, steps: int, use: Callable[..., Any], state: Any, backwards: bool
    ) -> Any:
        """``state = use(positions, columns, mask, values, state)`` for all of the source."""
        fills = [self.formula.padding] * len(source.arrays) if source.are_rows else self.formula.identities
        length = self.teams.length

        def visit(is_stashed: bool, before: jax.Array, row: Any, column: Any, mask: jax.Array, state: Any) -> Any:
            index = [(before * THREADS + strided_iota(steps * THREADS)) * length] if is_stashed else [row, column]
            pairs = zip(source.stash if is_stashed else source.arrays, fills, strict=True)
            return use(row, column, mask, [x.load(*index, mask=mask, length=length, fill=y) for x, y in pairs], state)

        walk = functools.partial(self.teams.walk, team, source.span, steps)
        stashed = len(source.stash[0]) // (THREADS * length) if source.stash else 0
        state = walk(functools.partial(visit, False), state, backwards, (stashed, None))
        return walk(functools.partial(visit, True), state, between=(0, stashed)) if stashed else state

    def _on_each(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return map_elements(
            approximately(function) if self.is_approximate and self.formula.weigh else function, *arguments
        )

    def load(self, sources: Sequence[Buffer], team: Team, row: jax.Array, mask: jax.Array) -> list[jax.Array]:
        return [x.load(row, team.column, mask=mask, length=self.teams.length) for x in sources]

    def store(self, outputs: Sequence[Buffer], team: Team, row: jax.Array, values: Terms, mask: jax.Array) -> None:
        for out, value in zip(outputs, values, strict=True):
            out.store(row, team.column, value=value, mask=mask & (team.place == 0), length=self.teams.length)

    def room_for(self, units: int) -> list[Shape]:
        return [Shape((units, self.teams.width), x.dtype) for x in self.formula.identities if units]

    def _add(self, team: Team, earlier: Terms, source: Source, total: jax.Array) -> jax.Array:
        """A thread's total for the reduction after the ``earlier`` one, with what it has of the source."""
        formula, length, tuning, are_rows = self.formula, self.teams.length, self.teams.tuning, source.are_rows

        def merge(total: jax.Array, earlier: Terms, rows: Sequence[jax.Array], values: Sequence[Any]) -> jax.Array:
            assert formula.terms is not None
            items = map(formula.terms, rows, *values) if are_rows else zip(*values, strict=True)
            operation = getattr(lax, formula.reductions[len(earlier)])
            return functools.reduce(operation, (formula.counted(x, earlier) for x in items), total)

        def visit(row: jax.Array, _: jax.Array, mask: jax.Array, loaded: Terms, total: jax.Array) -> jax.Array:
            values = [split(x, 0) for x in loaded]
            return self._on_each(
                merge, total, earlier, split(broadcast(where(mask, row, 2**31 - 1), length), 0), values
            )

        steps = ((tuning.steps, tuning.steps_again) if are_rows else _STEPS_OF_TOTALS)[len(earlier)]
        return self._walk(team, source, steps, visit, total, bool(earlier))  # The cache has the last rows.

    def _reduce(self, team: Team, add_all: Callable[[Add, jax.Array], jax.Array], scratch: Sequence[Buffer]) -> Terms:
        teams, totals = self.teams, list[jax.Array]()
        for reduction, identity, memory in zip(self.formula.reductions, self.formula.identities, scratch, strict=True):
            start = full((1, THREADS, teams.length), identity, identity.dtype)
            total = add_all(functools.partial(self._add, team, totals), start)
            totals = [*totals, block_reduce(getattr(lax, reduction), total, teams.across, teams.depth, memory)]
        return totals

    def levels(self, prepass: Prepass, values: Sequence[jax.Array]) -> list[list[jax.Array]]:
        """The totals of each chunk that lies within a long sequence, of each such group of chunks, and so on."""
        levels: list[list[jax.Array]] = []
        units = self.teams.chunks
        while units and (not levels or len(levels[-1][0]) > _MOST_UNGROUPED):
            levels.append(self._level(prepass, levels[-1] if levels else values, units, len(levels)))
            units //= _GROUP
        return levels

    def _level(self, prepass: Prepass, sources: Sequence[jax.Array], units: int, height: int) -> list[jax.Array]:
        teams, size, chunks = self.teams, _GROUP if height else self.teams.chunk, _GROUP**height

        def kernel(block: jax.Array, prepass: Prepass, sources: Sequence[Buffer], *rest: Any) -> None:
            *outputs, scratch, stash = rest

            def visit(team: Team) -> None:
                exists = team.has_columns & (team.unit < units)
                first, last = (prepass.owners.load(team.unit * chunks + i, mask=exists) for i in (0, chunks - 1))
                exists &= (first >= 0) & (first == last)
                span = Span(team.unit * size, where(exists, size, 0))
                source = Source(sources, span) if height else self.rows(team, span, sources, stash)
                totals = self._reduce(team, lambda add, total: add(source, total), scratch)
                self.store(outputs, team, team.unit, totals, exists)

            teams.each_team(block, worst_status(prepass.statuses), units, visit)

        name, blocks = f"{self.formula.name}_{'groups' if height else 'chunks'}", teams.blocks(units)
        scratch = self.scratch(() if height else sources)
        return launch(name, kernel, (prepass, sources), self.room_for(units), blocks=blocks, scratch=scratch)

    def totals(self, team: Team, share: Segment, status: jax.Array, rows: Source, levels: Any, scratch: Any) -> Terms:
        def add_levels(add: Add, total: jax.Array) -> jax.Array:
            start, end = share.chunks
            for level in levels[:-1]:
                span, (start, end) = split_at_multiples(start, end, _GROUP)
                total = add(Source(level, span), total)
            return add(Source(levels[-1], Span(start, end - start)), total)

        def add_all(add: Add, total: jax.Array) -> jax.Array:
            total = add(rows, total)
            return lax.cond(status == HAS_LONG, lambda: add_levels(add, total), lambda: total) if levels else total

        return self._reduce(team, add_all, scratch)

    def summarise(self, share: Segment, totals: Terms) -> Terms:
        return self._on_each(self.formula.summarise, broadcast(share.length, self.teams.length), *totals)

    def write(self, team: Team, share: Segment, totals: Terms, rows: Source, out: Buffer, steps: int) -> None:
        length, spread = self.teams.length, self.formula.spread
        assert spread is not None
        summary = [broadcast(x, length, steps) for x in self.summarise(share, totals)]

        def visit(row: jax.Array, column: jax.Array, mask: jax.Array, loaded: Terms, _: None) -> None:
            value = self._on_each(lambda *x: spread(*x).astype(out.dtype), broadcast(row, length), *summary, *loaded)
            out.store(row, column, value=value, mask=mask, length=length)

        self._walk(team, rows, steps, visit, None, len(self.formula.reductions) == 1)
