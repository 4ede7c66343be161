"""From a public function's arguments to its compiled formula, and back to the caller's kind of array."""

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.core import Tracer

from apitensor._array.array import Array, wrap
from apitensor._array.boundary import ArrayLike
from apitensor._array.dtypes import NARROW, SCALAR_RANKS, WIDE, DType, Scalar, common_dtype, rank_of, scalar_as
from apitensor._array.execution import Formula, call_wide, compiled, name_of
from apitensor._array.integer_parts import is_rounded_by

Operand: TypeAlias = ArrayLike | Scalar

_x64 = jax.enable_x64


def peek(function: str, x: Any) -> Any:
    """The JAX array, NumPy array or Python number behind `x`. It is no export, so the caller must not keep it."""
    if isinstance(x, Array):
        return x._value
    if type(x) in SCALAR_RANKS or isinstance(x, jax.Array):
        return x
    if isinstance(x, np.ndarray | np.generic):
        rank_of(x.dtype)
        return x
    if isinstance(x, int | float):  # an enum member, say
        return int(x) if isinstance(x, int) else float(x)
    raise TypeError(
        f"{function}: an argument is of type {type(x).__name__}; it must be a number or an apitensor, JAX or "
        "NumPy array, so convert it with xp.asarray"
    )


def peek_array(function: str, x: Any) -> Any:
    """Like `peek`, with a Python number as a 0-d array of its default dtype."""
    if type(x) is Array:
        return x._value
    if type(x) is np.ndarray and x.dtype in NARROW:
        return x
    value = peek(function, x)
    return scalar_as(function, value, common_dtype(value)) if type(value) in SCALAR_RANKS else value


def promoted_dtype(function: str, *operands: Any) -> DType:
    """The dtype that arrays and Python numbers promote to."""
    return common_dtype(*[peek(function, operand) for operand in operands])


def as_operand(function: str, x: Any, dtype: DType) -> Any:
    """A Python number as a 0-d array of `dtype`; an array as it is."""
    value = peek(function, x)
    return scalar_as(function, value, dtype) if type(value) in SCALAR_RANKS else x


def apply(formula: Formula, /, *operands: Any, **options: Any) -> Any:
    """Run `formula` on arrays. It gives an array or a tuple of them, each an `Array` if any operand is one."""
    wide = "dtype" in options and options["dtype"] in WIDE
    if len(operands) == 1 and type(x := operands[0]) is Array:  # the usual case, without the loop
        value = x._value
        if not (wide or value.dtype in WIDE) or _x64.value:
            result = compiled(formula, **options)(value)
            if x._owned:
                x._was_read(result)
            return tuple(map(wrap, result)) if isinstance(result, tuple) else wrap(result)
    values = []
    wrapped = owned = False
    for operand in operands:
        if type(operand) is Array:
            wrapped = True
            if operand._owned:
                owned = True
            operand = operand._value
            if operand.dtype in WIDE:
                wide = True
        elif not ((type(operand) is np.ndarray or isinstance(operand, jax.Array)) and operand.dtype in NARROW):
            operand = peek_array(name_of(formula), operand)
            if operand.dtype in WIDE:
                wide = True
        values.append(operand)
    if wide and not _x64.value:
        result = call_wide(name_of(formula), compiled(formula, **options), *values)
    else:
        result = compiled(formula, **options)(*values)
    if not wrapped:
        return result
    if owned:
        for operand in operands:
            if type(operand) is Array:
                operand._was_read(result)
    return tuple(map(wrap, result)) if isinstance(result, tuple) else wrap(result)


