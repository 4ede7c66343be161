"""A bound on the programs that eager calls keep. Each takes megabytes, and dozens of a process's few memory maps."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np

from apitensor._array.execution import Formula, compiled, keeping_width, name_of
from apitensor._array.host_memory import snapshot

_MOST_PROGRAMS = 200


@functools.lru_cache(maxsize=_MOST_PROGRAMS)
def _program(formula: Formula, types: Hashable, /, **options: Any) -> Formula:
    """For operands of these ``types`` alone. JAX frees it with this function, unless it keeps unused operands."""
    return jax.jit(compiled.__wrapped__(formula, False, **options))


def execute_bounded(formula: Formula, operands: Sequence[Any], options: dict[str, Any]) -> Any:
    """`execute`, for operands whose shapes may never repeat."""
    program = _program(formula, tuple((x.shape, x.dtype) for x in operands), **options)
    return keeping_width(name_of(formula), program, *(snapshot(x) if type(x) is np.ndarray else x for x in operands))
