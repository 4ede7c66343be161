"""What the kernels are being lowered for."""

import os
from contextlib import AbstractContextManager
from typing import NamedTuple

import jax
from jax.extend.backend import get_default_device

from apitensor import _compat
from apitensor._primitive.implementation import current_implementation

Capability = tuple[int, int]

_OLDEST = (8, 0)  # the first with asynchronous copies, and with tensor cores for bfloat16 and TF32
_HOPPER = (9, 0)
# The shared memory of an SM. Each block that runs on it leaves 1 KB of that to the driver.
_SHARED_KB = {(8, 0): 164, (8, 7): 164, (9, 0): 228, (10, 0): 228, (10, 3): 228, (11, 0): 228}
_LEAST_SHARED_KB = 100
_USUAL_SMS = 132
_MOST_WARPGROUPS = 8
_INTERPRETED_SMS = 2  # enough that blocks share the work

_pretended = jax.make_user_context(default_value=None)


class GPU(NamedTuple):
    is_hopper: bool  # It alone has wgmma, and gets TMA. Every other GPU takes plain copies and mma.
    shared_bytes: int
    sms: int

    def blocks_per_sm(self, shared_bytes: int) -> int:
        """How many blocks that use so much shared memory can run on an SM at once."""
        return self.shared_bytes // (shared_bytes + 1024)


def interpreting() -> bool:
    return current_implementation() == "interpret"


def pretend(capability: Capability) -> AbstractContextManager[None]:
    """Write the kernels as for another GPU, so that tests and benchmarks can run its form on this one."""
    return _pretended(capability)


def _gpus() -> list[jax.Device]:
    try:
        return jax.local_devices(backend="cuda")
    except RuntimeError:  # The program is being lowered for another machine.
        return []


def _capabilities() -> set[Capability]:
    """Of all GPUs, since a lowering is not told which it is for. With none, Mosaic writes for Hopper."""
    if _pretended.value or interpreting():
        return {_pretended.value or _HOPPER}
    versions = (gpu.compute_capability.split(".") for gpu in _gpus())
    return {(int(major), int(minor)) for major, minor in versions} or {_HOPPER}


def current_gpu() -> GPU:
    capability = min(_capabilities())
    sms = _INTERPRETED_SMS if interpreting() else min((gpu.core_count for gpu in _gpus()), default=_USUAL_SMS)
    return GPU(capability == _HOPPER, 1024 * _SHARED_KB.get(capability, _LEAST_SHARED_KB), sms)


def why_no_kernels() -> str | None:
    found = " and ".join(f"{major}.{minor}" for major, minor in sorted(_capabilities()))
    if len(_capabilities()) > 1:  # Mosaic would run the code that it compiled for one on the other.
        return f"the kernels need all GPUs of a process to have one compute capability, and these have {found}"
    if min(_capabilities()) < _OLDEST:
        return f"the kernels need compute capability 8.0 or later, and this GPU has {found}"
    if min(_capabilities()) < _HOPPER and not _pretended.value and get_default_device().platform != "gpu":
        return "Mosaic writes for JAX's default device, and for capability 9.0 if that is no GPU"
    return None


def most_warpgroups() -> int:
    """In a block of plain Pallas. Only Hopper has the barriers for several.

    In the interpreter, each that waits takes up a thread of XLA's pool, as do the two callbacks around them.
    """
    if interpreting():
        return max(1, max(os.cpu_count() or 1, jax.local_device_count("cpu")) - 2)
    return _MOST_WARPGROUPS if current_gpu().is_hopper else 1


def why_no_plain_kernels() -> str | None:
    """What else keeps a kernel in plain Pallas from running."""
    if interpreting() and not (_compat.INTERPRETS_PLAIN_PALLAS and current_gpu().is_hopper):
        return "Pallas interprets this kernel only from JAX 0.12.2 on, and only in its form for Hopper"
    return None
