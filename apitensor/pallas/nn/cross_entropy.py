"""The cross-entropy of each row, and with it the gradient. A block owns one row. Memory limits the speed.

    logits, gradient: [rows, columns], of which the first `classes` count      labels, weights, losses: [rows]

    copy as much of the row as fits into shared memory          # only for a gradient
    for each piece of that part, and then of the rest:
        update each thread's running maximum and sum of exponentials
    reduce those over the block, and store the loss
    for each piece, from the last to the first:                 # so the L2 cache still has much of the rest
        store the gradient

A row may start at any element. Its aligned vectors are the pieces, and one thread takes each element before and after
them. A row that is ignored is not read.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from apitensor._arithmetic import Index, ceil_div, quotient
from apitensor._descriptions.cross_entropy import IGNORED, CrossEntropy, exponential, gradient
from apitensor.pallas.gpu.devices import current_gpu
from apitensor.pallas.gpu.grid import InPlace
from apitensor.pallas.gpu.ptx.assembly import THREADS, Shape
from apitensor.pallas.gpu.ptx.barriers import no_unroll, sync_threads, wait_for_own_copies
from apitensor.pallas.gpu.ptx.buffer import Buffer, Shared
from apitensor.pallas.gpu.ptx.elementwise import convert, map_approximately, map_elements
from apitensor.pallas.gpu.ptx.launch import launch
from apitensor.pallas.gpu.ptx.registers import VECTOR_BYTES, full, strided_iota, thread_index, where
from apitensor.pallas.gpu.reductions import REDUCTION_SCRATCH, reduce_across, thread_reduce

# Tuned on an H200, on the benchmark's workloads. Steps are the vectors that a thread holds of a piece.
_KEPT_STEPS, _STREAMED_STEPS = 4, 8
_BLOCKS_PER_SM = 2  # at least, so that one computes while another waits
_RESERVED_BYTES = 4096  # of a block's shared memory, for the driver and the reductions
_PREFETCHED_PIECES = 2


def cross_entropy(
    logits: jax.Array,
    labels: jax.Array,
    smoothing: jax.Array | None,
    weights: jax.Array | None,
    *,
    formula: CrossEntropy,
    dtype: Any,
    overwrite: bool = False,
) -> tuple[jax.Array, jax.Array | None]:
    """The losses and, if there are ``weights``, the gradient of their weighted sum, in ``dtype``.

    Up to 128 columns may follow the classes, and their gradient is 0. With ``overwrite``, the gradient takes over the
    logits' memory if it has their dtype.
    """
    matrix, rows = logits.reshape(-1, logits.shape[-1]), labels.size
    in_place = overwrite and weights is not None and dtype == logits.dtype
    written = None if weights is None else InPlace(matrix) if in_place else Shape(matrix.shape, dtype)
    kept = None if weights is None else _kept_part(formula.classes, logits.dtype)

    def kernel(row: jax.Array, logits: Any, numbers: Any, losses: Buffer, out: Any, kept: Any, scratch: Buffer) -> None:
        labels, smoothing, weights = numbers
        label, smoothing = labels.load(row), None if smoothing is None else smoothing.load(0)
        weight = None if weights is None else weights.load(row)
        _Row(formula, row, label, out if in_place else logits, out, kept).run(smoothing, weight, losses, scratch)

    operands = [None if in_place else matrix, jax.tree.map(jnp.ravel, (labels, smoothing, weights))]
    name, results = "cross_entropy" + "_gradient" * (weights is not None), [Shape((rows,), jnp.float32), written]
    losses, result = launch(name, kernel, operands, results, blocks=rows, scratch=[kept, REDUCTION_SCRATCH])
    return losses.reshape(labels.shape), None if result is None else result.reshape(logits.shape)


def _kept_part(classes: int, dtype: Any) -> Shared:
    """Whole pieces."""
    piece = _KEPT_STEPS * THREADS * VECTOR_BYTES
    room = current_gpu().shared_bytes // _BLOCKS_PER_SM - _RESERVED_BYTES
    return Shared((min(ceil_div(classes * dtype.itemsize, piece), room // piece) * piece // dtype.itemsize,), dtype)


def _rescaled_sum(new: jax.Array, old: jax.Array, old_peak: jax.Array, peak: jax.Array) -> jax.Array:
    return new + old * exponential(old_peak, peak)


class _Running(NamedTuple):
    """Of the logits that one thread has seen."""

    peak: jax.Array
    total: jax.Array
    gaps: jax.Array | None


class _Row:
    def __init__(self, formula: CrossEntropy, row: jax.Array, label: jax.Array, logits: Buffer, out: Any, kept: Any):
        self.formula, self.row, self.label, self.logits, self.out, self.kept = formula, row, label, logits, out, kept
        self.length = length = min(x.max_length() for x in (logits, out) if x is not None)
        classes, columns = formula.classes, logits.shape[1]
        # The product may wrap around, which leaves its last bits right.
        self.head = jnp.minimum((row * -columns) & (length - 1), classes)
        self.aligned = quotient(classes - self.head, length) * length  # the elements in whole vectors
        self.is_counted = label != IGNORED
        self.readable = lax.select(self.is_counted, self.aligned, jnp.zeros_like(self.aligned))
        self.kept_size = 0 if kept is None else min(len(kept), classes)
        self.edge = where(thread_index() < self.head, thread_index(), thread_index() + self.aligned)

    def _over_pieces(self, visit: Callable[..., Any], carry: Any, *, kept: bool, backwards: bool = False) -> Any:
        """``visit(where its vectors start among the aligned elements, carry)`` for each piece of one part."""
        start, stop = (0, self.kept_size) if kept else (self.kept_size, self.formula.classes)
        if start == stop:
            return carry
        steps = _KEPT_STEPS if kept else _STREAMED_STEPS
        steps = min(steps, ceil_div(stop - start, THREADS * self.length))
        size = steps * THREADS * self.length
        count = ceil_div(stop - start, size)

        def visit_piece(turn: Index, carry: Any) -> Any:
            no_unroll()
            first = start + (count - 1 - turn if backwards else turn) * size
            return visit(strided_iota(steps * THREADS) * self.length + first, carry)

        return lax.fori_loop(0, count, visit_piece, carry)

    def _keep(self, at: jax.Array, _: None) -> None:
        count, mask = full(at.shape, self.length, jnp.int32), at < self.readable
        self.kept.copy(at, self.logits, self.row, at + self.head, count=count, length=self.length, mask=mask)

    def _prefetch(self, at: jax.Array, kept: bool) -> None:
        """A row's kept part leaves room for few blocks, which alone could not hide the wait for the rest."""
        if 0 < self.kept_size < self.formula.classes:
            distance = _PREFETCHED_PIECES * _STREAMED_STEPS * THREADS * self.length
            ahead = at + (self.kept_size if kept else distance)
            mask = (ahead < self.readable) & (at < distance) if kept else ahead < self.readable
            self.logits.prefetch(self.row, ahead + self.head, mask=mask)

    def _load(self, logits: Buffer, at: jax.Array, kept: bool) -> jax.Array:
        source, index = (self.kept, (at,)) if kept else (logits, (self.row, at + self.head))
        return source.load(*index, mask=at < self.readable, length=self.length, fill=-jnp.inf)

    def _seen(self, running: _Running, logits: jax.Array, mask: jax.Array, picked: jax.Array) -> _Running:
        logits = convert(logits, jnp.float32)
        peak = map_elements(lax.max, running.peak, thread_reduce(lax.max, logits))
        total = thread_reduce(lax.add, map_approximately(exponential, logits, peak))
        total = map_approximately(_rescaled_sum, total, running.total, running.peak, peak)
        if running.gaps is None:
            return _Running(peak, total, None)
        gaps = thread_reduce(lax.add, map_approximately(self.formula.gap, logits, picked), mask)
        return _Running(peak, total, running.gaps + gaps)

    def run(self, smoothing: Any, weight: Any, losses: Buffer, scratch: Buffer) -> None:
        formula, row, one = self.formula, self.row, (1, THREADS, 1)
        self._over_pieces(self._keep, None, kept=True)
        column, is_first = jnp.clip(self.label, 0, formula.classes - 1), thread_index() == 0
        picked = convert(self.logits.load(row, column), jnp.float32)
        has_edge = self.edge < lax.select(self.is_counted, jnp.int32(formula.classes), jnp.int32(0))
        edges = self.logits.load(row, self.edge, mask=has_edge, fill=-jnp.inf)

        # A peak that starts finite keeps a class at -inf from giving NaN.
        zeros, lowest = full(one, 0, jnp.float32), full(one, jnp.finfo(jnp.float32).min, jnp.float32)
        running = self._seen(_Running(lowest, zeros, None if smoothing is None else zeros), edges, has_edge, picked)
        wait_for_own_copies()
        for kept in True, False:

            def see(at: jax.Array, running: _Running, kept: bool = kept) -> _Running:
                self._prefetch(at, kept)
                return self._seen(running, self._load(self.logits, at, kept), at < self.readable, picked)

            running = self._over_pieces(see, running, kept=kept)
        (peak,) = reduce_across(lax.max, [running.peak], THREADS, scratch)
        total = map_approximately(lambda total, *peaks: total * exponential(*peaks), running.total, running.peak, peak)
        total, *gaps = reduce_across(lax.add, jax.tree.leaves([total, running.gaps]), THREADS, scratch)
        loss = map_approximately(formula.loss, self.label, peak, total, picked, gaps[0] if gaps else None, smoothing)
        losses.store(row, value=loss, mask=is_first)
        if weight is not None:
            self._write(
                peak, map_approximately(formula.slopes, self.label, total, weight, smoothing), edges, column, picked
            )

    def _write(self, peak: jax.Array, slopes: Any, edges: jax.Array, column: jax.Array, picked: jax.Array) -> None:
        out, row, classes = self.out.used_once(), self.row, self.formula.classes

        def gradient_at(logits: jax.Array, *is_label: jax.Array) -> jax.Array:
            return convert(map_approximately(gradient, logits, peak, slopes, *is_label), out.dtype)

        for kept in False, True:

            def write(at: jax.Array, _: None, kept: bool = kept) -> None:
                value = gradient_at(self._load(self.logits.used_once(), at, kept))
                out.store(row, at + self.head, value=value, mask=at < self.aligned, length=self.length)

            self._over_pieces(write, None, kept=kept, backwards=True)
        out.store(row, self.edge, value=gradient_at(edges), mask=self.edge < classes)
        if out.shape[1] > classes:
            out.store(row, thread_index() + classes, value=0, mask=thread_index() < out.shape[1] - classes)
        # One thread writes the label's element again, which spares every other element a comparison.
        sync_threads()
        is_writer = thread_index() < convert(self.is_counted, jnp.int32)
        out.store(row, column, value=gradient_at(picked, self.is_counted), mask=is_writer)
