"""`apply`, and the operations that are cases of it."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from apitensor._array.array import Array, wrap
from apitensor._array.boundary import ArrayLike
from apitensor._array.dtypes import SCALAR_RANKS, WIDE, DType, Scalar, check_same_kind, int32, int64
from apitensor._array.execution import execute, is_traced, put
from apitensor._array.indexing import storable
from apitensor._array.operands import missing_value
from apitensor._array.scalar_arguments import take_arguments
from apitensor._formula.scalar_function import ScalarFunction, trace_rounding_once
from apitensor._primitive.report import report_unless
from apitensor.pallas.slices.windows import Plan
from apitensor.slices import _rules, _xla
from apitensor.slices._plan import common_shape, make_plan
from apitensor.slices._window import View, Window

Operand: TypeAlias = Window | ArrayLike | Scalar
Destination: TypeAlias = Window | ArrayLike


def apply(fn: Callable[..., Any], /, *operands: Operand, out: Destination | None = None) -> ArrayLike:
    """``out = fn(*operands)`` in one pass, for any elementwise ``fn``.

    The operands are windows, arrays or scalars, and broadcast to the shape of ``out``; they are all read before
    anything is written. The result is the whole updated array, or a new array when there is no ``out``. An `Array`
    is also updated in place. An element that a traced start puts outside its array is skipped.

    >>> from apitensor.slices import view
    >>> x = jnp.array([1.0, 2.0, 3.0, 4.0])
    >>> apply(jnp.subtract, view(x)[1:], view(x)[:-1], out=view(x)[1:]).tolist()
    [1.0, 1.0, 1.0, 1.0]
    """
    if not operands:
        raise TypeError("apply: there are no operands; it takes at least one, and fill sets a window to a constant")
    return apply_as("apply", fn, operands, out)


def add(a: Operand, b: Operand, /, *, out: Destination | None = None) -> ArrayLike:
    """``out = a + b``, as in `apply`.

    >>> from apitensor.slices import view
    >>> x = jnp.zeros(4)
    >>> add(view(x)[::2], 5, out=view(x)[::2]).tolist()
    [5.0, 0.0, 5.0, 0.0]
    """
    return apply_as("add", jnp.add, (a, b), out)


def multiply(a: Operand, b: Operand, /, *, out: Destination | None = None) -> ArrayLike:
    """``out = a * b``, as in `apply`.

    >>> from apitensor.slices import view
    >>> x = jnp.arange(4)
    >>> multiply(view(x)[:2], view(x)[2:]).tolist()
    [0, 3]
    """
    return apply_as("multiply", jnp.multiply, (a, b), out)


def copy(a: Operand, /, *, out: Destination | None = None) -> ArrayLike:
    """``out = a``, as in `apply`.

    >>> from apitensor.slices import view
    >>> x = jnp.array([1, 2, 3, 4])
    >>> copy(view(x)[:-1], out=view(x)[1:]).tolist()
    [1, 1, 2, 3]
    """
    return apply_as("copy", _itself, (a if out is None else _to_store("copy", a, out),), out)


def fill(out: Destination, value: Operand) -> ArrayLike:
    """Set every element of ``out`` to ``value``, and return the whole updated array.

    >>> from apitensor.slices import view
    >>> fill(view(jnp.zeros(4, int))[1:3], 42).tolist()
    [0, 42, 42, 0]
    """
    return apply_as("fill", _itself, (_to_store("fill", value, out),), out)


def _itself(x: jax.Array) -> jax.Array:
    return x


def _check_destination(name: str, out: Any) -> None:
    if not isinstance(out, Window | Array | jax.Array | np.ndarray):
        raise TypeError(f"{name}: out is of type {type(out).__name__}; it must be a window or an array")


def _to_store(name: str, value: Any, out: Any) -> Any:
    """A Python number goes straight to the dtype of ``out``, which must hold it."""
    _check_destination(name, out)
    if type(value) not in SCALAR_RANKS:
        return value
    dtype = jax.dtypes.canonicalize_dtype(out.dtype) if isinstance(_array_of(out), np.ndarray) else out.dtype
    stored = storable(name, value, dtype)
    return put(name, stored) if dtype in WIDE else stored  # NumPy's 64 bits would be narrowed


def _array_of(x: Any) -> Any:
    return x._array if isinstance(x, Window) else x


def apply_as(name: str, fn: Callable[..., Any], operands: Sequence[Any], out: Any) -> Any:
    """`apply`, under the name that errors should show."""
    if out is not None:
        _check_destination(name, out)
    given = [*operands] if out is None else [*operands, out]
    if any(isinstance(x, View) for x in operands):
        raise TypeError(f"{name}: an operand is a view with no index; write view(x)[...], or pass x itself")
    owners = [_array_of(x) for x in given]
    values, types = take_arguments(name, owners, inputs=len(operands))
    windows = [
        dataclasses.replace(x, _array=value) if isinstance(x, Window) else value
        for x, value in zip(given, values, strict=True)
    ]
    sources, target = windows[: len(operands)], None if out is None else windows[-1]
    shape = common_shape(name, sources, target)
    function, captured, (dtype,) = trace_rounding_once(fn, types, f"{name}: fn")
    if target is not None:
        check_same_kind(name, dtype, target.dtype)
        dtype = target.dtype
    eager = not is_traced((values, captured, [x._cuts for x in given if isinstance(x, Window)]))
    plan, arrays, starts = make_plan(shape, captured, sources, target, eager=eager)
    if eager:  # One transfer to the device serves them all.
        starts = [np.array(starts, int32 if max(starts) < 2**31 else int64)] if starts else []

    formula, options = _formula(name), {"plan": plan, "function": function, "dtype": dtype}
    in_place = out is not None and isinstance(owners[-1], Array)
    if in_place:
        owners[-1]._update(formula, *arrays[1:], *starts, **options)
    result = owners[-1]._value if in_place else execute(formula, (*arrays, *starts), options)
    handles = [x for x in owners if isinstance(x, Array)]
    for handle in handles:
        handle._was_read(result)
    return owners[-1] if in_place else wrap(result) if handles else result


@functools.cache
def _formula(name: str) -> Callable[..., jax.Array]:
    def formula(*operands: jax.Array, plan: Plan, function: ScalarFunction, dtype: DType) -> jax.Array:
        arrays = operands[: plan.arrays]
        starts = [start for group in operands[plan.arrays :] for start in (group if group.ndim else [group])]
        if math.prod(plan.shape) == 0:
            return jnp.zeros(plan.shape, dtype) if plan.target is None else arrays[0]
        if plan.may_leave:
            message = f"{name}: a traced start puts part of a window outside its array"
            report_unless(_xla.is_all_inside(plan, arrays, starts), message)
        if any(arrays[x.array].size == 0 for x in plan.placements if x.runs):
            return jnp.full(plan.shape, missing_value(dtype)) if plan.target is None else arrays[0]
        return _rules.apply(*arrays, *starts, plan=plan, function=function, dtype=dtype)

    formula.__name__ = name
    return formula
