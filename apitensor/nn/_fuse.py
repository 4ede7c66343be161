"""`fuse`: a caller's own elementwise function as one kernel."""

import functools
import re
from collections.abc import Callable
from typing import Any

from apitensor._array.arguments.intake import take_arguments
from apitensor._array.array import is_window
from apitensor._array.boundary import unwrap
from apitensor._array.dtypes import HALF
from apitensor._formula.scalar_function import is_tracing_elementwise, trace_rounding_once
from apitensor.nn._call import Destination, bind, has_windows, like
from apitensor.nn._fused import of_captured_too
from apitensor.slices._operations import apply_as


def fuse(fn: Callable[..., Any]) -> Callable[..., Any]:
    """``fn``, an elementwise function of arrays and scalars, as one kernel, and one more for its gradient.

    The operands broadcast, and the gradient of one that is broadcast is summed in the same pass. 16-bit floats are
    computed in float32 and rounded once. ``fn`` may give a tuple; if it gives one array, windows and ``out=`` work as
    in `slices.apply`.

    ``fn`` may capture scalars. Functions that compute the same share one program, so it may be made anew for each call,
    and in eager code a new value of a number that it captures compiles nothing. One inside a jitted helper or a custom
    derivative does.

    >>> import apitensor as xp
    >>> snake = fuse(lambda x, a: x + xp.sin(a * x) ** 2 / a)
    >>> snake(xp.zeros(2), 0.5).tolist()
    [0.0, 0.0]
    """
    if not callable(fn):
        raise TypeError(f"fuse: fn must be an elementwise function, not {fn!r}")
    name = re.sub(r"\W", "", getattr(fn, "__name__", ""), flags=re.ASCII).strip("_") or "fused"

    @functools.wraps(fn)
    def fused(*operands: Any, out: Destination | None = None) -> Any:
        if not operands:
            raise TypeError("fuse: the function was called with no operands; it takes at least one")
        if has_windows(operands, out):
            return apply_as("fuse", fn, operands, out)
        if is_tracing_elementwise():
            return fn(*operands)
        values, types = take_arguments("fuse", operands)
        function, captured, dtypes = trace_rounding_once(fn, types, "fuse: fn", several_results=True)
        if len(dtypes) == 1 and any(map(is_window, operands)):
            return apply_as("fuse", fn, operands, None)
        if shapes := [x.shape for x in captured if x.shape]:
            raise TypeError(f"fuse: fn captures an array of shape {shapes[0]}; it may capture only scalars")
        function = of_captured_too(function, fast=all(dtype in HALF for dtype in dtypes))
        arrays = [*map(unwrap, captured), *values]
        return like(bind(name, function, arrays, dtypes, [1] * len(arrays)), operands)

    return fused
