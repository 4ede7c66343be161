"""Loading from one of many arrays, which a block chooses as it runs.

Pallas needs a branch with a load of its own for each array, and Triton's time to compile grows with the square of their
number. Here one jump picks the array's address from the kernel's arguments, and one load serves them all. It takes
single elements, which the L1 cache joins. The interpreter has no addresses, and under vmap they are the first member's.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from apitensor.pallas.triton.instructions import assemble
from apitensor.pallas.triton.launch import Buffer


def load_among(buffers: Sequence[Buffer], chosen: jax.Array, index: jax.Array, mask: jax.Array) -> jax.Array:
    """``buffers[chosen].load(index, mask=mask)``, for flat arrays of one dtype that `launch` gave ``by_address``."""
    dtype, places = buffers[0].dtype, range(len(buffers))
    pick = (
        f"{{ arrays: .branchtargets {', '.join(f'array{i}' for i in places)}; brx.idx.uni $1, arrays; "
        f"{' '.join(f'array{i}: mov.u64 $0, ${i + 2}; bra.uni done;' for i in places)} done: }}"
    )
    bits = 8 * dtype.itemsize
    load = f"{{ .reg .pred on; setp.ne.u32 on, $2, 0; mov.b{bits} $0, 0; @on ld.global.b{bits} $0, [$1]; }}"
    with jax.enable_x64(True):
        operands = [jnp.full((1,), chosen), *(buffer.ref for buffer in buffers)]
        start = assemble(pick, ["=l", "r"] + ["l"] * len(buffers), operands, jnp.int64)
        operands = [start + index.astype(jnp.int64) * dtype.itemsize, mask.astype(jnp.int32)]
        return assemble(load, [{16: "=&h", 32: "=&r"}[bits], "l", "r"], operands, dtype)
