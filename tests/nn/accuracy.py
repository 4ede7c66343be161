"""The error of each activation and its slope. ``python -m tests.nn.accuracy`` prints the manual's table.

The slopes of both GELUs, `silu` and `mish` cross zero. Within 0.02 of the crossing, an absolute error of up to 1e-6
counts as none.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import apitensor as xp
from tests.nn.reference import FUNCTIONS
from tests.support import KERNEL_PATH

DTYPES = ("bfloat16", "float16", "float32")
# The least that is asked: ulps for 16-bit results of at least 2⁻¹⁰ and for smaller ones, and for float32 the relative
# error of results of at least 1e-15 and of smaller ones.
ALLOWED = {"bfloat16": (1, 2), "float16": (1, 2), "float32": (1e-5, 5e-5)}

_SLOPE_ZEROS = {"gelu": -0.7517915, "tanh_gelu": -0.7524614, "silu": -1.2784645, "mish": -1.1924312}
_NEXT_TO_A_ZERO = 0.02
_ABSOLUTE_NEXT_TO_A_ZERO = 1e-6


@functools.cache
def inputs(dtype):
    """Every 16-bit number; for float32, dense grids and a sample of all bit patterns."""
    if dtype != "float32":
        return np.arange(2**16, dtype=np.uint16).view(jnp.dtype(dtype))
    rng = np.random.default_rng(0)
    grids = [rng.uniform(-reach, reach, 2**16 - 4) for reach in (1.5, 15, 110)]
    patterns = rng.integers(0, 2**32, 2**16, dtype=np.uint32).view(np.float32)
    patterns[patterns.view(np.uint32) & 0x7F800000 == 0] = 0  # XLA reads subnormal numbers as 0 on a CPU.
    return np.concatenate([*grids, [np.inf, -np.inf, np.nan, 0, -0.0, 6] * 2, patterns], dtype=np.float32)


def value_and_slope(function, x):
    def both(x):
        value, pull_back = jax.vjp(function, x)
        return value, *pull_back(jnp.ones_like(value))

    return [np.asarray(result) for result in jax.jit(both)(x)]


def worst_errors(name, x, value, slope):
    """For the value and for the slope, the worst error among large results and among small ones, as in `ALLOWED`."""
    limits = jnp.finfo(x.dtype)
    with np.errstate(all="ignore"):
        finite = np.isfinite(x.astype(np.float32))
        x, worst = x[finite].astype(np.float64), []
        for actual, reference in zip((value, slope), FUNCTIONS[name][1:], strict=True):
            expected = reference(x)
            overflows = actual[finite] == expected.astype(limits.dtype)
            overflows &= np.isinf(actual[finite].astype(np.float64))
            error, size = np.where(overflows, 0, np.abs(actual[finite].astype(np.float64) - expected)), np.abs(expected)
            if actual is slope and name in _SLOPE_ZEROS:
                error[(np.abs(x - _SLOPE_ZEROS[name]) < _NEXT_TO_A_ZERO) & (error <= _ABSOLUTE_NEXT_TO_A_ZERO)] = 0
            if limits.bits == 32:
                unit, large, least = size, 1e-15, float(limits.tiny)
            else:
                unit, large = 2 ** (np.floor(np.log2(size)) - limits.nmant), 2.0**-10
                least = max(2.0**-100, float(limits.tiny))
            # Below the range that is measured, a result must still be next to nothing.
            assert (error[size < least] <= 2 * least).all()
            ranges = (size >= large, (size < large) & (size >= least))
            worst.append([(error / unit)[chosen].max(initial=0) for chosen in ranges])
    return np.array(worst)


def _print_table():
    print("| | " + " | ".join(f"{dtype} {what}" for dtype in DTYPES for what in ("value", "slope")) + " |")
    print("|---" * (1 + 2 * len(DTYPES)) + "|")
    for name, (function, *_) in FUNCTIONS.items():
        cells = []
        for dtype in DTYPES:
            errors = []
            for path in ("xla", KERNEL_PATH):
                with xp.implementation(path):
                    errors.append(worst_errors(name, inputs(dtype), *value_and_slope(function, inputs(dtype))))
            scale = 1e6 if dtype == "float32" else 1
            cells += [f"{large * scale:.2f} / {small * scale:.2f}" for large, small in np.max(errors, 0)]
        print(f"| `{name}` | " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    _print_table()
