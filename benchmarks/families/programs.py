"""Activations and windows among other operations, against the same programs on jax.nn and jax.numpy.

XLA fuses such a program into a pass or two, and cannot fuse across a kernel, so these show whether "auto" chooses well.
"With gradient" is the result and then the gradient of every operand. Results are checked against float32.
"""

import functools
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp

from apitensor import nn, slices
from benchmarks.families.slices import random
from benchmarks.inputs.workloads import HELD_OUT, held_out
from benchmarks.measuring.harness import Case, Contender, and_gradient
from benchmarks.measuring.timing import ON_GPU

_SHAPE, _DTYPE = ((8192, 8192), "bfloat16") if ON_GPU else ((1024, 1024), "float32")
_TOLERANCE = 2e-2 if ON_GPU else 1e-4


_OURS = SimpleNamespace(
    **{name: getattr(nn, name) for name in nn.__all__},
    product_of_windows=lambda a, c: slices.multiply(slices.view(a)[1:, 3:], slices.view(c)[:-1, :-3]),
)
_PLAIN = SimpleNamespace(
    **{name: getattr(jax.nn, name) for name in ("relu", "sigmoid", "silu", "softplus")},
    tanh=lambda x, bias: jnp.tanh(x + bias),
    gelu=lambda x, bias=0: jax.nn.gelu(x + bias, approximate=False),
    swiglu=lambda gate, up: jax.nn.silu(gate) * up,
    product_of_windows=lambda a, c: a[1:, 3:] * c[:-1, :-3],
)


def _normalised(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.square(x.astype(jnp.float32)).mean(-1, keepdims=True)).astype(x.dtype)


# Each takes the library, and then a matrix for each "x" and a row for each "b".
PROGRAMS: dict[str, tuple[str, Callable[..., jax.Array]]] = {
    "silu between two operations": ("xx", lambda f, a, c: c + 2 * f.silu(a * c)),
    "relu before a sum": ("x", lambda f, a: f.relu(a).sum()),
    "softplus before a mean": ("xx", lambda f, a, c: f.softplus(a - c).mean()),
    "sigmoid before sums of rows": ("xx", lambda f, a, c: (f.sigmoid(a) * c).sum(-1)),
    "gelu after a normalisation": ("x", lambda f, a: f.gelu(_normalised(a))),
    "bias + tanh after a normalisation": ("xb", lambda f, a, b: f.tanh(_normalised(a), bias=b)),
    "bias + gelu on a residual branch": ("xxb", lambda f, a, c, b: c + f.gelu(a, bias=b)),
    "swiglu on a residual branch": ("xx", lambda f, a, c: c + f.swiglu(a, 2 * c)),
    "windows that feed a sum": ("xx", lambda f, a, c: jnp.abs(f.product_of_windows(a, c)).sum()),
}


@jax.jit
def _distance(actual: jax.Array, expected: jax.Array) -> jax.Array:
    return jnp.linalg.vector_norm(actual - expected) / jnp.linalg.vector_norm(expected)


def _contenders(name: str, shape: tuple[int, int], with_gradient: bool) -> Iterator[Contender]:
    kinds, program = PROGRAMS[name]
    arguments = [random(shape[kind == "b" :], _DTYPE, seed) for seed, kind in enumerate(kinds)]
    ours, plain = (functools.partial(program, library) for library in (_OURS, _PLAIN))
    if with_gradient:
        arguments.insert(0, random(jax.eval_shape(plain, *arguments).shape, _DTYPE, len(kinds)))
        ours, plain = (and_gradient(function, len(kinds)) for function in (ours, plain))
    in_float32 = jax.jit(lambda *arguments: plain(*(x.astype(jnp.float32) for x in arguments)))

    def error(results: Any) -> float:
        return float(jnp.stack(jax.tree.leaves(jax.tree.map(_distance, results, in_float32(*arguments)))).max())

    yield Contender("apitensor", ours, arguments, error)
    yield Contender("jax.nn" if "windows" not in name else "jax.numpy", plain, arguments, error)


def cases() -> Iterator[Case]:
    for name in PROGRAMS:
        for with_gradient in (False, True):
            title = f"{name}, {'with gradient' if with_gradient else 'forward'}"
            yield Case(title, functools.partial(_contenders, name, _SHAPE, with_gradient), _TOLERANCE)
    if ON_GPU:
        place, rows, columns = held_out("programs", range(len(PROGRAMS)), range(4000, 16_000), range(2048, 8193, 256))
        name = list(PROGRAMS)[place]
        yield Case(f"{HELD_OUT}: {name}", functools.partial(_contenders, name, (rows, columns), True), _TOLERANCE)
