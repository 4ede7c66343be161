"""The basic elementwise operations in MLIR, including the functions of libdevice that Mosaic has no lowering for.

Each works on one MLIR vector of all the elements that a thread holds of an array.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.extend.core import JaxprEqn
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from apitensor._formula.correct_rounding import rounded_p
from apitensor._formula.scalar_function import types_in
from apitensor.pallas.gpu.ptx.assembly import (
    as_registers,
    batched,
    call_library,
    call_ptx,
    element_type,
    elements,
    per_thread,
    vectors_of,
)
from apitensor.pallas.gpu.ptx.elementwise.sines import PHASES, sines

Operation = Callable[..., Any]

# CUDA's own library computes these for floats, as it does for XLA.
_NAMED_ALIKE = """acos acosh asin asinh atan atan2 atanh cbrt ceil cos cosh erf erfc exp exp2 expm1 floor log log1p log2
pow round rsqrt sin sinh sqrt tan tanh"""
_IN_LIBRARY = {name: name for name in _NAMED_ALIKE.split()} | {"abs": "fabs", "rem": "fmod"}
_FAST = {"exp2": "ex2", "log2": "lg2", "integer_pow": "rcp"}  # These flush subnormal numbers to 0.
_SINES_AT_ONCE = 4


def _comparisons(of_floats: str, of_signed: str, of_unsigned: str) -> tuple[Operation, ...]:
    floats = functools.partial(arith.cmpf, arith.CmpFPredicate[of_floats])
    return floats, *(functools.partial(arith.cmpi, arith.CmpIPredicate[name]) for name in (of_signed, of_unsigned))


def _constant(value: Any, like: Any) -> Any:
    return vector.broadcast(like.type, mgpu.c(value, like.type.element_type))


def _negate(x: Any) -> Any:
    return arith.subi(_constant(0, x), x)


# For floats, for signed integers, and for unsigned ones and booleans.
_BY_KIND: dict[str, tuple[Any, ...]] = {
    "abs": (None, lambda x: arith.maxsi(x, _negate(x)), lambda x: x),
    "add": (arith.addf, arith.addi, arith.addi),
    "and": (None, arith.andi, arith.andi),
    "div": (arith.divf, arith.divsi, arith.divui),
    "eq": _comparisons("OEQ", "eq", "eq"),
    "ge": _comparisons("OGE", "sge", "uge"),
    "gt": _comparisons("OGT", "sgt", "ugt"),
    "integer_pow": (lambda x: arith.divf(_constant(1, x), x), None, None),
    "le": _comparisons("OLE", "sle", "ule"),
    "lt": _comparisons("OLT", "slt", "ult"),
    "max": (llvm.intr_maximum, arith.maxsi, arith.maxui),
    "min": (llvm.intr_minimum, arith.minsi, arith.minui),
    "mul": (arith.mulf, arith.muli, arith.muli),
    "ne": _comparisons("UNE", "ne", "ne"),
    "neg": (arith.negf, _negate, _negate),
    "not": (None, *[lambda x: arith.xori(x, _constant(-1, x))] * 2),
    "or": (None, arith.ori, arith.ori),
    "rem": (None, arith.remsi, arith.remui),
    "select_n": (lambda condition, other, chosen: arith.select(condition, chosen, other),) * 3,
    "shift_left": (None, arith.shli, arith.shli),
    "shift_right_arithmetic": (None, arith.shrsi, arith.shrsi),
    "shift_right_logical": (None, arith.shrui, arith.shrui),
    "sub": (arith.subf, arith.subi, arith.subi),
    "xor": (None, arith.xori, arith.xori),
}
NAMES = frozenset({*_IN_LIBRARY, *_BY_KIND, "bitcast_convert_type", rounded_p.name})


def _kind(dtype: Any) -> int:
    return 0 if jnp.issubdtype(dtype, jnp.floating) else 1 if jnp.issubdtype(dtype, jnp.signedinteger) else 2


def _conversion(source: Any, target: Any) -> Operation:
    """The MLIR operation that converts between two dtypes. A float must be in the range of an integer target."""
    widens = source == jnp.bool_ or source.itemsize < target.itemsize
    if not _kind(source):
        return [arith.extf if widens else arith.truncf, arith.fptosi, arith.fptoui][_kind(target)]
    if not _kind(target):
        return arith.sitofp if _kind(source) == 1 else arith.uitofp
    if widens:
        return arith.extsi if _kind(source) == 1 else arith.extui
    return arith.trunci if source.itemsize > target.itemsize else lambda _, x: x


class Emitter:
    """Emits the MLIR of each equation that `replay` hands it, for arrays of one shape."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape, self._count = shape, per_thread(shape)

    def gather(self, registers: Sequence[Any]) -> Any:
        """One vector from the registers of an array or of a scalar."""
        scalars = elements(registers)
        return vectors_of(scalars * (self._count // len(scalars)), self._count)[0]

    def scatter(self, value: Any, dtype: Any) -> list[Any]:
        return as_registers(elements([self._vector(value, dtype)]), self._shape)

    def _type(self, dtype: Any) -> Any:
        return ir.VectorType.get([self._count], element_type(dtype))

    def _vector(self, value: Any, dtype: Any) -> Any:
        if isinstance(value, ir.Value):
            return value
        exact = np.asarray(value, dtype)
        number = int(exact.view(f"int{8 * exact.itemsize}")) if _kind(dtype) else float(exact)
        return vector.broadcast(self._type(dtype), mgpu.c(number, element_type(dtype)))

    def __call__(self, approximate: bool, equation: JaxprEqn, operands: list[Any]) -> Any:
        name, (*dtypes, result) = equation.primitive.name, (x.dtype for x in types_in(equation))
        operands, kind = list(map(self._vector, operands, dtypes)), _kind(dtypes[0])
        if name in ("convert_element_type", "bitcast_convert_type"):
            convert = arith.bitcast if name.startswith("bit") else _conversion(dtypes[0], result)
            return operands[0] if dtypes[0] == result else convert(self._type(result), operands[0])
        if approximate and dtypes[0] == jnp.float32 and (fast := self._approximately(name, operands)):
            return fast
        if name == rounded_p.name:  # LLVM's own division and root are approximate, as XLA sets it up.
            width = "f" if result == jnp.float32 else "d"
            return self._call(f"__nv_{width}{equation.params['operation']}_rn", operands[1:])
        if kind or name not in _IN_LIBRARY:
            return _BY_KIND[name][kind](*operands)
        to_even = equation.params.get("rounding_method") == lax.RoundingMethod.TO_NEAREST_EVEN
        return self._call(f"__nv_{'rint' if to_even else _IN_LIBRARY[name]}{'f' * (result == jnp.float32)}", operands)

    def _call(self, function: str, operands: Sequence[Any]) -> Any:
        return self.gather([call_library(function, *x) for x in zip(*(elements([x]) for x in operands), strict=True)])

    def _approximately(self, name: str, operands: Sequence[Any]) -> Any:
        if name in ("add", "mul", "sub"):  # These may be contracted into a fused multiply-add.
            return _BY_KIND[name][0](*operands, fastmath=arith.FastMathFlags.contract)
        if name not in _FAST and name not in PHASES:
            return None
        results = []
        for batch in batched(elements(operands), _SINES_AT_ONCE if name in PHASES else 1):
            code = sines(len(batch), PHASES[name]) if name in PHASES else f"{_FAST[name]}.approx.ftz.f32 $0, $1;"
            constraints = ",".join(["=f"] * len(batch) + ["f"] * len(batch))
            results += call_ptx(code, constraints, batch, [x.type for x in batch], pure=True)
        return self.gather(results)
