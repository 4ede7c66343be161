"""Reductions along each sequence, and rows that are made from them.

A team sums its rows in registers, so the order is fixed. Whole chunks are summed by a launch of their own, and many
chunks in groups by another, whose totals the sequence's team then adds to its own. Rows that are read again, as for a
softmax, come from the cache, but for those of whole chunks. Memory limits the speed.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from apitensor._array.dtypes import HALF, missing_value
from apitensor._formula.approximation import approximately
from apitensor.pallas.mosaic.assembly import THREADS, Shape
from apitensor.pallas.mosaic.exchange import from_thread
from apitensor.pallas.mosaic.launch import InPlace, launch
from apitensor.pallas.mosaic.maths import on_each
from apitensor.pallas.mosaic.memory import Buffer
from apitensor.pallas.mosaic.registers import full, repeated, split, where
from apitensor.pallas.ragged.segment_formula import Formula, Terms
from apitensor.pallas.ragged.teams import Share, Span, Survey, Team, Teams, Tuning, cut

_REDUCING = _BOTH = Tuning(turns=8)  # These were tuned on an H200.
_SPREADING = Tuning(across=32, turns=4)
_GROUP = 32  # chunks, or groups of the level below
_MOST_UNGROUPED = 1024
_STEPS_OF_TOTALS = 2  # They take several times the registers of rows.


def reduce(formula: Formula, values: Sequence[jax.Array], offsets: jax.Array, results: Sequence[Shape]) -> Any:
    """The summary of each sequence."""
    work = _Work(formula, Teams.plan(values[0], len(offsets) - 1, _REDUCING), values[0].dtype)
    teams, survey = work.teams, work.teams.survey(offsets)

    def kernel(block: jax.Array, survey: Survey, values: Sequence[Buffer], levels: Any, *outputs: Buffer) -> None:
        team, valid = teams.team(block), survey.holds()
        share = teams.share(team, survey, valid, chunks=False, sequences=True)
        summary = work.summarise(share, work.totals(team, share, values, levels))

        def checked(valid: jax.Array, summary: Terms) -> list[jax.Array]:
            pairs = zip(summary, outputs, strict=True)
            return [jnp.where(valid, x.astype(out.dtype), missing_value(out.dtype)) for x, out in pairs]

        work.store(outputs, team, share.sequence, on_each(checked, valid, summary), share.exists)

    operands = (survey, values, work.levels(survey, values))
    return launch(formula.name, kernel, operands, list(results), blocks=teams.blocks(teams.sequences))


def spread(formula: Formula, given: Sequence[jax.Array], offsets: jax.Array, result: Shape) -> jax.Array:
    """Rows made from what is given for each sequence."""
    work = _Work(formula, Teams.plan(result, len(offsets) - 1, _SPREADING), result.dtype)
    teams, blocks = work.teams, work.teams.blocks(work.teams.chunks + work.teams.sequences)

    def kernel(block: jax.Array, survey: Survey, given: Sequence[Buffer], out: Buffer) -> None:
        team, valid = teams.team(block), survey.holds()
        share = teams.share(team, survey, valid, chunks=True, sequences=True)
        work.write(team, share, work.summarise(share, work.load(given, team, share.sequence, share.exists)), [], out)
        teams.fill_spare(out, survey, valid, block, blocks)

    return launch(formula.name, kernel, (teams.survey(offsets), given), result, blocks=blocks)


def reduce_and_spread(formula: Formula, values: Sequence[jax.Array], offsets: jax.Array) -> jax.Array:
    """Rows like the values, made from those and their sequence's summary."""
    result = Shape(values[0].shape, values[0].dtype)
    work = _Work(formula, Teams.plan(result, len(offsets) - 1, _BOTH), result.dtype)
    teams, survey = work.teams, work.teams.survey(offsets)
    blocks = teams.blocks(teams.sequences), teams.blocks(teams.chunks)

    def of_sequences(block: jax.Array, survey: Survey, values: Any, levels: Any, out: Buffer, *kept: Buffer) -> None:
        team, valid = teams.team(block), survey.holds()
        share = teams.share(team, survey, valid, chunks=False, sequences=True)
        totals, (first_chunk, end) = work.totals(team, share, values, levels), share.chunks
        work.write(team, share, work.summarise(share, totals), values, out)
        if kept:
            work.store(kept, team, first_chunk, totals, first_chunk < end)
        else:
            teams.fill_spare(out, survey, valid, block, blocks[0])

    def of_chunks(block: jax.Array, survey: Survey, values: Any, kept: Sequence[Buffer], out: Buffer) -> None:
        team, valid = teams.team(block), survey.holds()
        share = teams.share(team, survey, valid, chunks=True, sequences=False)
        totals = work.load(kept, team, share.chunks[0], share.rows.size > 0)
        work.write(team, share, work.summarise(share, totals), values, out)
        teams.fill_spare(out, survey, valid, block, blocks[1])

    operands, results = (survey, values, work.levels(survey, values)), [result, *work.room_for(teams.chunks)]
    out, *kept = launch(formula.name, of_sequences, operands, results, blocks=blocks[0])
    if not kept:
        return out
    return launch(f"{formula.name}_long", of_chunks, (survey, values, kept), InPlace(out), blocks=blocks[1])


