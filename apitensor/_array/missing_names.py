"""What to use for the names that people bring from NumPy, JAX and PyTorch."""

import importlib
import inspect
from types import ModuleType
from typing import NoReturn

import jax.numpy as jnp

from apitensor._array.operators import namespace

_IN_NAMESPACE = {
    **dict.fromkeys(("float", "float_", "double", "single", "half"), "xp.float32, xp.float64 or xp.float16"),
    **dict.fromkeys(("int", "int_", "intp", "long"), "xp.int32 or xp.int64"),
    **dict.fromkeys(("complex", "complex_", "cfloat", "cdouble"), "xp.complex64 or xp.complex128"),
    **dict.fromkeys(("floating", "integer", "issubdtype"), "xp.isdtype(dtype, kind)"),
    **dict.fromkeys(("ndarray", "Tensor"), "xp.Array"),
    **dict.fromkeys(("tensor", "asanyarray", "ascontiguousarray"), "xp.asarray"),
    **dict.fromkeys(("cat", "append", "hstack", "vstack"), "xp.concat or xp.stack"),
    **dict.fromkeys(("shape", "ndim", "size", "dtype"), "the array's attribute of that name"),
    **{f"arc{name}": f"xp.a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    **{name: f"xp.bitwise_{name}" for name in ("invert", "left_shift", "right_shift")},
    "absolute": "xp.abs",
    "amax": "xp.max",
    "amin": "xp.min",
    "bool_": "xp.bool",
    "conjugate": "xp.conj",
    "copy": "x.copy()",
    "identity": "xp.eye",
    "mod": "xp.remainder",
    "norm": "xp.linalg.vector_norm or xp.linalg.matrix_norm",
    "power": "xp.pow",
    "random": "jax.random, and xp.asarray on its result",
    "swapaxes": "xp.moveaxis or x.mT",
    "topk": "xp.top_k",
    "unique": "xp.unique_values, xp.unique_counts or xp.unique_all",
}
_ON_ARRAY = {
    **dict.fromkeys(("fill", "fill_", "zero_"), "x[...] = value"),
    **dict.fromkeys(("at", "put", "itemset"), "x[index] = value"),
    **dict.fromkeys(("clone", "contiguous"), "x.copy()"),
    **dict.fromkeys(("to", "cpu", "cuda"), "x.to_device(device) or x.astype(dtype)"),
    **dict.fromkeys(("float", "double", "half", "int", "long"), "x.astype(dtype)"),
    **dict.fromkeys(("numpy", "get"), "np.asarray(x)"),
    "detach": "jax.lax.stop_gradient(x)",
    "dim": "x.ndim",
    "flat": "xp.reshape(x, (-1,))",
    "itemsize": "x.dtype.itemsize",
    "numel": "x.size",
    "permute": "x.transpose(axes)",
    "sharding": "x.device",
    "sort": "x[...] = xp.sort(x)",
    "tobytes": "bytes(x)",
    "unsqueeze": "xp.expand_dims(x, axis)",
}


def _remedy(name: str) -> str | None:
    if name in namespace.module.__all__:
        return f"xp.{name}(x)" if inspect.isfunction(getattr(namespace, name)) else None
    if name in namespace.linalg.__all__:
        return f"xp.linalg.{name}"
    return _IN_NAMESPACE.get(name)


def missing_from_namespace(name: str) -> ModuleType:
    """The namespace's `__getattr__`. A family is imported when it is first used, since that takes a while."""
    if name in ("nn", "optim", "ragged", "slices"):
        return importlib.import_module(f"apitensor.{name}")
    remedy = None
    if not name.startswith("_"):
        remedy = _remedy(name) or (f"jax.numpy.{name}, and xp.asarray on its result" if name in vars(jnp) else None)
    raise AttributeError(f"module 'apitensor' has no attribute {name!r}" + (f"; use {remedy}" if remedy else ""))


def missing_from_array(_: object, name: str) -> NoReturn:
    """The `__getattr__` of `Array`."""
    remedy = None if name.startswith("_") else _ON_ARRAY.get(name) or _remedy(name)
    raise AttributeError(f"'Array' object has no attribute {name!r}" + (f"; use {remedy}" if remedy else ""))
