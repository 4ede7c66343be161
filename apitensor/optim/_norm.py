"""The global norm of the gradients, from one read of them, with no overflow or underflow on the way.

Elements fall into three classes by size, and each class is scaled by a power of two before it is squared (Blue's
method). The three sums are plain sums, so they add up over blocks, launches or devices.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from apitensor._primitive.definition import Rules, Shape, define_primitive, jvp_through
from apitensor.optim._layout import Bank
from apitensor.optim._rules import root
from apitensor.optim._update import only_kernel_floats


def _limit_and_scale(dtype: jnp.dtype) -> tuple[float, float]:
    """2⁴⁰ and 2⁸⁴ for float32, which leave every square between 2⁻⁸⁸ and 2⁸⁸."""
    sixteenth = jnp.finfo(dtype).maxexp // 16
    return 2.0 ** (5 * sixteenth), 2.0 ** (21 * sixteenth // 2)


def _squares(g: jax.Array) -> list[jax.Array]:
    limit, scale = _limit_and_scale(g.dtype)
    large, small = jnp.abs(g) > limit, jnp.abs(g) < 1 / limit
    classes = jnp.where(large, g * (1 / scale), 0), jnp.where(large | small, 0, g), jnp.where(small, g * scale, 0)
    return [x * x for x in classes]


def _by_class(*grads: jax.Array, dtype: jnp.dtype, launches: tuple[int, ...]) -> jax.Array:
    sums = [[square.sum() for square in _squares(g.astype(dtype))] for g in grads]
    return jnp.stack([functools.reduce(jnp.add, terms) for terms in zip(*sums, strict=True)])


def _xla(*grads: jax.Array, dtype: jnp.dtype, launches: tuple[int, ...], **_: Any) -> jax.Array:
    """On a CPU each class takes a pass of its own, so the plain sum is tried first."""
    total = sum((jnp.square(g.astype(dtype)).sum() for g in grads), start=jnp.zeros((), dtype))
    is_exact = (total < jnp.inf) & (total > _limit_and_scale(dtype)[0] ** -1.5)
    by_class = functools.partial(_by_class, *grads, dtype=dtype, launches=launches)
    return jax.lax.cond(is_exact, lambda: jnp.zeros(3, dtype).at[1].set(total), by_class)


def _kernel(*grads: jax.Array, dtype: jnp.dtype, launches: tuple[int, ...], members: int, interpret: bool) -> jax.Array:
    from apitensor.pallas.optim import norm

    bounds = itertools.pairwise(itertools.accumulate(launches, initial=0))
    partial_sums = functools.partial(norm.partial_sums, _squares, members=members, interpret=interpret)
    sums = [partial_sums(grads[low:high]) for low, high in bounds]
    return jnp.concatenate(sums, axis=1).sum(axis=1)


def _unsupported(*grads: Shape, dtype: jnp.dtype, **_: Any) -> str | None:
    return only_kernel_floats(*grads, Shape((), dtype))


_sums_of_squares = define_primitive(
    "norm",
    Rules(
        shape=lambda *_, dtype, launches: Shape((3,), dtype),
        xla=_xla,
        kernel=_kernel,
        on_triton=True,
        jvp=functools.partial(jvp_through, _by_class),
        unsupported=_unsupported,
        counts_members=True,
    ),
)


def global_norm(banks: Sequence[Bank], grads: Sequence[Sequence[jax.Array]], dtype: jnp.dtype) -> jax.Array:
    """The norm of all the gradients of all the banks, in ``dtype``."""
    whole = [leaves for bank, leaves in zip(banks, grads, strict=True) if not bank.is_sharded]
    sums = jnp.zeros(3, dtype)
    if whole:
        sums = _sums_of_squares(*itertools.chain(*whole), dtype=dtype, launches=tuple(map(len, whole)))
    # Each is sharded in its own way, and the compiler knows which devices hold a part twice.
    if sharded := [leaves[0] for bank, leaves in zip(banks, grads, strict=True) if bank.is_sharded]:
        sums += _by_class(*sharded, dtype=dtype, launches=())
    _, scale = _limit_and_scale(dtype)
    large, middle, small = root(sums)
    parts = [large * scale, middle, small * (1 / scale)]
    # The result does not depend on the unit, so no derivative need pass through it.
    unit = jax.lax.stop_gradient(functools.reduce(jnp.maximum, parts))
    usable = (unit > 0) & (unit < jnp.inf)
    unit = jnp.where(usable, unit, 1)
    return unit * root(sum((jnp.square(part / unit) for part in parts), start=jnp.zeros((), dtype)))