class _Work:
    """The steps that the kernels are made of."""

    def __init__(self, formula: Formula, teams: Teams, dtype: Any) -> None:
        self.formula, self.teams, self.is_approximate = formula, teams, dtype in HALF

    def _on_each(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return on_each(approximately(function) if self.is_approximate and self.formula.weigh else function, *arguments)

    def load(self, sources: Sequence[Buffer], team: Team, row: jax.Array, mask: jax.Array) -> list[jax.Array]:
        return [x.load(row, team.column, mask=mask, length=self.teams.length) for x in sources]

    def store(self, outputs: Sequence[Buffer], team: Team, row: jax.Array, values: Terms, mask: jax.Array) -> None:
        for out, value in zip(outputs, values, strict=True):
            out.store(row, team.column, value=value, mask=mask & (team.place == 0), length=self.teams.length)

    def room_for(self, units: int) -> list[Shape]:
        return [Shape((units, self.teams.width), x.dtype) for x in self.formula.identities if units]

    def _add(self, team: Team, span: Span, sources: Sequence[Buffer], totals: Terms | None, *, are_rows: bool) -> Any:
        """Each thread's totals, with those of its rows in the span, or of its entries in a level."""
        formula, length = self.formula, self.teams.length

        fills = [formula.padding] * len(sources) if are_rows else formula.identities

        def merge(totals: Terms, rows: Sequence[jax.Array], values: Sequence[Any]) -> list[jax.Array]:
            assert formula.terms is not None
            return formula.merge(
                totals, *(map(formula.terms, rows, *values) if are_rows else zip(*values, strict=True))
            )

        def visit(row: jax.Array, column: jax.Array, mask: jax.Array, totals: Terms) -> Terms:
            pairs = zip(sources, fills, strict=True)
            values = [split(x.load(row, column, mask=mask, length=length, fill=fill), 0) for x, fill in pairs]
            return self._on_each(merge, totals, split(repeated(where(mask, row, 2**31 - 1), length), 0), values)

        totals = totals or [full((1, THREADS, length), x, x.dtype) for x in formula.identities]
        return self.teams.walk(team, span, visit, totals, steps=None if are_rows else _STEPS_OF_TOTALS)

    def _of_team(self, totals: Terms) -> Terms:
        for bit in range(self.teams.depth.bit_length() - 1):
            others = [from_thread(x, "bfly", self.teams.across << bit) for x in totals]
            totals = self._on_each(self.formula.merge, totals, others)
        return totals

    def levels(self, survey: Survey, values: Sequence[jax.Array]) -> list[list[jax.Array]]:
        """The totals of each chunk that lies within one sequence, of each such group of chunks, and so on."""
        levels: list[list[jax.Array]] = []
        units = self.teams.chunks
        while units and (not levels or len(levels[-1][0]) > _MOST_UNGROUPED):
            levels.append(self._level(survey.owners, levels[-1] if levels else values, units, len(levels)))
            units //= _GROUP
        return levels

    def _level(self, owners: jax.Array, sources: Sequence[jax.Array], units: int, height: int) -> list[jax.Array]:
        teams, size, chunks = self.teams, _GROUP if height else self.teams.chunk, _GROUP**height

        def kernel(block: jax.Array, owners: Buffer, sources: Sequence[Buffer], *outputs: Buffer) -> None:
            team = teams.team(block)
            exists = team.has_columns & (team.unit < units)
            first, last = (owners.load(team.unit * chunks + i, mask=exists) for i in (0, chunks - 1))
            exists &= (first >= 0) & (first == last)
            totals = self._add(team, Span(team.unit * size, where(exists, size, 0)), sources, None, are_rows=not height)
            self.store(outputs, team, team.unit, self._of_team(totals), exists)

        name = f"{self.formula.name}_{'groups' if height else 'chunks'}"
        return launch(name, kernel, (owners, sources), self.room_for(units), blocks=teams.blocks(units))

    def totals(self, team: Team, share: Share, values: Sequence[Buffer], levels: Sequence[Any]) -> Terms:
        totals, (start, end) = self._add(team, share.rows, values, None, are_rows=True), share.chunks
        for level in levels[:-1]:
            span, (start, end) = cut(start, end, _GROUP)
            totals = self._add(team, span, level, totals, are_rows=False)
        if levels:
            totals = self._add(team, Span(start, end - start), levels[-1], totals, are_rows=False)
        return self._of_team(totals)

    def summarise(self, share: Share, totals: Terms) -> Terms:
        return self._on_each(self.formula.summarise, repeated(share.length, self.teams.length), *totals)

    def write(self, team: Team, share: Share, summary: Terms, values: Sequence[Buffer], out: Buffer) -> None:
        length, spread = self.teams.length, self.formula.spread
        assert spread is not None
        summary = [repeated(x, length, self.teams.steps) for x in summary]

        def visit(row: jax.Array, column: jax.Array, mask: jax.Array, _: None) -> None:
            loaded = [x.load(row, column, mask=mask, length=length) for x in values]
            value = self._on_each(lambda *x: spread(*x).astype(out.dtype), repeated(row, length), *summary, *loaded)
            out.store(row, column, value=value, mask=mask, length=length)

        self.teams.walk(team, share.rows, visit, backwards=bool(values))  # The cache has the last rows, if any.
