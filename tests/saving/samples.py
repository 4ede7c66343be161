"""Arrays of every dtype, and exact comparison of trees."""

import math

import jax
import jax.numpy as jnp
import numpy as np

DTYPES = [
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("bfloat16", "float16", "float32", "float64", "complex64", "complex128"),
]


def random_bits(dtype, shape):
    """Any bit pattern, so subnormal numbers and NaNs with payloads too."""
    dtype, random = jnp.dtype(dtype), np.random.default_rng(0)
    data = random.integers(2 if dtype.kind == "b" else 256, size=math.prod(shape) * dtype.itemsize, dtype=np.uint8)
    return data.view(dtype).reshape(shape)


def bits(leaf):
    if not hasattr(leaf, "dtype"):
        return type(leaf), repr(leaf)
    data = jax.random.key_data(leaf) if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) else leaf
    return type(leaf), leaf.dtype, leaf.shape, getattr(leaf, "weak_type", None), np.asarray(data).tobytes()


def assert_identical(actual, expected):
    """The same containers, the same kinds of leaves and the same bits."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, leaf), wanted in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True):
        assert bits(leaf) == bits(wanted), jax.tree_util.keystr(path)
