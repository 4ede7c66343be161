"""What the kernels are being lowered for."""

from contextlib import AbstractContextManager
from typing import NamedTuple

import jax
from jax.extend.backend import get_default_device

from apitensor._primitive.implementation import current_implementation

Capability = tuple[int, int]

_OLDEST = (8, 0)  # the first with asynchronous copies, and with matrix units for bfloat16 and TF32
_HOPPER = (9, 0)
# The shared memory of a multiprocessor. Each block that runs on it leaves 1 KB of that to the driver.
_SHARED_KB = {(8, 0): 164, (8, 7): 164, (9, 0): 228, (10, 0): 228, (10, 3): 228, (11, 0): 228}
_LEAST_SHARED_KB = 100
_USUAL_CORES = 132
_INTERPRETED_CORES = 2  # enough that blocks share the work

_pretended = jax.make_user_context(default_value=None)


class Card(NamedTuple):
    is_hopper: bool  # It alone has wgmma, and gets TMA. Every other card takes plain copies and mma.
    shared_bytes: int
    cores: int

    def blocks_on_a_core(self, shared_bytes: int) -> int:
        """How many blocks that use so much shared memory can run on a multiprocessor at once."""
        return self.shared_bytes // (shared_bytes + 1024)


def interpreting() -> bool:
    return current_implementation() == "interpret"


def pretend(capability: Capability) -> AbstractContextManager[None]:
    """Write the kernels as for another card, so that tests and benchmarks can run its form on this one."""
    return _pretended(capability)


def _gpus() -> list[jax.Device]:
    try:
        return jax.local_devices(backend="cuda")
    except RuntimeError:  # The program is being lowered for another machine.
        return []


def _capability_of(device: jax.Device) -> Capability:
    """Mosaic takes a device that is no GPU for a Hopper."""
    major, minor = getattr(device, "compute_capability", "9.0").split(".")
    return int(major), int(minor)


def _capabilities() -> list[Capability]:
    """A lowering is not told which GPU it is for, so it must suit them all."""
    if _pretended.value or interpreting():
        return [_pretended.value or _HOPPER]
    return [*map(_capability_of, _gpus())] or [_HOPPER]


def card() -> Card:
    capabilities = _capabilities()
    cores = _INTERPRETED_CORES if interpreting() else min((gpu.core_count for gpu in _gpus()), default=_USUAL_CORES)
    kilobytes = min(_SHARED_KB.get(capability, _LEAST_SHARED_KB) for capability in capabilities)
    return Card(set(capabilities) == {_HOPPER}, 1024 * kilobytes, cores)


def why_no_kernels() -> str | None:
    oldest = min(_capabilities())
    if oldest < _OLDEST:
        return f"the kernels need compute capability 8.0 or later, and this card has {oldest[0]}.{oldest[1]}"
    if not (_pretended.value or interpreting()) and oldest < _HOPPER <= _capability_of(get_default_device()):
        return "Mosaic writes for JAX's default device, and this machine has an older GPU than that"
    return None