def already_promoted(function: str, operands: Sequence[Any]) -> Sequence[Any] | None:
    """The usual case, found quickly: arrays of one dtype, and numbers, which are converted to it. Else None."""
    dtype, scalar_rank = None, -1
    for operand in operands:
        if type(operand) is Array:
            own = operand._value.dtype
        elif type(operand) in SCALAR_RANKS:
            scalar_rank = max(scalar_rank, SCALAR_RANKS[type(operand)])
            continue
        elif isinstance(operand, jax.Array) and operand.dtype in NARROW and not operand.weak_type:
            own = operand.dtype
        else:
            return None
        if dtype is not None and own is not dtype:
            return None
        dtype = own
    if scalar_rank < 0:
        return operands
    if dtype is None or scalar_rank > rank_of(dtype):
        return None
    return [scalar_as(function, x, dtype) if type(x) in SCALAR_RANKS else x for x in operands]


@functools.cache
def _converting(formula: Formula) -> Formula:
    def converting(*operands: jax.Array, dtype: DType, **options: Any) -> Any:
        return formula(*[operand.astype(dtype) for operand in operands], **options)

    converting.__name__ = formula.__name__
    return converting


def apply_promoted(formula: Formula, /, *operands: Any, **options: Any) -> Any:
    """Like `apply`, with arrays and Python numbers first brought to their common dtype."""
    name = name_of(formula)
    if ready := already_promoted(name, operands):
        return apply(formula, *ready, **options)
    dtype = promoted_dtype(name, *operands)
    return apply(_converting(formula), *[as_operand(name, x, dtype) for x in operands], dtype=dtype, **options)


# JAX's own elementwise calls take about 5 µs, so the functions below go straight to the program in the usual cases.


def unary(formula: Formula, x: Any) -> Any:
    """`apply` for one operand and one result."""
    if type(x) is Array:
        value = x._value
        if value.dtype not in WIDE or _x64.value:
            result = compiled(formula)(value)
            if x._owned:
                x._was_read(result)
            return wrap(result)
    return apply(formula, x)


def with_constants(program: Formula, x: Any, *constants: Any) -> Any:
    """`unary` for a compiled program that also takes `constants`: NumPy or JAX arrays, of 64 bits only if `x` is."""
    if type(x) is Array:
        value = x._value
        if value.dtype not in WIDE or _x64.value:
            result = program(value, *constants)
            if x._owned:
                x._was_read(result)
            return wrap(result)
    return apply(program, x, *constants)


@functools.cache
def _mixed(formula: Formula, first: DType, second: DType, x64: bool) -> Formula | None:
    """The program for operands of two dtypes, unless it rounds integers or needs 64 bits that the flag denies."""
    dtype = common_dtype(first, second)
    if is_rounded_by(first, dtype) or is_rounded_by(second, dtype):
        return None
    return compiled(_converting(formula), dtype=dtype) if x64 or WIDE.isdisjoint((first, second, dtype)) else None


def binary(formula: Formula, x1: Any, x2: Any, otherwise: Formula = apply_promoted) -> Any:
    """`apply_promoted` for two operands and one result. Operands that need more thought go to `otherwise`."""
    x, other = (x1, x2) if type(x1) is Array else (x2, x1)
    if type(x) is not Array or ((dtype := x._value.dtype) in WIDE and not _x64.value):
        return otherwise(formula, x1, x2)
    value = x._value
    if type(other) is Array:
        second = other._value
        if second.dtype is dtype:
            result = compiled(formula)(value, second)
        elif value.weak_type or second.weak_type or not (program := _mixed(formula, dtype, second.dtype, _x64.value)):
            return otherwise(formula, x1, x2)
        else:
            result = program(value, second)
        if other._owned:
            other._was_read(result)
    elif type(other) in SCALAR_RANKS and SCALAR_RANKS[type(other)] <= rank_of(dtype):
        number = scalar_as(name_of(formula), other, dtype)
        result = compiled(formula)(value, number) if x is x1 else compiled(formula)(number, value)
    else:
        return otherwise(formula, x1, x2)
    if x._owned:
        x._was_read(result)
    return wrap(result)


def is_tracer(x: Any) -> bool:
    """Whether `x` belongs to a JAX transformation."""
    return isinstance(x._value if type(x) is Array else x, Tracer)
