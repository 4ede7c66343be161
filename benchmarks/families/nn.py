"""The functions of nn against XLA with float32 inside, torch.compile and Liger, and whole blocks against jax.nn.

The gradient is that of every operand for a given cotangent, with no forward result. Each function treats its columns
apart, so results are checked on a few whole columns, against the peer's formula in float64.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from apitensor import nn
from benchmarks.families.slices import random
from benchmarks.inputs.workloads import HELD_OUT, held_out
from benchmarks.measuring.harness import Case, Contender, installed, relative_error, to_torch, torch_on_this_device
from benchmarks.measuring.timing import ON_GPU
from benchmarks.models import nn_blocks
from benchmarks.models.nn_blocks import float32_inside, in_float64, plain_lstm, plain_swiglu

TOLERANCE = {"bfloat16": 8e-3, "float32": 2e-5}
REGULAR, AWKWARD = (16384, 8192) if ON_GPU else (2048, 2048), (16381, 8191)


class Function(NamedTuple):
    """In ``operands`` and ``results``, "x" is a matrix, "b" a row, and a digit the number of parts of the next one."""

    ours: Callable[..., Any]
    in_jax: Callable[..., Any]
    in_torch: Callable[..., Any]  # takes the module first
    operands: tuple[str, ...] = ("x",)
    results: tuple[str, ...] = ("x",)


def _biased(name: str, in_jax: Any = None, in_torch: Any = None, **options: Any) -> Function:
    return Function(
        lambda x, bias: getattr(nn, name)(x, bias=bias, **options),
        lambda x, bias: (in_jax or getattr(jax.nn, name))(x + bias),
        lambda t, x, bias: in_torch(t, x + bias) if in_torch else getattr(t.nn.functional, name)(x + bias),
        ("x", "b"),
    )


def _torch_lstm(t: Any, gates: Any, c: Any, bias: Any) -> tuple[Any, Any]:
    i, f, g, o = (gates + bias).chunk(4, -1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def _snake(lib: Any, x: Any, a: Any) -> Any:
    return x + a * lib.sin(x) ** 2


_gelu, _TWO = functools.partial(jax.nn.gelu, approximate=False), ("x", "x")
FUNCTIONS = {
    **{f"bias + {name}": _biased(name) for name in "relu relu6 elu sigmoid tanh silu mish softplus".split()},  # noqa: SIM905
    # jax.nn's has slope 1 at 0, where bfloat16 sums do land; apitensor's and PyTorch's have slope alpha.
    "bias + leaky_relu": _biased("leaky_relu", lambda x: jnp.where(x > 0, x, 0.01 * x)),
    "bias + squared_relu": _biased("squared_relu", lambda x: jax.nn.relu(x) ** 2, lambda t, x: x.relu().square()),
    "bias + gelu": _biased("gelu", _gelu),
    "bias + tanh gelu": _biased(
        "gelu", None, lambda t, x: t.nn.functional.gelu(x, approximate="tanh"), approximate=True
    ),
    "sigmoid": Function(nn.sigmoid, jax.nn.sigmoid, lambda t, x: x.sigmoid()),
    "tanh": Function(nn.tanh, jnp.tanh, lambda t, x: x.tanh()),
    "swiglu": Function(nn.swiglu, lambda g, u: jax.nn.silu(g) * u, lambda t, g, u: t.nn.functional.silu(g) * u, _TWO),
    "packed swiglu": Function(
        nn.swiglu, plain_swiglu, lambda t, x: t.nn.functional.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1], ("2x",)
    ),
    "geglu": Function(nn.geglu, lambda g, u: _gelu(g) * u, lambda t, g, u: t.nn.functional.gelu(g) * u, _TWO),
    "lstm_gates": Function(
        lambda g, c, b: nn.lstm_gates(g, c, bias=b), plain_lstm, _torch_lstm, ("4x", "x", "4b"), _TWO
    ),
    "dsigmoid": Function(
        nn.dsigmoid, lambda x: jax.nn.sigmoid(x) * (1 - jax.nn.sigmoid(x)), lambda t, x: x.sigmoid() * (1 - x.sigmoid())
    ),
    "dtanh": Function(nn.dtanh, lambda x: 1 - jnp.tanh(x) ** 2, lambda t, x: 1 - x.tanh() ** 2),
    "dmax": Function(
        lambda x: nn.dmax(x, 0.5), lambda x: (x > 0.5).astype(x.dtype), lambda t, x: (x > 0.5).to(x.dtype)
    ),
    "dmin": Function(
        lambda x: nn.dmin(x, 0.5), lambda x: (x < 0.5).astype(x.dtype), lambda t, x: (x < 0.5).to(x.dtype)
    ),
    "mse": Function(
        nn.mse, lambda a, b: ((a - b) ** 2).mean(0) / 2, lambda t, a, b: ((a - b) ** 2).mean(0) / 2, _TWO, ("b",)
    ),
    "dmse": Function(nn.dmse, jnp.subtract, lambda t, a, b: a - b, _TWO),
    "fuse": Function(nn.fuse(functools.partial(_snake, jnp)), functools.partial(_snake, jnp), _snake, ("x", "b")),
}
_AWKWARD_TOO = ("bias + gelu", "sigmoid", "swiglu", "packed swiglu", "lstm_gates", "mse")  # one of each layout
_WITHOUT_GRADIENT = ("dmax", "dmin", "dmse")  # It is 0, or the cotangent itself.


def _shapes(kinds: tuple[str, ...], rows: int, columns: int) -> list[tuple[int, ...]]:
    return [(*[rows] * (kind[-1] == "x"), int(kind[:-1] or 1) * columns) for kind in kinds]


@functools.lru_cache(maxsize=6)
def _array(shape: tuple[int, ...], dtype: str, seed: int) -> jax.Array:
    return random(shape, dtype, seed)


def _gradient(function: Callable[..., Any], count: int, vjp: Callable[..., Any]) -> Callable[..., Any]:
    """As a function of the ``count`` operands and then the cotangents."""

    def gradient(*arguments: Any) -> Any:
        cotangents = arguments[count:]
        return vjp(function, *arguments[:count])[1](cotangents if len(cotangents) > 1 else cotangents[0])

    return gradient


def _contenders(name: str, size: tuple[int, int], dtype: str, backward: bool, peers: bool) -> Iterator[Contender]:
    function, columns = FUNCTIONS[name], size[1]
    kinds = function.operands + function.results * backward
    arguments = [_array(shape, dtype, seed) for seed, shape in enumerate(_shapes(kinds, *size))]

    def directed(forward: Callable[..., Any], vjp: Callable[..., Any] = jax.vjp) -> Callable[..., Any]:
        return _gradient(forward, len(function.operands), vjp) if backward else forward

    def sample(x: Any) -> Any:
        return x[..., np.add.outer(np.arange(0, x.shape[-1], columns), [*range(0, columns, 1023), columns - 1]).ravel()]

    expected = jax.tree.leaves(in_float64(directed(function.in_jax), *map(sample, arguments)))

    def error(results: Any) -> float:
        return max(map(relative_error, map(sample, jax.tree.leaves(results)), expected))

    yield Contender("apitensor", directed(function.ours), arguments, error)
    if not peers:
        return
    yield Contender("XLA", directed(float32_inside(function.in_jax)), arguments, error)
    if ON_GPU and (torch := torch_on_this_device()):
        from torch.fx.experimental.proxy_tensor import make_fx

        def widened(*tensors: Any) -> Any:
            results = function.in_torch(torch, *(x.float() for x in tensors))
            return jax.tree.map(lambda x: x.to(tensors[0].dtype), results)

        tensors = to_torch(arguments)
        graph = make_fx(directed(widened, torch.func.vjp), tracing_mode="fake")(*tensors)
        torch.compiler.reset()  # or after a few graphs it would reach its limit of recompilations and run eagerly
        compiled = torch.compile(graph, dynamic=False, fullgraph=True)
        yield Contender("torch.compile", compiled, tensors, error, kind="torch")
        if name == "swiglu" and installed("liger_kernel"):
            yield Contender("Liger", _liger_swiglu(backward), to_torch(arguments), error, kind="torch")


def _liger_swiglu(backward: bool) -> Callable[..., Any]:
    """Its gradient overwrites the operands."""
    swiglu = installed("liger_kernel.ops.swiglu")
    return swiglu.swiglu_backward if backward else lambda gate, up: swiglu.swiglu_forward(gate, up)[2]


def cases() -> Iterator[Case]:
    for dtype in ("bfloat16", "float32") if ON_GPU else ("float32",):
        for rows, columns in (REGULAR, AWKWARD) if ON_GPU else (REGULAR,):
            awkward = (rows, columns) == AWKWARD  # These are read against apitensor's own rate on the regular size.
            for name in _AWKWARD_TOO if awkward else FUNCTIONS:
                function = FUNCTIONS[name]
                size = (rows, columns // 4 if name == "lstm_gates" else columns)
                for backward in (False,) if name in _WITHOUT_GRADIENT else (False, True):
                    moved = _shapes(function.operands * (1 + backward) + function.results, *size)
                    yield Case(
                        f"{name}{' (awkward)' * awkward}, {dtype}, {'gradient' if backward else 'forward'}",
                        functools.partial(_contenders, name, size, dtype, backward, not awkward),
                        TOLERANCE[dtype],
                        bytes=int(sum(map(np.prod, moved))) * jnp.dtype(dtype).itemsize,
                    )
    if ON_GPU:
        rows, columns = held_out("nn", range(8000, 30_000), range(2048, 8193, 256))
        contenders = functools.partial(_contenders, "bias + gelu", (rows, columns), "bfloat16", False, True)
        yield Case(f"bias + gelu, {HELD_OUT}", contenders, TOLERANCE["bfloat16"], bytes=4 * rows * columns)
    tolerance = 4e-2 if ON_GPU else 1e-4
    for rows in (16384, 512, 64) if ON_GPU else (64,):
        for kind in ("GELU", "SwiGLU"):
            yield Case(f"block: {kind} MLP, {rows} rows", functools.partial(nn_blocks.mlp, kind, rows), tolerance)
        yield Case(f"block: LSTM, {rows} rows", functools.partial(nn_blocks.lstm, rows), tolerance)
