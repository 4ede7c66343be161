"""Any optax transformation on 16-bit parameters, with a residual that keeps what their rounding leaves out."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from apitensor._array.boundary import unwrap, wrap_like
from apitensor._array.dtypes import HALF
from apitensor._primitive.sharding import full_like, may_be_sharded
from apitensor.optim._rounding import own_residual, with_residual
from apitensor.optim._trees import flatten


class SmallUpdatesState(NamedTuple):
    inner_state: Any
    residual: Any  # a tree like the parameters, with None for those that do not have 16 bits


def keep_small_updates(transformation: Any) -> Any:
    """An optax transformation that gives ``transformation`` float32 in place of 16-bit parameters and gradients.

    Each update takes a 16-bit parameter to the number nearest to where the float32 one would be, and ``state.residual``
    keeps the rest for the next step. Wrap the whole chain: what comes after this is rounded, and never made up for.

    >>> import optax
    >>> opt, x = keep_small_updates(optax.scale(-0.001)), jnp.bfloat16(1)
    >>> update, state = opt.update(x, opt.init(x), x)
    >>> update.item(), round(state.residual.item(), 6)
    (0.0, -0.001)
    """
    import optax  # type: ignore[import-untyped]

    if not all(callable(getattr(transformation, name, None)) for name in ("init", "update")):
        raise TypeError(
            f"keep_small_updates: transformation is of type {type(transformation).__name__}; "
            "it must be an optax transformation, which has init and update"
        )
    is_optax = isinstance(transformation, optax.GradientTransformation)
    inner = optax.with_extra_args_support(transformation) if is_optax else transformation

    def init(params: Any) -> SmallUpdatesState:
        residual = _map(lambda p: _zeros_like(p) if _is_half(p) else None, params)
        return SmallUpdatesState(inner.init(_map(_widened, params)), residual)

    def update(updates: Any, state: SmallUpdatesState, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        if params is None:
            raise ValueError("keep_small_updates.update: params is None; call update(updates, state, params)")
        residual = _map(_checked_residual, params, state.residual)
        exact = _map(lambda p, kept: p if kept is None else _widened(p) + kept, params, residual)
        changes, inner_state = inner.update(_map(_widened, updates), state.inner_state, exact, **extra_args)

        def landed(p: Any, change: Any, kept: Any) -> tuple[Any, Any]:
            if kept is None or change is None:
                return change, kept
            result, kept = with_residual(_widened(p), change.astype(kept.dtype) + kept, p.dtype, as_update=True)
            return result.astype(p.dtype), kept

        results, residual = _map_to_pair(landed, params, changes, residual)
        return results, SmallUpdatesState(inner_state, residual)

    return optax.GradientTransformationExtraArgs(init, update)


def _map(function: Callable[..., Any], *trees: Any) -> Any:
    return _map_to_pair(lambda *leaves: (function(*leaves), None), *trees)[0]


def _map_to_pair(function: Callable[..., Any], *trees: Any) -> list[Any]:
    """Two trees of ``function``'s two results. None counts as a leaf, and an `Array` gives `Array`s."""
    leaves, structure = flatten(trees[0])
    pairs = [function(*map(unwrap, own)) for own in zip(*map(structure.flatten_up_to, trees), strict=True)]
    return [
        structure.unflatten(
            None if x[i] is None else wrap_like(x[i], like) for x, like in zip(pairs, leaves, strict=True)
        )
        for i in range(2)
    ]


def _is_half(x: Any) -> bool:
    return getattr(x, "dtype", None) in HALF


def _widened(x: Any) -> Any:
    return jnp.asarray(x, jnp.float32) if _is_half(x) else x


def _zeros_like(p: jax.Array) -> jax.Array:
    return full_like(p, 0, jnp.float32) if may_be_sharded(p) else jnp.zeros_like(p, jnp.float32)


def _checked_residual(p: Any, residual: Any) -> Any:
    if (p.shape if _is_half(p) else None) != getattr(residual, "shape", None):
        held = "none" if residual is None else f"one of shape {residual.shape}"
        raise ValueError(
            f"keep_small_updates.update: a leaf of params is {jax.typeof(p)}, and state.residual holds {held} for it; "
            "state must be what init gave for these parameters"
        )
    return None if residual is None else own_residual(_widened(p), residual, p.dtype)
