"""NumPy programs under `xp.jit` and `xp.loop`, beside CuPy and `torch.compile`, or on a CPU beside NumPy.

Times are for whole calls, the wait for the device included. Stencils are checked against NumPy in float64, in two
opposite corners. Set ``TORCH_COMPILE_DISABLE=1`` to leave out `torch.compile`, which takes most of the time.
"""

import functools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import apitensor as xp
from benchmarks.families.slices import random
from benchmarks.inputs.numpy_programs import STENCILS, diffusion, lu
from benchmarks.inputs.workloads import HELD_OUT, held_out
from benchmarks.measuring.harness import (
    Case,
    Contender,
    installed,
    relative_error,
    to_float64,
    to_torch,
    torch_on_this_device,
)
from benchmarks.measuring.timing import ON_GPU

_STEPS, _SMALL_STEPS = (20, 200) if ON_GPU else (4, 200)
_WARM_UP_STEPS = 300  # An eager call that keeps coming gets a program of its own, which is not to be timed compiling.
_SMALL, _LU_SIDE, _GIBIBYTE = (256, 256), 512, (2**14, 2**14)
_CHECKED = 16  # elements along each axis of a corner
_ON_CPU = {2: (2304, 2304), 3: (176, 176, 176)}

Program = Callable[..., None]
Error = Callable[[Sequence[Any]], float]


def _on_host(x: Any) -> np.ndarray:
    return to_float64(x.get() if type(x).__module__.startswith("cupy") else x)


def _error_in_corners(program: Program, arrays: Sequence[jax.Array], steps: int) -> Error:
    """A step reaches two elements far, so the cut edges of a larger corner never reach the part that is compared."""
    side, expected = _CHECKED + 2 * steps + 2, []
    for larger, compared in ((np.s_[:side], np.s_[:_CHECKED]), (np.s_[-side:], np.s_[-_CHECKED:])):
        corners = [to_float64(x[(larger,) * x.ndim]) for x in arrays]
        _repeat(program, steps, *corners)
        key = (compared,) * arrays[0].ndim
        expected += [(place, key, corner[key]) for place, corner in enumerate(corners)]
    return lambda results: max(relative_error(_on_host(results[i][key]), wanted) for i, key, wanted in expected)


def _repeat(program: Program, steps: int, *arrays: Any) -> None:
    for _ in range(steps):
        program(*arrays)


def _in_place(name: str, run: Program, arrays: Sequence[Any], wait: Callable[[], Any], error: Error) -> Contender:
    """It gives the harness nothing to wait for: that would export an `Array`, and the next write would copy it."""

    def call() -> None:
        run(*arrays)
        wait()

    return Contender(name, call, (), lambda _: error(arrays), "host")


def _ours(name: str, run: Program, arrays: Sequence[jax.Array], error: Error) -> Contender:
    handles = [xp.asarray(x) for x in arrays]
    return _in_place(name, run, handles, handles[0].block_until_ready, error)


def _uncompiled(run: Program, arrays: Sequence[jax.Array], error: Error) -> Iterator[Contender]:
    if not ON_GPU:
        yield _in_place("NumPy", run, list(map(np.array, arrays)), lambda: None, error)
    elif cupy := installed("cupy"):
        copies = [cupy.from_dlpack(x.block_until_ready()).copy() for x in arrays]
        yield _in_place("CuPy", run, copies, cupy.cuda.Device().synchronize, error)


def _inputs(program: Program, shape: tuple[int, ...]) -> list[jax.Array]:
    return [random(shape, "float32", seed) for seed in range(program.__code__.co_argcount)]


def _stencil_contenders(program: Program, shape: tuple[int, ...], steps: int) -> Iterator[Contender]:
    arrays = _inputs(program, shape)
    error = _error_in_corners(program, arrays, steps)

    @xp.jit
    def ours(*arrays: xp.Array) -> None:
        xp.loop(0, steps)(lambda _: program(*arrays))

    def through_xla(*arrays: xp.Array) -> None:
        with xp.implementation("xla"):
            ours(*arrays)

    yield _ours("apitensor", ours, arrays, error)
    if ON_GPU:
        yield _ours("apitensor, XLA", through_xla, arrays, error)
    yield from _uncompiled(functools.partial(_repeat, program, steps), arrays, error)
    if not os.environ.get("TORCH_COMPILE_DISABLE") and (torch := torch_on_this_device()):
        run = functools.partial(_repeat, torch.compile(program, dynamic=False), steps)
        yield _in_place("torch.compile", run, to_torch(arrays), torch.cuda.synchronize if ON_GPU else tuple, error)


