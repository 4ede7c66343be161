"""The layouts of a block's values in its threads' registers, their coordinates, and moves within one thread.

Pallas hides which thread holds which element. It has no thread index and cannot reorder a thread's registers, and
masks, gathers and shuffles need both. Here the rank of an array gives its layout:

| shape | name | each thread holds |
|---|---|---|
| ``()`` | scalar | all of it |
| ``(steps, 128, length)`` | strided array | ``[:, thread, :]``: one vector for each step |
| ``(rows, columns)`` | fragment, as in wgmma | of every 64 × 8 elements, two adjacent columns in two rows |
| ``(columns,)`` | row of a fragment | the columns that it holds of a fragment |

A warp holds 16 of every 64 rows of a fragment, and four adjacent lanes share a row. Elementwise operations take
scalars and arrays of one shape.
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
from apitensor.pallas.gpu.grid import Shape
from apitensor.pallas.gpu.ptx.assembly import (
    THREADS,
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
WARPS = THREADS // WARP
FRAGMENT_ROWS = 64
WARP_ROWS = FRAGMENT_ROWS // WARPS
MMA_N = 8  # columns of one mma. A fragment's layout repeats after so many.
VECTOR_BYTES = 16  # the widest access that a thread can make


def full(shape: tuple[int, ...], value: Any, dtype: Any) -> jax.Array:
    array = jnp.full(shape, value, dtype)
    return array if interpreting() else with_layout(array)


def where(condition: jax.Array, chosen: Any, other: Any) -> jax.Array:
    """`jnp.where` for integers, which Mosaic makes unsigned if ``chosen`` is a scalar and the condition is not."""
    dtype = jnp.result_type(chosen, other)
    return lax.select(condition, full(condition.shape, chosen, dtype), jnp.full(condition.shape, other, dtype))


def _thread() -> jax.Array:
    """``threadIdx.x``, typed as a scalar though it differs between threads. The mask tells the compiler its range."""
    (thread,) = inline_ptx(lambda out: f"mov.u32 {out[0]}, %tid.x;", results=[Shape((), jnp.int32)], pure=True)
    return thread & (THREADS - 1)


def _moved(x: jax.Array, result: Shape) -> jax.Array:
    return inline_ptx(lambda to, x: f"mov.b32 {to[0]}, {x[0]};", [x], [result], times=per_thread(x.shape), pure=True)[0]


def _opaque(x: jax.Array) -> jax.Array:
    """Hide how ``x`` was computed. The compiler then keeps ``x + constant`` as it is, for an immediate offset."""
    return x if interpreting() else _moved(x, Shape(x.shape, x.dtype))


def steps_and_threads(steps: int) -> tuple[jax.Array, jax.Array]:
    """The first two coordinates of a strided array. The step is a constant in each register."""
    shape = (steps, THREADS, 1)
    if interpreting():
        return lax.broadcasted_iota(jnp.int32, shape, 0), lax.broadcasted_iota(jnp.int32, shape, 1)
    return constants(range(steps), shape), full(shape, _thread(), jnp.int32)


def thread_index() -> jax.Array:
    return strided_iota(THREADS)


def strided_iota(count: int) -> jax.Array:
    """The numbers below ``count``, a multiple of 128, as a strided array."""
    step, thread = steps_and_threads(count // THREADS)
    return thread + step * THREADS


def strided_grid(rows: int, columns: int) -> tuple[jax.Array, jax.Array]:
    """The row and the column of each cell of a row-major grid, as strided arrays. ``columns`` divides 128."""
    step, thread = steps_and_threads(rows * columns // THREADS)
    row, column = div_rem(thread, columns)
    return _opaque(row) + step * (THREADS // columns), column


def strided_grid_by_warp(columns: int) -> tuple[jax.Array, jax.Array]:
    """Like `strided_grid` for 64 rows, but each warp takes the 16 rows that it holds of a fragment."""
    step, thread = steps_and_threads(FRAGMENT_ROWS * columns // THREADS)
    warp, lane = div_rem(thread, WARP)
    row, column = div_rem(lane, columns)
    rows_on, columns_on = div_rem(step * WARP, columns)
    return _opaque(warp * WARP_ROWS + row) + rows_on, column + columns_on


def row_iota(shape: tuple[int, ...]) -> jax.Array:
    """The row of each element of a fragment."""
    if interpreting():
        return lax.broadcasted_iota(jnp.int32, shape, 0)
    warp, lane = div_rem(_thread(), WARP)
    offsets = [i // (shape[1] // 2) * FRAGMENT_ROWS + i // 2 % 2 * 8 for i in range(per_thread(shape))]
    return _opaque(warp * WARP_ROWS + (lane >> 2)) + constants(offsets, shape)


def column_iota(shape: tuple[int, ...]) -> jax.Array:
    """The column of each element of a fragment, or of one row of it."""
    if interpreting():
        return lax.broadcasted_iota(jnp.int32, shape, len(shape) - 1)
    offsets = [i // (2 * len(shape)) * MMA_N % shape[-1] + i % 2 for i in range(per_thread(shape))]
    return _opaque(2 * (_thread() & 3)) + constants(offsets, shape)


def extend_columns(start: jax.Array, columns: int, stride: int) -> jax.Array:
    """Widen a fragment of positions from its first 8 columns to ``columns``, where each column adds ``stride``."""
    start = _opaque(start)
    return jnp.concatenate([start + first * stride for first in range(0, columns, MMA_N)], axis=1)


def broadcast_row(row: jax.Array, rows: int) -> jax.Array:
    fragment = lax.broadcast_in_dim(row, (rows, len(row)), (1,))
    return fragment if interpreting() else with_layout(fragment)


def reduce_rows(reduction: Callable[..., jax.Array], fragment: jax.Array) -> jax.Array:
    """The sum, maximum or minimum of each row of a fragment, broadcast to 8 columns."""
    result = lax.broadcast_in_dim(reduction(fragment, axis=1), (len(fragment), MMA_N), (0,))
    return result if interpreting() else with_layout(result)


def split_columns(fragment: jax.Array, columns: int) -> list[jax.Array]:
    return [fragment[:, start : start + columns] for start in range(0, fragment.shape[1], columns)]


def element_iota(shape: tuple[int, ...]) -> jax.Array:
    """The last coordinate of a strided array: each element's index in its vector."""
    if interpreting():
        return lax.broadcasted_iota(jnp.int32, shape, 2)
    return constants([i % shape[2] for i in range(per_thread(shape))], shape)


