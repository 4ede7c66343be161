"""The gradient of an element that is read many times, as a row of an embedding table is."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from apitensor._array.dtypes import float32
from apitensor._array.execution import Formula


def summing_repeats_in_float32(gather: Formula) -> Formula:
    """``gather(x, *integer arrays, **options)``, whose gradient is summed in float32 if `x` has fewer bits.

    JAX adds the gradients of repeats one by one in the dtype of `x`, and in bfloat16 a sum of ones stops at 256. Only
    the derivative is widened, so the gather itself costs what it did.
    """

    @functools.wraps(gather)
    def formula(x: jax.Array, *integers: jax.Array, **options: Any) -> jax.Array:
        plain = functools.partial(gather, **options)
        if x.dtype.itemsize >= float32.itemsize or not jnp.issubdtype(x.dtype, jnp.floating):
            return plain(x, *integers)
        function = jax.custom_jvp(lambda *operands: plain(*operands))

        @function.defjvp
        def _(operands: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
            x, *integers = operands
            _, tangent = jax.jvp(lambda x: plain(x.astype(float32), *integers).astype(x.dtype), (x,), (tangents[0],))
            return function(*operands), tangent

        return function(x, *integers)

    return formula
