"""Launching a kernel that is written in plain Pallas."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from apitensor._compat import scans_without_refs
from apitensor.pallas.gpu.devices import current_gpu, interpreting
from apitensor.pallas.gpu.grid import Grid, Shape, over_members

WARPGROUP = "warpgroup"  # the name of that axis, for `lax.axis_index`

_interpreter_lock = threading.Lock()  # Pallas's interpreter keeps its memory in global state.


def launch(
    name: str,
    kernel: Callable[..., None],
    operands: Sequence[Any],
    results: Any,
    *,
    blocks: int,
    scratch: Sequence[Any] = (),
    warpgroups: int = 1,
    **compiler_params: Any,
) -> Any:
    """Run ``kernel(block, *operands, *results, *scratch)`` on Pallas's refs, in each of ``blocks`` blocks.

    Each operand is a pytree of arrays, each result one of shapes and `InPlace` arrays, and each scratch one of Pallas's
    ``SMEM`` and ``Barrier``. ``results`` is a list of results, or a single one.
    """
    options: dict[str, Any] = {
        "num_threads": warpgroups,
        "thread_name": WARPGROUP,
        "scratch_types": jax.tree.leaves(scratch),
    }
    options["compiler_params"] = plgpu.CompilerParams(**compiler_params)

    def run(grid: Grid, *arrays: Sequence[Any]) -> Sequence[jax.Array]:
        def block(number: jax.Array, refs: Sequence[Any], shared: Sequence[Any]) -> None:
            number, members = grid.locate(number, len(refs))
            own = [ref.at[member] for ref, member in zip(refs, members, strict=True)]
            kernel(number, *as_arguments([*own, *shared], operands, results, scratch))

        call = functools.partial(call_mosaic, name, block, grid.blocks, **options)
        return _interpret(call, *arrays) if interpreting() else call(*arrays)

    return over_members(name, run, operands, results, blocks)


def allow_next_launch() -> None:
    """Programmatic dependent launch: the next kernel's blocks may start, if they `wait_for_last_launch`."""
    if current_gpu().is_hopper and not interpreting():
        plgpu.griddepcontrol_launch_dependents()


def wait_for_last_launch() -> None:
    """A kernel that calls this may start before the one before it has ended, and must touch no array until here."""
    if current_gpu().is_hopper and not interpreting():
        plgpu.griddepcontrol_wait()


def as_arguments(leaves: Sequence[Any], operands: Sequence[Any], results: Any, scratch: Sequence[Any]) -> Any:
    """What stands for each array in a kernel, in the pytrees that the launch was given."""
    arguments = (*operands, *(results if isinstance(results, list) else [results]), *scratch)
    return jax.tree.unflatten(jax.tree.structure(arguments), leaves)


def call_mosaic(
    name: str,
    block: Callable[..., None],
    blocks: int,
    operands: Sequence[jax.Array],
    results: Sequence[Shape | jax.Array],
    **options: Any,
) -> list[jax.Array]:
    """Run ``block(number, refs of the operands and results, refs of the scratch)``. ``options`` are Pallas's."""
    in_place = [None if isinstance(x, Shape) else jax.new_ref(_unfused(x)) for x in results]

    def body(*refs: Any) -> None:
        others = iter(refs[len(operands) :])
        written = [next(others) if ref is None else ref for ref in in_place]
        with scans_without_refs():
            block(lax.axis_index("block"), [*refs[: len(operands)], *written], list(others))

    options |= {"grid": (blocks,), "grid_names": ("block",), "kernel_name": f"apitensor_{name}"}
    kernel = plgpu.kernel(body, out_type=[x for x in results if isinstance(x, Shape)], **options)
    new = iter(kernel(*map(_unfused, operands)))
    return [_unfused(next(new) if ref is None else jax.freeze(ref)) for ref in in_place]


def _unfused(x: jax.Array) -> jax.Array:
    """Keeps XLA from fusing a slice before the kernel, or an update after it, into the launch.

    It would hand the kernel pointers into the larger arrays, which can overlap each other and lack Mosaic's alignment.
    """
    return lax.optimization_barrier(x)


def _interpret(call: Callable[..., Any], operands: Sequence[Any], results: Sequence[Any]) -> Any:
    """In Pallas's interpreter, which looks for races. A lowering can hold a callback, but not its effects."""
    shapes = [Shape(x.shape, x.dtype) for x in results]
    settings = plgpu.InterpretGPUParams(detect_races=True, uninitialized_memory="nan")

    @jax.jit
    def interpreted(operands: Any, starts: Any) -> Any:
        return call(operands, [x if s is None else s for x, s in zip(shapes, starts, strict=True)], interpret=settings)

    starts = [None if isinstance(x, Shape) else x for x in results]
    # Compiled here, since the callback's thread lacks the contexts that say which form of the kernel is wanted.
    program = interpreted.lower(*jax.tree.map(lambda x: Shape(x.shape, x.dtype), (operands, starts))).compile()

    def on_host(*arrays: Any) -> Any:
        with _interpreter_lock:
            return jax.block_until_ready(program(*arrays))

    return jax.pure_callback(on_host, shapes, operands, starts)