def _eager_contenders() -> Iterator[Contender]:
    arrays = _inputs(diffusion, _SMALL)
    error = _error_in_corners(diffusion, arrays, _STEPS)
    run = functools.partial(_repeat, diffusion, _STEPS)
    _repeat(diffusion, _WARM_UP_STEPS, *map(xp.asarray, arrays))
    yield _ours("apitensor", run, arrays, error)
    yield from _uncompiled(run, arrays, error)

    # The same ten programs for each step with nothing around them, which is the least that eager JAX can take.
    first = jax.jit(lambda x: x[:-2, 1:-1] + x[2:, 1:-1])
    second, third = jax.jit(lambda y, x: y + x[1:-1, :-2]), jax.jit(lambda y, x: y + x[1:-1, 2:])
    scale, store = jax.jit(lambda y: 0.25 * y), jax.jit(lambda x, y: x.at[1:-1, 1:-1].set(y), donate_argnums=0)
    grids = list(map(jnp.copy, arrays))

    def bare(*_: jax.Array) -> None:
        for source in (0, 1) * _STEPS:
            x = grids[source]
            grids[1 - source] = store(grids[1 - source], scale(third(second(first(x), x), x)))

    yield _in_place("JAX's dispatch alone", bare, grids, lambda: grids[0].block_until_ready(), error)


def _row_contenders() -> Iterator[Contender]:
    def error(arrays: Sequence[Any]) -> float:
        return relative_error(arrays[0][6:9, -1], np.array([0.0, 1.0, 0.0]))

    @xp.jit
    def write(x: xp.Array, row: int) -> None:
        x[row] += 1

    yield _ours("apitensor", lambda x: write(x, 7), [jnp.zeros(_GIBIBYTE, "float32")], error)
    held = [jnp.zeros(_GIBIBYTE, "float32")]
    donating = jax.jit(lambda x, row: x.at[row].add(1), donate_argnums=0)

    def replace(x: jax.Array) -> None:
        held[0] = donating(x, 7)

    yield _in_place("jax.jit, donated", replace, held, lambda: held[0].block_until_ready(), error)


@xp.jit
def _masked_lu(a: xp.Array) -> xp.Array:
    @xp.loop(0, len(a))
    def _(k: xp.Array) -> None:
        later = xp.arange(len(a)) > k
        a[later, k] /= a[k, k]
        rest = later[:, None] & later
        a[rest] -= xp.outer(a[:, k], a[k])[rest]

    return a


def _lu_contenders() -> Iterator[Contender]:
    a = random((_LU_SIDE, _LU_SIDE), "float32") + _LU_SIDE * jnp.eye(_LU_SIDE, dtype="float32")
    lu(expected := to_float64(a))

    def error(arrays: Sequence[Any]) -> float:
        return relative_error(_on_host(arrays[0]), expected)

    yield Contender("apitensor", _masked_lu, [xp.asarray(a)], lambda result: error([result]))

    def from_the_start(factors: Any, matrix: Any) -> None:
        factors[...] = matrix
        lu(factors)

    yield from _uncompiled(from_the_start, [a, a], error)


def _stencil(program: Program, shape: tuple[int, ...], note: str = "") -> Case:
    name, moved = program.__name__.replace("_", " "), _STEPS * STENCILS[program][1] * math.prod(shape) * 4
    contenders = functools.partial(_stencil_contenders, program, shape, _STEPS)
    return Case(f"{_STEPS} steps of {name}{note}", contenders, 1e-5, bytes=moved)


def cases() -> Iterator[Case]:
    for program, (shape, _) in STENCILS.items():
        yield _stencil(program, shape if ON_GPU else _ON_CPU[len(shape)])
    small = functools.partial(_stencil_contenders, diffusion, _SMALL, _SMALL_STEPS)
    yield Case(f"{_SMALL_STEPS} steps of diffusion, 256×256", small, 1e-5)
    yield Case(f"{_STEPS} eager steps of diffusion, 256×256", _eager_contenders, 1e-5)
    yield Case("a call that writes one row of 1 GiB", _row_contenders, 0)
    yield Case(f"LU of {_LU_SIDE}×{_LU_SIDE} with masks", _lu_contenders, 1e-5)
    if ON_GPU:
        shape = tuple(held_out("compiled", range(5000, 9000), range(5000, 9000)))
        yield _stencil(diffusion, shape, f", {HELD_OUT}")
