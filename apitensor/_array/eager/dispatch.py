"""From a public function's arguments to its compiled formula, and back to the caller's kind of array.

An `Array` with a `_value` goes straight to the program. Views, and buffers that need care, go through `compute`.
"""

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from apitensor._array.arguments.intake import as_operand, is_number, peek_array, promoted_dtype
from apitensor._array.array import Array, wrap_result
from apitensor._array.boundary import ArrayLike, unwrap
from apitensor._array.dtypes import NARROW, SCALAR_RANKS, WIDE, DType, Scalar, common_dtype, rank_of, scalar_as
from apitensor._array.eager.changing_sizes import elementwise, searched
from apitensor._array.eager.digits import resident
from apitensor._array.execution import Formula, call_wide, compiled, name_of, specialised, weak
from apitensor._array.expressions import is_large_arithmetic, note
from apitensor._array.host_memory import LENT, snapshot
from apitensor._array.indexing.access import compute
from apitensor._array.integer_parts import is_rounded_by
from apitensor._array.masked import Masked, under_mask
from apitensor._array.ownership import is_eager, peek_buffer
from apitensor._array.staging import OUTSIDE

Operand: TypeAlias = ArrayLike | Scalar

_x64 = jax.enable_x64
# These cannot change, so they need no copy, and JAX takes them faster than 0-d arrays.
_NUMPY_SCALARS = frozenset(dtype.type for dtype in NARROW | WIDE)


def apply(formula: Formula, /, *operands: Any, **options: Any) -> Any:
    """Run `formula` on arrays. It gives an array or a tuple of them, each an `Array` if any operand is one."""
    wide = "dtype" in options and options["dtype"] in WIDE
    if len(operands) == 1 and type(x := operands[0]) is Array:  # the usual case, without the loop
        value = x._value
        if value is not None and (not (wide or value.dtype in WIDE) or _x64.value):
            result = compiled(formula, **options)(value)
        else:
            result = compute(formula, operands, options)
        return tuple(map(wrap_result, result)) if isinstance(result, tuple) else wrap_result(result)
    values, wrapped = [], False
    for operand in operands:
        if type(operand) is Array:
            wrapped = True
            if (operand := operand._value) is None:
                return _apply_with_care(formula, operands, options)
        elif type(operand) is np.ndarray and operand.dtype in NARROW:
            operand = snapshot(operand) if operand.ndim else operand[()]
        elif type(operand) not in _NUMPY_SCALARS and (not isinstance(operand, jax.Array) or id(operand) in LENT):
            return _apply_with_care(formula, operands, options)
        if operand.dtype in WIDE:
            wide = True
        values.append(operand)
    if wide and not _x64.value:
        result = call_wide(name_of(formula), compiled(formula, **options), *values)
    else:
        result = compiled(formula, **options)(*values)
    if not wrapped:
        return result
    return tuple(map(wrap_result, result)) if isinstance(result, tuple) else wrap_result(result)


def _apply_with_care(formula: Formula, operands: Sequence[Any], options: dict[str, Any]) -> Any:
    result = compute(formula, [x if type(x) is Array else peek_array(name_of(formula), x) for x in operands], options)
    if Array not in map(type, operands):
        return result
    return tuple(map(wrap_result, result)) if isinstance(result, tuple) else wrap_result(result)


def apply_search(formula: Formula, x: Any, along: Any, /, **options: Any) -> Any:
    """`apply` for a reduction `along` an axis or all that looks for an element, as `max`, `argmax` and `any` do."""
    is_view = type(x) is Array and x._view is not None
    if is_view and (along is None or (x.ndim == 1 and along != ())) and not options["keepdims"]:
        return searched(formula, x, **options)
    return apply(formula, x, **options)


def already_promoted(function: str, operands: Sequence[Any]) -> Sequence[Any] | None:
    """The usual case, found quickly: arrays of one dtype, and numbers, which are converted to it. Else None."""
    dtype, scalar_rank = None, -1
    for operand in operands:
        if type(operand) is Array:
            value = operand._value
            own = operand.dtype if value is None else value.dtype
        elif type(operand) in SCALAR_RANKS:
            scalar_rank = max(scalar_rank, SCALAR_RANKS[type(operand)])
            continue
        elif type(operand) is np.ndarray or (isinstance(operand, jax.Array) and not operand.weak_type):
            if (own := operand.dtype) not in NARROW:
                return None
        else:
            return None
        if dtype is not None and own is not dtype:
            return None
        dtype = own
    if scalar_rank < 0:
        return operands
    if dtype is None or scalar_rank > rank_of(dtype):
        return None
    return [scalar_as(function, x, dtype)[()] if type(x) in SCALAR_RANKS else x for x in operands]


