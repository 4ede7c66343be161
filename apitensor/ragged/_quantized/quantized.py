"""`Quantized` and `quantize`."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import GetAttrKey

from apitensor._array.arguments.checks import as_int, check_choice
from apitensor._array.arguments.intake import as_jax
from apitensor._array.boundary import unwrap, updated_in_place, wrap_like
from apitensor._array.eager.size_buckets import bucket_of
from apitensor._stored_form import STORED_FORMS, Place, StoredForm
from apitensor.ragged._checks import check_sequences
from apitensor.ragged._offsets import selected_ids, sequence_index
from apitensor.ragged._quantized import rounding
from apitensor.ragged._ragged import IntegersLike, Ragged
from apitensor.ragged._resize import lengths_of, resized
from apitensor.ragged._segments.rows import Rows
from apitensor.ragged._size_buckets import SizeBuckets

_BITS = (8, 4, 1)
_USUAL_DOCUMENT = 256  # rows, up to which one program reads any document


@jax.tree_util.register_pytree_with_keys_class
class Quantized:
    """Sequences of rows as small integer codes and a scale for each row. `quantize` makes one.

    It is a pytree of ``codes``, ``scales`` and ``offsets``, and serves as the documents of `maxsim` and `maxsim_topk`.
    """

    __slots__ = ("_bits", "_codes", "_offsets", "_scales", "_width")
    _bits: int
    _codes: Any
    _offsets: Any
    _scales: Any
    _width: int

    def __init__(self, *_: Any, **__: Any) -> None:
        raise TypeError("Quantized has no constructor; make one with ragged.quantize")

    @updated_in_place
    def codes(self) -> Any:
        """int32 ``[capacity, words]``, filled from the low end in two's complement. A single bit is set for -1."""
        return self._codes

    @updated_in_place
    def scales(self) -> Any:
        """What each row's codes are multiplied by; NaN for a row that was not finite."""
        return self._scales

    @property
    def offsets(self) -> Any:
        """Where each sequence starts, and where the last one ends, as int32."""
        return wrap_like(self._offsets, self._codes)

    @property
    def lengths(self) -> Any:
        """The number of rows in each sequence."""
        return wrap_like(lengths_of(self._offsets), self._codes)

    @property
    def bits(self) -> int:
        """Of each code."""
        return self._bits

    @property
    def width(self) -> int:
        """The number of codes in a row."""
        return self._width

    @property
    def nbytes(self) -> int:
        """Of the codes, the scales and the offsets together."""
        return sum(x.size * x.dtype.itemsize for x in (self._codes, self._scales, self._offsets))

    def dequantize(self) -> Ragged:
        """The rows that the codes stand for, in the dtype of the scales: float32 or wider."""
        codes, scales, offsets = check_quantized("dequantize", "the index", self)
        buckets = SizeBuckets(codes, scales, offsets)
        rounded = buckets.rows(codes, results_each=self._width)
        operands = (rounded, resized(scales, len(rounded)), *buckets.offsets(offsets))
        values = buckets.execute(rounding.dequantize, operands, {"bits": self._bits, "width": self._width})
        return Ragged.tree_unflatten(None, (wrap_like(resized(values, len(codes)), self._codes), offsets))

    def take(self, ids: IntegersLike, *, capacity: int | None = None) -> Quantized:
        """The sequences that ``ids`` names, as `Ragged.take` gives them. Nothing is rounded again."""
        return self._with(*(half.take(ids, capacity=capacity) for half in self._halves()))

    def _halves(self) -> list[Ragged]:
        return [Ragged.tree_unflatten(None, (values, self._offsets)) for values in (self._codes, self._scales)]

    def _with(self, codes: Ragged, scales: Ragged) -> Quantized:
        return self.tree_unflatten((self._bits, self._width), (codes.values, scales.values, unwrap(codes.offsets)))

    def __getitem__(self, index: Any) -> Any:
        """A `Quantized` for a slice, ids or a mask; for an integer, that sequence's rows, dequantized."""
        if (ids := selected_ids("Quantized", index, self._offsets)) is not None:
            return self.take(ids)
        index = sequence_index("Quantized", index, self._offsets)
        start, end = np.asarray(self._offsets)[index : index + 2].tolist()
        capacity = bucket_of(end - start, _USUAL_DOCUMENT)
        rows = self.take([index], capacity=capacity).dequantize().values
        return wrap_like(resized(unwrap(rows), end - start), rows)

    def __len__(self) -> int:
        return self._offsets.shape[-1] - 1

    def __repr__(self) -> str:
        parts = f"codes={self._codes!r}, scales={self._scales!r}, offsets={self._offsets!r}"
        return f"Quantized(bits={self._bits}, width={self._width}, {parts})"

    def tree_flatten_with_keys(self) -> tuple[Any, tuple[int, int]]:
        leaves = {"codes": self._codes, "scales": self._scales, "offsets": self._offsets}
        return [(GetAttrKey(name), leaf) for name, leaf in leaves.items()], (self._bits, self._width)

    @classmethod
    def tree_unflatten(cls, form: tuple[int, int], children: Any) -> Quantized:
        index = object.__new__(cls)  # JAX passes leaves that are no arrays, so nothing is checked.
        (index._bits, index._width), (index._codes, index._scales, index._offsets) = form, children
        return index


