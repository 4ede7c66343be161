"""What keeps XLA from fusing too much into a write on a CPU, where it does so in place. Other devices need neither."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from apitensor._compat import CPU_FUSES_ACROSS_BARRIERS, CPU_OVERWRITES_SOURCES

# Up to this many times the size of a write, an array may be copied whole for it, if what is written comes from it.
_MOST_COPIED = 4


def _on_cpu(function: Any, x: Any) -> Any:
    return lax.platform_dependent(x, cpu=function, default=lambda x: x)


def hidden(x: jax.Array) -> jax.Array:
    """An array in memory, whose formula XLA cannot see.

    After a write, XLA would swap a read of the window for the formula that wrote it. Over the steps of a stencil, that
    takes ever longer to compile and to run.
    """
    return _on_cpu(lax.optimization_barrier, x)


def _through_a_branch(arrays: Any) -> Any:
    return lax.cond(lax.optimization_barrier(True), lambda x: x, lambda x: jax.tree.map(jnp.zeros_like, x), arrays)


def kept_apart(target: jax.Array, size: int, sources: Callable[[jax.Array], Any]) -> tuple[jax.Array, Any]:
    """The target of a write, and ``sources(target)``, which are read before anything is written.

    They are ``size`` values and any positions. From their argument, each may read only the element that it replaces.

    XLA fuses the making of the sources into the write unless they read the target. Before JAX 0.12.2, it misses that
    they do if they read its buffer in another shape, as it arranges by itself after a reshape. So either the sources
    are stored first, or the target gets a name of its own, for which XLA copies it if the sources need the old one.
    """
    if not CPU_OVERWRITES_SOURCES:
        return target, sources(target)
    if CPU_FUSES_ACROSS_BARRIERS:
        return target, _on_cpu(_through_a_branch, sources(target))
    if target.size <= _MOST_COPIED * size:
        return (renamed := hidden(target)), sources(renamed)
    return target, _on_cpu(lax.optimization_barrier, sources(target))
