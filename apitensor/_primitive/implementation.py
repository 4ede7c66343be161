"""The choice between the kernels and XLA."""

from contextlib import AbstractContextManager
from typing import Literal, get_args

import jax

Implementation = Literal["auto", "pallas", "xla", "interpret"]

_chosen = jax.make_user_context(default_value="auto")


def implementation(name: Implementation) -> AbstractContextManager[None]:
    """Choose how the operations of the performance core run, inside a ``with`` block.

    - ``"auto"``, the default: the kernel on a GPU that it supports, else XLA. The ``apitensor`` logger gives the
      reason at DEBUG level.
    - ``"pallas"``: the kernel, or an error that says why not.
    - ``"xla"``: XLA.
    - ``"interpret"``: the kernel's own code in Pallas's interpreter, on any machine.

    The choice is part of JAX's cache key, so a jitted function is compiled once for each.
    """
    if name not in get_args(Implementation):
        raise ValueError(f"implementation: name is {name!r}; it must be one of {get_args(Implementation)}")
    return _chosen(name)


def current_implementation() -> Implementation:
    return _chosen.value