def split(values: jax.Array, axis: int) -> list[jax.Array]:
    """Split a strided array into its steps (axis 0), or into the elements of its vectors (axis 2)."""
    count, length = values.shape[axis], values.shape[2]
    result = Shape((1, THREADS, length) if axis == 0 else (len(values), THREADS, 1), values.dtype)
    if interpreting():
        return jnp.split(values, count, axis)

    def parts(registers: Sequence[Any]) -> list[Any]:
        scalars = elements(registers)
        groups = batched(scalars, length) if axis == 0 else [scalars[place::length] for place in range(length)]
        return [as_registers(group, result.shape) for group in groups]

    return inline_mlir(parts, [values], [result] * count)


def broadcast(values: jax.Array, length: int, steps: int | None = None) -> jax.Array:
    """Broadcast a strided array to vectors of ``length`` and to that many ``steps``, from one of either."""
    result = Shape((steps or len(values), THREADS, length), values.dtype)
    if interpreting():
        return jnp.broadcast_to(values, result.shape)

    def repeat(registers: Sequence[Any]) -> list[Any]:
        scalars = [x for x in elements(registers) for _ in range(length // values.shape[2])]
        return [as_registers(scalars * (result.shape[0] // len(values)), result.shape)]

    return inline_mlir(repeat, [values], [result])[0]


def _holdings(shape: tuple[int, ...]) -> np.ndarray:
    """For each thread, the flat positions that it holds of a strided array or a fragment, in register order."""
    positions = np.arange(math.prod(shape), dtype=np.int32)
    if len(shape) == 3:
        return positions.reshape(shape).transpose(1, 0, 2).reshape(THREADS, -1)
    # A row is (64 rows, warp, upper or lower 8, row), and a column is (8 columns, lane of the row's four, column).
    return positions.reshape(-1, 4, 2, 8, shape[1] // MMA_N, 4, 2).transpose(1, 3, 5, 0, 4, 2, 6).reshape(THREADS, -1)


def repeat_elements(values: jax.Array, times: int) -> jax.Array:
    """Repeat each element of a strided array within its vector, which becomes ``times`` as long."""
    order = np.arange(per_thread(values.shape)).repeat(times)
    return permute_registers(values, (*values.shape[:2], values.shape[2] * times), order)


def permute_registers(values: jax.Array, shape: tuple[int, ...], order: Any) -> jax.Array:
    """An array of ``shape`` whose i-th element in each thread is that thread's ``order[i]``-th element of ``values``.

    A thread holds a strided array in the order (step, element), and a fragment in the order (64 rows, 8 columns, upper
    or lower row, left or right column). No data passes between threads.
    """
    order = np.ravel(order)
    if interpreting():
        sources = np.empty(math.prod(shape), np.int32)
        sources[_holdings(shape)] = _holdings(values.shape)[:, order]
        options: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
        # Pallas lets a kernel capture an array only inside a jit.
        return jax.jit(lambda values: values.ravel().at[sources.reshape(shape)].get(**options))(values)

    def pick(registers: Sequence[Any]) -> list[Any]:
        scalars = elements(registers)
        return [as_registers([scalars[i] for i in order], shape)]

    return inline_mlir(pick, [values], [Shape(shape, values.dtype)])[0]


def as_steps(values: jax.Array) -> jax.Array:
    """A strided array with a step for each element that a thread holds."""
    count = per_thread(values.shape)
    return permute_registers(values, (count, THREADS, 1), np.arange(count))


def by_column(fragment: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A fragment as a strided array, with a step for each of a thread's columns, and the numbers of those columns.

    The vectors hold the thread's rows, in the order of `thread_rows`.
    """
    order = np.arange(per_thread(fragment.shape)).reshape(-1, fragment.shape[1] // MMA_N, 2, 2).transpose(1, 3, 0, 2)
    values = permute_registers(fragment, (fragment.shape[1] // 4, THREADS, len(fragment) // WARP), order)
    return values, thread_columns(steps_and_threads(len(values))[0], are_constant=True)


def thread_columns(numbers: jax.Array, are_constant: bool = False) -> jax.Array:
    """The column of a fragment that each thread holds as its n-th, for each n in the strided array ``numbers``."""
    first = 2 * (steps_and_threads(len(numbers))[1] & 3)
    # With any other numbers, hiding it would only take registers.
    return (_opaque(first) if are_constant else first) + ((numbers >> 1) * MMA_N + (numbers & 1))


def thread_rows(numbers: jax.Array) -> jax.Array:
    """The row of a fragment that each thread holds as its n-th, for each n in the strided array ``numbers``."""
    thread = steps_and_threads(len(numbers))[1]
    return (thread >> 5) * WARP_ROWS + ((thread & (WARP - 1)) >> 2) + (numbers >> 1) * FRAGMENT_ROWS + (numbers & 1) * 8


def as_int16(words: jax.Array) -> jax.Array:
    """Reinterpret each int32 of a strided array as two int16, the low half first."""
    result = Shape((*words.shape[:2], 2 * words.shape[2]), jnp.int16)
    return lax.bitcast_convert_type(words, jnp.int16).reshape(result.shape) if interpreting() else _moved(words, result)
