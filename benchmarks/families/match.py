"""match_matrix and match_topk against padded XLA, bucketed XLA and PyTorch.

The gradient is that of x, w and y for a given cotangent. No peer pays for padding its operands or for gathering its
buckets, whose lengths it knows at compile time; apitensor's offsets are traced. float32 products are TF32 for all.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from apitensor import ragged
from benchmarks.inputs import workloads
from benchmarks.inputs.match_data import Buckets, MatchBatch
from benchmarks.measuring.harness import Case, Contender, relative_error, to_torch, torch_on_this_device
from benchmarks.measuring.timing import ON_GPU

TOLERANCE = {"bfloat16": 1e-2, "float32": 2e-3 if ON_GPU else 1e-5}
_SHARE_ON_CPU = 16
_KS = (1, 3, 5)


@functools.lru_cache(maxsize=1)
def _batch(name: str, awkward: bool, dtype: str) -> MatchBatch:
    return MatchBatch(_workload(name, awkward), dtype)


@functools.lru_cache(maxsize=1)
def _layouts(batch: MatchBatch) -> dict[str, Buckets]:
    padded, bucketed = Buckets.to_longest(batch), Buckets.to_powers_of_two(batch)
    return {"padded": padded} | ({"bucketed": bucketed} if len(bucketed.members) > 1 else {})


def _workload(name: str, awkward: bool) -> workloads.MatchWorkload:
    workload = workloads.awkward_match(name) if awkward else workloads.match(name)
    pairs = len(workload.x_lengths) // (1 if ON_GPU else _SHARE_ON_CPU)
    return workload._replace(x_lengths=workload.x_lengths[:pairs], y_lengths=workload.y_lengths[:pairs])


def _project(x: Any, w: Any) -> Any:
    return (x @ w.reshape(len(w), -1)).reshape(len(x), -1, w.shape[2])


def padded_forward(xs: list[Any], w: Any, ys: list[Any]) -> list[Any]:
    return [_project(x, w) @ y.mT for x, y in zip(xs, ys, strict=True)]


def padded_gradient(xs: list[Any], w: Any, ys: list[Any], cotangents: list[Any]) -> tuple[Any, ...]:
    """Written out, so that both libraries run the same five products and no transpose."""
    dxs, dws, dys = [], [], []
    for x, y, cotangent in zip(xs, ys, cotangents, strict=True):
        dys.append(cotangent.mT @ _project(x, w))
        projection_gradient = (cotangent @ y).reshape(-1, w.shape[1] * w.shape[2])
        dxs.append((projection_gradient @ w.reshape(len(w), -1).T).reshape(x.shape))
        dws.append(x.reshape(-1, len(w)).T @ projection_gradient)
    return dxs, sum(dws[1:], dws[0]).reshape(w.shape), dys


def ours(batch: MatchBatch, direction: str) -> Contender:
    def forward(x: ragged.Ragged, w: jax.Array, y: ragged.Ragged) -> jax.Array:
        return ragged.match_matrix(x, w, y, size=batch.size).values

    def gradient(x: ragged.Ragged, w: jax.Array, y: ragged.Ragged, cotangent: jax.Array) -> tuple[jax.Array, ...]:
        dx, dw, dy = jax.vjp(forward, x, w, y)[1](cotangent)
        return dx.values, dw, dy.values

    def forward_error(values: jax.Array) -> float:
        return batch.forward_error(functools.partial(batch.block, np.asarray(values)))

    def gradient_error(gradients: tuple[jax.Array, ...]) -> float:
        dx, dw, dy = map(np.asarray, gradients)
        return batch.gradient_error(functools.partial(batch.x_rows, dx), dw, functools.partial(batch.y_rows, dy))

    if direction == "forward":
        return Contender("apitensor", forward, (batch.x, batch.w, batch.y), forward_error)
    return Contender("apitensor", gradient, (batch.x, batch.w, batch.y, batch.cotangent), gradient_error)


def _contenders(name: str, awkward: bool, dtype: str, direction: str) -> Iterator[Contender]:
    batch = _batch(name, awkward, dtype)
    yield ours(batch, direction)
    if awkward:  # These are read against apitensor's own rate on the regular workload.
        return
    for layout, buckets in _layouts(batch).items():
        function, arguments, error = padded_forward, [buckets.xs, batch.w, buckets.ys], buckets.forward_error
        if direction == "gradient":
            function, arguments, error = padded_gradient, [*arguments, buckets.cotangents], buckets.gradient_error
        yield Contender(f"XLA {layout}", function, arguments, error)
        if layout == "padded" and (torch := torch_on_this_device()):
            torch.backends.cuda.matmul.allow_tf32 = True
            yield Contender("PyTorch padded", function, to_torch(arguments), error, kind="torch")


def _pooling_contenders(name: str, dtype: str) -> Iterator[Contender]:
    batch = _batch(name, False, dtype)
    operands = (batch.x, batch.w, batch.y)

    def error(pooled_of: Callable[[int], Any]) -> float:
        def expected(index: int) -> np.ndarray:
            largest = -np.sort(-batch.matrices(index), axis=2)
            return np.stack([largest[:, :, :k].sum(2).T / k for k in _KS], axis=2).reshape(largest.shape[1], -1)

        return max(relative_error(pooled_of(index), expected(index)) for index in batch.checked)

    def ragged_error(values: jax.Array) -> float:
        return error(functools.partial(batch.x_rows, np.asarray(values)))

    def two_steps(*operands: Any) -> jax.Array:
        return ragged.topk_mean(ragged.match_matrix(*operands, size=batch.size), _KS).values

    def padded(x: jax.Array, w: jax.Array, y: jax.Array, lengths: jax.Array) -> jax.Array:
        lengths = lengths[:, None, None]
        scores = jnp.where(jnp.arange(y.shape[1]) < lengths, padded_forward([x], w, [y])[0], -jnp.inf)
        largest = jnp.where(jnp.arange(_KS[-1]) < lengths, jax.lax.top_k(scores, _KS[-1])[0], 0).astype(jnp.float32)
        return jnp.stack([largest[..., :k].sum(2) / k for k in _KS], axis=2).reshape(*x.shape[:2], -1)

    yield Contender("apitensor", lambda *a: ragged.match_topk(*a, _KS).values, operands, ragged_error)
    yield dataclasses.replace(ours(batch, "forward"), name="apitensor, matrix only")
    yield Contender("apitensor, two steps", two_steps, operands, ragged_error)
    buckets = _layouts(batch)["padded"]
    arguments = (*buckets.xs, batch.w, *buckets.ys, batch.y.lengths)
    yield Contender("XLA padded", padded, arguments, lambda r: error(lambda i: np.asarray(r)[i, : batch.x_lengths[i]]))


def cases() -> Iterator[Case]:
    variants = [("bfloat16", False), ("bfloat16", True), ("float32", False)][0 if ON_GPU else 2 :]
    for name in ("search", "documents", "uniform", "word vectors", workloads.HELD_OUT):
        for dtype, awkward in {"word vectors": variants[-1:], workloads.HELD_OUT: variants[:1]}.get(name, variants):
            x_lengths, y_lengths, width, channels = _workload(name, awkward)
            rows, entries = int(x_lengths.sum() + y_lengths.sum()), channels * int(x_lengths @ y_lengths)
            for direction, passes in (("forward", 1), ("gradient", 2)):
                yield Case(
                    f"{name}{' (awkward)' * awkward}, {dtype}, {direction}",
                    functools.partial(_contenders, name, awkward, dtype, direction),
                    TOLERANCE[dtype],
                    bytes=(passes * (rows + width * channels) * width + entries) * jnp.dtype(dtype).itemsize,
                )
            if name in ("search", "documents") and (dtype, awkward) == variants[0]:
                moved = (rows * width + int(x_lengths.sum()) * channels * len(_KS)) * jnp.dtype(dtype).itemsize
                contenders = functools.partial(_pooling_contenders, name, dtype)
                yield Case(f"{name}, {dtype}, top-k", contenders, TOLERANCE[dtype], bytes=moved)
