"""Keeping the accuracy that a direct lowering would lose."""

from typing import Any

import jax

from apitensor._array.dtypes import HALF, float32
from apitensor._array.execution import Formula, named


def rounded_once(formula: Formula) -> Formula:
    """`formula` with 16-bit floats computed in float32. Its first operand decides."""

    def widened(*operands: jax.Array, **options: Any) -> Any:
        dtype = operands[0].dtype
        if dtype not in HALF:
            return formula(*operands, **options)
        result = formula(*[x.astype(float32) if x.dtype in HALF else x for x in operands], **options)
        return jax.tree.map(lambda part: part.astype(dtype) if part.dtype == float32 else part, result)

    return named(widened, formula.__name__)
