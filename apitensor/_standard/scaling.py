"""Reductions whose result fits its dtype though a sum or a square on the way does not.

Each is computed as usual, and where that went out of range, again on data that is scaled by a power of two.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from apitensor._formula.correct_rounding import divide

Reduction: TypeAlias = Callable[[jax.Array], jax.Array]
_Later: TypeAlias = Callable[[], jax.Array]


@jax.custom_batching.custom_vmap
def _in_any_member(flag: jax.Array) -> jax.Array:
    """Under vmap, one flag for all, since members that branch apart would each take both branches."""
    return flag


_in_any_member.def_vmap(lambda size, batched, flags: (_in_any_member(flags.any()), False))


def mended(result: jax.Array, is_bad: jax.Array, better: _Later, on_cpu: _Later | None = None) -> jax.Array:
    """``better()`` where the result is bad.

    A CPU computes that only if need be. A GPU would wait for the host to branch, but takes several sums in one pass.
    """

    def lazily() -> jax.Array:
        needed = _in_any_member(is_bad.any())
        return lax.cond(needed, lambda: jnp.where(is_bad, (on_cpu or better)(), result), lambda: result)

    return lax.platform_dependent(cpu=lazily, default=lambda: jnp.where(is_bad, better(), result))


def _scales(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """2⁻⁹⁶ and 2⁹⁶ in float32. XLA would move constants out of a square."""
    limits = jnp.finfo(x.dtype)
    scale = 2.0 ** (3 * limits.maxexp // 4)
    return lax.optimization_barrier((jnp.asarray(1 / scale, limits.dtype), jnp.asarray(scale, limits.dtype)))


def _by_parts(operation: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """Complex arithmetic with a real operand would make NaN of an infinite part."""
    return lax.complex(operation(x.real), operation(x.imag)) if jnp.iscomplexobj(x) else operation(x)


def _times(x: jax.Array, scale: jax.Array) -> jax.Array:
    return _by_parts(lambda part: part * scale, x)


def ratio(x: jax.Array, size: jax.Array) -> jax.Array:
    """``x / size`` for a real ``size``, whose reciprocal need not fit."""
    return _by_parts(lambda part: divide(part, size), x)


def without_overflow(reduction: Reduction, x: jax.Array, degree: int = 1) -> jax.Array:
    """``reduction(x)``, for one that grows as the power ``degree`` of ``x``."""

    def rescaled() -> jax.Array:
        down, up = _scales(x)
        return functools.reduce(_times, [up] * degree, reduction(_times(x, down)))

    return mended(result := reduction(x), ~jnp.isfinite(result), rescaled)


def is_too_small(total: jax.Array) -> jax.Array:
    """Whether terms that were flushed to zero may have made more than a rounding error of this sum."""
    limits = jnp.finfo(total.dtype)
    return total < float(limits.tiny) / float(limits.eps) ** 2


def root_in_range(root: Reduction, x: jax.Array) -> jax.Array:
    """``root(x)``, which is the square root of a sum of squares, and keeps its axes."""
    small = is_too_small(jnp.square(result := root(x)))

    def rescaled(magnified: jax.Array | bool) -> jax.Array:
        down, up = _scales(x)
        again = root(_times(x, jnp.where(magnified, up, down))) * jnp.where(magnified, down, up)
        return jnp.where(jnp.isfinite(again), again, result)  # Large, equal elements deviate by 0 too.

    def either_way() -> jax.Array:
        return jnp.where(small, rescaled(True), rescaled(False))

    return mended(result, small | ~jnp.isfinite(result), either_way, on_cpu=lambda: rescaled(small))


def with_gradient(
    reduction: Reduction, gradient: Callable[[jax.Array, jax.Array], jax.Array], axes: Sequence[int]
) -> Reduction:
    """A real ``reduction`` that keeps its ``axes``, with ``gradient(x, result)`` in place of JAX's."""
    function = jax.custom_jvp(reduction)
    function.defjvps(lambda dx, result, x: (jnp.conj(gradient(x, result)) * dx).real.sum(axes, keepdims=True))
    return function


def with_rows_in_range(matrices: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Rows that three of can be multiplied, and for each matrix the power of two that its determinant has lost."""
    limits = jnp.finfo(matrices.dtype)
    largest = functools.reduce(jnp.maximum, jnp.split(jnp.abs(lax.stop_gradient(matrices)), matrices.shape[-1], -1))
    exponents = (lax.bitcast_convert_type(largest, f"int{limits.bits}") >> limits.nmant) - limits.maxexp
    exponents = jnp.where(jnp.isfinite(largest) & (largest > 0), exponents, 0)
    excess = exponents - jnp.clip(exponents, -limits.maxexp // 4, limits.maxexp // 4)
    return times_power_of_two(matrices, -excess), excess.sum((-2, -1), jnp.int32)


def times_power_of_two(x: jax.Array, exponent: jax.Array) -> jax.Array:
    """Exact, for an ``exponent`` that the dtype holds."""
    limits = jnp.finfo(x.dtype)
    bits = (exponent.astype(f"int{limits.bits}") + limits.maxexp - 1) << limits.nmant
    return _times(x, lax.bitcast_convert_type(bits, limits.dtype))
