"""Devices: what may name one, and where an array is."""

import copyreg
from typing import Any, TypeAlias

import jax
from jax.core import Tracer

# A `jax.Device`, or a `jax.sharding.Sharding` for an array that spans several.
Device: TypeAlias = Any


def check_device(function: str, device: Device) -> None:
    """Raise unless `device` is None, a device or a sharding."""
    if device is not None and not isinstance(device, jax.Device | jax.sharding.Sharding):
        raise TypeError(
            f"{function}: device is {device!r}; it must be one of xp.__array_namespace_info__().devices(), "
            "a JAX sharding or None"
        )


def default_device() -> Device:
    """The device that new arrays go to, which `jax.default_device` can change."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def device_of(value: Any) -> Device:
    """Where `value` is. A traced array is nowhere yet, which gives None."""
    return value.device if isinstance(value, jax.Array) and not isinstance(value, Tracer) else None


def committed_device(value: Any) -> Device:
    """The device that `value` was explicitly placed on, else None."""
    return value.device if device_of(value) is not None and value.committed else None


def _find_device(platform: str, number: int) -> Device:
    return next(device for device in jax.devices(platform) if device.id == number)


# scikit-learn deep-copies and pickles what holds `x.device`, which JAX's devices refuse.
copyreg.pickle(jax.Device, lambda device: (_find_device, (device.platform, device.id)))
