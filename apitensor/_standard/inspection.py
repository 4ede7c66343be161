"""The inspection API: what this namespace can do, and with which devices and dtypes."""

from typing import Any

import jax

from apitensor._array import devices, dtypes
from apitensor._array.devices import Device, check_device
from apitensor._array.dtypes import COMPLEX, HALF, INTEGER, KINDS, REAL, DType
from apitensor._array.staging import is_transformed
from apitensor._standard.data_types import isdtype

# NumPy's limit, which every transfer to or from the host meets.
_MAX_DIMENSIONS = 64


class Info:
    """The answers of `__array_namespace_info__`."""

    def capabilities(self) -> dict[str, Any]:
        """What code can do here. Inside a transformation such as `jit`, no shape may depend on data."""
        return {
            "boolean indexing": True,
            "data-dependent shapes": not is_transformed(),
            "max dimensions": _MAX_DIMENSIONS,
        }

    def default_device(self) -> Device:
        """The device that new arrays go to."""
        return devices.default_device()

    def default_dtypes(self, *, device: Device | None = None) -> dict[str, DType]:
        """The dtypes used when none is named: 64-bit with JAX's x64 flag, else 32-bit."""
        check_device("default_dtypes", device)
        return {
            "real floating": dtypes.default_dtype(REAL),
            "complex floating": dtypes.default_dtype(COMPLEX),
            "integral": dtypes.default_dtype(INTEGER),
            "indexing": dtypes.index_dtype(),
        }

    def devices(self) -> tuple[Device, ...]:
        """This process's accelerators, then its CPU devices."""
        found = list(jax.local_devices())
        platforms = jax.config.jax_platforms  # type: ignore[attr-defined]
        if not platforms or "cpu" in platforms:
            found += jax.local_devices(backend="cpu")
        return tuple(dict.fromkeys(found))

    def dtypes(self, *, device: Device | None = None, kind: str | tuple[str, ...] | None = None) -> dict[str, DType]:
        """The standard's dtypes of `kind`, by name. Eager code can use all of them, whatever the x64 flag."""
        check_device("dtypes", device)
        standard = [dtype for dtype in KINDS["bool"] + KINDS["numeric"] if dtype not in HALF]
        return {dtype.name: dtype for dtype in standard if kind is None or isdtype(dtype, kind)}


def __array_namespace_info__() -> Info:
    """An object that tells this namespace's capabilities, devices and dtypes."""
    return Info()
