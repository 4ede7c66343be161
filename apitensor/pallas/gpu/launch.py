"""Launching a kernel. Mapped axes become part of the grid, so any nest of ``vmap`` is one launch."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from apitensor._arithmetic import Index, div_rem, round_up
from apitensor.pallas.gpu.devices import current_gpu, interpreting
from apitensor.pallas.gpu.interpreter import InterpretedBuffer, interpret
from apitensor.pallas.gpu.ptx.assembly import Shape, addresses_of
from apitensor.pallas.gpu.ptx.buffer import Barriers, Buffer, Shared
from apitensor.pallas.gpu.ptx.device_buffer import DeviceBuffer
from apitensor.pallas.gpu.ptx.registers import VECTOR_BYTES

_Scratch = TypeVar("_Scratch")

_SHARED_ALIGNMENT = 1024  # Mosaic's, for each array
_MOST_BLOCKS = 2**31 - 1


@dataclasses.dataclass(frozen=True)
class InPlace:
    """A result that starts out as this array, and takes over its memory if nothing else needs it."""

    array: jax.Array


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
    # An empty array has no address. Whatever a kernel does with its stand-in is masked off.
    operands = jax.tree.map(lambda x: x if x.size else jnp.zeros([n or 1 for n in x.shape], x.dtype), tuple(operands))
    arrays, shapes = jax.tree.leaves(operands), jax.tree.leaves(results)

    def body(block: jax.Array, buffers: Sequence[Buffer], shared: Sequence[Any]) -> None:
        arguments = (*operands, *(results if isinstance(results, list) else [results]), *scratch)
        kernel(block, *jax.tree.unflatten(jax.tree.structure(arguments), [*buffers, *shared]))

    starts = [x.array if isinstance(x, InPlace) else None for x in shapes]
    members = [Shape(x.shape, x.dtype) for x in (*arrays, *(x.array if isinstance(x, InPlace) else x for x in shapes))]
    outputs = _Launch(name, body, members, jax.tree.leaves(scratch), blocks).mappable()(arrays, starts)
    return jax.tree.unflatten(jax.tree.structure(results), outputs)


@dataclasses.dataclass(frozen=True)
class _Launch:
    name: str
    body: Callable[..., None]
    members: Sequence[Shape]  # the operands and then the results, as one member of the vmaps sees them
    requests: Sequence[Shared | Barriers]
    blocks: int  # for each member
    levels: tuple[tuple[int, Sequence[bool]], ...] = ()  # each vmap's size, and which arrays have its axis

    def mappable(self) -> Callable[..., list[jax.Array]]:
        call = jax.custom_batching.custom_vmap(lambda operands, starts: self._run(operands, starts))

        @call.def_vmap
        def _(size: int, is_mapped: Any, operands: Any, starts: Any) -> tuple[list[jax.Array], list[bool]]:
            results = [True] * len(starts)
            starts = jax.tree.map(lambda x, has_axis: x if has_axis else lax.broadcast(x, [size]), starts, is_mapped[1])
            mapped = dataclasses.replace(self, levels=((size, [*is_mapped[0], *results]), *self.levels))
            return mapped.mappable()(operands, starts), results

        return call

    def _run(self, operands: Sequence[jax.Array], starts: Sequence[jax.Array | None]) -> list[jax.Array]:
        sizes = tuple(size for size, _ in self.levels)
        grid = math.prod(sizes) * self.blocks
        if grid > _MOST_BLOCKS:
            raise ValueError(
                f"{self.name}: a vmap of shape {sizes} needs {grid:,} blocks; the most is {_MOST_BLOCKS:,}"
            )
        operands = [x.reshape(-1, *member.shape) for x, member in zip(operands, self.members, strict=False)]
        results: list[Any] = [Shape((math.prod(sizes), *x.shape), x.dtype) for x in self.members[len(operands) :]]
        results = [x if start is None else start.reshape(x.shape) for x, start in zip(results, starts, strict=True)]
        outputs = (self._in_interpreter if interpreting() else self._on_gpu)(operands, results, grid)
        return [x.reshape(sizes + x.shape[1:]) for x in outputs]

    def _locate(self, number: jax.Array) -> tuple[jax.Array, list[tuple[Shape, int, Index]]]:
        """A block's number within its member; and each array's member: its shape, its alignment, and which it is."""
        rest, block = div_rem(number, self.blocks) if self.levels else (0, number)
        taken: list[Index] = [0] * len(self.members)
        counts = [1] * len(self.members)
        for size, is_mapped in reversed(self.levels):
            rest, position = div_rem(rest, size)
            for array in itertools.compress(range(len(taken)), is_mapped):
                taken[array] += position * counts[array]
                counts[array] *= size
        steps = (x.size * x.dtype.itemsize * (count > 1) for x, count in zip(self.members, counts, strict=True))
        return block, list(zip(self.members, (math.gcd(VECTOR_BYTES, step) for step in steps), taken, strict=True))

    def _in_interpreter(self, operands: Sequence[jax.Array], results: Sequence[Any], grid: int) -> list[jax.Array]:
        def block(number: jax.Array, marks: Any, refs: Sequence[Any], scratch: Sequence[Any]) -> None:
            def buffer(ref: Any, x: Shape, alignment: int = VECTOR_BYTES, member: Index = 0) -> Buffer:
                return InterpretedBuffer(x.shape, x.dtype, alignment, ref, member, marks)

            (number, members), free = self._locate(number), iter(scratch)
            shared = [buffer(next(free), _as_seen(x)) if isinstance(x, Shared) else x for x in self.requests]
            self.body(number, [buffer(ref, *member) for ref, member in zip(refs, members, strict=True)], shared)

        return interpret(self.name, block, operands, results, [x for x in self.requests if isinstance(x, Shared)], grid)

    def _on_gpu(self, operands: Sequence[jax.Array], results: Sequence[Any], grid: int) -> list[jax.Array]:
        def block(changed: Sequence[Any], *given: Any) -> None:
            (number, members), new = self._locate(lax.axis_index("block")), iter(given[len(operands) :])
            refs = [*given[: len(operands)], *(next(new) if ref is None else ref for ref in changed), *new]
            written = [i >= len(operands) for i in range(len(members))]
            with jax.enable_x64(True):
                starts = addresses_of(refs[: len(members)], shared=False, written=written)
                buffers = [_in_global_memory(refs[i], starts[i], written[i], *x) for i, x in enumerate(members)]
            self.body(number, buffers, list(map(_in_shared_memory, refs[len(members) :], self.requests)))

        scratch = [
            plgpu.SMEM(x.shape, x.dtype, transforms=_transforms(x))
            if isinstance(x, Shared)
            else plgpu.Barrier(num_arrivals=x.arrivals, num_barriers=x.count)
            for x in self.requests
        ]
        # Under these semantics Mosaic takes the layouts as they are given, and adds no barrier of its own.
        params = plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane, unsafe_no_auto_barriers=True, reduction_scratch_bytes=0
        )
        options: dict[str, Any] = {"grid": (grid,), "grid_names": ("block",), "kernel_name": f"apitensor_{self.name}"}
        options |= {"out_type": [x for x in results if isinstance(x, Shape)], "scratch_types": scratch}

        changed = [None if isinstance(x, Shape) else jax.new_ref(_unfused(x)) for x in results]
        kernel = plgpu.kernel(functools.partial(block, changed), compiler_params=params, **options)
        new = iter(kernel(*map(_unfused, operands)))
        return [_unfused(next(new) if ref is None else jax.freeze(ref)) for ref in changed]


def _unfused(x: jax.Array) -> jax.Array:
    """Keeps XLA from fusing a slice before the kernel, or an update after it, into the launch.

    It would hand the kernel pointers into the larger arrays, which can overlap each other and lack Mosaic's alignment.
    """
    return lax.optimization_barrier(x)


def _in_global_memory(ref: Any, start: jax.Array, written: bool, x: Shape, alignment: int, member: Index) -> Buffer:
    if isinstance(member, jax.Array):
        start += member.astype(jnp.int64) * (x.size * x.dtype.itemsize)
    return DeviceBuffer(x.shape, x.dtype, alignment, start, "global" if written else "global.nc", ref, member)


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
