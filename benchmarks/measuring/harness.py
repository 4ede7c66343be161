"""What a benchmark is made of, and how one is measured."""

import dataclasses
import importlib
import importlib.util
import os
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.measuring.timing import ON_GPU, Timing, time_host, time_jax, time_torch

# Inputs are copied until they add up to several times the L2 cache, and calls take the copies in turn.
_BYTES_IN_ROTATION = 2**28
_MOST_COPIES = 4


@dataclasses.dataclass(frozen=True)
class Contender:
    """One way to do a case's work, as ``function(*arguments)``.

    ``error`` takes its result and gives the distance from the float64 reference. ``kind`` says how it is run:
    ``"jit"`` compiles it with JAX, ``"torch"`` calls PyTorch, and ``"host"`` calls it as it is and takes the wall time.
    With ``donate``, that many leading arguments are donated, and replaced for the next call by the result, or by its
    first entries if there are several.
    """

    name: str
    function: Callable[..., Any]
    arguments: Sequence[Any]
    error: Callable[[Any], float]
    kind: str = "jit"
    donate: int = 0


@dataclasses.dataclass(frozen=True)
class Case:
    """One piece of work. apitensor is the first contender; each is made only when its turn comes."""

    name: str
    contenders: Callable[[], Iterable[Contender]]
    tolerance: float
    bytes: int = 0  # that the operation must move
    flops: int = 0  # given where arithmetic is the limit


@dataclasses.dataclass(frozen=True)
class Ceilings:
    bytes_per_second: float
    flops_per_second: float


@dataclasses.dataclass(frozen=True)
class Result:
    contender: str
    seconds: float
    host_seconds: float
    rate: float  # FLOP/s if `in_flops`, else bytes/s
    in_flops: bool
    share_of_ceiling: float
    temporary_bytes: int | None
    compile_seconds: float | None
    error: float
    right: bool


def installed(package: str) -> Any:
    """A peer's module, or None."""
    with mock.patch.dict(os.environ):  # jax-triton would empty TRITON_CACHE_DIR, without which the other peers fail.
        return importlib.import_module(package) if importlib.util.find_spec(package) else None


def torch_on_this_device() -> Any:
    torch = installed("torch")
    return torch if torch and (torch.cuda.is_available() or not ON_GPU) else None


def to_torch(tree: Any) -> Any:
    return jax.tree.map(lambda x: installed("torch").from_dlpack(jax.block_until_ready(x)).clone(), tree)


def and_gradient(function: Callable[..., Any], count: int = 1, kind: str = "jit") -> Callable[..., Any]:
    """Takes a cotangent and the function's arguments. Gives the result, and the gradients of the first ``count``."""

    def in_jax(cotangent: Any, *arguments: Any) -> Any:
        result, pull_back = jax.vjp(lambda *moving: function(*moving, *arguments[count:]), *arguments[:count])
        return result, *pull_back(cotangent.astype(result.dtype))

    def in_torch(cotangent: Any, *arguments: Any) -> Any:
        moving = [x.detach().requires_grad_() for x in arguments[:count]]
        result = function(*moving, *arguments[count:])
        return result, *installed("torch").autograd.grad(result, moving, cotangent)

    return in_jax if kind == "jit" else in_torch


def to_float64(x: Any) -> np.ndarray:
    return x.detach().double().cpu().numpy() if hasattr(x, "detach") else np.asarray(x).astype(np.float64)


def relative_error(actual: Any, expected: np.ndarray) -> float:
    """The norm of the difference over the norm of what is expected; NaN becomes infinity."""
    distance = np.linalg.norm((to_float64(actual) - expected).ravel()) / (np.linalg.norm(expected.ravel()) or 1)
    return float(np.nan_to_num(distance, nan=np.inf, posinf=np.inf))


def measure_ceilings() -> Ceilings:
    """A 1 GiB ``x + 1``, and a product of 8192² bfloat16 matrices (on a CPU, of 2048² float32 ones)."""
    x = jnp.arange(2**28, dtype=jnp.float32)
    copy = time_jax(jax.jit(lambda x: x + 1, donate_argnums=0), [[x]], donate=1)
    side, dtype = (8192, jnp.bfloat16) if ON_GPU else (2048, jnp.float32)
    a = jax.random.normal(jax.random.key(0), (side, side), dtype)
    product = time_jax(jax.jit(jnp.matmul), [[a, a]], donate=0)
    return Ceilings(2 * 2**30 / copy.seconds, 2 * side**3 / product.seconds)


def measure(case: Case, ceilings: Ceilings) -> list[Result]:
    results = []
    for contender in case.contenders():
        timing, error, temporary_bytes, compile_seconds = _RUNNERS[contender.kind](contender)
        rate = (case.flops or case.bytes) / timing.seconds
        share = rate / (ceilings.flops_per_second if case.flops else ceilings.bytes_per_second)
        figures = (rate, bool(case.flops), share, temporary_bytes, compile_seconds, error, error <= case.tolerance)
        results.append(Result(contender.name, *timing, *figures))
    return results


def _rotation(arguments: Sequence[Any], copy: Callable[[Any], Any]) -> list[list[Any]]:
    size = sum(getattr(x, "nbytes", 0) for x in jax.tree.leaves(arguments))
    copies = min(_MOST_COPIES, -(-_BYTES_IN_ROTATION // max(size, 1)))
    return [list(arguments)] + [jax.tree.map(copy, list(arguments)) for _ in range(copies - 1)]


def _run_jit(contender: Contender) -> tuple[Timing, float, int, float]:
    function = jax.jit(contender.function, donate_argnums=tuple(range(contender.donate)))
    start = time.perf_counter()
    compiled = function.lower(*contender.arguments).compile()
    compile_seconds = time.perf_counter() - start

    def fresh() -> list[Any]:
        donated, kept = contender.arguments[: contender.donate], contender.arguments[contender.donate :]
        return [*jax.tree.map(jnp.copy, donated), *kept]

    error = contender.error(function(*fresh()))
    timing = time_jax(function, _rotation(fresh(), jnp.copy), contender.donate)
    return timing, error, compiled.memory_analysis().temp_size_in_bytes, compile_seconds


def _run_torch(contender: Contender) -> tuple[Timing, float, None, None]:
    error = contender.error(contender.function(*contender.arguments))
    timing = time_torch(contender.function, _rotation(contender.arguments, lambda x: x.clone()))
    if ON_GPU:
        installed("torch").cuda.empty_cache()
    return timing, error, None, None


def _run_host(contender: Contender) -> tuple[Timing, float, None, None]:
    error = contender.error(contender.function(*contender.arguments))
    return time_host(lambda: contender.function(*contender.arguments)), error, None, None


_RUNNERS: dict[str, Callable[[Contender], Any]] = {"jit": _run_jit, "torch": _run_torch, "host": _run_host}
