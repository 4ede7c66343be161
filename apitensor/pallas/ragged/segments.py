"""Reductions along each sequence, and rows that are made from them.

A team reduces its rows in registers, so the order is fixed. The chunks of long sequences are reduced by a launch of
their own, and many chunks in groups by another, whose totals the sequence's team then adds to its own. Rows that are
read again, for a second reduction or a softmax's result, come from shared memory or the cache, but for those of chunks.
Memory limits the speed, and for a softmax the instructions do too.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from apitensor._array.dtypes import missing_value
from apitensor.pallas.mosaic.assembly import Shape
from apitensor.pallas.mosaic.launch import InPlace, launch
from apitensor.pallas.mosaic.maths import on_each
from apitensor.pallas.mosaic.memory import Buffer
from apitensor.pallas.ragged.offsets import BAD, worst
from apitensor.pallas.ragged.segment_formula import Formula, Terms
from apitensor.pallas.ragged.segment_steps import Source, Work
from apitensor.pallas.ragged.teams import WRITING, Share, Survey, Team, Teams, Tuning

# Tuned on an H200, by how often the rows are read.
_ONCE, _AGAIN = Tuning(chunk=64), Tuning(chunk=12, stashed=(12, 8))
_SHORT_STEPS = 8  # where a thread takes all of a sequence's rows


def _plan(formula: Formula, rows: Any, offsets: jax.Array) -> Teams:
    teams = Teams.plan(rows, len(offsets) - 1, _AGAIN if formula.weigh or formula.spread else _ONCE)
    short = teams.tuning._replace(steps=_SHORT_STEPS, stashed=(0, 0))
    return dataclasses.replace(teams, tuning=short) if teams.depth == 1 else teams


def reduce(formula: Formula, values: Sequence[jax.Array], offsets: jax.Array, results: Sequence[Shape]) -> Any:
    """The summary of each sequence."""
    work = Work(formula, _plan(formula, values[0], offsets), values[0].dtype)
    teams, survey = work.teams, work.teams.survey(offsets)

    def kernel(block: jax.Array, survey: Survey, values: Sequence[Buffer], levels: Any, *rest: Any) -> None:
        (*outputs, scratch, stash), verdict = rest, worst(survey.verdicts)

        def checked(is_bad: jax.Array, summary: Terms) -> list[jax.Array]:
            pairs = zip(summary, outputs, strict=True)
            return [jnp.where(is_bad, missing_value(out.dtype), x.astype(out.dtype)) for x, out in pairs]

        def visit(team: Team, share: Share) -> None:
            rows = work.rows(team, share.rows, values, stash)
            summary = work.summarise(share, work.totals(team, share, verdict, rows, levels, scratch))
            work.store(outputs, team, share.sequence, on_each(checked, verdict == BAD, summary), share.exists)

        teams.each_share(block, survey, verdict, visit)

    operands, blocks = (survey, values, work.levels(survey, values)), teams.blocks(sequences=True)
    return launch(formula.name, kernel, operands, list(results), blocks=blocks, scratch=work.scratch(values))


def spread(formula: Formula, given: Sequence[jax.Array], offsets: jax.Array, result: Shape) -> jax.Array:
    """Rows made from what is given for each sequence."""
    work = Work(formula, Teams.plan(result, len(offsets) - 1, WRITING), result.dtype)
    teams, blocks = work.teams, work.teams.blocks(work.teams.chunks, sequences=True)

    def kernel(block: jax.Array, survey: Survey, given: Sequence[Buffer], out: Buffer) -> None:
        def visit(team: Team, share: Share) -> None:
            totals = work.load(given, team, share.sequence, share.exists)
            work.write(team, share, totals, Source([], share.rows, are_rows=True), out, teams.tuning.steps)

        verdict = worst(survey.verdicts)
        teams.each_share(block, survey, verdict, visit, teams.chunks)
        teams.fill_spare(out, survey, verdict, block, blocks)

    return launch(formula.name, kernel, (teams.survey(offsets), given), result, blocks=blocks)


def reduce_and_spread(formula: Formula, values: Sequence[jax.Array], offsets: jax.Array) -> jax.Array:
    """Rows like the values, made from those and their sequence's summary."""
    result = Shape(values[0].shape, values[0].dtype)
    work = Work(formula, _plan(formula, result, offsets), result.dtype)
    teams, survey = work.teams, work.teams.survey(offsets)
    blocks = teams.blocks(sequences=True), teams.blocks(teams.chunks)

    def of_sequences(block: jax.Array, survey: Survey, values: Any, levels: Any, out: Buffer, *rest: Any) -> None:
        (*kept, scratch, stash), verdict = rest, worst(survey.verdicts)

        def visit(team: Team, share: Share) -> None:
            rows, (first_chunk, end) = work.rows(team, share.rows, values, stash), share.chunks
            totals = work.totals(team, share, verdict, rows, levels, scratch)
            work.write(team, share, totals, rows, out, teams.tuning.steps_again)
            if kept:
                work.store(kept, team, first_chunk, totals, first_chunk < end)

        teams.each_share(block, survey, verdict, visit)
        if not kept:
            teams.fill_spare(out, survey, verdict, block, blocks[0])

    def of_chunks(block: jax.Array, survey: Survey, values: Any, kept: Sequence[Buffer], out: Buffer) -> None:
        def visit(team: Team, share: Share) -> None:
            totals = work.load(kept, team, share.chunks[0], share.exists)
            work.write(team, share, totals, Source(values, share.rows, are_rows=True), out, teams.tuning.steps)

        verdict = worst(survey.verdicts)
        teams.each_share(block, survey, verdict, visit, teams.chunks)
        teams.fill_spare(out, survey, verdict, block, blocks[1])

    operands, results = (survey, values, work.levels(survey, values)), [result, *work.room_for(teams.chunks)]
    scratch = work.scratch(values, writes=True)
    out, *kept = launch(formula.name, of_sequences, operands, results, blocks=blocks[0], scratch=scratch)
    if not kept:
        return out
    return launch(f"{formula.name}_long", of_chunks, (survey, values, kept), InPlace(out), blocks=blocks[1])
