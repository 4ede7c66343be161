"""One leaf of a tree, on its way to a file and back: its dtype, its kind of array and its devices."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from apitensor._array.array import Array, wrap
from apitensor._array.boundary import unwrap
from apitensor._array.dtypes import WIDE
from apitensor._array.execution import put
from apitensor._array.host_memory import aligned
from apitensor._saving.tensor_file import DTYPE_NAMES, FLOAT4

# The leaves that are stored as text, and how each is read back.
VALUES: dict[str, Any] = {
    "bool": {"False": False, "True": True}.__getitem__,
    "int": int,
    "float": float,
    "complex": complex,
    "str": str,
}
PAIRS = "complex128"  # The format lacks it, so it is stored as float64 with a last axis of 2.
KEYS = "prng:"  # and the name of the generator. A key is stored as uint32 with one more axis.


def is_value(leaf: Any) -> bool:
    return type(leaf) in (bool, int, float, complex, str)


def is_array(leaf: Any) -> bool:
    return isinstance(unwrap(leaf), jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)


def kind_of(leaf: Any) -> str:
    if isinstance(leaf, np.ndarray | np.generic):
        return "numpy" if isinstance(leaf, np.ndarray) else "numpy_scalar"
    return "apitensor" if isinstance(leaf, Array) else "jax"


def dtype_name(dtype: Any) -> str:
    if not jnp.issubdtype(dtype, jax.dtypes.prng_key):
        return dtype.name
    generators = []  # JAX tells the generator of a key, but not of a dtype.
    jax.eval_shape(lambda key: generators.append(jax.random.key_impl(key)), jax.ShapeDtypeStruct((), dtype))
    return f"{KEYS}{generators[0]}"


def dtype_named(name: str) -> Any:
    if name.startswith(KEYS):
        return jax.eval_shape(lambda: jax.random.key(0, impl=name.removeprefix(KEYS))).dtype
    return jnp.dtype(name)


def stored_as(dtype: str) -> tuple[str, tuple[int, ...]]:
    """The dtype of the tensor that holds an array of ``dtype``, and the axis that it adds."""
    if dtype.startswith(KEYS):
        return "uint32", jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct((), dtype_named(dtype))).shape
    return ("float64", (2,)) if dtype == PAIRS else (dtype, ())


def stand_in(kind: str, shape: tuple[int, ...], dtype: Any) -> Any:
    """A leaf for ``like`` that takes no memory."""
    if kind in ("numpy", "numpy_scalar"):
        zero = np.zeros((), dtype)
        return np.broadcast_to(zero, shape) if kind == "numpy" else zero[()]
    struct = jax.ShapeDtypeStruct(shape, dtype)
    return {"apitensor": wrap(struct), "jax": struct}[kind]


def check_storable(name: str, leaf: Any) -> None:
    if is_value(leaf):
        return
    value = unwrap(leaf)
    if isinstance(value, Tracer):
        raise TypeError(f"save: {name} is traced; call save outside jit and the other transformations")
    if not isinstance(value, jax.Array | np.ndarray | np.generic) or isinstance(value, np.ma.MaskedArray):
        raise TypeError(
            f"save: {name} is of type {type(value).__name__}; a leaf must be an array, a Python number or a string"
        )
    if (dtype := dtype_name(value.dtype)) not in {*DTYPE_NAMES, PAIRS} and not dtype.startswith(KEYS):
        raise TypeError(
            f"save: {name} has dtype {value.dtype}; it must be bool, a number of 8 to 64 bits or a pair of them, "
            f"{FLOAT4} or a JAX random key"
        )
    if isinstance(value, jax.Array) and value.is_deleted():
        raise ValueError(f"save: {name} has been deleted or donated; save the array that took its place")
    if isinstance(value, jax.Array) and not (value.is_fully_addressable or value.is_fully_replicated):
        raise ValueError(
            f"save: {name} is sharded over several processes; gather the tree in all of them with "
            "jax.experimental.multihost_utils.process_allgather(tree, tiled=True), and save it in one"
        )


def can_cast(source: str, target: str) -> bool:
    """Whether both dtypes are real floats, or both complex."""
    return any(source.startswith(kind) and target.startswith(kind) for kind in (("float", "bfloat"), "complex"))


def exceeds(values: np.ndarray, dtype: np.dtype) -> bool:
    """Whether a finite number lies beyond the range of ``dtype``."""
    if (limit := float(jnp.finfo(dtype).max)) >= float(jnp.finfo(values.dtype).max):
        return False
    parts = (values.real, values.imag) if np.iscomplexobj(values) else (values,)
    return any(float(np.max(np.abs(part), where=np.isfinite(part), initial=0)) > limit for part in parts)


def to_host(leaf: Any) -> np.ndarray:
    """The elements of an array. The words of keys make a first axis, so that the last axes are the leaf's own."""
    value = unwrap(leaf)
    if jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        return np.moveaxis(np.asarray(jax.random.key_data(value)), -1, 0)
    return np.asarray(value, value.dtype.newbyteorder("="))


