"""Launching a kernel of one warpgroup that works on `Buffer`s, which unlike Pallas's refs take masks and addresses."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from apitensor._arithmetic import Index, round_up
from apitensor.pallas.gpu.devices import current_gpu, interpreting
from apitensor.pallas.gpu.grid import Grid, Shape, over_members
from apitensor.pallas.gpu.interpreter import InterpretedBuffer, interpret
from apitensor.pallas.gpu.launch import allow_next_launch, as_arguments, call_mosaic
from apitensor.pallas.gpu.ptx.assembly import addresses_of
from apitensor.pallas.gpu.ptx.buffer import Barriers, Buffer, Shared
from apitensor.pallas.gpu.ptx.device_buffer import DeviceBuffer
from apitensor.pallas.gpu.ptx.registers import VECTOR_BYTES

_Scratch = TypeVar("_Scratch")

_SHARED_ALIGNMENT = 1024  # Mosaic's, for each array


def _blocks_per_sm(scratch: Any) -> int:
    """As far as shared memory goes. One more page is left for barriers or a schedule."""
    sizes = (round_up(x.nbytes, _SHARED_ALIGNMENT) for x in jax.tree.leaves(scratch) if isinstance(x, Shared))
    return current_gpu().blocks_per_sm(sum(sizes) + _SHARED_ALIGNMENT)


def first_that_fits(options: Iterable[_Scratch], together: int = 2) -> _Scratch:
    """The first scratch memory with which ``together`` blocks share an SM, or else as many as can."""
    return max(options, key=lambda scratch: min(together, _blocks_per_sm(scratch)))


def resident_blocks(scratch: Any, most_per_sm: int) -> int:
    """The size of a persistent grid, for a kernel whose registers allow ``most_per_sm`` blocks."""
    return current_gpu().sms * min(most_per_sm, _blocks_per_sm(scratch))


def launch(
    name: str,
    kernel: Callable[..., None],
    operands: Sequence[Any],
    results: Any,
    *,
    blocks: int,
    scratch: Any = (),
) -> Any:
    """Run ``kernel(block, *operands, *results, *scratch)`` on `Buffer`s in each of ``blocks`` blocks.

    Each operand is a pytree of arrays, each result one of shapes and `InPlace` arrays, and each scratch one of `Shared`
    and `Barriers`. ``results`` is a list of results, or a single one.
    """
    requests = jax.tree.leaves(scratch)

    def body(block: jax.Array, buffers: Sequence[Any]) -> None:
        kernel(block, *as_arguments(buffers, operands, results, scratch))

    def run(grid: Grid, *arrays: Sequence[Any]) -> Sequence[jax.Array]:
        return (_in_interpreter if interpreting() else _on_gpu)(name, body, requests, grid, *arrays)

    return over_members(name, run, operands, results, blocks)


@dataclasses.dataclass(frozen=True)
class Job:
    """The arguments of a `launch` that is still to come."""

    name: str
    kernel: Callable[..., None]
    operands: Sequence[Any]
    results: list[Any]
    blocks: int
    scratch: Sequence[Any]


def launch_together(*jobs: Job) -> list[list[Any]]:
    """Independent jobs in one launch, so that a long one hides a short one. The next launch may start early."""
    firsts = [*itertools.accumulate((job.blocks for job in jobs), initial=0)]

    def kernel(block: jax.Array, *parts: Sequence[Any]) -> None:
        allow_next_launch()
        for job, first, *own in zip(jobs, firsts, *parts, strict=False):
            run = functools.partial(job.kernel, block - first, *itertools.chain(*own))
            pl.when((block >= first) & (block < first + job.blocks))(run)

    operands, results, scratch = ([getattr(job, part) for job in jobs] for part in ("operands", "results", "scratch"))
    return launch(jobs[-1].name, kernel, [operands], [results], blocks=firsts[-1], scratch=[scratch])[0]


def _in_interpreter(
    name: str, body: Any, requests: Sequence[Any], grid: Grid, operands: Sequence[Any], results: Sequence[Any]
) -> list[jax.Array]:
    arrays = [*operands, *results]

    def block(number: jax.Array, marks: Any, refs: Sequence[Any], scratch: Sequence[Any]) -> None:
        def in_shared_memory(x: Shape, ref: Any) -> Buffer:
            return InterpretedBuffer(x.shape, x.dtype, VECTOR_BYTES, ref, 0, marks)

        (number, members), free = grid.locate(number, len(arrays)), iter(scratch)
        buffers = [
            InterpretedBuffer(x.shape[1:], x.dtype, member_alignment(x), ref, member, marks)
            for x, ref, member in zip(arrays, refs, members, strict=True)
        ]
        shared = [in_shared_memory(_as_seen(x), next(free)) if isinstance(x, Shared) else x for x in requests]
        body(number, [*buffers, *shared])

    return interpret(name, block, operands, results, [x for x in requests if isinstance(x, Shared)], grid.blocks)


def _on_gpu(
    name: str, body: Any, requests: Sequence[Any], grid: Grid, operands: Sequence[Any], results: Sequence[Any]
) -> list[jax.Array]:
    written = [False] * len(operands) + [True] * len(results)

    def block(number: jax.Array, refs: Sequence[Any], shared: Sequence[Any]) -> None:
        number, members = grid.locate(number, len(refs))
        with jax.enable_x64(True):
            starts = addresses_of(refs, shared=False, written=written)
            buffers = list(map(_in_global_memory, refs, starts, written, members))
        body(number, [*buffers, *map(_in_shared_memory, shared, requests)])

    scratch = [
        plgpu.SMEM(x.shape, x.dtype, transforms=_transforms(x))
        if isinstance(x, Shared)
        else plgpu.Barrier(num_arrivals=x.arrivals, num_barriers=x.count)
        for x in requests
    ]
    # Under these semantics Mosaic takes the layouts as they are given, and adds no barrier of its own.
    params = plgpu.CompilerParams(
        lowering_semantics=plgpu.LoweringSemantics.Lane, unsafe_no_auto_barriers=True, reduction_scratch_bytes=0
    )
    return call_mosaic(name, block, grid.blocks, operands, results, scratch_types=scratch, compiler_params=params)


def _member_bytes(stacked: Any) -> int:
    return math.prod(stacked.shape[1:]) * stacked.dtype.itemsize


def member_alignment(stacked: Any) -> int:
    """Of every member of an array whose first axis counts them."""
    return math.gcd(VECTOR_BYTES, _member_bytes(stacked) * (stacked.shape[0] > 1))


def _in_global_memory(ref: Any, start: jax.Array, written: bool, member: Index) -> Buffer:
    if isinstance(member, jax.Array):
        start += member.astype(jnp.int64) * _member_bytes(ref)
    space = "global" if written else "global.nc"
    return DeviceBuffer(ref.shape[1:], ref.dtype, member_alignment(ref), start, space, ref, member)


def _in_shared_memory(ref: Any, request: Shared | Barriers) -> Any:
    if isinstance(request, Barriers):
        return ref
    (start,), x = addresses_of([ref], shared=True, written=[True], transforms=_transforms(request)), _as_seen(request)
    return DeviceBuffer(x.shape, x.dtype, VECTOR_BYTES, start, "shared", ref)


def _as_seen(request: Shared) -> Shape:
    """A swizzled array is flat to a kernel."""
    return Shape((math.prod(request.shape),) if request.swizzled else request.shape, request.dtype)


def _transforms(request: Shared) -> tuple[Any, ...]:
    return (plgpu.SwizzleTransform(128),) if request.swizzled else ()  # type: ignore[abstract]
