"""The global norm of the gradients, with no overflow or underflow on the way.

Elements fall into three classes by size, and each class is scaled by a power of two before it is squared (Blue's
method). The three sums are plain sums, so one read of the gradients gives them, over any blocks, launches or devices.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from apitensor._primitive.definition import Rules, Shape, define_primitive, jvp_through
from apitensor._primitive.sharding import is_explicitly_sharded, varying_axes
from apitensor.optim._launches import in_launches
from apitensor.optim._rules import root
from apitensor.optim._update import why_no_kernel

_LARGEST_JOINED = 2**14  # elements. Up to here, copying a leaf costs a CPU less than a sum of its own.


def _limit_and_scale(dtype: jnp.dtype) -> tuple[float, float]:
    """2⁴⁰ and 2⁸⁴ for float32, which leave every square between 2⁻⁸⁸ and 2⁸⁸."""
    sixteenth = jnp.finfo(dtype).maxexp // 16
    return 2.0 ** (5 * sixteenth), 2.0 ** (21 * sixteenth // 2)


def _squares(g: jax.Array) -> list[jax.Array]:
    limit, scale = _limit_and_scale(g.dtype)
    large, small = jnp.abs(g) > limit, jnp.abs(g) < 1 / limit
    classes = jnp.where(large, g * (1 / scale), 0), jnp.where(large | small, 0, g), jnp.where(small, g * scale, 0)
    return [x * x for x in classes]


def _joined(norms: Sequence[jax.Array], spans: Sequence[tuple[Hashable, ...]]) -> jax.Array:
    """The norm of these norms, each together with those of the other devices along its mesh axes."""
    # The result does not depend on the unit, so no derivative need pass through it.
    largest = (lax.pmax(x, span) if span else x for x, span in zip(map(lax.stop_gradient, norms), spans, strict=True))
    unit = functools.reduce(jnp.maximum, largest)
    unit = jnp.where((unit > 0) & (unit < jnp.inf), unit, 1)
    squares = (lax.psum(jnp.square(x / unit), span) for x, span in zip(norms, spans, strict=True))
    return unit * root(functools.reduce(jnp.add, squares))


def _from_classes(sums: jax.Array) -> jax.Array:
    (large, middle, small), (_, scale) = root(sums), _limit_and_scale(sums.dtype)
    return _joined([large * scale, middle, small * (1 / scale)], [()] * 3)


@functools.partial(jax.jit, static_argnums=1)  # so that leaves of one shape are traced once
def _sums_by_class(g: jax.Array, dtype: jnp.dtype) -> list[jax.Array]:
    return [square.sum() for square in _squares(g.astype(dtype))]


def _by_class(*grads: jax.Array, dtype: jnp.dtype) -> jax.Array:
    classes = zip(*(_sums_by_class(g, dtype) for g in grads), strict=True)
    return _from_classes(jnp.stack([functools.reduce(jnp.add, sums) for sums in classes]))


@jax.jit
def _scaled_sum(g: jax.Array, factor: jax.Array) -> jax.Array:
    return jnp.square(g.astype(factor.dtype) * factor).sum()


def _by_trial(*grads: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """The plain sum, and a scaled one if need be. On a CPU each class would take a pass, and time to compile."""
    limit, scale = _limit_and_scale(dtype)
    small = [g.astype(dtype).ravel() for g in grads if g.size <= _LARGEST_JOINED]
    parts = [g for g in grads if g.size > _LARGEST_JOINED] + ([lax.concatenate(small, 0)] if small else [])

    def attempt(carry: Any) -> Any:
        _, factor, _ = carry
        total = functools.reduce(jnp.add, (_scaled_sum(g, factor) for g in parts))
        is_final = (factor != 1) | ~((total == jnp.inf) | (total < limit**-1.5))
        return is_final, jnp.where(total > 1, 1 / scale, scale).astype(dtype), lax.sqrt(total) / factor

    return lax.while_loop(lambda carry: ~carry[0], attempt, (False, jnp.ones((), dtype), jnp.zeros((), dtype)))[2]


def _xla(*grads: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """Either is right anywhere, so neither is traced in vain. A loop would make a GPU wait for the host."""
    return (_by_trial if jax.default_backend() == "cpu" else _by_class)(*grads, dtype=dtype)


def _kernel(*grads: jax.Array, dtype: jnp.dtype) -> jax.Array:
    from apitensor.pallas.optim.norm import partial_sums

    launch = jax.jit(functools.partial(partial_sums, _squares))  # so that launches that are alike are traced once
    groups = [
        {i: g.size for i, g in enumerate(grads) if g.dtype == kind} for kind in dict.fromkeys(g.dtype for g in grads)
    ]
    sums = [launch([grads[i] for i in leaves]) for sizes in groups for leaves in in_launches(sizes, 1)]
    return _from_classes(jnp.concatenate(sums, axis=1).sum(axis=1))


_norm = define_primitive(
    "norm",
    Rules(
        shape=lambda *_, dtype: Shape((), dtype),
        xla=_xla,
        kernel=_kernel,
        jvp=functools.partial(jvp_through, _by_class),
        unsupported=lambda *grads, dtype: why_no_kernel(*grads, Shape((), dtype)),
        spread=_by_class,  # The compiler knows which devices hold the same part of a leaf.
    ),
)


def _is_variation_tracked(axis: Hashable) -> bool:
    """False under ``check_vma=False``."""
    return bool(varying_axes(lax.axis_index(axis)))


def spanned_axes(function: str, names: Sequence[Hashable] | None, grads: Sequence[jax.Array]) -> tuple[Hashable, ...]:
    """The axes of the surrounding `shard_map` that the norm spans. It spans any other mesh axis as it is."""
    mesh = jax.sharding.get_abstract_mesh()
    if unknown := [name for name in names or () if mesh.manual_axes and name not in mesh.axis_names]:
        raise ValueError(f"{function}: norm_axes names {unknown[0]!r}; the mesh has only {mesh.axis_names}")
    if names is not None:
        return tuple(name for name in mesh.manual_axes if name in names)
    varying = frozenset().union(*map(varying_axes, grads))
    several = (name for name in mesh.manual_axes if mesh.shape[name] > 1)
    if doubtful := tuple(name for name in several if name in varying or not _is_variation_tracked(name)):
        raise ValueError(
            f"{function}: norm_axes is None, but inside shard_map the gradients may differ along {doubtful}; for "
            f"clip_norm and skip_nonfinite, give norm_axes={doubtful} if they are parts of one model, or norm_axes=() "
            "if each device has all of its own"
        )
    return ()


def global_norm(grads: Sequence[jax.Array], dtype: jnp.dtype, axes: tuple[Hashable, ...]) -> jax.Array:
    """In ``dtype``, over the devices along the manual ``axes`` too. A leaf that they share counts once."""
    groups: dict[tuple[frozenset[Hashable], bool], list[jax.Array]] = {}
    for g in grads:
        if g.size:
            groups.setdefault((varying_axes(g), is_explicitly_sharded(g)), []).append(g)
    norms = [(_by_class if is_sharded else _norm)(*group, dtype=dtype) for (_, is_sharded), group in groups.items()]
    if len(norms) <= 1 and not (norms and axes):
        return norms[0] if norms else jnp.zeros((), dtype)
    spans = [tuple(x for x in axes if x in varying or not _is_variation_tracked(x)) for varying, _ in groups]
    return _joined(norms, spans)
