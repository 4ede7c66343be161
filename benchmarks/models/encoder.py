"""Four BERT layers on `Ragged`, with `nn.layer_norm`, against the same layers padded, in plain JAX.

A third model takes only its attention from apitensor, which shows how much of the gain is attention's.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from apitensor import nn, ragged
from apitensor.ragged import Ragged
from benchmarks.inputs import workloads
from benchmarks.measuring.harness import Case, Contender, and_gradient, relative_error, to_float64
from benchmarks.measuring.timing import ON_GPU

_DTYPE = jnp.dtype("bfloat16" if ON_GPU else "float32")
_LAYERS, _HEADS = 4, 12


def _plain_norm(x: jax.Array, residual: jax.Array) -> jax.Array:
    return jax.nn.standardize((x + residual).astype(jnp.float32), algorithm="stable").astype(x.dtype)


def _encode(layers: Any, x: jax.Array, attend: Callable[..., jax.Array], norm: Any = _plain_norm) -> jax.Array:
    for fused, output, up, down in layers:
        q, k, v = (part.reshape(*x.shape[:-1], _HEADS, -1) for part in jnp.split(x @ fused[0] + fused[1], 3, axis=-1))
        x = norm(attend(q, k, v).reshape(x.shape) @ output[0] + output[1], residual=x)
        x = norm(jax.nn.gelu(x @ up[0] + up[1]) @ down[0] + down[1], residual=x)
    return x


def _packed(norm: Any, layers: Any, x: jax.Array, offsets: jax.Array) -> jax.Array:
    return _encode(layers, x, lambda *qkv: ragged.attention(*(Ragged(part, offsets) for part in qkv)).values, norm)


def _padded(layers: Any, x: jax.Array, lengths: jax.Array) -> jax.Array:
    options = {"query_seq_lengths": lengths, "key_value_seq_lengths": lengths}
    attend = functools.partial(jax.nn.dot_product_attention, implementation="cudnn" if ON_GPU else "xla", **options)
    return _encode(layers, x, attend)


@jax.jit
def _alone(cotangent: jax.Array, layers: Any, x: jax.Array) -> Any:
    """One text in float32, which needs no mask: its result, and its gradient."""
    layers, x = jax.tree.map(lambda x: x.astype(jnp.float32), (layers, x))
    with jax.default_matmul_precision("highest"):
        return and_gradient(lambda x: _encode(layers, x, jax.nn.dot_product_attention))(cotangent, x)


def _contenders(width: int, with_gradient: bool) -> Iterator[Contender]:
    lengths, rng = (
        workloads.attention("passages").lengths[:256] if ON_GPU else workloads.short_texts(),
        np.random.default_rng(0),
    )

    def draw(*shape: int, size: float = 1) -> jax.Array:
        return jnp.asarray((rng.standard_normal(shape, np.float32) * size).astype(_DTYPE))

    shapes = (width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)
    layers = [[(draw(*x, size=x[0] ** -0.5), draw(x[1], size=0.1)) for x in shapes] for _ in range(_LAYERS)]
    # On either side the rows are a multiple of 8, or XLA would pad a copy for each product.
    cotangent, x = (Ragged.from_lengths(draw(-(-lengths.sum() // 8) * 8, width), lengths) for _ in range(2))
    expected = [*map(to_float64, _alone(cotangent[0], layers, x[0]))]

    def error(results: Any) -> float:
        found = [results[0], results[2]] if with_gradient else [results]
        return max(map(relative_error, (y.reshape(-1, width)[: lengths[0]] for y in found), expected))

    longest = -(-int(lengths.max()) // 8) * 8
    packed = cotangent.values, layers, x.values, x.offsets
    for label, function, (upstream, *arguments) in [
        ("apitensor", functools.partial(_packed, nn.layer_norm), packed),
        ("apitensor, attention alone", functools.partial(_packed, _plain_norm), packed),
        ("padded", _padded, (cotangent.to_padded(longest), layers, x.to_padded(longest), x.lengths)),
    ]:
        if with_gradient:
            function, arguments = and_gradient(function, 2), [upstream, *arguments]
        yield Contender(label, function, arguments, error)


def cases() -> Iterator[Case]:
    for width in (384, 768)[: 1 + ON_GPU]:
        for with_gradient in (False, True)[: 1 + ON_GPU]:
            name = f"encoder of width {width}, {'with gradient' if with_gradient else 'forward'}"
            yield Case(name, functools.partial(_contenders, width, with_gradient), tolerance=3e-2 if ON_GPU else 1e-4)
