"""A safetensors file of named NumPy arrays: written atomically, and read with errors that name the cause."""

import contextlib
import functools
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

_NAMES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
DTYPE_NAMES = frozenset(_NAMES.values())


class UnusableFile(ValueError):
    """What is wrong with a file, as the rest of a sentence that starts with its name."""


def write(path: Path, tensors: Mapping[str, np.ndarray], metadata: dict[str, str]) -> None:
    """Replace the file at ``path`` in one step, once the new one is whole on the disk."""
    target = path.resolve()  # A link stays a link.
    if not target.parent.is_dir():
        raise FileNotFoundError(f"save: {path} cannot be written, since the directory {target.parent} does not exist")
    if target.exists() and not target.is_file():
        raise OSError(f"save: {path} exists and is no regular file; path must name a file")
    row_major = {name: np.asarray(x, order="C") for name, x in tensors.items()}  # The library ignores strides.
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=target.parent) as scratch:
        draft, ordinary = Path(scratch, "draft"), Path(scratch, "ordinary")
        try:
            safetensors.numpy.save_file(row_major, draft, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(f"save: {path} could not be written, and is left as it was: {error}") from None
        _sync(draft)
        ordinary.touch()  # The library's files are private to their owner, whatever the umask.
        shutil.copymode(target if target.exists() else ordinary, draft)
        draft.replace(target)
    if os.name == "posix":
        _sync(target.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class TensorFile:
    """An open file. Only `read` touches a tensor's data."""

    def __init__(self, path: Path, handle: Any) -> None:
        self._path, self._handle = path, handle
        self.names: frozenset[str] = frozenset(handle.keys())
        self.metadata: dict[str, str] = handle.metadata() or {}

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._handle.get_slice(name).get_shape())

    def dtype(self, name: str) -> str:
        code = self._handle.get_slice(name).get_dtype()
        if code not in _NAMES:
            raise UnusableFile(f"holds {name!r} as {code}; only {', '.join(_NAMES)} can be loaded")
        return _NAMES[code]

    def read(self, name: str) -> np.ndarray:
        """The elements, in memory of their own."""
        if (dtype := self.dtype(name)).startswith("float8"):  # The library's NumPy reader lacks these.
            return np.frombuffer(self._raw[name]["data"], jnp.dtype(dtype)).reshape(self.shape(name))
        return self._handle.get_tensor(name)

    @functools.cached_property
    def _raw(self) -> dict[str, Any]:
        return dict(safetensors.deserialize(self._path.read_bytes()))


@contextlib.contextmanager
def opened(path: Path) -> Iterator[TensorFile]:
    with path.open("rb") as stream:
        start = stream.read(9)  # The length of the header, and its first character.
    try:
        handle = safetensors.safe_open(path, framework="numpy")
    except safetensors.SafetensorError as error:
        if start[8:] in (b"{", b""):
            raise UnusableFile(f"is cut off or damaged, at {path.stat().st_size} bytes ({error})") from None
        raise UnusableFile(f"is not a safetensors file: it starts with {start!r}") from None
    with handle:
        yield TensorFile(path, handle)
