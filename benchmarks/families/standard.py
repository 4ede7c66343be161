"""The namespace against `jax.numpy`: under `jit`, call by call, writing in place, in a first run, and at import."""

import functools
import itertools
import math
import multiprocessing
import operator
import tempfile
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import apitensor as xp
from benchmarks.inputs.workloads import HELD_OUT, held_out
from benchmarks.measuring.harness import Case, Contender, relative_error, to_float64
from benchmarks.measuring.timing import ON_GPU

BATCH, TOKENS, WIDTH, HEADS = (16, 1024, 1024, 16) if ON_GPU else (2, 256, 256, 4)
TOLERANCE = {"bfloat16": 2e-2, "float32": 2e-3 if ON_GPU else 1e-5}
WINDOW = 16
ROWS = np.array([3, 1], "int32")

# Each takes a namespace and two 16×16 matrices.
EAGER_CALLS: dict[str, Callable[[Any, Any, Any], Any]] = {
    "sin(a)": lambda space, a, b: space.sin(a),
    "add(a, b)": lambda space, a, b: space.add(a, b),
    "a + b": lambda space, a, b: a + b,
    "a * 2.0": lambda space, a, b: a * 2.0,
    "a / b": lambda space, a, b: a / b,
    "a @ b": lambda space, a, b: a @ b,
    "where(a > b, a, 0.0)": lambda space, a, b: space.where(a > b, a, 0.0),
    "sum(a, axis=0)": lambda space, a, b: space.sum(a, axis=0),
    "mean(a)": lambda space, a, b: space.mean(a),
    "sort(a)": lambda space, a, b: space.sort(a),
    "reshape(a, (-1,))": lambda space, a, b: space.reshape(a, (-1,)),
    "concat([a, b])": lambda space, a, b: space.concat([a, b]),
    "clip(a, 1.2, 1.8)": lambda space, a, b: space.clip(a, 1.2, 1.8),
    "take(a, rows, axis=0)": lambda space, a, b: space.take(a, ROWS, axis=0),
    "a[3, 2:9]": lambda space, a, b: a[3, 2:9],
    "a[3] + 1": lambda space, a, b: a[3] + 1,
    "a.T + 1": lambda space, a, b: a.T + 1,
    "zeros((16, 16))": lambda space, a, b: space.zeros((16, 16)),
}
NAMESPACES = {"apitensor": xp, "jax.numpy": jnp}


