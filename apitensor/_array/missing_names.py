"""What to use for the names that people bring from NumPy, JAX and PyTorch."""

import importlib
import inspect
from types import ModuleType
from typing import NoReturn

import jax.numpy as jnp

from apitensor._array.methods import namespace

_IN_NAMESPACE = {
    **dict.fromkeys(("float", "float_", "half"), "xp.float32, xp.float64 or xp.float16"),
    **dict.fromkeys(("int", "intp", "long"), "xp.int32 or xp.int64"),
    **dict.fromkeys(("complex", "complex_", "cfloat"), "xp.complex64 or xp.complex128"),
    **dict.fromkeys(("tensor", "asanyarray"), "xp.asarray"),
    **dict.fromkeys(("ascontiguousarray", "asfortranarray"), "xp.asarray(x, order=...)"),
    **dict.fromkeys(("get_printoptions", "set_printoptions"), "a block under `with xp.printoptions(...)`"),
    **dict.fromkeys(("savez", "savez_compressed"), "xp.save(path, {name: array}), which xp.load reads"),
    "Tensor": "xp.Array",
    "cat": "xp.concat",
    "frompyfunc": "xp.vectorize, since no array here holds Python objects",
    "putmask": "xp.copyto(x, values, where=mask)",
    "random": "jax.random, and xp.asarray on its result",
    "topk": "xp.top_k",
}
_ON_ARRAY = {
    **dict.fromkeys(("fill_", "zero_"), "x.fill(value)"),
    **dict.fromkeys(("at", "itemset"), "x[index] = value"),
    **dict.fromkeys(("clone", "contiguous"), "x.copy()"),
    **dict.fromkeys(("to", "cpu", "cuda"), "x.to_device(device) or x.astype(dtype)"),
    **dict.fromkeys(("float", "double", "half", "int", "long"), "x.astype(dtype)"),
    **dict.fromkeys(("numpy", "get"), "np.asarray(x)"),
    "detach": "jax.lax.stop_gradient(x)",
    "dim": "x.ndim",
    "numel": "x.size",
    "permute": "x.transpose(axes)",
    "resize": "x = xp.resize(x, shape), since an array keeps its shape",
    "sharding": "x.device",
    "tofile": "xp.save(path, x), or np.asarray(x).tofile",
    "unsqueeze": "xp.expand_dims(x, axis)",
}


def _remedy(name: str) -> str | None:
    if name in namespace.module.__all__:
        return f"xp.{name}(x)" if inspect.isroutine(getattr(namespace, name)) else None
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
