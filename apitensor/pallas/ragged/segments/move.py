"""Moving whole sequences, as `Ragged.take` and its gradient do. A team owns some columns of one sequence of the result.

    values: [rows, width]    out: [capacity, width]

    for each of the thread's rows:
        out[row] = the sum, over the sequence's sources, of their row at the same place    # 0 past a source's end

Memory limits the speed.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from apitensor.pallas.gpu.grid import Shape
from apitensor.pallas.gpu.ptx.buffer import Buffer
from apitensor.pallas.gpu.ptx.elementwise import convert, map_elements
from apitensor.pallas.gpu.ptx.launch import launch
from apitensor.pallas.gpu.ptx.registers import broadcast, where
from apitensor.pallas.gpu.ptx.shuffles import warp_max
from apitensor.pallas.ragged.offsets import worst_status
from apitensor.pallas.ragged.segments.teams import WRITING, Prepass, Segment, Team, Teams


def move(
    values: jax.Array,
    source_offsets: jax.Array,
    offsets: jax.Array,
    ids: jax.Array | None,
    id_offsets: jax.Array | None,
    *,
    capacity: int,
) -> jax.Array:
    """Sequence j is the sum of the sequences ``ids[id_offsets[j]:id_offsets[j + 1]]``, or is ``ids[j]``, or is j."""
    result = Shape((capacity, values.shape[1]), values.dtype)
    teams = Teams.plan(result, len(offsets) - 1, WRITING)
    blocks, length, steps = teams.blocks(teams.chunks, sequences=True), teams.length, WRITING.steps

    def kernel(block: jax.Array, prepass: Prepass, inputs: Any, out: Buffer) -> None:
        status, visit = worst_status(prepass.statuses), functools.partial(move_segment, inputs, out)
        teams.each_segment(block, prepass, status, visit, with_chunks=True)
        teams.fill_spare(out, prepass, status, block, blocks)

    def move_segment(inputs: Any, out: Buffer, team: Team, segment: Segment) -> None:
        values, source_offsets, ids, id_offsets = inputs
        first, count = segment.sequence, where(segment.exists, 1, 0)
        if id_offsets is not None:
            first, end = (id_offsets.load(segment.sequence + i, mask=segment.exists) for i in (0, 1))
            count = end - first

        def source(number: Any) -> list[jax.Array]:
            """How far a source's rows lie from the result's, and where they end. Its offsets are not checked."""
            exists = number < count
            sequence = first if ids is None else ids.load(first + number, mask=exists)
            exists &= (sequence >= 0) & (sequence < len(source_offsets) - 1)
            start, end = (jnp.clip(source_offsets.load(sequence + i, mask=exists), 0, rows) for i in (0, 1))
            return [broadcast(x, 1, steps) for x in (start - segment.start, end)]

        def visit(_: Any, row: jax.Array, column: jax.Array, mask: jax.Array, state: None) -> None:
            def load(distance: jax.Array, end: jax.Array) -> jax.Array:
                at = row + distance  # which may overflow
                return values.load(at, column, mask=mask & (at >= 0) & (at < end), length=length)

            def add(number: jax.Array, total: jax.Array) -> jax.Array:
                return map_elements(lambda total, x: total + x.astype(total.dtype), total, load(*source(number)))

            value = load(*first_source)
            if id_offsets is not None:
                value = convert(lax.fori_loop(jnp.int32(1), most, add, convert(value, jnp.float32)), out.dtype)
            out.store(row, column, value=value, mask=mask, length=length)

        first_source, most = source(0), None if id_offsets is None else warp_max(count)
        teams.walk(team, segment.rows, steps, visit)

    rows = len(values)
    inputs = values, source_offsets, ids, id_offsets
    return launch("move", kernel, (teams.prepass(offsets), inputs), result, blocks=blocks)
