"""Segment reductions, and rows that are computed from them, as in a softmax. A team owns some columns of one sequence.

    values, out: [capacity, width]    offsets: [sequences + 1]    given, summary: [sequences, width]

    for each reduction of the formula:                  # such as the max, and then the sum of exponentials
        for each of the thread's rows: total = reduction(total, its term)
        add the totals of the sequence's chunks, if it is long; then reduce across the team
    `reduce` stores the summary. `reduce_and_spread` goes over the rows again, and stores a result for each

`spread` is only that last step. The order of every sum is fixed, so every run gives the same bits. Rows that are read
again come from shared memory or the cache, except in chunks. Memory limits the speed, and for a softmax so do the
instructions.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from apitensor._array.dtypes import missing_value
from apitensor._descriptions.segment_formula import SegmentFormula, Terms
from apitensor.pallas.gpu.grid import InPlace, Shape
from apitensor.pallas.gpu.ptx.buffer import Buffer
from apitensor.pallas.gpu.ptx.elementwise import map_elements
from apitensor.pallas.gpu.ptx.launch import launch
from apitensor.pallas.ragged.offsets import BAD, worst_status
from apitensor.pallas.ragged.segments.evaluator import Evaluator, Scratch, Source
from apitensor.pallas.ragged.segments.teams import WRITING, Prepass, Segment, Team, Teams, Tuning

# Tuned on an H200, for rows that are read once, and for rows that are read again.
_ONCE, _AGAIN = Tuning(chunk=64), Tuning(chunk=12, stashed=(12, 8))
_SHORT_STEPS = 8  # for sequences so short that one thread takes all their rows


def _plan(formula: SegmentFormula, rows: Any, offsets: jax.Array) -> Teams:
    teams = Teams.plan(
        rows, len(offsets) - 1, _AGAIN if formula.weigh or formula.spread else _ONCE, formula.planned_for
    )
    short = teams.tuning._replace(steps=_SHORT_STEPS, stashed=(0, 0))
    return dataclasses.replace(teams, tuning=short) if teams.depth == 1 else teams


def reduce(formula: SegmentFormula, values: Sequence[jax.Array], offsets: jax.Array, results: Sequence[Shape]) -> Any:
    """The summary of each sequence."""
    evaluator = Evaluator(formula, _plan(formula, values[0], offsets), values[0].dtype)
    teams, prepass = evaluator.teams, evaluator.teams.prepass(offsets)

    def kernel(block: jax.Array, prepass: Prepass, values: Any, levels: Any, outputs: Any, scratch: Scratch) -> None:
        status = worst_status(prepass.statuses)

        def checked(is_bad: jax.Array, summary: Terms) -> list[jax.Array]:
            pairs = zip(summary, outputs, strict=True)
            return [jnp.where(is_bad, missing_value(out.dtype), x.astype(out.dtype)) for x, out in pairs]

        def visit(team: Team, segment: Segment) -> None:
            rows = evaluator.rows(team, segment.rows, values, scratch.stash)
            summary = evaluator.summarise(segment, evaluator.totals(team, segment, status, rows, levels, scratch))
            summary = map_elements(checked, status == BAD, summary)
            evaluator.store(outputs, team, segment.sequence, summary, segment.exists)

        teams.each_segment(block, prepass, status, visit)

    operands, blocks = (prepass, values, evaluator.levels(prepass, values)), teams.blocks(sequences=True)
    scratch = evaluator.scratch(values)
    return launch(formula.name, kernel, operands, [list(results)], blocks=blocks, scratch=[scratch])[0]


def spread(formula: SegmentFormula, given: Sequence[jax.Array], offsets: jax.Array, result: Shape) -> jax.Array:
    """Rows made from what is given for each sequence."""
    evaluator = Evaluator(formula, Teams.plan(result, len(offsets) - 1, WRITING), result.dtype)
    teams, blocks = evaluator.teams, evaluator.teams.blocks(evaluator.teams.chunks, sequences=True)

    def kernel(block: jax.Array, prepass: Prepass, given: Sequence[Buffer], out: Buffer) -> None:
        def visit(team: Team, segment: Segment) -> None:
            totals = evaluator.load(given, team, segment.sequence, segment.exists)
            evaluator.write(team, segment, totals, Source([], segment.rows, are_rows=True), out, teams.tuning.steps)

        status = worst_status(prepass.statuses)
        teams.each_segment(block, prepass, status, visit, with_chunks=True)
        teams.fill_spare(out, prepass, status, block, blocks)

    return launch(formula.name, kernel, (teams.prepass(offsets), given), result, blocks=blocks)


def reduce_and_spread(formula: SegmentFormula, values: Sequence[jax.Array], offsets: jax.Array) -> jax.Array:
    """Rows like the values, computed from those and from their sequence's summary.

    The first launch leaves out the chunks of long sequences, and stores those sequences' totals for a second launch.
    """
    result = Shape(values[0].shape, values[0].dtype)
    evaluator = Evaluator(formula, _plan(formula, result, offsets), result.dtype)
    teams, prepass = evaluator.teams, evaluator.teams.prepass(offsets)
    blocks = teams.blocks(sequences=True), teams.blocks(teams.chunks)

    def of_sequences(
        block: jax.Array, prepass: Prepass, values: Any, levels: Any, out: Buffer, long_totals: Any, scratch: Scratch
    ) -> None:
        status = worst_status(prepass.statuses)

        def visit(team: Team, segment: Segment) -> None:
            rows, (first_chunk, end) = evaluator.rows(team, segment.rows, values, scratch.stash), segment.chunks
            totals = evaluator.totals(team, segment, status, rows, levels, scratch)
            evaluator.write(team, segment, totals, rows, out, teams.tuning.steps_again)
            if long_totals:
                evaluator.store(long_totals, team, first_chunk, totals, first_chunk < end)

        teams.each_segment(block, prepass, status, visit)
        if not long_totals:
            teams.fill_spare(out, prepass, status, block, blocks[0])

    def of_chunks(block: jax.Array, prepass: Prepass, values: Any, long_totals: Sequence[Buffer], out: Buffer) -> None:
        def visit(team: Team, segment: Segment) -> None:
            totals = evaluator.load(long_totals, team, segment.chunks[0], segment.exists)
            evaluator.write(team, segment, totals, Source(values, segment.rows, are_rows=True), out, teams.tuning.steps)

        status = worst_status(prepass.statuses)
        teams.each_segment(block, prepass, status, visit, with_chunks=True)
        teams.fill_spare(out, prepass, status, block, blocks[1])

    operands = prepass, values, evaluator.levels(prepass, values)
    results = [result, evaluator.shapes_of_totals(teams.chunks)]
    scratch = [evaluator.scratch(values, writes=True)]
    out, long_totals = launch(formula.name, of_sequences, operands, results, blocks=blocks[0], scratch=scratch)
    if not long_totals:
        return out
    return launch(f"{formula.name}_long", of_chunks, (prepass, values, long_totals), InPlace(out), blocks=blocks[1])
