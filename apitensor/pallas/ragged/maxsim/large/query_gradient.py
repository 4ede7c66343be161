"""The queries' gradient, gathered from shared memory. A block owns 768 tokens, 64 columns and a run of documents.

    documents: [rows, width]    weights, winners: [documents, tokens]    out: [tokens, width]

    the run's rows stream through a ring of stages      # TMA
    for each document, up to 256 rows at a time:
        for each token: acc += weights[d, t] * ring[winners[d, t]]

XLA adds the runs up. Reading shared memory takes most of the time.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from apitensor._arithmetic import ceil_div, div_rem, power_of_two_from, quotient
from apitensor.pallas.gpu.devices import current_gpu, interpreting
from apitensor.pallas.gpu.grid import Shape
from apitensor.pallas.gpu.launch import WARPGROUP, launch
from apitensor.pallas.gpu.plain.pipeline import Pipeline, PipelineScratch
from apitensor.pallas.gpu.plain.ring import COMPILER_PARAMS
from apitensor.pallas.gpu.plain.tiles import Window
from apitensor.pallas.gpu.ptx.gathered_sums import COLUMNS, LENGTH, add_rows, places, zeros
from apitensor.pallas.gpu.ptx.ref_buffers import global_buffer
from apitensor.pallas.gpu.ptx.registers import strided_iota, where
from apitensor.pallas.ragged.maxsim.large.limits import is_large

# Tuned on an H200, on the benchmark's workloads.
_WARPGROUPS, _TOKENS = 3, 256
_ROWS, _STAGES = 256, 4
_TILE = _WARPGROUPS * _TOKENS
_START = 20  # A block's start and end take as long as so many documents.
_LONG = 160  # rows. Beyond this mean, the time for a document grows with its length.
_COST_FROM_L2 = 1.4  # of a gathered element in `row_gradient`, against one here. It was 1.6 at best.


class _Progress(NamedTuple):
    acc: jax.Array
    done: jax.Array  # rows of the run


def _plan(documents: jax.Array, winners: jax.Array) -> tuple[int, int]:
    """How many documents' time the launch takes at best, and the length of a run for that."""
    (count, tokens), sms = winners.shape, current_gpu().sms
    tiles = ceil_div(tokens, _TILE) * ceil_div(documents.shape[1], COLUMNS)
    lengths = {runs: ceil_div(count, runs) for runs in range(1, sms + 1)}
    return min((ceil_div(runs * tiles, sms) * (length + _START), length) for runs, length in lengths.items())


def takes(documents: jax.Array, winners: jax.Array) -> bool:
    """Where it beats `row_gradient`, which pads the width to a power of two, but neither tokens nor runs."""
    (count, tokens), (rows, width) = winners.shape, documents.shape
    if documents.dtype.itemsize != 2 or not count or not is_large(Shape((tokens, width), documents.dtype), rows):
        return False
    elements = _plan(documents, winners)[0] * max(1, rows / count / _LONG) * current_gpu().sms * _TILE * COLUMNS
    return elements < _COST_FROM_L2 * winners.size * power_of_two_from(width)


def query_gradient(weights: jax.Array, documents: jax.Array, winners: jax.Array, offsets: jax.Array) -> jax.Array:
    """``sum over d of weights[d, t] * documents[winners[d, t]]``, where a winner lies in document d or is -1.

    As in the documents' gradient, the weights are rounded to the documents' dtype.
    """
    (count, tokens), (capacity, width), (_, run_length) = weights.shape, documents.shape, _plan(documents, winners)
    pieces, runs = ceil_div(width, COLUMNS), ceil_div(count, run_length)
    tiles = ceil_div(tokens, _TILE) * pieces

    def kernel(block: jax.Array, lists: Any, source: Any, offsets: Any, sums: Any, ring: Any, barriers: Any) -> None:
        run, tile = div_rem(block, tiles)
        down, piece = div_rem(tile, pieces)
        first, last = run * run_length, jnp.minimum((run + 1) * run_length, count)
        start = jnp.clip(offsets[first], 0, capacity)
        rows = jnp.clip(offsets[last], start, capacity) - start
        scratch = PipelineScratch(ring if interpreting() else (ring, ring), *barriers)  # It needs no tiled view.
        windows = [lambda step: Window(source, start + step * _ROWS, piece * COLUMNS)]
        pipeline = Pipeline(scratch, _STAGES, _WARPGROUPS, ceil_div(rows, _ROWS), windows)
        pipeline.start()
        first_token, lists = down * _TILE + lax.axis_index(WARPGROUP) * _TOKENS, [*map(global_buffer, lists)]

        def load(document: jax.Array) -> list[jax.Array]:
            """Its winners, its weights and its end."""
            at = jnp.minimum(document, count - 1), jnp.minimum(first_token + strided_iota(_TOKENS), tokens - 1)
            return [*(x.load(*at) for x in lists), offsets[at[0] + 1]]

        def add_document(document: jax.Array, state: tuple[_Progress, list[jax.Array]]) -> Any:
            (progress, (winner, weight, end)), coming = state, load(document + 1)
            row, end = winner - start, jnp.minimum(end - start, rows)

            def add_part(at: _Progress) -> _Progress:
                done, awaited = jnp.minimum(end, at.done + _ROWS), ceil_div(at.done, _ROWS)

                @pl.when(awaited * _ROWS < done)
                def _() -> None:
                    pipeline.wait(awaited)

                won, step = (row >= at.done) & (row < done), quotient(at.done, _ROWS)
                acc = add_rows(at.acc, where(won, weight, 0), ring, where(won, row, at.done) & (_STAGES * _ROWS - 1))
                pl.when(step < quotient(done, _ROWS))(lambda: pipeline.release(step, 0))
                return _Progress(acc, done)

            return lax.while_loop(lambda at: at.done < end, add_part, progress), coming

        progress, _ = lax.fori_loop(first, last, add_document, (_Progress(zeros(_TOKENS), jnp.int32(0)), load(first)))
        (token, column), left = places(_TOKENS), piece * COLUMNS
        token, column = token + first_token, column + left
        is_real = (token < tokens) & (column < width)
        global_buffer(sums, written=True).store(run, token, column, value=progress.acc, mask=is_real, length=LENGTH)

    barriers = [plgpu.Barrier(num_arrivals=n, num_barriers=_STAGES) for n in (1, _WARPGROUPS - 1)]
    scratch = [plgpu.SMEM((_STAGES, 1, _ROWS, COLUMNS), documents.dtype), barriers]
    operands = (winners, weights.astype(jnp.float32)), documents, offsets
    options: dict[str, Any] = {"blocks": runs * tiles, "scratch": scratch, "warpgroups": _WARPGROUPS}
    options |= {**COMPILER_PARAMS, "unsafe_no_auto_barriers": False}
    sums = launch("maxsim_large_query_gradient", kernel, operands, Shape((runs, tokens, width), jnp.float32), **options)
    return sums.sum(0).astype(documents.dtype)
