"""What a state holds for one parameter, and what it starts as."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from apitensor._array.dtypes import working_dtype
from apitensor._array.execution import execute
from apitensor._primitive.sharding import full_like, may_be_sharded
from apitensor.optim import _narrow
from apitensor.optim._state import RESIDUAL, scales_name, tree_names
from apitensor.optim._trees import TRAINABLE


class Kind(NamedTuple):
    shape: tuple[int, ...]
    dtype: jnp.dtype


@dataclasses.dataclass(frozen=True)
class Moments:
    names: tuple[str, ...]
    dtypes: Mapping[str, jnp.dtype]  # of those that were given one
    initial_values: Mapping[str, Any]  # of those that do not start at 0
    bits: int | None  # None where it is traced
    keeps_residual: bool  # for a parameter of 16 bits

    def possible_fields(self) -> list[tuple[str, ...]]:
        """The trees of a state."""
        return [tree_names(self.names, with_scales=bits == 8) for bits in (32, 8) if self.bits in (bits, None)]

    def is_narrow(self, kept: Mapping[str, Any]) -> bool:
        """By the state and not by the size, which inside `shard_map` is that of a shard."""
        return self.bits != 32 and any(x.dtype == _narrow.BYTE for x in kept.values())

    def types(self, parameter: Any, is_narrow: bool) -> dict[str, Kind]:
        shape, working = parameter.shape, working_dtype(parameter.dtype)
        types = {
            name: Kind(shape, _narrow.BYTE if is_narrow else self.dtypes.get(name, working)) for name in self.names
        }
        if working != parameter.dtype and self.keeps_residual:
            types[RESIDUAL] = Kind(shape, working)
        if is_narrow:
            types |= dict.fromkeys(map(scales_name, self.names), Kind(_narrow.scales_shape(shape), _narrow.BYTE))
        return types

    def fit(self, kept: Mapping[str, Any], parameter: Any) -> bool:
        return {name: (x.shape, x.dtype) for name, x in kept.items()} == self.types(parameter, self.is_narrow(kept))

    def parameter_of(self, kept: Mapping[str, Any], gradient: Any) -> Kind | None:
        """What a parameter of 32 bits or more must be like, as far as its moments and its gradient tell."""
        telling = [x for name, x in kept.items() if name not in self.dtypes] + [gradient] * (gradient is not None)
        dtype = next((working_dtype(x.dtype) for x in telling if x.dtype in TRAINABLE), jnp.dtype(jnp.float32))
        if kept:
            return Kind(next(iter(kept.values())).shape, dtype)
        return (
            None if gradient is None else Kind(gradient.shape, dtype if gradient.dtype in TRAINABLE else gradient.dtype)
        )

    def initial(self, parameter: jax.Array) -> dict[str, jax.Array]:
        """On the parameter's devices, and sharded as it is."""
        types = self.types(parameter, self.bits == 8 and parameter.size >= _narrow.SMALLEST_LEAF)
        if not types:
            return {}
        options = {
            "dtypes": tuple((name, kind.dtype) for name, kind in types.items() if name in (*self.names, RESIDUAL)),
            "filled": tuple(self.initial_values),
            "is_sharded": may_be_sharded(parameter),
            "dtype": max((kind.dtype for kind in types.values()), key=lambda dtype: dtype.itemsize),
        }
        return execute(_initial_moments, [parameter, *self.initial_values.values()], options)


def _initial_moments(
    parameter: jax.Array, *values: jax.Array, dtypes: Any, filled: tuple[str, ...], is_sharded: bool, dtype: jnp.dtype
) -> dict[str, jax.Array]:
    """``values`` are those of the ``filled`` moments. ``dtype`` only tells `execute` whether 64 bits are needed."""
    fill: Any = full_like if is_sharded else jnp.full_like
    initial, moments = dict(zip(filled, values, strict=True)), {}
    for name, kind in dtypes:
        value = initial.get(name, jnp.float32(0))
        if kind == _narrow.BYTE:
            scale = _narrow.scale_for(name, _narrow.magnitude(value))
            moments[scales_name(name)] = _scales(parameter, functools.partial(fill, dtype=kind), scale)
            value = _narrow.narrow(name, value, scale, dither=0.0)
        moments[name] = fill(parameter, value, kind)
    return moments


def _scales(parameter: jax.Array, fill: Any, scale: jax.Array) -> jax.Array:
    """Made from the first element of each block, so that they are sharded as the blocks are."""
    blocks = _narrow.in_blocks(parameter, parameter)
    firsts = blocks[:: _narrow.BLOCK] if parameter.size % _narrow.BLOCK else blocks[..., 0]
    shape = _narrow.scales_shape(parameter.shape)
    return fill(_narrow.reshaped(firsts, shape, parameter, _narrow.kept_axes(parameter)), scale)
