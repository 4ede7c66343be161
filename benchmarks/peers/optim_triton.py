"""AdamW as a jax-triton kernel in which a block takes its leaf from a table of pointers, where Pallas must branch.

The table is the launch's own list of arguments, so nothing has to fill it. The kernel does only what the benchmark
needs: float32 leaves whose sizes are multiples of 4, fixed options, and no mask or clipping.
"""

import functools
import runpy
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import jax_triton
import numpy as np
import triton
import triton.language as tl

from benchmarks.inputs.optim_data import EPS, RATE, WEIGHT_DECAY

_WIDTH, _WARPS = 1024, 8
_MOST_LEAVES = 165  # Each is three pointers, and a launch takes 4 KB of arguments.
_SHARED = ("owners", "places", "numbers", "first", "second")  # the arguments before the leaves

_sources = tempfile.TemporaryDirectory()  # Triton reads a kernel's text from its file.


@triton.jit
def _argument(index: tl.tensor) -> tl.tensor:
    address = tl.inline_asm_elementwise(
        "{ .reg .u64 at; mov.u64 at, adamw_param_0; mad.wide.s32 at, $1, 8, at; ld.param.u64 $0, [at]; }",
        "=l,r",
        [index],
        tl.int64,
        is_pure=True,
        pack=1,
    )
    return tl.multiple_of(address.to(tl.pointer_type(tl.float32)), 16)


@triton.jit
def _update(
    owners: tl.tensor,
    places: tl.tensor,
    numbers: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    count: tl.constexpr,
    width: tl.constexpr,
) -> None:
    leaf = tl.load(owners + tl.program_id(0)).to(tl.int32)
    place = places + 3 * leaf
    position = (tl.program_id(0) - tl.load(place)) * width + tl.arange(0, width)
    real, shared = position < 4 * tl.load(place + 1), 4 * tl.load(place + 2) + position
    parameters = _argument(5 + leaf) + position
    x, g = tl.load(parameters, real), tl.load(_argument(5 + count + leaf) + position, real)
    m = 0.9 * tl.load(first + shared, real) + 0.1 * g
    v = 0.999 * tl.load(second + shared, real) + 0.001 * g * g
    direction = m * tl.load(numbers) / (tl.sqrt(v * tl.load(numbers + 1)) + tl.load(numbers + 2))
    tl.store(first + shared, m, real)
    tl.store(second + shared, v, real)
    tl.store(parameters, x - tl.load(numbers + 3) * (direction + tl.load(numbers + 4) * x), real)


@functools.cache
def _kernel(count: int) -> Any:
    """`_update` behind a signature with a name for each buffer, which jax-triton requires."""
    shared, others = ", ".join(_SHARED), ", ".join(f"buffer{index}" for index in range(3 * count + 2))
    source = Path(_sources.name, f"adamw{count}.py")
    source.write_text(f"def adamw({shared}, {others}):\n    _update({shared}, {count}, {_WIDTH})\n")
    return triton.jit(runpy.run_path(str(source), {"_update": _update})["adamw"])


def _launches(leaves: Sequence[jax.Array]) -> list[list[jax.Array]]:
    parts = np.array_split(range(len(leaves)), -(-len(leaves) // _MOST_LEAVES))
    return [[leaves[index] for index in part] for part in parts]


def init(params: Sequence[jax.Array]) -> Any:
    sizes = [sum(x.size for x in leaves) for leaves in _launches(params)]
    return jnp.zeros(()), [[jnp.zeros(size), jnp.zeros(size)] for size in sizes]


def step(params: Sequence[jax.Array], state: Any, grads: Sequence[jax.Array]) -> tuple[list[jax.Array], Any]:
    count, new_params, new_moments = state[0] + 1, [], []
    numbers = jnp.array([1 / (1 - 0.9**count), 1 / (1 - 0.999**count), EPS, RATE, WEIGHT_DECAY])
    for leaves, gradients, moments in zip(_launches(params), _launches(grads), state[1], strict=True):
        sizes = np.array([x.size for x in leaves])
        blocks = -(-sizes // _WIDTH)
        owners = np.repeat(np.arange(len(leaves), dtype=np.uint8), blocks)
        places = np.stack([blocks.cumsum() - blocks, sizes // 4, (sizes.cumsum() - sizes) // 4], 1).astype(np.int32)
        written = [*moments, *leaves]
        results = jax_triton.triton_call(
            *map(jnp.asarray, (owners, places, numbers)),
            *written,
            *gradients,
            kernel=_kernel(len(leaves)),
            out_shape=written,
            grid=len(owners),
            num_warps=_WARPS,
            input_output_aliases={3 + index: index for index in range(len(written))},
        )
        new_moments.append(results[:2])
        new_params += results[2:]
    return new_params, (count, new_moments)
