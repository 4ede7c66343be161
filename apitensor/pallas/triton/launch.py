"""Launching a kernel, and the one way that kernels touch memory."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.sharding import ManualAxisType

from apitensor._compat import HAS_TRITON, triton
from apitensor.pallas.arithmetic import Index


@dataclasses.dataclass(frozen=True)
class Buffer:
    """A whole array in GPU memory, addressed by one integer or integer array per axis."""

    ref: Any
    interpret: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return self.ref.shape

    @property
    def dtype(self) -> jnp.dtype:
        return self.ref.dtype

    def load(self, *index: Index, mask: jax.Array | None = None, other: float = 0) -> jax.Array:
        view = self.ref.at[_as_arrays(index)]
        if mask is None:
            return view[...] if self.interpret else triton().load(view)
        mask, fill = jnp.broadcast_to(mask, view.shape), jnp.asarray(other, self.dtype)
        return jnp.where(mask, view[...], fill) if self.interpret else triton().load(view, mask=mask, other=fill)

    def store(self, *index: Index, value: jax.Array, mask: jax.Array | None = None) -> None:
        shape = jnp.broadcast_shapes(*map(jnp.shape, index))
        mask = None if mask is None else jnp.broadcast_to(mask, shape)
        at, value = _as_arrays(index), jnp.broadcast_to(value, shape).astype(self.dtype)
        if not self.interpret:
            triton().store(self.ref.at[at], value, mask=mask)
        elif mask is None:
            self.ref[at] = value
        elif shape:  # The interpreter drops the elements that are sent past the end.
            self.ref[jnp.where(mask, at[0], self.shape[0]), *at[1:]] = value
        else:
            self.ref[at] = jnp.where(mask, value, self.ref[at])


def _as_arrays(index: Sequence[Index]) -> tuple[jax.Array, ...]:
    return tuple(jnp.asarray(x, jnp.int32) if isinstance(x, int) else x for x in index)


def launch(
    name: str,
    kernel: Callable[..., None],
    operands: Sequence[Any],
    results: Any,
    *,
    blocks: int,
    interpret: bool,
    warps: int = 4,
    stages: int = 1,
    aliases: dict[int, int] | None = None,
    by_address: int = 0,
) -> Any:
    """Run ``kernel(*operands, *results)`` on `Buffer`s in each of ``blocks`` blocks. Operands may be pytrees.

    The first ``by_address`` operands are flat arrays that only `addresses.load_among` reads.
    """
    # An empty array has no address. Whatever a kernel does with its stand-in is masked off.
    operands = jax.tree.map(lambda x: x if x.size else jnp.zeros([n or 1 for n in x.shape], x.dtype), tuple(operands))

    def body(*refs: Any) -> None:
        kernel(*jax.tree.map(lambda ref: Buffer(ref, interpret), refs))

    first_element = pl.BlockSpec((1,), lambda _: (0,))  # Inline assembly takes operands of one shape.
    specs = jax.tree.map(lambda _: first_element, operands[:by_address])
    specs += jax.tree.map(lambda _: pl.no_block_spec, operands[by_address:])
    stages = stages if has_large_shared_memory() else min(stages, 2)
    return pl.pallas_call(
        body,
        out_shape=jax.tree.map(lambda x: x.update(manual_axis_type=ManualAxisType()), results),  # as shard_map demands
        grid=(blocks,),
        in_specs=specs,
        name=f"apitensor_{name}",
        interpret=interpret,
        input_output_aliases=aliases or {},
        compiler_params=None if interpret else triton().CompilerParams(num_warps=warps, num_stages=stages),
    )(*operands)


def has_large_shared_memory() -> bool:
    """Whether a block may use 160 KB, as on data-centre cards. The others allow 99 KB."""
    try:
        return not HAS_TRITON or triton().get_gpu_info().compute_capability in (80, 87, 90, 100, 103, 110)
    except ValueError:  # no card, so this is the interpreter
        return True


def lanes(count: int) -> jax.Array:
    return lax.iota(jnp.int32, count)