def to_tensor(host: np.ndarray, dtype: str) -> np.ndarray:
    """Row-major, since the library ignores strides."""
    if dtype == PAIRS:
        return np.asarray(host, order="C")[..., None].view(np.float64)
    return np.asarray(in_file_order(host, dtype), order="C")


def in_file_order(host: np.ndarray, dtype: str) -> np.ndarray:
    """A view whose bytes, row by row, are those of the tensor."""
    return np.moveaxis(host, 0, -1) if dtype.startswith(KEYS) else host


def zeros(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """Room for what `to_host` would give, aligned so that JAX on a CPU takes it over with no copy."""
    if dtype.startswith(KEYS):
        dtype, words = stored_as(dtype)
        shape = words + shape
    return aligned(np.zeros, shape, jnp.dtype(dtype))


def from_host(host: np.ndarray, dtype: str, weak: bool, like: Any) -> Any:
    """An array of the kind of ``like``, on its devices."""
    if isinstance(like, np.ndarray | np.generic):
        return host if isinstance(like, np.ndarray) else host[()]
    target = unwrap(like)
    sharding = getattr(target, "sharding", None)
    if isinstance(sharding, jax.NamedSharding) and isinstance(sharding.mesh, jax.sharding.AbstractMesh):
        sharding = None if sharding.mesh.empty else sharding.spec  # from `eval_shape`; the present mesh has the devices
    if isinstance(target, jax.Array) and not target.committed:
        # Committing it would keep it from joining sharded arrays in one computation.
        with jax.default_device(next(iter(target.sharding.device_set))):
            value = _upload(host, dtype, weak, None)
    else:
        value = _upload(host, dtype, weak, sharding)
    return wrap(value) if isinstance(like, Array) else value


def _upload(host: np.ndarray, dtype: str, weak: bool, sharding: Any) -> jax.Array:
    if dtype.startswith(KEYS):
        keys = jax.random.wrap_key_data(jnp.asarray(to_tensor(host, dtype)), impl=dtype.removeprefix(KEYS))
        return jax.device_put(keys, sharding)
    return put("load", _weakly_typed(host) if weak else host, sharding)


def _weakly_typed(host: np.ndarray) -> Any:
    """An array made from Python numbers promotes as they do, so a resumed run needs that to compute the same."""
    with jax.enable_x64(host.dtype in WIDE):
        return _as_weak(host) if jnp.result_type(host.dtype.type(0).item()) == host.dtype else host


@jax.jit
def _as_weak(x: jax.Array) -> jax.Array:
    # A write keeps the type of the array that it goes into. With an index it needs no temporary memory.
    return jnp.full((1, *x.shape), x.dtype.type(0).item()).at[0].set(x)[0]
