"""`all`, `any` and `diff`."""

import jax
import jax.numpy as jnp

from apitensor._array.arguments.checks import Axes, as_axes, as_count, as_int, resolve_axes, resolve_axis
from apitensor._array.array import Array
from apitensor._array.boundary import ArrayLike
from apitensor._array.eager.dispatch import apply_promoted, apply_search
from apitensor._array.execution import specialised
from apitensor._array.masked import Masked, reduce_masked
from apitensor._standard.precision import rounded_once


def _truth(function: str, x: jax.Array, *, axes: tuple[int, ...] | None, keepdims: bool) -> jax.Array:
    return getattr(jnp, function)(x != 0, resolve_axes(function, axes, x.ndim), keepdims=keepdims)


def truth(function: str, x: ArrayLike, axis: Axes, keepdims: bool) -> ArrayLike:
    """`all` or `any`, by name."""
    if type(x) is Masked:
        return reduce_masked(function, x, axis, keepdims)
    return apply_search(specialised(_truth, function), x, axis, axes=as_axes(function, axis), keepdims=keepdims)


@rounded_once
def _diff(x: jax.Array, *ends: jax.Array, axis: int, n: int, prepends: bool) -> jax.Array:
    axis = resolve_axis("diff", axis, x.ndim)
    one_entry = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    pieces = [jnp.broadcast_to(end, one_entry) if end.ndim == 0 else end for end in ends]
    pieces.insert(int(prepends), x)
    return jnp.diff(jnp.concatenate(pieces, axis), n, axis)


def diff(
    x: ArrayLike,
    /,
    n: int = 1,
    axis: int = -1,
    prepend: ArrayLike | None = None,
    append: ArrayLike | None = None,
) -> ArrayLike:
    """Each entry along `axis` less the one before it, `n` times over, after joining `prepend`, `x` and `append`."""
    ends = [end for end in (prepend, append) if end is not None]
    axis, n = as_int("diff", "axis", axis), as_count("diff", "n", n)
    if n == 0 and not ends and type(x) is Array:  # NumPy gives `x` itself too.
        resolve_axis("diff", axis, x.ndim)
        return x
    return apply_promoted(_diff, x, *ends, axis=axis, n=n, prepends=prepend is not None)
