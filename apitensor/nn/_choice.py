"""When "auto" leaves a fused operation to XLA.

XLA cannot fuse across a kernel, so each neighbour of one may cost another pass over the arrays. The kernel is kept only
where XLA alone is far slower, or where it is slower and the neighbours are probably matrix products, which XLA would
not fuse either: a bias and packed gates tell of those, unless an operand is seen to come from arithmetic.
"""

import math
from collections.abc import Sequence

from apitensor._array.dtypes import HALF
from apitensor._descriptions.fusion import SINES, Fusion
from apitensor._formula.scalar_function import ScalarFunction, equations
from apitensor._primitive.definition import XLA_VECTOR, Shape

# All measured on an H100 and an H200.
_FEWEST_ELEMENTS = 2**21  # Below this the work takes a few launches' time.
_FEWEST_FOR_XLA_TO_SUM = 2**24  # Below this its sum over the rows may leave SMs idle.
# What XLA spends on an operation of which the kernel has a fast form. Any other takes about one instruction.
_INSTRUCTIONS = {
    **dict.fromkeys(("div", "integer_pow"), 5),
    **dict.fromkeys(("exp", "exp2"), 8),
    "logistic": 13,
    "cosh": 15,
    "tanh": 22,
    **dict.fromkeys(("expm1", "log1p", "log2", *SINES), 28),
}
_TRANSCENDENTAL = frozenset(_INSTRUCTIONS) - {"div", "integer_pow"}
# Instructions for each byte moved, past which they and not the memory set XLA's time; and past which it doubles.
_BEHIND, _FAR_BEHIND = 6.5, 20


def why_xla_is_better(*_: Shape, function: ScalarFunction, fusion: Fusion, fusible: Sequence[bool]) -> str | None:
    elements, ports = math.prod(fusion.shape), (*fusion.operands, *fusion.results)
    if elements < _FEWEST_ELEMENTS:
        return "the arrays are so small that XLA, which can fuse the work, is faster"
    names = [x.primitive.name for x in equations(function.jaxpr) if x.primitive.name != "convert_element_type"]
    streams = [port for port in ports if port.shape == fusion.shape]
    moved = sum(port.parts * port.dtype.itemsize for port in streams)
    intensity = sum(_INSTRUCTIONS.get(name, 1) for name in names) / max(moved, 1)
    is_narrow = any(port.dtype in HALF for port in streams)
    # With a sum beside other results, as in a bias's gradient, or with many parts, XLA makes several passes.
    sums_too = len({port.shape for port in fusion.results}) > 1
    is_hard_to_fuse = sums_too and not (_TRANSCENDENTAL if is_narrow else SINES).isdisjoint(names)
    has_bias, is_packed = any(1 < math.prod(x.shape) < elements for x in ports), any(x.parts > 1 for x in ports)
    if elements % XLA_VECTOR or any(port.parts > 2 for port in fusion.results) or (is_narrow and is_packed):
        return None
    # A formula with cosh is one pass, as `_formulas` explains. The kernel is faster, but by less than the pass it adds.
    is_one_pass = _TRANSCENDENTAL.intersection(names) == {"cosh"} and elements >= _FEWEST_FOR_XLA_TO_SUM
    has_neighbour = any(flag and port in streams for flag, port in zip(fusible, fusion.operands, strict=True))
    if is_one_pass and has_neighbour and intensity <= _FAR_BEHIND:
        return "XLA can fuse the work with the arithmetic before it"
    if is_hard_to_fuse or (is_narrow and intensity > (_BEHIND if has_bias else _FAR_BEHIND)):
        return None
    return "XLA is about as fast, and can fuse the work with its neighbours"
