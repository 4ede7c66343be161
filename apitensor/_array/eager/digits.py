"""Positions for an eager call, spelled in digits that are already on the device.

Copying even one number to a GPU takes three times as long as the rest of a small call. A few more operands do not.
"""

from typing import Any

import jax
import numpy as np

_BITS = 8
_LARGEST = 2**_BITS - 1

_resident: dict[tuple[Any, int], jax.Array] = {}


def spell(positions: list[int], longest: int, beside: Any) -> Any:
    """An operand for `read`: the digits of positions below `longest`, or where that gains nothing, a NumPy array."""
    if longest < 2**31 and hasattr(beside, "sharding"):
        device, *others = beside.sharding.device_set
        if not others:
            if longest <= _LARGEST + 1:
                return [_digit(device, position) for position in positions]
            shifts = range(0, longest.bit_length(), _BITS)
            return [[_digit(device, position >> shift & _LARGEST) for shift in shifts] for position in positions]
    return np.array(positions, np.int32 if longest < 2**31 else np.int64)


def _digit(device: Any, value: int) -> jax.Array:
    digit = _resident.get((device, value))
    if digit is None or digit.is_deleted():  # People do free memory by deleting all of `jax.live_arrays()`.
        # An operand that is committed to a device would commit the result to it too.
        with jax.ensure_compile_time_eval(), jax.default_device(device):
            digit = _resident[device, value] = jax.device_put(np.int32(value))
    return digit


def read(operand: Any) -> Any:
    """The positions, inside the compiled formula."""
    if operand.ndim == 1:
        return operand
    return sum(operand[:, place] << (_BITS * place) for place in range(operand.shape[1]))
