"""Attention against padded cuDNN, PyTorch's FlashAttention-2 with offsets, and tokamax; and inside a BERT encoder.

Only the pairs that a query sees count as work. No peer pays for padding its operands or for its masks; apitensor's
offsets are traced.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from apitensor import ragged
from apitensor.ragged import Ragged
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
from benchmarks.models import encoder

_DTYPE = jnp.dtype("bfloat16" if ON_GPU else "float32")
_SHARE_ON_CPU = 16


def _workload(name: str) -> workloads.AttentionWorkload:
    workload = workloads.attention(name)
    return workload if ON_GPU else workload._replace(lengths=workload.lengths[: len(workload.lengths) // _SHARE_ON_CPU])


class _Batch:
    """The result is checked on one sequence, for the last head of the keys."""

    def __init__(self, name: str) -> None:
        self.lengths, heads, key_heads, width, self.causal = _workload(name)
        self.offsets, self.group = np.r_[0, np.cumsum(self.lengths)].astype(np.int32), heads // key_heads
        shapes = [(self.offsets[-1], count, width) for count in (heads, heads, key_heads, key_heads)]
        keys = jax.random.split(jax.random.key(0, impl="rbg"), 4)
        draw = jax.jit(lambda keys: [jax.random.normal(k, s, _DTYPE) for k, s in zip(keys, shapes, strict=True)])
        self.arrays = draw(keys)  # the cotangent, q, k and v
        self.checked = int(np.argsort(self.lengths)[len(self.lengths) * 3 // 4])

    def _checked_part(self, x: Any, heads: int) -> np.ndarray:
        start, end = self.offsets[self.checked : self.checked + 2].tolist()
        return to_float64(x[start:end, -heads:] if x.ndim == 3 else x[self.checked, : end - start, -heads:]).swapaxes(
            0, 1
        )

    @functools.cached_property
    def _expected(self) -> list[np.ndarray]:
        cotangent, q, k, v = map(self._checked_part, self.arrays, (self.group, self.group, 1, 1))
        scale, is_seen = q.shape[2] ** -0.5, np.tri(q.shape[1], k=0 if self.causal else q.shape[1])
        weights = np.exp(q @ k.mT * scale) * is_seen
        weights /= weights.sum(2, keepdims=True)
        slopes = weights * (cotangent @ v.mT)
        slopes = (slopes - weights * slopes.sum(2, keepdims=True)) * scale
        return [weights @ v, slopes @ k, *(x.sum(0, keepdims=True) for x in (slopes.mT @ q, weights.mT @ cotangent))]

    def error(self, results: Any) -> float:
        pairs = zip(results if isinstance(results, tuple) else [results], self._expected, strict=False)
        return max(relative_error(self._checked_part(actual, len(expected)), expected) for actual, expected in pairs)

    def padded(self) -> list[jax.Array]:
        longest = -(-int(self.lengths.max()) // 8) * 8
        return [Ragged(x, self.offsets).to_padded(longest) for x in self.arrays]


_batch = functools.lru_cache(maxsize=1)(_Batch)


def _tokamax(batch: _Batch) -> tuple[Callable[..., Any], list[Any]]:
    """It takes each row's range of keys only in a private class."""
    from tokamax._src.ops.attention.base import Mask
    from tokamax._src.ops.attention.pallas_mosaic_gpu import PallasMosaicGpuFlashAttention

    attend = PallasMosaicGpuFlashAttention()
    if batch.lengths.min() == batch.lengths.max():
        return functools.partial(attend, is_causal=batch.causal), batch.padded()

    def in_ranges(q: jax.Array, k: jax.Array, v: jax.Array, first: jax.Array, end: jax.Array) -> jax.Array:
        return attend(q, k, v, mask=Mask(k_start=first[None], k_end=end[None]))

    first, end = (np.repeat(x, batch.lengths) for x in (batch.offsets[:-1], batch.offsets[1:]))
    arrays = [*batch.arrays, first, np.arange(1, len(end) + 1, dtype=np.int32) if batch.causal else end]
    return in_ranges, [jnp.pad(x, [(0, -len(x) % 128)] + [(0, 0)] * (x.ndim - 1), "edge") for x in arrays]


def _attenders(batch: _Batch, with_gradient: bool) -> Iterator[tuple[str, str, Callable[..., Any], list[Any]]]:
    """Each with its arguments, of which the first is a cotangent."""
    offsets, longest = jnp.asarray(batch.offsets), int(batch.lengths.max())

    def ours(q: jax.Array, k: jax.Array, v: jax.Array, offsets: jax.Array) -> jax.Array:
        return ragged.attention(*(Ragged(x, offsets) for x in (q, k, v)), causal=batch.causal).values

    def padded(q: jax.Array, k: jax.Array, v: jax.Array, lengths: jax.Array | None) -> jax.Array:
        options = {"query_seq_lengths": lengths, "key_value_seq_lengths": lengths, "is_causal": batch.causal}
        return jax.nn.dot_product_attention(q, k, v, implementation="cudnn" if ON_GPU else "xla", **options)

    def flash(q: Any, k: Any, v: Any, offsets: Any) -> Any:
        forward = installed("torch").ops.aten._flash_attention_forward
        return forward(q, k, v, offsets, offsets, longest, longest, 0.0, batch.causal, False)[0]

    yield "apitensor", "jit", ours, [*batch.arrays, offsets]
    lengths = None if batch.lengths.min() == longest else jnp.asarray(batch.lengths)
    yield f"{'cuDNN' if ON_GPU else 'XLA'} padded", "jit", padded, [*batch.padded(), lengths]
    if ON_GPU and torch_on_this_device():
        yield "PyTorch", "torch", flash, to_torch([*batch.arrays, offsets])
    if ON_GPU and not with_gradient and installed("tokamax"):  # With ranges, its gradient takes 20 times the others'.
        yield "tokamax", "jit", *_tokamax(batch)


def _contenders(name: str, with_gradient: bool) -> Iterator[Contender]:
    batch = _batch(name)
    for label, kind, function, arguments in _attenders(batch, with_gradient):
        function = and_gradient(function, 3, kind) if with_gradient else function
        yield Contender(label, function, arguments[not with_gradient :], batch.error, kind=kind)


def cases() -> Iterator[Case]:
    for name in workloads.ATTENTION if ON_GPU else workloads.ATTENTION[:3]:
        lengths, heads, key_heads, width, causal = _workload(name)
        lengths = lengths.astype(np.int64)
        pairs = int((lengths * (lengths + 1) // 2 if causal else lengths**2).sum())
        for with_gradient in (False, True):
            yield Case(
                f"{name}, {'with gradient' if with_gradient else 'forward'}",
                functools.partial(_contenders, name, with_gradient),
                tolerance=1e-2 if ON_GPU else 1e-5,
                bytes=(6 if with_gradient else 2) * int(lengths.sum()) * (heads + key_heads) * width * _DTYPE.itemsize,
                flops=(14 if with_gradient else 4) * pairs * heads * width if causal else 0,
            )
    yield from encoder.cases()