STORED_FORMS[Quantized] = StoredForm(
    "quantized",
    describe=lambda index, describe: {
        "bits": index.bits,
        "width": index.width,
        "items": [*map(describe, (index._codes, index._scales, index._offsets))],
    },
    build=lambda node, build: Quantized.tree_unflatten((node["bits"], node["width"]), map(build, node["items"])),
    # The name of the codes says how to read them, so that `like` cannot take them for those of another form.
    places=lambda index, path: [
        Place((*path, name)) for name in (f"codes_{index.width}x{index.bits}", "scales", "offsets")
    ],
)


def quantize(documents: Ragged, *, bits: int = 8) -> Quantized:
    """Compress ``documents`` to 8, 4 or 1 ``bits`` for each feature, and one scale for each row.

    Codes are symmetric about 0, and with 1 bit they are signs. A row with NaN or infinity makes its document score NaN.
    No gradient passes.

    >>> index = quantize(Ragged(jnp.array([[7.0, -3.2], [0.0, 0.0]]), [0, 2]), bits=4)
    >>> index.dequantize().values.tolist()
    [[7.0, -3.0], [0.0, 0.0]]
    """
    values, offsets = check_sequences("quantize", "documents", documents)
    bits = as_bits("quantize", bits)
    buckets = SizeBuckets(values, offsets, sums=True)
    results = buckets.execute(rounding.quantize, (buckets.rows(values), *buckets.offsets(offsets)), {"bits": bits})
    parts = (wrap_like(resized(x, len(values)), documents.values) for x in results)
    return Quantized.tree_unflatten((bits, values.shape[1]), (*parts, offsets))


def as_bits(function: str, bits: Any) -> int:
    if isinstance(bits, bool):
        raise TypeError(f"{function}: bits is {bits}; it must be one of 8, 4, 1")
    check_choice(function, "bits", number := as_int(function, "bits", bits), _BITS)
    return number


def check_quantized(function: str, argument: str, index: Quantized) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The codes, the scales and the offsets. A pytree can be rebuilt from any leaves, and a file can hold any."""
    check_choice(function, f"{argument}.bits", index.bits, _BITS)
    codes, scales = (as_jax(function, f"{argument}.{name}", getattr(index, name)) for name in ("codes", "scales"))
    words = rounding.words_for(as_int(function, f"{argument}.width", index.width), index.bits)
    if codes.dtype != jnp.int32 or scales.dtype not in (jnp.float32, jnp.float64):
        raise TypeError(
            f"{function}: {argument} has codes of {codes.dtype} and scales of {scales.dtype}; "
            "they must be int32, and float32 or float64"
        )
    if scales.ndim != 1 or codes.shape != (len(scales), words):
        raise ValueError(
            f"{function}: {argument} has codes of shape {codes.shape} and scales of {scales.shape}; "
            f"they must be [capacity, {words}] and [capacity]"
        )
    return codes, scales, Rows.checked(function, codes, unwrap(index._offsets), f"{argument}'s offsets").offsets
