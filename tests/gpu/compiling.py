"""Compiling to machine code for a GPU that is not here. It needs JAX's CUDA plugin and ptxas, but no driver."""

import re
from unittest import mock

import jax
from jax.experimental import topologies

LAUNCH = 'custom_call_target="mosaic_gpu_v2"'  # in a compiled program's text
# The shared memory that a block may ask for, in KB.
_SHARED_KB = {(8, 0): 163, (8, 6): 99, (9, 0): 227, (12, 0): 99}


def _description(capability):
    features = "feature_extension: ACCELERATED_FEATURES" * (capability >= (9, 0))
    limits = {
        "threads_per_block_limit": 1024,
        "threads_per_warp": 32,
        "threads_per_core_limit": 2048,
        "shared_memory_per_block": 48 * 1024,
        "shared_memory_per_block_optin": _SHARED_KB[capability] * 1024,
        "shared_memory_per_core": _SHARED_KB[capability] * 1024,
        "registers_per_core_limit": 2**16,
        "registers_per_block_limit": 2**16,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        "core_count": 132,
        "fpus_per_core": 128,
        "clock_rate_ghz": 2,
        "memory_bandwidth": 3 * 10**12,
        "l2_cache_size": 50 * 2**20,
        "device_memory_size": 80 * 2**30,
    }
    fields = " ".join(f"{name}: {value}" for name, value in limits.items())
    fields += f" cuda_compute_capability {{ major: {capability[0]} minor: {capability[1]} {features} }}"
    return f'gpu_device_info {{ {fields} }} platform_name: "CUDA" dnn_version_info {{ major: 9 minor: 10 }}'


def compile_for(capability, jitted, *arguments):
    """One process serves one capability."""
    from jax.experimental.mosaic.gpu import core, utils

    from apitensor.pallas.gpu.devices import pretend

    (device,) = topologies.get_topology_desc(
        "", "cuda", target_config=_description(capability), topology="1x1x1"
    ).devices
    sharding = jax.NamedSharding(jax.sharding.Mesh([device], "gpu"), jax.P())
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arguments)
    # Mosaic would take both from the default device.
    with (
        pretend(capability),
        mock.patch.object(utils, "_infer_arch", lambda: capability),
        mock.patch.object(core, "_SMEM_SIZE_BOUND", _SHARED_KB[capability] * 1024),
    ):
        return jitted.lower(*shapes).compile()


def fused_launches(program):
    """The computations that hold a launch, and that a fusion calls."""
    text = program.as_text()
    holders = {re.search(r"%[\w.-]+", part)[0] for part in text.split("\n\n") if LAUNCH in part}
    return holders & set(re.findall(r" fusion(?:-start)?\(.*calls=(%[\w.-]+)", text))
