"""Arithmetic on large windows, remembered while it is traced, so that storing it can be one slice operation.

In `v[1:-1] = 0.5 * (u[:-2] + u[2:])`, the right side is traced as usual, and also noted as a tree over the views. The
write then takes the tree, and JAX drops the unused result. XLA runs such a stencil at 60 to 80% of a GPU's bandwidth,
and may store a result that the next statement reads once more; the kernel does neither.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from apitensor._array.dtypes import DType, float32, float64
from apitensor._array.execution import Formula, name_of
from apitensor._array.indexing.views import View, are_same
from apitensor._array.ownership import Handle, base_of, peek_buffer, source_of, version_of
from apitensor._array.staging import is_staged, present_trace

# A smaller window stays in the L2 cache, and XLA's launches cost less than a kernel's.
FEWEST_ELEMENTS = 1 << 22
_MOST_OPERATIONS = 64
_MOST_WINDOWS = 10  # The kernel holds two vectors of each in a thread's registers.
_CACHED_FUNCTIONS = 512
# These give the same in a kernel as in XLA. 16-bit floats would not, since a slice operation rounds only once.
_ARITHMETIC = frozenset({"add", "subtract", "multiply", "divide", "negative", "abs", "square", "sqrt", "pow"})
_DTYPES = (float32, float64)


class Leaf(NamedTuple):
    array: Any
    version: int  # of its base, when it was read


class Expression(NamedTuple):
    formula: Formula
    operands: tuple["Expression | Leaf | bytes", ...]  # A Python number is given by its bytes, which tell 0 from -0.
    operations: int


def is_large_arithmetic(formula: Formula, *operands: Any) -> bool:
    """Whether a traced call is worth a `note`."""
    is_large = any(isinstance(x, Handle) and x.size >= FEWEST_ELEMENTS for x in operands)
    return is_large and name_of(formula) in _ARITHMETIC


def _expression_of(x: Any) -> Expression | None:
    is_as_computed = isinstance(x, Handle) and x._view is None and x._trace == present_trace() and not version_of(x)
    return getattr(x, "_expression", None) if is_as_computed else None


def _is_plain_window(view: View) -> bool:
    is_sharded = jax.typeof(peek_buffer(view.base)).sharding.mesh.size > 1
    return len(view.layers) <= 1 and not (view.part or view.may_leave or is_sharded)


def _as_operand(x: Any, dtype: DType) -> Expression | Leaf | bytes | None:
    if isinstance(x, int | float):
        return np.array(x, dtype).tobytes()
    if not isinstance(x, Handle) or (x.dtype != dtype and (x.shape or x.dtype not in _DTYPES)):
        return None
    if expression := _expression_of(x):
        return expression
    base = base_of(x)
    # XLA can fuse the making of an array into its uses, which it could not into a kernel.
    is_stored = not x.shape or not base._is_result or version_of(base) > 0
    suits = is_stored and source_of(base) is None and _is_plain_window(x._view or View(x))
    return Leaf(x, version_of(base)) if suits else None


def note(result: Any, formula: Formula, *operands: Any) -> Any:
    """The new `result` of an elementwise `formula`, which now knows how it was computed if that may be of use."""
    if result.dtype in _DTYPES:
        parts: list[Any] = [_as_operand(x, result.dtype) for x in operands]
        operations = 1 + sum(x.operations for x in parts if type(x) is Expression)
        if all(x is not None for x in parts) and operations <= _MOST_OPERATIONS:
            result._expression = Expression(formula, tuple(parts), operations)
    return result


def _numbered(node: Any, leaves: list[Leaf]) -> Any:
    """The tree with a number in place of each leaf, one for equal windows."""
    if type(node) is Expression:
        return node.formula, *[_numbered(x, leaves) for x in node.operands]
    if type(node) is bytes:
        return node
    view = node.array._view or View(node.array)
    for place, (other, version) in enumerate(leaves):
        if version == node.version and are_same(view, other._view or View(other)):
            return place
    leaves.append(node)
    return len(leaves) - 1


@functools.lru_cache(maxsize=_CACHED_FUNCTIONS)
def _function_of(tree: Any, dtype: DType) -> Callable[..., jax.Array]:
    def evaluate(node: Any, elements: Sequence[jax.Array]) -> Any:
        if type(node) is tuple:
            return node[0](*[evaluate(x, elements) for x in node[1:]])
        return np.frombuffer(node, dtype)[0] if type(node) is bytes else elements[node].astype(dtype)

    def expression(*elements: jax.Array) -> jax.Array:
        return evaluate(tree, elements)

    return expression


def as_slice_operation(value: Any, target: View) -> tuple[Callable[..., jax.Array], list[Any]] | None:
    """An elementwise function and its operands, if they still give `value` and suit a write of it into `target`."""
    expression = _expression_of(value)
    if expression is None or (value.shape, value.dtype) != (target.shape, target.dtype):
        return None
    leaves: list[Leaf] = []
    tree = _numbered(expression, leaves)
    is_current = all(version_of(base_of(x)) == version for x, version in leaves)
    fits = is_current and sum(x.ndim > 0 for x, _ in leaves) <= _MOST_WINDOWS
    if not (fits and target.size < target.base.size and _is_plain_window(target) and is_staged()):
        return None
    return _function_of(tree, value.dtype), [x for x, _ in leaves]
