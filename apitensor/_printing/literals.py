"""The print styles that paste into Python and into MATLAB or Octave, and give the same values there."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

# MATLAB reads a decimal number as a double first, which holds every integer only up to here.
_LARGEST_EXACT_DOUBLE = 2**53


def python_literal(array: np.ndarray) -> str:
    """An expression that needs no import and equals ``array.tolist()``."""
    return _python_lists(array.tolist(), 0)


def _python_lists(item: Any, depth: int) -> str:
    if not isinstance(item, list):
        return _complex(item, _python_real, "j") if isinstance(item, complex) else _python_real(item)
    separator = ",\n " + " " * depth if item and isinstance(item[0], list) else ", "
    return f"[{separator.join(_python_lists(part, depth + 1) for part in item)}]"


def _python_real(x: float) -> str:
    return repr(x) if math.isfinite(x) else f'float("{x}")'


def _complex(z: complex, real: Callable[[float], str], unit: str) -> str:
    """Both languages compute a sum such as ``1+2j``, which loses a negative zero and turns infinity into NaN."""
    if all(math.isfinite(part) and (part or math.copysign(1, part) > 0) for part in (z.real, z.imag)):
        return f"{real(z.real)}{'-' if z.imag < 0 else '+'}{real(abs(z.imag))}{unit}"
    return f"complex({real(z.real)}, {real(z.imag)})"


def matlab_literal(array: np.ndarray) -> str:
    """An expression whose element ``(i + 1, j + 1, ...)`` is ``array[i, j, ...]``. One axis gives a row."""
    kind, number = _matlab_class(array.dtype)
    opening, closing = ("", "") if kind == "double" else (f"{kind}(", ")")
    if array.ndim == 0:
        body = number(array.item())
    elif array.size == 0:
        body = f"zeros{np.atleast_2d(array).shape}"
    else:
        body = _matlab_pages(np.atleast_2d(array), number, len(opening))
    return opening + body + closing


def _matlab_pages(array: np.ndarray, number: Callable[[Any], str], indent: int) -> str:
    if array.ndim == 2:
        rows = (", ".join(map(number, row)) for row in array.tolist())
        return "[" + f";\n{' ' * indent} ".join(rows) + "]"
    opening = f"cat({array.ndim}, "
    indent += len(opening)
    pages = (_matlab_pages(page, number, indent) for page in np.moveaxis(array, -1, 0))
    return opening + f", ...\n{' ' * indent}".join(pages) + ")"


def _matlab_class(dtype: np.dtype) -> tuple[str, Callable[[Any], str]]:
    """The narrowest class that holds ``dtype``, and how to write one element of it."""
    if dtype.kind == "b":
        return "logical", lambda x: str(int(x))
    if jnp.issubdtype(dtype, jnp.integer):
        signed = jnp.issubdtype(dtype, jnp.signedinteger)
        return f"{'' if signed else 'u'}int{8 * dtype.itemsize}", lambda x: _matlab_integer(x, "s" if signed else "u")
    kind, real = ("double", _matlab_double) if jnp.finfo(dtype).bits == 64 else ("single", _matlab_single)
    return kind, (lambda z: _complex(z, real, "i")) if jnp.issubdtype(dtype, jnp.complexfloating) else real


def _matlab_integer(x: int, sign: str) -> str:
    return str(x) if abs(x) <= _LARGEST_EXACT_DOUBLE else f"0x{x % 2**64:016X}{sign}64"


def _matlab_double(x: float) -> str:
    return repr(x).removesuffix(".0").replace("nan", "NaN").replace("inf", "Inf")


def _matlab_single(x: float) -> str:
    short = float(np.format_float_scientific(np.float32(x)))
    # The text is rounded twice, to a double and then to a single, and for 7.038531e-26 that gives a neighbour.
    return _matlab_double(short if float(np.float32(short)) == x else x)
