"""`concat`, for either container."""

from collections.abc import Iterable
from typing import TypeVar

import numpy as np

from apitensor._array.arguments.checks import as_int, check_choice
from apitensor._array.arguments.operands import concrete
from apitensor._array.boundary import unwrap
from apitensor._array.dtypes import float32
from apitensor.ragged._quantized.quantized import Quantized
from apitensor.ragged._ragged import Ragged
from apitensor.ragged._segments import editing, within
from apitensor.ragged._sources import check_rows_alike

_Sequences = TypeVar("_Sequences", Ragged, Quantized)


def concat(parts: Iterable[_Sequences], *, axis: int = 0, capacity: int | None = None) -> _Sequences:
    """The sequences of all the parts in turn, without their spare rows. All are `Ragged`, or all `Quantized` alike.

    With ``axis=1`` the parts hold equally many sequences, and sequence ``i`` of the result joins their sequences ``i``.
    ``capacity`` is exact by default, and the sum of the parts' when any offsets are traced. The scales of a
    `Quantized` are float32 if those of any part are.

    >>> a, b = Ragged(jnp.arange(4), [0, 1]), Ragged(jnp.arange(3), [0, 2, 3])
    >>> [sequence.tolist() for sequence in concat([a, b])]
    [[0], [0, 1], [2]]
    >>> concat([b, b + 5], axis=1).tolist()
    [[0, 1, 5, 6], [2, 7]]
    """
    check_choice("concat", "axis", as_int("concat", "axis", axis), (0, 1))
    parts = list(parts)
    if not parts:
        raise ValueError("concat: parts is empty; it must hold at least one Ragged")
    first = parts[0]
    kind = Quantized if isinstance(first, Quantized) else Ragged
    for index, part in enumerate(parts):
        if not isinstance(part, kind):
            like = ", as parts[0] is" * (index > 0)
            raise TypeError(
                f"concat: parts[{index}] is of type {type(part).__name__}; it must be a {kind.__name__}{like}"
            )
    if isinstance(first, Ragged):
        rows = [part._rows("concat", f"the offsets of parts[{index}]") for index, part in enumerate(parts)]
        check_rows_alike("concat", [(f"parts[{index}]", part.values) for index, part in enumerate(rows)])
        return Ragged._of((within.join if axis else editing.concat)(rows, capacity), *(part._values for part in parts))
    for index, part in enumerate(parts):
        if (part.bits, part.width) != (first.bits, first.width):
            raise ValueError(
                f"concat: parts[{index}] has {part.bits} bits and width {part.width}, and parts[0] has {first.bits} "
                f"and {first.width}; both must be equal"
            )
    codes, scales = zip(*(part._halves() for part in parts), strict=True)
    if any(x.values.dtype == float32 and x.capacity for x in scales):
        scales = tuple(_in_float32(x, index) for index, x in enumerate(scales))
    return first._with(*(concat(halves, axis=axis, capacity=capacity) for halves in (codes, scales)))


def _in_float32(scales: Ragged, index: int) -> Ragged:
    """One document of float64 must not widen a whole index, which would take it off the kernels and out of `jit`."""
    if scales.values.dtype == float32:
        return scales
    if (known := concrete(unwrap(scales.values))) is None:
        return scales.astype(float32)
    if (too_large := known[known > np.finfo(float32).max]).size:
        raise OverflowError(
            f"concat: parts[{index}] has a scale of {too_large[0]}, which the float32 scales of the other parts "
            "cannot hold; quantize those from float64 too"
        )
    return scales.with_values(known.astype(float32))