def transformer_block(space: Any, x: Any, weights: list[Any]) -> Any:
    """Causal attention and a GELU network, each after a layer norm, in the standard's functions only."""
    attend, project, expand, contract = weights
    batch, tokens, width = x.shape

    def normalise(x: Any) -> Any:
        return (x - space.mean(x, axis=-1, keepdims=True)) / space.sqrt(space.var(x, axis=-1, keepdims=True) + 1e-5)

    heads = space.reshape(normalise(x) @ attend, (batch, tokens, 3, HEADS, -1))
    queries, keys, values = (space.permute_dims(heads[:, :, part, ...], (0, 2, 1, 3)) for part in range(3))
    positions = space.arange(tokens)
    scores = space.where(positions[:, None] >= positions, queries @ keys.mT / math.sqrt(width // HEADS), -math.inf)
    scores = space.exp(scores - space.max(scores, axis=-1, keepdims=True))
    mixed = (scores / space.sum(scores, axis=-1, keepdims=True)) @ values
    x = x + space.reshape(space.permute_dims(mixed, (0, 2, 1, 3)), x.shape) @ project
    hidden = normalise(x) @ expand
    return x + (0.5 * hidden * (1 + space.tanh(0.7978845608 * (hidden + 0.044715 * hidden**3)))) @ contract


def _transformers(tokens: int, dtype: str) -> Iterator[Contender]:
    rng = np.random.default_rng(0)
    shapes = [(WIDTH, 3 * WIDTH), (WIDTH, WIDTH), (WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH)]
    weights = [jnp.asarray(rng.standard_normal(shape, "float32") / shape[0] ** 0.5, dtype) for shape in shapes]
    x = jnp.asarray(rng.standard_normal((BATCH, tokens, WIDTH), "float32"), dtype)
    checked = np.s_[:1, :128]  # attention is causal, so the first tokens need no others
    expected = transformer_block(np, to_float64(x[checked]), [to_float64(weight) for weight in weights])
    for name, space in NAMESPACES.items():
        arguments = jax.tree.map(space.asarray, (x, weights))
        block = functools.partial(transformer_block, space)
        yield Contender(name, block, arguments, lambda result: relative_error(result[checked], expected))


def _transformer_flops(tokens: int) -> int:
    return BATCH * tokens * WIDTH * (24 * WIDTH + 4 * tokens)


def _eager_calls(call: Callable[[Any, Any, Any], Any]) -> Iterator[Contender]:
    a, b = np.random.default_rng(0).uniform(1, 2, (2, 16, 16)).astype("float32")
    error = functools.partial(relative_error, expected=call(np, to_float64(a), to_float64(b)))
    for name, space in NAMESPACES.items():
        yield Contender(name, call, (space, space.asarray(a), space.asarray(b)), error, "host")


class _Unexported(types.SimpleNamespace):
    """Lets the clock wait for an `Array` without flattening it, after which the next write would copy."""

    def __init__(self, x: xp.Array) -> None:
        super().__init__(x=x, block_until_ready=x.block_until_ready)


def _writes(side: int) -> Iterator[Contender]:
    """Each call writes at a new place. The error is that of the first write: in its window, and anywhere else."""
    patch = np.arange(WINDOW**2, dtype="float32").reshape(WINDOW, WINDOW)

    def windows() -> Iterator[tuple[slice, slice]]:
        starts = itertools.cycle(range(1, side - WINDOW, 97))
        return (np.s_[start : start + WINDOW, start : start + WINDOW] for start in starts)

    def error(x: Any) -> float:
        return relative_error(x[next(windows())], to_float64(patch)) + abs(float(x.sum()) / float(patch.sum()) - 1)

    def assign(x: xp.Array, places: Iterator[Any], value: xp.Array) -> _Unexported:
        x[next(places)] = value
        return _Unexported(x)

    def replace(held: list[jax.Array], places: Iterator[Any], value: jax.Array) -> jax.Array:
        held[0] = held[0].at[next(places)].set(value)
        return held[0]

    arguments = xp.zeros((side, side)), windows(), xp.asarray(patch)
    yield Contender("apitensor", assign, arguments, lambda result: error(result.x), "host")
    yield Contender("jax.numpy", replace, ([jnp.zeros((side, side))], windows(), jnp.asarray(patch)), error, "host")


def _accumulations() -> Iterator[Contender]:
    expected = np.zeros((16, 16))
    expected[1:3] = 1

    def in_place(x: xp.Array) -> _Unexported:
        x[1:3] += 1
        return _Unexported(x)

    yield Contender("apitensor", in_place, (xp.zeros((16, 16)),), lambda held: relative_error(held.x, expected), "host")
    error = functools.partial(relative_error, expected=expected)
    yield Contender("jax.numpy", lambda x: x.at[1:3].add(1), (jnp.zeros((16, 16)),), error, "host")


# Each writes 1 into element (i, 3) of a square array.
ELEMENT_WRITES: dict[str, Callable[[xp.Array, int], None]] = {
    "apitensor": lambda x, i: operator.setitem(x, (i, 3), 1),
    "apitensor, through a row": lambda x, i: operator.setitem(x[i], 3, 1),
    "apitensor, through a transpose": lambda x, i: operator.setitem(x.T, (3, i), 1),
    "apitensor, through a reshape": lambda x, i: operator.setitem(xp.reshape(x, (-1,)), i * len(x) + 3, 1),
}


def _element_writes(side: int) -> Iterator[Contender]:
    """Each call makes its view anew, and writes at a new place."""

    def assign(write: Callable[[xp.Array, int], None], x: xp.Array, rows: Iterator[int]) -> _Unexported:
        write(x, next(rows))
        return _Unexported(x)

    def error(held: _Unexported) -> float:
        return abs(float(held.x[1, 3]) - 1) + abs(float(held.x.sum()) - 1)

    for name, write in ELEMENT_WRITES.items():
        yield Contender(
            name, assign, (write, xp.zeros((side, side)), itertools.cycle(range(1, side, 97))), error, "host"
        )


def factorise(space: Any, a: Any) -> Any:
    """LU with row pivoting, in place. Each step works on windows of a new size."""
    for k in range(len(a) - 1):
        pivot = k + int(space.argmax(space.abs(a[k:, k])))
        a[[k, pivot]] = a[[pivot, k]]
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= a[k + 1 :, k, None] * a[k, None, k + 1 :]
    return a


def _first_factorisations(side: int) -> Iterator[Contender]:
    """Nearly all of the time is compiling, so the row's name gives the number of programs."""
    matrix = np.random.default_rng(0).standard_normal((side, side), "float32")
    events: list[str] = []

    def record(event: str, seconds: float, **_: Any) -> None:
        events.append(event)

    def first_run() -> xp.Array:
        jax.clear_caches()
        return factorise(xp, xp.asarray(matrix))

    jax.monitoring.register_event_duration_secs_listener(record)
    first_run()
    jax.monitoring.unregister_event_duration_listener(record)
    count = sum(event.endswith("backend_compile_duration") for event in events)
    error = functools.partial(relative_error, expected=factorise(np, to_float64(matrix)))
    yield Contender(f"apitensor, {count} compilations", first_run, (), error, "host")


def _imports() -> Iterator[Contender]:
    """Each import runs in a fork of a process that has imported JAX, so the second row is the cost of the fork."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["jax"])

    def import_in_fork(module: str, cache: str) -> int | None:
        # An installed package has its bytecode, which a checkout may lack.
        script = f"import sys; sys.pycache_prefix, sys.dont_write_bytecode = {cache!r}, False; import {module}"
        process = context.Process(target=exec, args=(script, {}))
        process.start()
        process.join()
        return process.exitcode

    with tempfile.TemporaryDirectory() as cache:
        for module in ("apitensor", "jax"):
            yield Contender(module, import_in_fork, (module, cache), abs, "host")


def cases() -> Iterator[Case]:
    blocks = [(TOKENS, "float32", ""), (TOKENS, "bfloat16", ""), (TOKENS - 3, "bfloat16", "")]
    if ON_GPU:
        blocks.append((held_out("standard", range(256, 1024))[0], "bfloat16", f", {HELD_OUT}"))
    for tokens, dtype, note in blocks:
        contenders = functools.partial(_transformers, tokens, dtype)
        name = f"transformer block, {tokens} tokens, {dtype}{note}"
        yield Case(name, contenders, TOLERANCE[dtype], flops=_transformer_flops(tokens))
    for name, call in EAGER_CALLS.items():
        yield Case(f"eager {name}", functools.partial(_eager_calls, call), TOLERANCE["float32"])
    yield Case("eager a[1:3] += 1", _accumulations, 0)
    yield Case("eager write of one element into 1 GiB", functools.partial(_element_writes, 16384), 0)
    yield Case("eager LU of 64×64, first run", functools.partial(_first_factorisations, 64), 1e-4)
    for side in (16384, 16381):
        yield Case(f"eager 16×16 write into {side}×{side} float32", functools.partial(_writes, side), 0)
    yield Case("import, after jax", _imports, 0)
