"""Rows as codes and a scale, and back.

With 8 or 4 bits, a row's largest magnitude becomes the code ±127 or ±7, and the others are rounded. With 1 bit the
codes are signs and the scale is the mean magnitude, which leaves the least squared error.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from apitensor._arithmetic import ceil_div
from apitensor._array.dtypes import working_dtype
from apitensor._compat import CPU_WIDENS_BEFORE_LOOPS
from apitensor._descriptions.codes import WORD_BITS, pack, unpack
from apitensor._primitive.definition import Rules, Shape, define_primitive
from apitensor.ragged._offsets import missing_unless, offsets_hold, report_offsets

_ROUNDED_AT_ONCE = 2**21  # elements, which bounds the temporary memory


def words_for(width: int, bits: int) -> int:
    return ceil_div(width * bits, WORD_BITS)


def _round_rows(rows: jax.Array, bits: int) -> tuple[jax.Array, jax.Array]:
    """A row with NaN or infinity gets the scale NaN."""
    is_finite = jnp.isfinite(rows).all(1)
    rows = jnp.where(is_finite[:, None], rows, 0)
    largest = jnp.abs(rows).max(1, initial=0)
    # A division may be done as a product with the reciprocal, which is subnormal, and so 0, for the largest floats.
    shrunk = rows * jnp.where(largest > 1, 0.25, 1)[:, None]
    units = shrunk / jnp.where(largest > 1, largest / 4, jnp.where(largest > 0, largest, 1))[:, None]
    if bits == 1:
        codes, share = jnp.where(rows < 0, -1, 1), jnp.abs(units).sum(1) / max(rows.shape[1], 1)
    else:
        highest = 2 ** (bits - 1) - 1
        codes, share = jnp.round(units * highest), 1 / highest  # type: ignore[assignment]
    return pack(codes.astype(jnp.int32), bits), jnp.where(is_finite, largest * share, jnp.nan)


def _shapes(values: Shape, offsets: Shape, *, bits: int) -> list[Shape]:
    capacity, width = values.shape
    return [Shape((capacity, words_for(width, bits)), jnp.int32), Shape((capacity,), working_dtype(values.dtype))]


def _in_batches(values: jax.Array, offsets: jax.Array, *, bits: int) -> list[jax.Array]:
    results, capacity = [jnp.zeros(x.shape, x.dtype) for x in _shapes(values, offsets, bits=bits)], len(values)  # type: ignore[arg-type]
    size = max(1, min(capacity, _ROUNDED_AT_ONCE // max(values.shape[1], 1)))

    def add_batch(number: jax.Array, results: list[jax.Array]) -> list[jax.Array]:
        source, first = values, jnp.minimum(number * size, capacity - size)
        if CPU_WIDENS_BEFORE_LOOPS:
            source, first = lax.optimization_barrier((source, first))
        rows = lax.dynamic_slice_in_dim(source, first, size).astype(results[1].dtype)
        rows = jnp.where((first + lax.iota(jnp.int32, size) < offsets[-1])[:, None], rows, 0)
        parts = zip(results, _round_rows(rows, bits), strict=True)
        return [lax.dynamic_update_slice_in_dim(whole, part, first, 0) for whole, part in parts]

    return lax.fori_loop(0, ceil_div(capacity, size), add_batch, results) if capacity else results


def _no_tangent(operands: Any, tangents: Any, *, bits: int) -> Any:
    return _round(*operands, bits=bits), [None, None]


_round = define_primitive(
    "quantize", Rules(shape=_shapes, xla=_in_batches, kernel=None, jvp=_no_tangent, multiple_results=True)
)


def quantize(values: jax.Array, offsets: jax.Array, *, bits: int) -> list[jax.Array]:
    """The codes and the scales, which are 0 in spare rows."""
    return _round(values, offsets, bits=bits)


def dequantize(codes: jax.Array, scales: jax.Array, offsets: jax.Array, *, bits: int, width: int) -> jax.Array:
    report_offsets("dequantize", "the offsets", offsets, len(codes))
    scales = jnp.where(lax.iota(jnp.int32, len(codes)) < offsets[-1], scales, 0)
    return unpack(codes, bits)[:, :width] * missing_unless(offsets_hold(offsets, len(codes)), scales)[:, None]
