"""The sizes that an eager call is computed at, so that a loop over ever new batches compiles only a few programs.

A size is rounded up with spare rows or empty sequences, which change no result, and the result is cut back. That costs
a copy, so these sizes stay as they are:

- the first few that are met below each round size, since a size that never changes is among those;
- that of an array whose copies would together cost more than a compilation, such as a large or much used index.
"""

import math
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from apitensor._array.execution import Formula, execute
from apitensor._array.staging import is_staged
from apitensor._primitive.sharding import is_on_mesh
from apitensor.ragged._programs import execute_bounded
from apitensor.ragged._resize import WORTH_A_COMPILATION, is_on_one_device, resized

_EXACT_SIZES = 2  # below each round size
_STEP = 8
_FEW_ROWS = 64

_exact_sizes: dict[tuple[str, int], set[int]] = {}  # by what is counted, and by the round size
_bytes_copied: dict[int, int] = {}  # by the `id` of a living array


def _round_size(size: int, tight: bool) -> int:
    """The next power of two or, if ``tight``, the next of four steps towards it."""
    power = 1 << (size - 1).bit_length()
    step = max(_STEP, power // 8 if tight else power)
    return -(-size // step) * step


class Room:
    """For one call. Inside a larger program, on several devices, and with traced offsets, nothing is rounded.

    Take each operand through `rows` and `offsets`, `execute` the formula, and cut its results with `resized`.
    """

    def __init__(self, *operands: Any, exact: bool = False) -> None:
        self._staged = is_staged()
        self._exact = exact or self._staged or not all(map(_can_grow, operands))

    def size(self, counted: str, size: int, bytes_each: int, source: Any = None, *, tight: bool = False) -> int:
        """Room for ``size`` things of the array ``source``. With ``tight``, spare ones take as long as real ones."""
        if self._exact or (rounded := _round_size(size, tight)) == size:
            return size
        if tight and size <= _FEW_ROWS:  # These are free to copy, and a query's length changes with every call.
            return rounded
        copied = _bytes_copied.get(id(source), 0) + size * max(bytes_each, 1)
        if copied > WORTH_A_COMPILATION:
            return size
        exact = _exact_sizes.setdefault((counted, rounded), set())
        if size in exact or len(exact) < _EXACT_SIZES:
            exact.add(size)
            return size
        if is_on_one_device(source):
            if id(source) not in _bytes_copied:
                weakref.finalize(source, _bytes_copied.pop, id(source))
            _bytes_copied[id(source)] = copied
        return rounded

    def rows(self, values: jax.Array, *, results_each: int = 0, tight: bool = False) -> jax.Array:
        """``values`` with spare rows. ``results_each`` is how many elements the call makes for each."""
        each = max(math.prod(values.shape[1:]), results_each) * values.dtype.itemsize
        return resized(values, self.size("rows", len(values), each, values, tight=tight))

    def offsets(self, *sides: Any, results_each: int = 1) -> list[Any]:
        """The offsets of operands that hold equally many sequences, with empty sequences after those."""
        count = len(sides[0]) - 1
        spare = self.size("sequences", count, 4 * max(results_each, 1), sides[0]) - count
        return [np.pad(np.asarray(x), (0, spare), "edge") if spare else x for x in sides]

    def execute(self, formula: Formula, operands: Sequence[Any], options: dict[str, Any]) -> Any:
        return (execute if self._staged else execute_bounded)(formula, operands, options)


def _can_grow(x: Any) -> bool:
    if isinstance(x, Tracer):  # of `grad` or `vmap`. The host cannot extend traced offsets.
        return jnp.issubdtype(x.dtype, jnp.inexact) and not is_on_mesh(x)
    return isinstance(x, np.ndarray) or (is_on_one_device(x) and not is_on_mesh(x))


def ends_past(offsets: Any, capacity: int) -> bool:
    """Whether concrete offsets end past the capacity. More room would hide that, and the NaN that it must give."""
    return not isinstance(offsets, Tracer) and bool(np.asarray(offsets)[-1] > capacity)
