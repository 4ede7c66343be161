"""The values of a block, and what its threads exchange without memory.

| shape | is | each thread holds |
|---|---|---|
| ``()`` | a scalar | all of it |
| ``(steps, 128, length)`` | lanes | ``length`` neighbours for each step |
| ``(rows, columns)`` | a fragment: an operand or result of a product | of every 64 × 8, two neighbours in two rows |
| ``(columns,)`` | a row of a fragment | the fragment's columns |

Elementwise operations take arrays of one shape, and scalars. A warp holds 16 of every 64 rows of a fragment.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from apitensor._arithmetic import div_rem
from apitensor.pallas.gpu.devices import interpreting
from apitensor.pallas.gpu.ptx.assembly import (
    THREADS,
    Shape,
    as_registers,
    batched,
    constants,
    elements,
    inline_mlir,
    inline_ptx,
    per_thread,
    with_layout,
)

WARP = 32
FRAGMENT_ROWS = 64
MMA_N = 8  # Columns of a fragment that are this far apart lie in one thread.
VECTOR_BYTES = 16  # the widest access that a thread can make


def full(shape: tuple[int, ...], value: Any, dtype: Any) -> jax.Array:
    array = jnp.full(shape, value, dtype)
    return array if interpreting() else with_layout(array)


def where(condition: jax.Array, chosen: Any, other: Any) -> jax.Array:
    """`jnp.where`, whose integers Mosaic takes for unsigned if ``chosen`` is a scalar and the condition is not."""
    dtype = jnp.result_type(chosen, other)
    return lax.select(condition, full(condition.shape, chosen, dtype), jnp.full(condition.shape, other, dtype))


def _thread() -> jax.Array:
    """A scalar that differs between threads. The mask tells the compiler its range."""
    return inline_ptx(lambda out: f"mov.u32 {out[0]}, %tid.x;", results=[Shape((), jnp.int32)], pure=True)[0] & (
        THREADS - 1
    )


def _opaque(x: jax.Array) -> jax.Array:
    """With its bits hidden, the compiler keeps a sum with a constant as that, and folds it into an instruction."""
    if interpreting():
        return x
    return inline_ptx(
        lambda to, x: f"mov.b32 {to[0]}, {x[0]};", [x], [Shape(x.shape, x.dtype)], times=per_thread(x.shape), pure=True
    )[0]


def steps_and_threads(steps: int) -> tuple[jax.Array, jax.Array]:
    """The two coordinates of lanes. The first is known when the kernel compiles."""
    shape = (steps, THREADS, 1)
    if interpreting():
        return lax.broadcasted_iota(jnp.int32, shape, 0), lax.broadcasted_iota(jnp.int32, shape, 1)
    return constants(range(steps), shape), full(shape, _thread(), jnp.int32)


def thread_index() -> jax.Array:
    return strided_iota(THREADS)


def strided_iota(count: int) -> jax.Array:
    """0 to ``count``, a multiple of 128."""
    step, thread = steps_and_threads(count // THREADS)
    return thread + step * THREADS


def strided_grid(rows: int, columns: int) -> tuple[jax.Array, jax.Array]:
    """The coordinates of a row-major grid, in lanes. ``columns`` divides 128."""
    step, thread = steps_and_threads(rows * columns // THREADS)
    row, column = div_rem(thread, columns)
    return _opaque(row) + step * (THREADS // columns), column


def strided_grid_by_warp(columns: int) -> tuple[jax.Array, jax.Array]:
    """Like `strided_grid` for 64 rows, but each warp takes those that it holds of a fragment."""
    step, thread = steps_and_threads(FRAGMENT_ROWS * columns // THREADS)
    warp, lane = div_rem(thread, WARP)
    row, column = div_rem(lane, columns)
    rows_on, columns_on = div_rem(step * WARP, columns)
    return _opaque(warp * 16 + row) + rows_on, column + columns_on


def row_iota(shape: tuple[int, ...]) -> jax.Array:
    if interpreting():
        return lax.broadcasted_iota(jnp.int32, shape, 0)
    warp, lane = div_rem(_thread(), WARP)
    offsets = [i // (shape[1] // 2) * FRAGMENT_ROWS + i // 2 % 2 * 8 for i in range(per_thread(shape))]
    return _opaque(warp * 16 + (lane >> 2)) + constants(offsets, shape)


def column_iota(shape: tuple[int, ...]) -> jax.Array:
    """Of a fragment, or of one row."""
    if interpreting():
        return lax.broadcasted_iota(jnp.int32, shape, len(shape) - 1)
    offsets = [i // (2 * len(shape)) * MMA_N % shape[-1] + i % 2 for i in range(per_thread(shape))]
    return _opaque(2 * (_thread() & 3)) + constants(offsets, shape)


def extend_columns(strip: jax.Array, columns: int, step: int) -> jax.Array:
    """A fragment of positions that starts with this strip, and grows by ``step`` with each column."""
    strip = _opaque(strip)
    return jnp.concatenate([strip + first * step for first in range(0, columns, MMA_N)], axis=1)


def broadcast_row(row: jax.Array, rows: int) -> jax.Array:
    fragment = lax.broadcast_in_dim(row, (rows, len(row)), (1,))
    return fragment if interpreting() else with_layout(fragment)


def reduce_rows(reduction: Callable[..., jax.Array], fragment: jax.Array, columns: int = MMA_N) -> jax.Array:
    """The sum, maximum or minimum of each row, in each of ``columns`` columns."""
    result = lax.broadcast_in_dim(reduction(fragment, axis=1), (len(fragment), columns), (0,))
    return result if interpreting() else with_layout(result)


def split_columns(fragment: jax.Array, columns: int) -> list[jax.Array]:
    return [fragment[:, start : start + columns] for start in range(0, fragment.shape[1], columns)]


def element_iota(shape: tuple[int, ...]) -> jax.Array:
    """The last coordinate of lanes."""
    if interpreting():
        return lax.broadcasted_iota(jnp.int32, shape, 2)
    return constants([i % shape[2] for i in range(per_thread(shape))], shape)


def split(values: jax.Array, axis: int) -> list[jax.Array]:
    """Lanes as one array for each step (axis 0), or for each place in a vector (axis 2)."""
    count, length = values.shape[axis], values.shape[2]
    result = Shape((1, THREADS, length) if axis == 0 else (len(values), THREADS, 1), values.dtype)
    if interpreting():
        return jnp.split(values, count, axis)

    def parts(registers: Sequence[Any]) -> list[Any]:
        scalars = elements(registers)
        runs = batched(scalars, length) if axis == 0 else [scalars[place::length] for place in range(length)]
        return [as_registers(run, result.shape) for run in runs]

    return inline_mlir(parts, [values], [result] * count)


def broadcast(values: jax.Array, length: int, steps: int | None = None) -> jax.Array:
    """Lanes of single values, or of a single step, broadcast to that ``length`` and that many ``steps``."""
    result = Shape((steps or len(values), THREADS, length), values.dtype)
    if interpreting():
        return jnp.broadcast_to(values, result.shape)

    def repeat(registers: Sequence[Any]) -> list[Any]:
        scalars = [x for x in elements(registers) for _ in range(length // values.shape[2])]
        return [as_registers(scalars * (result.shape[0] // len(values)), result.shape)]

    return inline_mlir(repeat, [values], [result])[0]


def _holdings(shape: tuple[int, ...]) -> np.ndarray:
    """The flat positions that each thread holds of lanes or of a fragment, in the order of its registers."""
    positions = np.arange(math.prod(shape), dtype=np.int32)
    if len(shape) == 3:
        return positions.reshape(shape).transpose(1, 0, 2).reshape(THREADS, -1)
    # 64 rows, warp, upper or lower 8 rows, row; strip, thread of the row's four, neighbour
    return positions.reshape(-1, 4, 2, 8, shape[1] // MMA_N, 4, 2).transpose(1, 3, 5, 0, 4, 2, 6).reshape(THREADS, -1)


def repeat_elements(values: jax.Array, times: int) -> jax.Array:
    """Lanes in which each element of a vector comes that many times."""
    return permute_registers(
        values, (*values.shape[:2], values.shape[2] * times), np.arange(per_thread(values.shape)).repeat(times)
    )


def permute_registers(values: jax.Array, shape: tuple[int, ...], order: Any) -> jax.Array:
    """Lanes or a fragment of which each thread holds, as its i-th element, the ``order[i]``-th that it held.

    A thread holds lanes by step and place, and a fragment by 64 rows, strip, row and neighbour.
    """
    order = np.ravel(order)
    if interpreting():
        sources = np.empty(math.prod(shape), np.int32)
        sources[_holdings(shape)] = _holdings(values.shape)[:, order]
        return values.ravel().at[sources.reshape(shape)].get(mode="promise_in_bounds", wrap_negative_indices=False)

    def pick(registers: Sequence[Any]) -> list[Any]:
        scalars = elements(registers)
        return [as_registers([scalars[i] for i in order], shape)]

    return inline_mlir(pick, [values], [Shape(shape, values.dtype)])[0]


def by_column(fragment: jax.Array) -> jax.Array:
    """As lanes, with a step for each of a thread's `thread_columns`, and its `thread_rows` in the vector."""
    order = np.arange(per_thread(fragment.shape)).reshape(-1, fragment.shape[1] // MMA_N, 2, 2).transpose(1, 3, 0, 2)
    return permute_registers(fragment, (fragment.shape[1] // 4, THREADS, len(fragment) // WARP), order)


def thread_columns(count: int) -> jax.Array:
    """Lanes of the columns that a thread holds of a fragment with ``count``."""
    step, thread = steps_and_threads(count // 4)
    return _opaque(2 * (thread & 3)) + ((step >> 1) * MMA_N + (step & 1))


def thread_rows(numbers: jax.Array) -> jax.Array:
    """For lanes that number a thread's rows of a fragment, from 0: those rows."""
    thread = steps_and_threads(len(numbers))[1]
    return (thread >> 5) * 16 + ((thread & (WARP - 1)) >> 2) + (numbers >> 1) * FRAGMENT_ROWS + (numbers & 1) * 8


def as_int16(words: jax.Array) -> jax.Array:
    """Lanes of int32 as twice as many int16, the low one first."""
    result = Shape((*words.shape[:2], 2 * words.shape[2]), jnp.int16)
    if interpreting():
        return lax.bitcast_convert_type(words, result.dtype).reshape(result.shape)
    return inline_ptx(
        lambda to, x: f"mov.b32 {to[0]}, {x[0]};", [words], [result], times=per_thread(words.shape), pure=True
    )[0]
