"""The whole training step of a four-layer language model on `Ragged`. Only its norms and its loss differ."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from apitensor import nn, optim, ragged
from apitensor.ragged import Ragged
from benchmarks.families.norms import plain_layer_norm
from benchmarks.inputs import workloads
from benchmarks.measuring.harness import Contender, relative_error, to_float64
from benchmarks.measuring.timing import ON_GPU
from benchmarks.models.nn_blocks import DTYPE, float32_inside

_ROWS, _WIDTH, _CLASSES = (16_384, 768, 50_257) if ON_GPU else (512, 128, 1000)
_LAYERS, _HEAD_WIDTH, _LONGEST, _IGNORED = 4, 64, 1024, -100


def plain_cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    logits, is_counted = logits.astype(jnp.float32), labels != _IGNORED
    picked = jnp.take_along_axis(logits, jnp.maximum(labels, 0)[:, None], axis=1)[:, 0]
    return jnp.mean(jax.nn.logsumexp(logits, axis=1) - picked, where=is_counted)


class _Parts(NamedTuple):
    add_and_norm: Callable[..., Any]  # (x, residual, scale, offset) -> (the normed sum, the sum)
    loss: Callable[..., Any]  # (x, w, labels) -> the mean


_OURS = _Parts(lambda x, r, *vectors: nn.layer_norm(x, *vectors, residual=r, return_sum=True), nn.linear_cross_entropy)
_PLAIN = _Parts(
    lambda x, r, *vectors: (float32_inside(plain_layer_norm)(x + r, *vectors), x + r),
    lambda x, w, labels: plain_cross_entropy(x @ w.T, labels),
)


def _parameters(rng: np.random.Generator) -> dict[str, Any]:
    def matrix(rows: int, columns: int = _WIDTH) -> np.ndarray:
        return 0.02 * rng.standard_normal((rows, columns), np.float32)

    norm = [np.ones(_WIDTH), np.zeros(_WIDTH)]
    layers = [
        [norm, matrix(_WIDTH, 3 * _WIDTH), matrix(_WIDTH), norm, matrix(_WIDTH, 4 * _WIDTH), matrix(4 * _WIDTH)]
        for _ in range(_LAYERS)
    ]
    params = {"tokens": matrix(_CLASSES), "positions": matrix(_LONGEST), "layers": layers, "last": norm}
    return jax.tree.map(lambda x: jnp.asarray(x.astype(jnp.dtype(DTYPE))), params)


def _batch(rng: np.random.Generator) -> tuple[Ragged, jax.Array]:
    """As many texts as fit. The labels of the spare rows are ignored."""
    lengths = workloads.attention("passages").lengths
    lengths = lengths[np.cumsum(lengths) <= _ROWS]
    tokens, labels = rng.integers(0, _CLASSES, (2, _ROWS), np.int32)
    labels[lengths.sum() :] = _IGNORED
    return Ragged.from_lengths(jnp.asarray(tokens), lengths), jnp.asarray(labels)


def _loss(parts: _Parts, params: Any, tokens: Ragged, labels: jax.Array) -> jax.Array:
    x, change = params["tokens"][tokens.values], params["positions"][tokens.positions]
    for first_norm, fused, output, second_norm, up, down in params["layers"]:
        normed, x = parts.add_and_norm(change, x, *first_norm)
        heads = (part.reshape(_ROWS, -1, _HEAD_WIDTH) for part in jnp.split(normed @ fused, 3, axis=1))
        attended = ragged.attention(*map(tokens.with_values, heads), causal=True)
        normed, x = parts.add_and_norm(attended.values.reshape(x.shape) @ output, x, *second_norm)
        change = jax.nn.gelu(normed @ up) @ down
    return parts.loss(parts.add_and_norm(change, x, *params["last"])[0], params["tokens"], labels)


def contenders() -> Iterator[Contender]:
    rng, opt = np.random.default_rng(0), optim.adamw(1e-4)
    params, batch = _parameters(rng), _batch(rng)

    @jax.jit
    def in_float32(params: Any, *batch: Any) -> jax.Array:
        """The gradient of the last norm's scale."""
        wide = jax.tree.map(lambda x: x.astype(jnp.float32), params)
        return jax.grad(lambda last: _loss(_PLAIN, wide | {"last": last}, *batch))(wide["last"])[0]

    def step(parts: _Parts, params: Any, state: Any, *batch: Any) -> Any:
        loss, grads = jax.value_and_grad(_loss, 1)(parts, params, *batch)
        return *opt.step(params, grads, state), loss, grads["last"][0]

    expected = to_float64(in_float32(params, *batch))
    for name, parts in ("apitensor", _OURS), ("XLA", _PLAIN):
        arguments = params, opt.init(params), *batch
        yield Contender(
            name, functools.partial(step, parts), arguments, lambda x: relative_error(x[3], expected), donate=2
        )
