"""Inline PTX and MLIR on a kernel's arrays. The rank of an array gives its layout: see `registers`.

Pallas has `inline_mgpu`, which hands over MLIR values, but nothing that runs PTX on the registers of an array.
"""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from apitensor import _compat
from apitensor.pallas.gpu.grid import Shape

THREADS = 128

_CONSTRAINTS = {1: "b", 16: "h", 32: "r", 64: "l"}


def layout_of(shape: tuple[int, ...]) -> Any:
    if len(shape) == 3:
        return plgpu.Layout.WG_STRIDED(shape, vec_size=shape[2])
    return [plgpu.Layout.WG_SPLAT(()), plgpu.Layout.WGMMA.reduce(0), plgpu.Layout.WGMMA][len(shape)]


def with_layout(x: jax.Array) -> jax.Array:
    """Give ``x`` the layout of its rank. Mosaic keeps a splat as a scalar, which loops and inline code refuse."""
    return plgpu.layout_cast(x, layout_of(x.shape)) if x.ndim else x


def per_thread(shape: tuple[int, ...]) -> int:
    """How many elements of an array each thread holds."""
    return math.prod(shape) // [1, 4, THREADS, THREADS][len(shape)]


def inline_mlir(
    function: Callable[..., Any], operands: Sequence[jax.Array], results: Sequence[Shape]
) -> list[jax.Array]:
    """Call ``function`` with a list of MLIR registers for each operand. It returns such a list for each result."""
    types = [plgpu.ShapeDtypeStruct(x.shape, x.dtype, layout=layout_of(x.shape)) for x in results]

    def body(_: Any, *arrays: Any) -> list[Any]:
        outputs = function(*(list(x.registers.flat) for x in arrays))
        return [_as_array(registers, x) for registers, x in zip(outputs, results, strict=True)]

    call = plgpu.inline_mgpu(arg_types=[layout_of(x.shape) for x in operands], return_type=types)(body)
    return call(*map(with_layout, operands))


def _as_array(registers: Sequence[Any], result: Shape) -> Any:
    layout, grid = layout_of(result.shape).to_mgpu(), np.empty(len(registers), object)
    grid[:] = registers
    grid = grid.reshape(layout.registers_shape(result.shape))
    return mgpu.FragmentedArray(_registers=grid, _layout=layout, _is_signed=mgpu.utils.is_signed(result.dtype))


def integer_type(bits: int) -> Any:
    return ir.IntegerType.get_signless(bits)


def element_type(dtype: Any) -> Any:
    return mgpu.utils.dtype_to_ir_type(dtype)


def elements(registers: Sequence[Any]) -> list[Any]:
    """The MLIR scalars in some registers, which may be vectors."""
    if not isinstance(registers[0].type, ir.VectorType):
        return list(registers)
    return [vector.extract(register, [], [i]) for register in registers for i in range(register.type.shape[0])]


def batched(items: Sequence[Any], length: int) -> list[Sequence[Any]]:
    return [items[start : start + length] for start in range(0, len(items), length)]


def _register_length(shape: tuple[int, ...]) -> int:
    return shape[2] if len(shape) == 3 else 2


def vectors_of(scalars: Sequence[Any], length: int) -> list[Any]:
    kind = ir.VectorType.get([length], scalars[0].type)
    return [vector.from_elements(kind, list(batch)) for batch in batched(scalars, length)]


def as_registers(scalars: Sequence[Any], shape: tuple[int, ...]) -> list[Any]:
    """The inverse of `elements`."""
    return vectors_of(scalars, _register_length(shape)) if shape else list(scalars)


def constants(values: Sequence[int], shape: tuple[int, ...]) -> jax.Array:
    """An int32 array of which every thread holds these values."""

    def make() -> list[Any]:
        return [as_registers([mgpu.c(value, integer_type(32)) for value in values], shape)]

    return inline_mlir(make, [], [Shape(shape, jnp.int32)])[0]


def addresses_of(
    refs: Sequence[Any], *, shared: bool, written: Sequence[bool], transforms: tuple[Any, ...] = ()
) -> list[jax.Array]:
    """Where each ref starts: an int32 in shared memory, or an int64 in global memory.

    One call serves all the refs, since a launch may have hundreds.
    """
    result = Shape((), jnp.int32 if shared else jnp.int64)

    def addresses(_: Any, *refs: Any) -> list[Any]:
        kind = element_type(result.dtype)
        return [_as_array([llvm.ptrtoint(kind, mgpu.utils.memref_ptr(ref))], result) for ref in refs]

    declares = _compat.INLINE_CODE_DECLARES_WRITES
    kinds = [plgpu.RefType(transforms, **({"write": x} if declares else {})) for x in written]
    result_type = plgpu.ShapeDtypeStruct((), result.dtype, layout=layout_of(()))
    return plgpu.inline_mgpu(arg_types=kinds, return_type=[result_type] * len(refs))(addresses)(*refs)


def _bits(x: Any) -> int:
    return 1 if x.dtype == jnp.bool_ else 8 * x.dtype.itemsize


