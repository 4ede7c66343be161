"""Single GPU instructions that Triton does not emit by itself, and fast functions made of them, all for float32."""

from collections.abc import Sequence
from typing import Any

import jax

from apitensor._compat import triton


def assemble(text: str, constraints: Sequence[str], operands: Sequence[Any], dtype: Any, pack: int = 1) -> jax.Array:
    """PTX with one result, run on ``pack`` elements at a time. The interpreter cannot run it."""
    result = jax.ShapeDtypeStruct(operands[0].shape, dtype)
    return triton().elementwise_inline_asm(
        text, args=operands, constraints=",".join(constraints), pack=pack, result_shape_dtypes=[result]
    )[0]