def converting(formula: Formula, *operands: jax.Array, dtype: DType, **options: Any) -> Any:
    """`formula`, with its operands first converted to `dtype`."""
    return formula(*[operand.astype(dtype) for operand in operands], **options)


def apply_promoted(formula: Formula, /, *operands: Any, **options: Any) -> Any:
    """Like `apply`, with arrays and Python numbers first brought to their common dtype."""
    name = name_of(formula)
    if ready := already_promoted(name, operands):
        return apply(formula, *ready, **options)
    dtype = promoted_dtype(name, *operands)
    converted = [as_operand(name, x, dtype) for x in operands]
    return apply(specialised(converting, formula), *converted, dtype=dtype, **options)


# JAX's own elementwise calls take about 5 µs, so the functions below go straight to the program in the usual cases.


def unary(formula: Formula, x: Any) -> Any:
    """`apply` for an elementwise formula of one operand."""
    if type(x) is Array:
        if x._trace is not OUTSIDE:
            if is_number(x):
                return wrap_result(weak(apply(formula, unwrap(x))))
            if is_large_arithmetic(formula, x):
                return note(apply(formula, x), formula, x)
        value = x._value
        if value is None:
            return elementwise(formula, (x,))
        if value.dtype not in WIDE or _x64.value:
            return wrap_result(compiled(formula)(value))
    elif type(x) is Masked:
        return under_mask(functools.partial(unary, formula), x)
    return apply(formula, x)


def with_constants(program: Formula, x: Any, *constants: Any) -> Any:
    """`unary` for a compiled program that also takes `constants`, which never change and are no wider than `x`."""
    if type(x) is Array and not LENT:
        value = x._value
        if value is not None and (value.dtype not in WIDE or _x64.value):
            return wrap_result(program(value, *constants))
    return apply(program, x, *constants)


@functools.cache
def _mixed(formula: Formula, first: DType, second: DType, x64: bool) -> Formula | None:
    """The program for operands of two dtypes, unless it rounds integers or needs 64 bits that the flag denies."""
    dtype = common_dtype(first, second)
    if is_rounded_by(first, dtype) or is_rounded_by(second, dtype):
        return None
    fits = x64 or WIDE.isdisjoint((first, second, dtype))
    return compiled(specialised(converting, formula), dtype=dtype) if fits else None


def binary(
    formula: Formula, x1: Any, x2: Any, otherwise: Formula = apply_promoted, careful: Formula = elementwise
) -> Any:
    """`apply_promoted` for two operands and one result. Operands that need more thought go to `otherwise`.

    Views and guarded buffers go to `careful`, which by default takes `formula` to be elementwise.
    """
    x, other = (x1, x2) if type(x1) is Array else (x2, x1)
    if type(x) is not Array or type(other) is Masked:
        if careful is elementwise and Masked in (type(x1), type(x2)):
            return under_mask(functools.partial(binary, formula, otherwise=otherwise), x1, x2)
        return _binary_of_any(formula, x1, x2, otherwise)
    if x._trace is not OUTSIDE:
        if is_number(x1) and is_number(x2):  # `dt / 2` must widen no array that it meets.
            return wrap_result(weak(_binary_of_any(formula, unwrap(x1), unwrap(x2), otherwise)))
        if is_large_arithmetic(formula, x1, x2):
            return note(_binary_of_any(formula, x1, x2, otherwise), formula, x1, x2)
    value = x._value
    dtype = (value if value is not None else x._view or x).dtype
    direct = value is not None and (dtype not in WIDE or _x64.value)
    if type(other) is Array:
        second = other._value
        if not direct or second is None:
            if other.dtype is dtype:
                return careful(formula, (x, other))
        elif second.dtype is dtype:
            return wrap_result(compiled(formula)(value, second))
        elif not (value.weak_type or second.weak_type) and (
            program := _mixed(formula, dtype, second.dtype, _x64.value)
        ):
            return wrap_result(program(value, second))
    elif type(other) in SCALAR_RANKS and SCALAR_RANKS[type(other)] <= rank_of(dtype):
        number = scalar_as(name_of(formula), other, dtype)[()]
        if (direct or dtype not in WIDE) and is_eager():
            number = resident(number, peek_buffer(x))
        if direct:
            return wrap_result(compiled(formula)(value, number) if x is x1 else compiled(formula)(number, value))
        return careful(formula, (x, number) if x is x1 else (number, x))
    return _binary_of_any(formula, x1, x2, otherwise)


def _binary_of_any(formula: Formula, x1: Any, x2: Any, otherwise: Formula) -> Any:
    ready = already_promoted(name_of(formula), (x1, x2))
    return apply(formula, *ready) if ready else otherwise(formula, x1, x2)
