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
from apitensor._descriptions.segment_formula import SegmentFormula, Terms
from apitensor.pallas.gpu.grid import InPlace
from apitensor.pallas.gpu.ptx.assembly import Shape
from apitensor.pallas.gpu.ptx.buffer import Buffer
from apitensor.pallas.gpu.ptx.elementwise import map_elements
from apitensor.pallas.gpu.ptx.launch import launch
from apitensor.pallas.ragged.offsets import BAD, worst_status
from apitensor.pallas.ragged.segments.steps import Source, Work
from apitensor.pallas.ragged.segments.teams import WRITING, Prepass, Segment, Team, Teams, Tuning

# Tuned on an H200, by how often the rows are read.
_ONCE, _AGAIN = Tuning(chunk=64), Tuning(chunk=12, stashed=(12, 8))
_SHORT_STEPS = 8  # where a thread takes all of a sequence's rows


def _plan(formula: SegmentFormula, rows: Any, offsets: jax.Array) -> Teams:
    teams = Teams.plan(rows, len(offsets) - 1, _AGAIN if formula.weigh or formula.spread else _ONCE)
    short = teams.tuning._replace(steps=_SHORT_STEPS, stashed=(0, 0))
    return dataclasses.replace(teams, tuning=short) if teams.depth == 1 else teams


def reduce(formula: SegmentFormula, values: Sequence[jax.Array], offsets: jax.Array, results: Sequence[Shape]) -> Any:
    """The summary of each sequence."""
    work = Work(formula, _plan(formula, values[0], offsets), values[0].dtype)
    teams, prepass = work.teams, work.teams.prepass(offsets)

    def kernel(block: jax.Array, prepass: Prepass, values: Sequence[Buffer], levels: Any, *rest: Any) -> None:
        (*outputs, scratch, stash), status = rest, worst_status(prepass.statuses)

        def checked(is_bad: jax.Array, summary: Terms) -> list[jax.Array]:
            pairs = zip(summary, outputs, strict=True)
            return [jnp.where(is_bad, missing_value(out.dtype), x.astype(out.dtype)) for x, out in pairs]

        def visit(team: Team, share: Segment) -> None:
            rows = work.rows(team, share.rows, values, stash)
            summary = work.summarise(share, work.totals(team, share, status, rows, levels, scratch))
            work.store(outputs, team, share.sequence, map_elements(checked, status == BAD, summary), share.exists)

        teams.each_share(block, prepass, status, visit)

    operands, blocks = (prepass, values, work.levels(prepass, values)), teams.blocks(sequences=True)
    return launch(formula.name, kernel, operands, list(results), blocks=blocks, scratch=work.scratch(values))


def spread(formula: SegmentFormula, given: Sequence[jax.Array], offsets: jax.Array, result: Shape) -> jax.Array:
    """Rows made from what is given for each sequence."""
    work = Work(formula, Teams.plan(result, len(offsets) - 1, WRITING), result.dtype)
    teams, blocks = work.teams, work.teams.blocks(work.teams.chunks, sequences=True)

    def kernel(block: jax.Array, prepass: Prepass, given: Sequence[Buffer], out: Buffer) -> None:
        def visit(team: Team, share: Segment) -> None:
            totals = work.load(given, team, share.sequence, share.exists)
            work.write(team, share, totals, Source([], share.rows, are_rows=True), out, teams.tuning.steps)

        status = worst_status(prepass.statuses)
        teams.each_share(block, prepass, status, visit, teams.chunks)
        teams.fill_spare(out, prepass, status, block, blocks)

    return launch(formula.name, kernel, (teams.prepass(offsets), given), result, blocks=blocks)


def reduce_and_spread(formula: SegmentFormula, values: Sequence[jax.Array], offsets: jax.Array) -> jax.Array:
    """Rows like the values, made from those and their sequence's summary."""
    result = Shape(values[0].shape, values[0].dtype)
    work = Work(formula, _plan(formula, result, offsets), result.dtype)
    teams, prepass = work.teams, work.teams.prepass(offsets)
    blocks = teams.blocks(sequences=True), teams.blocks(teams.chunks)

    def of_sequences(block: jax.Array, prepass: Prepass, values: Any, levels: Any, out: Buffer, *rest: Any) -> None:
        (*kept, scratch, stash), status = rest, worst_status(prepass.statuses)

        def visit(team: Team, share: Segment) -> None:
            rows, (first_chunk, end) = work.rows(team, share.rows, values, stash), share.chunks
            totals = work.totals(team, share, status, rows, levels, scratch)
            work.write(team, share, totals, rows, out, teams.tuning.steps_again)
            if kept:
                work.store(kept, team, first_chunk, totals, first_chunk < end)

        teams.each_share(block, prepass, status, visit)
        if not kept:
            teams.fill_spare(out, prepass, status, block, blocks[0])

    def of_chunks(block: jax.Array, prepass: Prepass, values: Any, kept: Sequence[Buffer], out: Buffer) -> None:
        def visit(team: Team, share: Segment) -> None:
            totals = work.load(kept, team, share.chunks[0], share.exists)
            work.write(team, share, totals, Source(values, share.rows, are_rows=True), out, teams.tuning.steps)

        status = worst_status(prepass.statuses)
        teams.each_share(block, prepass, status, visit, teams.chunks)
        teams.fill_spare(out, prepass, status, block, blocks[1])

    operands, results = (prepass, values, work.levels(prepass, values)), [result, *work.room_for(teams.chunks)]
    scratch = work.scratch(values, writes=True)
    out, *kept = launch(formula.name, of_sequences, operands, results, blocks=blocks[0], scratch=scratch)
    if not kept:
        return out
    return launch(f"{formula.name}_long", of_chunks, (prepass, values, kept), InPlace(out), blocks=blocks[1])
