"""The rows of an `Index`, and the few programs that check, encode, read and write them.

Rows move in chunks of three sizes, and their places are operands. So no program depends on the size of a document.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from apitensor._array.dtypes import WIDE, DType, float32, int32
from apitensor._array.eager.size_buckets import bucket_of
from apitensor._array.execution import is_on_one_device
from apitensor._array.host_memory import aligned, finished_with
from apitensor.ragged._programs import execute_bounded
from apitensor.ragged._quantized import rounding
from apitensor.ragged._size_buckets import SizeBuckets

Arrays: TypeAlias = Sequence[Any]  # equally long: codes and scales, or the values alone
# (first, count, size) -> arrays of `size` rows, which start with those `count` rows of some documents
Reader: TypeAlias = Callable[[int, int, int], Arrays]

SMALLEST_CHUNK = 256  # rows, which hold a usual document
_LARGEST_CHUNK, _MOST_ELEMENTS = 2**16, 2**23  # rows and elements of a chunk
_MOST_THROUGH_HOST = 2**22  # bytes of documents, which take less time to copy than a program takes to compile


class RowFormat(NamedTuple):
    width: int
    bits: int | None
    dtype: DType = float32  # of the scales, or with no `bits`, of the values

    @property
    def parts(self) -> list[tuple[tuple[int, ...], DType]]:
        """The shape of a row and the dtype, for each of the arrays."""
        if self.bits is None:
            return [((self.width,), self.dtype)]
        return [((rounding.words_for(self.width, self.bits),), int32), ((), self.dtype)]

    @property
    def row_bytes(self) -> int:
        return sum(int(np.prod(shape)) * dtype.itemsize for shape, dtype in self.parts)

    def chunk_size(self, rows: int) -> int:
        """For moving so many rows."""
        largest = min(_LARGEST_CHUNK, bucket_of(_MOST_ELEMENTS // self.width, SMALLEST_CHUNK))
        return min(bucket_of(rows // 4, SMALLEST_CHUNK, 16), largest)


def keeping_width(*dtypes: DType) -> Any:
    return jax.enable_x64(True) if any(dtype in WIDE for dtype in dtypes) else contextlib.nullcontext()


@functools.partial(jax.jit, static_argnums=(0, 1))
def _zeros(row_format: RowFormat, capacity: int) -> list[jax.Array]:
    return [jnp.zeros((capacity, *shape), dtype) for shape, dtype in row_format.parts]


def allocate(row_format: RowFormat, capacity: int, device: Any) -> list[jax.Array]:
    with keeping_width(row_format.dtype), jax.default_device(device):
        return jax.device_put(_zeros(row_format, capacity), device)


@functools.partial(jax.jit, donate_argnums=0)
def _write(arrays: list[jax.Array], chunk: Arrays, span: jax.Array) -> list[jax.Array]:
    row = lax.iota(jnp.int32, len(chunk[0]))
    places = row + jnp.where(row < span[1], span[0], len(arrays[0]))
    options: dict[str, Any] = {"mode": "drop", "indices_are_sorted": True, "unique_indices": True}
    return [x.at[places].set(rows, **options) for x, rows in zip(arrays, chunk, strict=True)]


def write(arrays: list[jax.Array], chunk: Arrays, first: int, count: int) -> None:
    """Put the first ``count`` rows of ``chunk`` into ``arrays`` from row ``first`` on, in place."""
    with keeping_width(arrays[-1].dtype):
        operands = arrays, jax.device_put(list(chunk), arrays[0].device), np.array([first, count], int32)
        # Python runs no bytecode between this call and the assignment, where a Ctrl-C would lose the donated arrays.
        arrays[:] = itertools.chain.from_iterable(itertools.starmap(_write, [operands]))


def _gather(places: jax.Array, *arrays: jax.Array) -> list[jax.Array]:
    return [x.at[places].get(mode="clip") for x in arrays]


def gather(arrays: Arrays, places: np.ndarray, size: int) -> Arrays:
    """Those rows, and then any up to ``size``."""
    return execute_bounded(_gather, (np.pad(places.astype(int32), (0, size - len(places))), *arrays), {})


def reader_of(arrays: Arrays) -> Reader:
    """For documents that lie end to end, on the host or on a device."""

    def read(first: int, count: int, size: int) -> Arrays:
        if isinstance(arrays[0], jax.Array):
            return gather(arrays, np.arange(first, first + count), size)
        chunk = [aligned(np.zeros, (size, *x.shape[1:]), x.dtype) for x in arrays]
        for rows, x in zip(chunk, arrays, strict=True):
            rows[:count] = x[first : first + count]
        return chunk

    return read


def to_host(x: jax.Array) -> np.ndarray:
    """Through an alias, since JAX keeps a GPU array's host copy for as long as the array lives."""
    return np.asarray(jax.make_array_from_single_device_arrays(x.shape, x.sharding, [x]))


def staged(values: jax.Array) -> Any:
    """New documents' rows, where they cost least to check and to cut into chunks."""
    if values.nbytes <= _MOST_THROUGH_HOST or not is_on_one_device(values):
        return np.asarray(values)
    return SizeBuckets(values).rows(values)


def _in_range(values: Any, *, largest: float) -> Any:
    return (abs(values) <= values.dtype.type(largest)).all(1)


def first_bad_row(values: Any, rows: int, dtype: DType) -> int | None:
    """The first of so many rows that is not finite, or would not be in ``dtype``."""
    options = {"largest": min(float(jnp.finfo(x).max) for x in (values.dtype, dtype))}
    if isinstance(values, np.ndarray):
        with np.errstate(invalid="ignore"):
            is_good = _in_range(values[:rows], **options)
    else:
        is_good = np.asarray(execute_bounded(_in_range, (values,), options))[:rows]
    return None if is_good.all() else int(is_good.argmin())


def _encode(values: jax.Array, *, row_format: RowFormat) -> list[jax.Array]:
    if row_format.bits is None:
        return [values.astype(row_format.dtype)]
    codes, scales = rounding.quantize(values, jnp.array([0, len(values)], int32), bits=row_format.bits)
    return [codes, scales.astype(row_format.dtype)]


def encoding_reader(values: Any, row_format: RowFormat) -> Reader:
    """For `staged` rows."""
    read = reader_of([values])

    def read_encoded(first: int, count: int, size: int) -> Arrays:
        with keeping_width(row_format.dtype):
            chunk = execute_bounded(_encode, read(first, count, size), {"row_format": row_format})
        return finished_with([values], chunk)

    return read_encoded


def _decode(codes: jax.Array, scales: jax.Array, *, bits: int, width: int) -> jax.Array:
    return rounding.dequantize(codes, scales, jnp.array([0, len(codes)], int32), bits=bits, width=width)


def decoded(chunk: Arrays, row_format: RowFormat) -> jax.Array:
    if row_format.bits is None:
        return chunk[0]
    return execute_bounded(_decode, chunk, {"bits": row_format.bits, "width": row_format.width})
