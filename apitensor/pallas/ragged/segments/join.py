"""Joining sequence j of several parts into sequence j of the result. A team owns some columns of one such sequence.

    each part: [its rows, width]    out: [capacity, width]

    for each of the thread's rows:
        out[row] = its row in the one part that covers it

Memory limits the speed.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax

from apitensor.pallas.gpu.grid import Shape
from apitensor.pallas.gpu.ptx.buffer import Buffer
from apitensor.pallas.gpu.ptx.launch import launch
from apitensor.pallas.gpu.ptx.registers import broadcast
from apitensor.pallas.ragged.offsets import worst_status
from apitensor.pallas.ragged.segments.teams import WRITING, Prepass, Segment, Team, Teams


def join(parts: Sequence[tuple[jax.Array, jax.Array]], offsets: jax.Array, capacity: int) -> jax.Array:
    """Each part is values and their offsets. ``offsets`` is the sum of those, or else is bad."""
    result = Shape((capacity, parts[0][0].shape[1]), parts[0][0].dtype)
    teams = Teams.plan(result, len(offsets) - 1, WRITING)
    blocks, length, steps = teams.blocks(teams.chunks, sequences=True), teams.length, WRITING.steps

    def kernel(block: jax.Array, prepass: Prepass, parts: Any, out: Buffer) -> None:
        status, visit = worst_status(prepass.statuses), functools.partial(join_segment, parts, out)
        teams.each_segment(block, prepass, status, visit, with_chunks=True)
        teams.fill_spare(out, prepass, status, block, blocks)

    def join_segment(parts: Any, out: Buffer, team: Team, segment: Segment) -> None:
        # For each part: the rows of the result that it covers, and how far its own rows lie from those.
        covers, first = [], segment.start
        for _, own in parts:
            start, end = (own.load(segment.sequence + i, mask=segment.exists) for i in (0, 1))
            covers.append([broadcast(x, 1, steps) for x in (first, first + end - start, start - first)])
            first += end - start

        def visit(_: Any, row: jax.Array, column: jax.Array, mask: jax.Array, state: None) -> None:
            loaded = []  # All loads come before any store, so that they are in flight together.
            for (values, _), (first, end, distance) in zip(parts, covers, strict=True):
                is_covered = mask & (row >= first) & (row < end)
                loaded.append((values.load(row + distance, column, mask=is_covered, length=length), is_covered))
            for value, is_covered in loaded:
                out.store(row, column, value=value, mask=is_covered, length=length)

        teams.walk(team, segment.rows, steps, visit)

    return launch("join", kernel, (teams.prepass(offsets), parts), result, blocks=blocks)
