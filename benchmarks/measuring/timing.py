"""Clocks. On a GPU, calls queue up behind a delay, so that the device's time is measured apart from the host's."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

ON_GPU = jax.default_backend() == "gpu"

_QUEUED_CALLS = 24  # JAX lets 32 programs be in flight.
_REPEATS = 5
_SECONDS_PER_REPEAT = 0.1


class Timing(NamedTuple):
    seconds: float  # for each call: on the device if there is one, else in all
    host_seconds: float  # until each call returns


def _medians(timings: list[Timing]) -> Timing:
    return Timing(*map(statistics.median, zip(*timings, strict=True)))


def _take_turns(call: Callable[[], Any], count: int) -> tuple[Any, float]:
    """The last result, and the host's time for each call."""
    start = time.perf_counter()
    for _ in range(count):
        result = call()
    return result, (time.perf_counter() - start) / count


def time_host(call: Callable[[], Any]) -> Timing:
    """Wall time for each call, the wait for the last result included."""

    def repeat(count: int) -> Timing:
        start = time.perf_counter()
        result, host_seconds = _take_turns(call, count)
        jax.block_until_ready(result)
        return Timing((time.perf_counter() - start) / count, host_seconds)

    repeat(1)
    count = max(1, round(_SECONDS_PER_REPEAT / repeat(1).seconds))
    return _medians([repeat(count) for _ in range(_REPEATS)])


def _time_queued(call: Callable[[], Any], repeat: Callable[[int, float], Timing], wait: Callable[[Any], Any]) -> Timing:
    """``repeat(count, delay)`` times ``count`` calls queued behind ``delay`` seconds of other work."""
    wait(_take_turns(call, 4)[0])
    start = time.perf_counter()
    result, host_seconds = _take_turns(call, 2)
    wait(result)
    count = min(_QUEUED_CALLS, max(2, round(2 * _SECONDS_PER_REPEAT / (time.perf_counter() - start))))
    return _medians([repeat(count, 2e-3 + 2 * count * host_seconds) for _ in range(_REPEATS)])


@functools.cache
def _queue_programs() -> tuple[Callable[[], jax.Array], Callable[[int], jax.Array]]:
    """Stand-ins for CUDA's events and for a sleep on the device, neither of which JAX has.

    The first gives the time at which its turn came, in nanoseconds modulo 2³². The second takes that many nanoseconds.
    Mosaic's profiler would count kernels alone, and leave out copies and the gaps between launches.
    """
    from apitensor.pallas.gpu.ptx.assembly import inline_ptx
    from apitensor.pallas.gpu.ptx.launch import launch

    def program(assembly: str) -> Callable[[Any], jax.Array]:
        def kernel(_: jax.Array, argument: Any, result: Any) -> None:
            def text(result: list[str], argument: list[str]) -> str:
                return assembly.format(result=result[0], argument=argument[0])

            result.store(0, value=inline_ptx(text, [argument.load(0)], [jax.ShapeDtypeStruct((), jnp.int32)])[0])

        return jax.jit(lambda argument: launch("clock", kernel, [argument], argument, blocks=1))

    mark = program("mov.u32 {result}, %globaltimer_lo;")
    sleep = program(
        ".reg .u32 start; .reg .pred early; mov.u32 start, %globaltimer_lo;"
        "again: mov.u32 {result}, %globaltimer_lo; sub.u32 {result}, {result}, start;"
        "setp.lt.u32 early, {result}, {argument}; @early bra again;"
    )
    nothing = jnp.zeros(1, jnp.int32)
    jax.block_until_ready([mark(nothing), sleep(np.zeros(1, np.int32))])
    return functools.partial(mark, nothing), lambda duration: sleep(np.array([duration], np.int32))


def time_jax(function: Callable[..., Any], argument_sets: list[list[Any]], donate: int) -> Timing:
    turns = itertools.cycle(argument_sets)

    def call() -> Any:
        arguments = next(turns)
        result = function(*arguments)
        if donate:
            arguments[:donate] = [result] if donate == 1 and not isinstance(result, tuple) else result[:donate]
        return result

    def repeat(count: int, delay: float) -> Timing:
        mark, sleep = _queue_programs()
        sleep(round(min(delay, 1) * 1e9))
        opening = mark()
        _, host_seconds = _take_turns(call, count)
        closing = mark()
        if opening.is_ready():  # The host fell behind, so the device's own time cannot be told.
            return time_host(call)
        return Timing((np.asarray(closing) - np.asarray(opening)).item() / 1e9 / count, host_seconds)

    return _time_queued(call, repeat, jax.block_until_ready) if ON_GPU else time_host(call)


def time_torch(function: Callable[..., Any], argument_sets: list[list[Any]]) -> Timing:
    import torch

    turns = itertools.cycle(argument_sets)

    def call() -> Any:
        return function(*next(turns))

    def repeat(count: int, delay: float) -> Timing:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(round(delay * 2e9))  # clock cycles
        start.record()
        _, host_seconds = _take_turns(call, count)
        end.record()
        end.synchronize()
        return Timing(start.elapsed_time(end) / 1e3 / count, host_seconds)

    return _time_queued(call, repeat, lambda _: torch.cuda.synchronize()) if ON_GPU else time_host(call)