def _word_bits(x: Any, times: int) -> int:
    """The size of the PTX registers that hold ``x``. Narrow elements of one call are packed into 32 bits."""
    return _bits(x) if _bits(x) == 1 else max(_bits(x), min(32, _bits(x) * _per_call(x, times)))


def _per_call(x: Any, times: int) -> int:
    """How many elements of ``x`` a thread passes to each of ``times`` calls."""
    return per_thread(x.shape) // times if x.shape else 1


def _to_words(registers: Sequence[Any], x: Any, bits: int) -> list[Any]:
    if x.shape and registers[0].type.element_type != integer_type(bits):
        kind = ir.VectorType.get([_register_length(x.shape) * _bits(x) // bits], integer_type(bits))
        registers = [vector.bitcast(kind, register) for register in registers]
    words = elements(registers)
    if words[0].type != integer_type(bits):
        words = [arith.bitcast(integer_type(bits), word) for word in words]
    return [arith.extui(integer_type(16), word) for word in words] if bits == 8 else words  # PTX has no 8-bit operand.


def _from_words(words: Sequence[Any], x: Shape, bits: int) -> list[Any]:
    words = [arith.trunci(integer_type(8), word) for word in words] if bits == 8 else words
    element = element_type(x.dtype)
    if not x.shape:
        return [word if word.type == element else arith.bitcast(element, word) for word in words]
    kind = ir.VectorType.get([_register_length(x.shape)], element)
    return [vector.bitcast(kind, batch) for batch in vectors_of(words, kind.shape[0] * _bits(x) // bits)]


def inline_ptx(
    text: Callable[..., str],
    operands: Sequence[jax.Array] = (),
    results: Sequence[Shape] = (),
    *,
    times: int = 1,
    pure: bool = False,
) -> list[jax.Array]:
    """Run PTX in every thread, ``times`` times. Each call gets the next part of what it holds of each array.

    ``text`` returns the PTX. It is given the names of the registers: a list for each result, and then one for each
    operand. The compiler may move, merge or drop code that is ``pure``.
    """
    arrays = [*results, *(Shape(x.shape, x.dtype) for x in operands)]
    bits = [_word_bits(x, times) for x in arrays]
    counts = [_per_call(x, times) * _bits(x) // size for x, size in zip(arrays, bits, strict=True)]
    code = text(*([f"${array}_{i}" for i in range(count)] for array, count in enumerate(counts)))
    # What the text leaves unused is not passed, so that the compiler drops the work that led to it.
    outputs = [(array, i) for array in range(len(results)) for i in range(counts[array])]
    inputs = sorted({(int(array), int(i)) for array, i in re.findall(r"\$(\d+)_(\d+)", code)} - set(outputs))
    numbers = {f"${array}_{i}": f"${number}" for number, (array, i) in enumerate(outputs + inputs)}
    code = "{ " + re.sub(r"\$\d+_\d+", lambda name: numbers[name[0]], code) + " }"
    widths = [16 if size == 8 else size for size in bits]
    constraints = ",".join("=&" * (array < len(results)) + _CONSTRAINTS[widths[array]] for array, _ in outputs + inputs)

    def emit(*registers: Sequence[Any]) -> list[Any]:
        words: list[list[Any]] = [[] for _ in results]
        words += map(_to_words, registers, arrays[len(results) :], bits[len(results) :])
        kinds = [integer_type(widths[array]) for array, _ in outputs]
        for time in range(times):
            given = [words[array][time * counts[array] + i if arrays[array].shape else 0] for array, i in inputs]
            for (array, _), word in zip(outputs, call_ptx(code, constraints, given, kinds, pure), strict=True):
                words[array].append(word)
        return list(map(_from_words, words, results, bits))

    return inline_mlir(emit, operands, results)


def call_ptx(code: str, constraints: str, operands: Sequence[Any], kinds: Sequence[Any], pure: bool) -> list[Any]:
    if len(kinds) <= 1:
        result = llvm.inline_asm(kinds[0] if kinds else None, operands, code, constraints, has_side_effects=not pure)
        return [result][: len(kinds)]
    result = llvm.inline_asm(llvm.StructType.get_literal(kinds), operands, code, constraints, has_side_effects=not pure)
    return [llvm.extractvalue(kind, result, [i]) for i, kind in enumerate(kinds)]


def call_library(name: str, *operands: Any) -> Any:
    """Call a function of CUDA's libdevice whose result has the type of its operands."""
    module: Any = ir.InsertionPoint.current.block.owner.operation
    while module.name != "builtin.module":
        module = module.parent
    if name not in ir.SymbolTable(module):
        kind = ir.Type.parse(f"!llvm.func<{operands[0].type} ({', '.join(str(x.type) for x in operands)})>")
        with ir.InsertionPoint.at_block_begin(module.regions[0].blocks[0]):
            llvm.LLVMFuncOp(name, ir.TypeAttr.get(kind))
    return llvm.call(operands[0].type, list(operands), [], [], callee=name)


def braced(registers: Sequence[str]) -> str:
    return "{" + ", ".join(registers) + "}"
