"""Pooling, softmax and take on a `Ragged`, against jax.ops, padded XLA, and PyTorch's segments and jagged tensors.

"With gradient" is the result and then the gradient, and the bytes of both count. No peer pays for padding, or for the
id or the source of each row; apitensor's offsets are traced. Each column is computed apart, so a few are checked.
"""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from apitensor.ragged import Ragged
from benchmarks.families.slices import random
from benchmarks.inputs import workloads
from benchmarks.measuring.harness import (
    Case,
    Contender,
    and_gradient,
    installed,
    relative_error,
    to_float64,
    to_torch,
    torch_on_this_device,
)
from benchmarks.measuring.timing import ON_GPU

OPERATIONS = ("sum", "mean", "max", "softmax", "take")
_DTYPE = jnp.dtype("bfloat16" if ON_GPU else "float32")
_SHARE_ON_CPU = 8
_MOST_PADDED_BYTES = 2**33 if ON_GPU else 2**30


def _workload(name: str) -> tuple[np.ndarray, int]:
    lengths, width = workloads.segments(name)
    if ON_GPU:
        return lengths, width
    lengths = lengths[: len(lengths) // _SHARE_ON_CPU]
    return np.minimum(lengths, lengths[1:].sum()), width


class Batch:
    def __init__(self, name: str) -> None:
        self.lengths, self.width = _workload(name)
        self.offsets, count = np.cumsum([0, *self.lengths], dtype=np.int32), len(self.lengths)
        self.ids = np.repeat(np.arange(count, dtype=np.int32), self.lengths)
        self.positions = np.arange(len(self.ids)) - self.offsets[self.ids]
        self.order = np.random.default_rng(0).permutation(count).astype(np.int32)
        self.taken_ids = np.repeat(np.arange(count), self.lengths[self.order])
        self.taken_rows = np.argsort(np.argsort(self.order)[self.ids], stable=True).astype(np.int32)
        self.values, self.row_cotangent = (random((len(self.ids), self.width), _DTYPE.name, seed) for seed in (0, 1))
        self.cotangent = random((count, self.width), _DTYPE.name, 2)

    def cotangent_of(self, operation: str) -> jax.Array:
        return self.row_cotangent if operation in ("softmax", "take") else self.cotangent

    def _columns(self, x: Any) -> np.ndarray:
        return to_float64(x[..., :: self.width // 2 - 1])

    def _reduced(self, function: np.ufunc, x: np.ndarray) -> np.ndarray:
        """Only the sequences that have rows."""
        return function.reduceat(x, self.offsets[:-1][self.lengths > 0])

    def _in_rows(self, x: np.ndarray) -> np.ndarray:
        return np.repeat(x, self.lengths[self.lengths > 0], 0)

    def _expected(self, operation: str) -> tuple[np.ndarray, np.ndarray]:
        x, g = self._columns(self.values), self._columns(self.cotangent_of(operation))
        if operation == "take":
            return x[self.taken_rows], g[np.argsort(self.taken_rows)]
        if operation == "softmax":
            y = np.exp(x) / self._in_rows(self._reduced(np.add, np.exp(x)))
            return y, y * (g - self._in_rows(self._reduced(np.add, y * g)))
        g, lengths = g[self.lengths > 0], self.lengths[self.lengths > 0, None]
        if operation == "max":  # Libraries share a tie's gradient differently, which its product with x does not show.
            return self._reduced(np.maximum, x), g * self._reduced(np.maximum, x)
        divisor = lengths if operation == "mean" else 1
        return self._reduced(np.add, x) / divisor, self._in_rows(g / divisor)

    def error(self, operation: str, results: Any) -> float:
        result, *gradient = map(self._columns, results if isinstance(results, tuple) else [results])
        if result.ndim == 3:
            ids = self.taken_ids if operation == "take" else self.ids
            result = result[ids, self.positions[self.taken_rows] if operation == "take" else self.positions]
        elif operation not in ("softmax", "take"):
            result = result[self.lengths > 0]
        gradient = [g[self.ids, self.positions] if g.ndim == 3 else g for g in gradient]
        if operation == "max":
            gradient = [self._reduced(np.add, g * self._columns(self.values)) for g in gradient]
        return max(map(relative_error, [result, *gradient], self._expected(operation)))


batch_of = functools.lru_cache(maxsize=1)(Batch)


def _ours(operation: str, values: jax.Array, offsets: jax.Array, order: jax.Array) -> jax.Array:
    r = Ragged(values, offsets)
    result = r.take(order, capacity=len(values)) if operation == "take" else getattr(r, operation)()
    return result.values if isinstance(result, Ragged) else result


def _segment_ops(operation: str, values: jax.Array, ids: jax.Array, lengths: jax.Array) -> jax.Array:
    """Sums are kept in float32, or they would be wrong."""
    options: dict[str, Any] = {"segment_ids": ids, "num_segments": len(lengths), "indices_are_sorted": True}
    if operation == "max":
        return jax.ops.segment_max(values, **options)
    x = values.astype(jnp.float32)
    if operation == "softmax":
        x = jnp.exp(x - jax.lax.stop_gradient(jax.ops.segment_max(values, **options))[ids])
        return (x / jax.ops.segment_sum(x, **options)[ids]).astype(values.dtype)
    sums = jax.ops.segment_sum(x, **options)
    return (sums / jnp.maximum(lengths, 1)[:, None] if operation == "mean" else sums).astype(values.dtype)


def _padded(operation: str, padded: jax.Array, lengths: jax.Array, order: jax.Array) -> jax.Array:
    """The padding holds zeros."""
    real = (jnp.arange(padded.shape[1]) < lengths[:, None])[:, :, None]
    if operation == "take":
        return padded[order]
    if operation == "softmax":
        return jax.nn.softmax(padded.astype(jnp.float32), 1, where=real).astype(padded.dtype)
    if operation == "max":
        return padded.max(1, where=real, initial=-jnp.inf)
    sums = padded.sum(1, jnp.float32)
    return (sums / jnp.maximum(lengths, 1)[:, None] if operation == "mean" else sums).astype(padded.dtype)


def _jagged(operation: str, longest: int, values: Any, offsets: Any) -> Any:
    x = installed("torch").nested.nested_tensor_from_jagged(values, offsets, min_seqlen=0, max_seqlen=longest)
    return x.softmax(1).values() if operation == "softmax" else getattr(x, operation.replace("max", "amax"))(1)


def _methods(batch: Batch, operation: str, with_gradient: bool) -> Iterator[tuple[Any, ...]]:
    """A name, a kind, a function, its arguments, and a cotangent."""
    values, cotangent, longest = batch.values, batch.cotangent_of(operation), int(batch.lengths.max())
    offsets, lengths, order = map(jnp.asarray, (batch.offsets, batch.lengths, batch.order))
    yield "apitensor", "jit", functools.partial(_ours, operation), (values, offsets, order), cotangent
    if operation == "take":
        rows = jnp.asarray(batch.taken_rows)
        yield "XLA gather", "jit", lambda x, rows: x.at[rows].get(mode="promise_in_bounds"), (values, rows), cotangent
    elif not (ON_GPU and with_gradient and operation == "softmax" and longest > 2**16):  # It would take minutes.
        arguments = values, jnp.asarray(batch.ids), lengths
        yield "jax.ops", "jit", functools.partial(_segment_ops, operation), arguments, cotangent
    can_pad = len(lengths) * longest * batch.width * _DTYPE.itemsize <= _MOST_PADDED_BYTES
    if can_pad:
        padded, given = Ragged(values, offsets).to_padded(), cotangent
        if with_gradient and len(cotangent) == len(values):
            given = Ragged.from_lengths(cotangent, batch.lengths[batch.order] if operation == "take" else lengths)
            given = given.to_padded()
        yield "XLA padded", "jit", functools.partial(_padded, operation), (padded, lengths, order), given
    if not (torch := torch_on_this_device()):
        return
    if operation == "take":
        yield "PyTorch", "torch", lambda x, rows: x.index_select(0, rows), (values, rows), cotangent
    elif operation != "softmax" and (operation == "max" or longest < 256 or not ON_GPU):  # It sums in 16 bits.

        def reduced(x: Any, offsets: Any) -> Any:
            return torch.segment_reduce(x, operation, offsets=offsets, unsafe=True)

        yield "PyTorch segment_reduce", "torch", reduced, (values, offsets), cotangent
    if can_pad and operation != "take" and not with_gradient:  # It pads inside, and lacks most of these gradients.
        yield "PyTorch jagged", "torch", functools.partial(_jagged, operation, longest), (values, offsets), cotangent


def _contenders(name: str, operation: str, with_gradient: bool) -> Iterator[Contender]:
    batch = batch_of(name)
    for label, kind, function, arguments, cotangent in _methods(batch, operation, with_gradient):
        if with_gradient:
            function = and_gradient(function, kind=kind)
            arguments = (cotangent, *arguments)
        error = functools.partial(batch.error, operation)
        yield Contender(label, function, arguments if kind == "jit" else to_torch(arguments), error, kind=kind)


def cases() -> Iterator[Case]:
    for name in ("long", "short", "skewed", workloads.HELD_OUT):
        lengths, width = _workload(name)
        rows = int(lengths.sum())
        for operation in OPERATIONS:
            forward = rows + (rows if operation in ("softmax", "take") else len(lengths))
            for with_gradient in (False, True):
                moved = forward + with_gradient * (forward + rows * (operation == "softmax"))
                yield Case(
                    f"{operation}, {name}, {'with gradient' if with_gradient else 'forward'}",
                    functools.partial(_contenders, name, operation, with_gradient),
                    tolerance=2e-2 if ON_GPU else 1e-4,
                    bytes=moved * width * _DTYPE.itemsize,
                )
