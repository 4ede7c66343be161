"""Whole blocks, in which a kernel keeps XLA from fusing across it: the loss and gradients of an MLP and of an LSTM."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from apitensor import nn
from benchmarks.families.slices import random, through_the_kernels
from benchmarks.measuring.harness import Contender, relative_error, to_float64
from benchmarks.measuring.timing import ON_GPU

DTYPE = "bfloat16" if ON_GPU else "float32"
WIDTH, HIDDEN = 1024, 8192
STEPS, LSTM_INPUTS, LSTM_HIDDEN = 128, 64, 512
_WIDENED = "jax.nn, float32 inside"


def in_float64(function: Callable[..., Any], *arguments: Any) -> Any:
    """A reference, computed on the CPU."""
    arguments = jax.tree.map(to_float64, arguments)
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        return jax.tree.map(np.asarray, jax.jit(function)(*arguments))


def float32_inside(function: Callable[..., Any]) -> Callable[..., Any]:
    def widened(*arguments: jax.Array) -> Any:
        results = function(*(x.astype(jnp.float32) for x in arguments))
        return jax.tree.map(lambda x: x.astype(arguments[0].dtype), results)

    return widened


def plain_lstm(gates: jax.Array, c: jax.Array, bias: jax.Array) -> tuple[jax.Array, jax.Array]:
    i, f, g, o = jnp.split(gates + bias, 4, -1)
    c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
    return jax.nn.sigmoid(o) * jnp.tanh(c), c


def plain_swiglu(x: jax.Array, bias: Any = 0) -> jax.Array:
    gate, up = jnp.split(x + bias, 2, -1)
    return jax.nn.silu(gate) * up


def _variants(ours: Callable[..., Any], plain: Callable[..., Any], rows: int) -> dict[str, Callable[..., Any]]:
    variants = {"apitensor": ours, "jax.nn": plain}
    if ON_GPU:
        variants[_WIDENED] = float32_inside(plain)
    if ON_GPU and rows < WIDTH:  # where "auto" may choose XLA
        variants["apitensor, kernel"] = through_the_kernels(ours)
    return variants


_MLPS = {
    "GELU": (lambda x, bias: nn.gelu(x, bias=bias), lambda x, bias: jax.nn.gelu(x + bias, approximate=False), 1),
    "SwiGLU": (lambda x, bias: nn.swiglu(x, bias=bias), plain_swiglu, 2),
}


def mlp(kind: str, rows: int) -> Iterator[Contender]:
    ours, plain, parts = _MLPS[kind]
    x, cotangent = (random((rows, WIDTH), DTYPE, seed) for seed in (0, 1))
    shapes = [(WIDTH, parts * HIDDEN), (parts * HIDDEN,), (HIDDEN, WIDTH)]
    params = [random(shape, DTYPE, seed) / 32 for seed, shape in enumerate(shapes, 2)]

    def step_with(activation: Callable[..., Any]) -> Callable[..., Any]:
        def loss(params: Any, x: jax.Array, cotangent: jax.Array) -> jax.Array:
            return jnp.vdot(activation(x @ params[0], params[1]) @ params[2], cotangent)

        return jax.value_and_grad(loss)

    def of_a_few_units(params: Any) -> list[Any]:
        """The loss is linear in the output, so a hidden unit's gradients depend on no other unit."""
        units = np.arange(0, parts * HIDDEN, HIDDEN // 4)
        return [params[0][:, units], params[1][units], params[2][units[:4]]]

    expected = in_float64(step_with(plain), of_a_few_units(params), x, cotangent)[1]

    def error(result: Any) -> float:
        return max(map(relative_error, of_a_few_units(result[1]), expected))

    for name, activation in _variants(ours, plain, rows).items():
        yield Contender(name, step_with(activation), (params, x, cotangent), error)


def lstm(rows: int) -> Iterator[Contender]:
    xs, c = random((STEPS, rows, LSTM_INPUTS), DTYPE), random((rows, LSTM_HIDDEN), DTYPE, 1)
    params = [random((LSTM_INPUTS + LSTM_HIDDEN, 4 * LSTM_HIDDEN), DTYPE, 2) / 32, random((4 * LSTM_HIDDEN,), DTYPE, 3)]

    def step_with(cell: Callable[..., Any]) -> Callable[..., Any]:
        def loss(params: Any, c: jax.Array, xs: jax.Array) -> jax.Array:
            def advance(state: Any, x: jax.Array) -> Any:
                state = cell(jnp.concatenate([x, state[0]], 1) @ params[0], state[1], params[1])
                return state, state[0]

            return lax.scan(advance, (jnp.zeros_like(c), c), xs)[1].sum(dtype=jnp.result_type(c, jnp.float32))

        return jax.value_and_grad(loss, (0, 1))

    # Rows are independent, so the gradient of the first state is checked on two of them.
    expected = in_float64(lambda *arguments: step_with(plain_lstm)(*arguments)[1][1], params, c[-2:], xs[:, -2:])
    cells = _variants(lambda gates, c, bias: nn.lstm_gates(gates, c, bias=bias), plain_lstm, rows)
    if rows > WIDTH:
        del cells[_WIDENED]  # What it keeps for the gradient does not fit into 80 GB.
    for name, cell in cells.items():
        yield Contender(name, step_with(cell), (params, c, xs), lambda x: relative_error(x[1][1][-2:], expected))
