"""The norms against XLA with float32 inside, torch.compile and Liger, alone and between two products.

"with gradient" gives the result too, and the gradients of x, the scale and the offset. The last rows are checked.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from apitensor import nn
from benchmarks.families.slices import random
from benchmarks.inputs.workloads import HELD_OUT, held_out
from benchmarks.measuring.harness import (
    Case,
    Contender,
    and_gradient,
    installed,
    relative_error,
    to_torch,
    torch_on_this_device,
)
from benchmarks.measuring.timing import ON_GPU
from benchmarks.models.nn_blocks import DTYPE, float32_inside, in_float64

_HELD_OUT = tuple(held_out("norms", range(30_000, 100_000), range(512, 3073, 64)))
_SHAPES = [(131_072, 384), (131_072, 768), (32_768, 4096), _HELD_OUT] if ON_GPU else [(4096, 768)]
_TOLERANCE, _CHECKED_ROWS = 8e-3 if ON_GPU else 2e-5, 16


def plain_layer_norm(x: jax.Array, scale: jax.Array, offset: jax.Array, residual: Any = 0) -> jax.Array:
    x += residual
    return (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5) * scale + offset


class _Norm(NamedTuple):
    """Each function takes x, ``vectors`` vectors and perhaps a residual. The last two take their module first."""

    ours: Callable[..., Any]
    in_jax: Callable[..., Any]
    in_torch: Callable[..., Any]
    in_liger: Callable[..., Any] | None = None
    vectors: int = 0
    has_residual: bool = False


_NORMS = {
    "layer_norm with a residual": _Norm(
        lambda x, scale, offset, residual: nn.layer_norm(x, scale, offset, residual=residual),
        plain_layer_norm,
        lambda f, x, scale, offset, residual: f.layer_norm(x + residual, x.shape[-1:], scale, offset),
        lambda liger, x, scale, offset, residual: liger.liger_layer_norm(x + residual, scale, offset, 1e-5),
        vectors=2,
        has_residual=True,
    ),
    "rms_norm": _Norm(
        nn.rms_norm,
        lambda x, scale: x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-6) * scale,
        lambda f, x, scale: f.rms_norm(x, x.shape[-1:], scale, 1e-6),
        lambda liger, x, scale: liger.liger_rms_norm(x, scale, 1e-6, in_place=False),
        vectors=1,
    ),
    "normalize": _Norm(
        nn.normalize,
        lambda x: x / jnp.maximum(jnp.linalg.norm(x, axis=-1, keepdims=True), 1e-12),
        lambda f, x: f.normalize(x, dim=-1),
    ),
}


def _alone(name: str, shape: tuple[int, int], with_gradient: bool) -> Iterator[Contender]:
    norm = _NORMS[name]
    shapes = [shape] * (1 + with_gradient) + [shape[1:]] * norm.vectors + [shape] * norm.has_residual
    arguments = [random(shape, DTYPE, seed) for seed, shape in enumerate(shapes)]

    def directed(function: Callable[..., Any], kind: str = "jit") -> Callable[..., Any]:
        return and_gradient(function, 1 + norm.vectors, kind) if with_gradient else function

    last_rows = (x[-_CHECKED_ROWS:] if x.ndim == 2 else x for x in arguments)
    expected = jax.tree.leaves(in_float64(directed(norm.in_jax), *last_rows))[:2]

    def error(results: Any) -> float:
        return max(map(relative_error, (x[-_CHECKED_ROWS:] for x in jax.tree.leaves(results)[:2]), expected))

    yield Contender("apitensor", directed(norm.ours), arguments, error)
    yield Contender("XLA", directed(float32_inside(norm.in_jax)), arguments, error)
    if ON_GPU and (torch := torch_on_this_device()):
        tensors = to_torch(arguments)
        compiled = torch.compile(lambda *x: norm.in_torch(torch.nn.functional, *x), dynamic=False, fullgraph=True)
        with torch._dynamo.config.patch(recompile_limit=64):  # or after a few shapes it would run eagerly
            yield Contender("torch.compile", directed(compiled, "torch"), tensors, error, kind="torch")
        if norm.in_liger and installed("liger_kernel"):
            liger = functools.partial(norm.in_liger, installed("liger_kernel.transformers.functional"))
            yield Contender("Liger", directed(liger, "torch"), tensors, error, kind="torch")


def _between_products(name: str, rows: int, width: int) -> Iterator[Contender]:
    """Here XLA may fuse its norm with the additions on either side, and the kernel cannot."""
    norm, (cotangent, x) = _NORMS[name], (random((rows, width), DTYPE, seed) for seed in (0, 1))
    matrices = [random((width, width), DTYPE, seed) / width**0.5 for seed in (2, 3)]
    vectors = [random((width,), DTYPE, 4 + seed) for seed in range(norm.vectors)]

    def block_with(function: Callable[..., Any]) -> Callable[..., Any]:
        def block(x: jax.Array, matrices: Any, vectors: Any) -> jax.Array:
            y = x @ matrices[0]
            return x + (function(y, *vectors, x) if norm.has_residual else function(y + x, *vectors)) @ matrices[1]

        return and_gradient(block, 3)

    last = slice(-_CHECKED_ROWS, None)
    expected = in_float64(block_with(norm.in_jax), cotangent[last], x[last], matrices, vectors)[1]
    for label, function in ("apitensor", norm.ours), ("XLA", float32_inside(norm.in_jax)):
        arguments = cotangent, x, matrices, vectors
        yield Contender(label, block_with(function), arguments, lambda x: relative_error(x[1][last], expected))


def cases() -> Iterator[Case]:
    for name, norm in _NORMS.items():
        for rows, width in _SHAPES:
            shape = HELD_OUT if (rows, width) == _HELD_OUT else f"{rows} × {width}"
            for with_gradient in False, True:
                arrays = 2 + norm.has_residual + (3 + norm.has_residual) * with_gradient
                yield Case(
                    f"{name}, {shape}, {'with gradient' if with_gradient else 'forward'}",
                    functools.partial(_alone, name, (rows, width), with_gradient),
                    _TOLERANCE,
                    bytes=arrays * rows * width * jnp.dtype(DTYPE).itemsize,
                )
        for rows in (32_768, 64) if ON_GPU else (1024,):
            contenders = functools.partial(_between_products, name, rows, 768)
            yield Case(f"{name} between products, {rows} rows", contenders, 2 * _TOLERANCE)
