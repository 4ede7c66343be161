"""Operands for an eager call that are already on the device: positions, spelled in digits, and numbers that recur.

Copying even one number to a GPU takes three times as long as the rest of a small call. A few more operands do not.
"""

from typing import Any

import jax
import numpy as np

_BITS = 8
_LARGEST = 2**_BITS - 1

# A number moves to the device when it has come this often, and so many are counted before all are forgotten.
_USES_TO_STAY, _MOST_NUMBERS = 16, 1024

_resident: dict[tuple[Any, int], jax.Array] = {}
_numbers: dict[tuple[Any, ...], int | jax.Array] = {}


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
        digit = _resident[device, value] = _uncommitted(np.int32(value), device)
    return digit


def _uncommitted(number: np.generic, device: Any) -> jax.Array:
    """An operand that is committed to a device would commit the result to it too."""
    with jax.ensure_compile_time_eval(), jax.default_device(device):
        return jax.device_put(number)


def resident(number: np.generic, beside: Any) -> Any:
    """`number` on the device of an array, if it keeps coming, as the constants of a time step do. Else as it is."""
    if not hasattr(beside, "sharding") or len(devices := beside.sharding.device_set) > 1:
        return number
    (device,) = devices
    key = device, type(number), number.tobytes()  # 0.0 and -0.0 are equal, but for their bytes.
    known = _numbers.get(key, 0)
    if isinstance(known, int) and known < _USES_TO_STAY:
        if len(_numbers) >= _MOST_NUMBERS:
            _numbers.clear()
        _numbers[key] = known + 1
        return number
    if isinstance(known, int) or known.is_deleted():
        known = _numbers[key] = _uncommitted(number, device)
    return known


def read(operand: Any) -> Any:
    """The positions, inside the compiled formula."""
    if operand.ndim == 1:
        return operand
    return sum(operand[:, place] << (_BITS * place) for place in range(operand.shape[1]))
