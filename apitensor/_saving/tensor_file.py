"""A safetensors file of named NumPy arrays: written atomically, and read with errors that name the cause."""

import json
import math
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import jax.numpy as jnp
import numpy as np
import safetensors

FLOAT4 = "float4_e2m1fn"  # A file has two in a byte, the first in the low bits. NumPy has one.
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
    "F4": FLOAT4,
}
DTYPE_NAMES = frozenset(_NAMES.values())
_LONGEST_HEADER = 100_000_008  # The format's limit, with the bytes that give the length.


class UnusableFile(ValueError):
    """A path, and what is wrong with that file as the rest of a sentence."""

    def __str__(self) -> str:
        return "load: {} {}".format(*self.args)


def write(path: Path, row_major: dict[str, np.ndarray], metadata: dict[str, str]) -> None:
    """Replace the file at ``path`` in one step, once the new one is whole on the disk."""
    target = path.resolve()  # A link stays a link.
    if not target.parent.is_dir():
        raise FileNotFoundError(f"save: {path} cannot be written, since the directory {target.parent} does not exist")
    if target.exists() and not target.is_file():
        raise OSError(f"save: {path} exists and is no regular file; path must name a file")
    data = {name: _bytes_of(tensor) for name, tensor in row_major.items()}  # which must outlive the pointers to it
    specifications = {name: _specification(tensor, data[name]) for name, tensor in row_major.items()}
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=target.parent) as scratch:
        draft, ordinary = Path(scratch, "draft"), Path(scratch, "ordinary")
        try:
            safetensors.serialize_file(specifications, draft, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(f"save: {path} could not be written, and is left as it was: {error}") from None
        _sync(draft)
        ordinary.touch()  # The library's files are private to their owner, whatever the umask.
        shutil.copymode(target if target.exists() else ordinary, draft)
        draft.replace(target)
    if os.name == "posix":
        _sync(target.parent)


def _specification(tensor: np.ndarray, data: np.ndarray) -> safetensors.TensorSpec:
    dtype, shape = tensor.dtype.name, tensor.shape
    if dtype == FLOAT4:
        dtype, shape = f"{FLOAT4}_x2", (*shape[:-1], shape[-1] // 2)
    return safetensors.TensorSpec(dtype=dtype, shape=shape, data_ptr=data.ctypes.data, data_len=data.nbytes)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def checksum(tensor: np.ndarray) -> int:
    return zlib.crc32(_bytes_of(tensor).data)


def _bytes_of(row_major: np.ndarray) -> np.ndarray:
    """As the file has them. But for 4 bits, they are a view."""
    data = row_major.reshape(-1).view(np.uint8)
    return data[::2] & 0xF | data[1::2] << 4 if row_major.dtype.name == FLOAT4 else data


class Tensor(NamedTuple):
    dtype: str  # NumPy's name, or the format's code if it cannot be loaded
    shape: tuple[int, ...]
    start: int  # among the bytes after the header
    end: int


class TensorFile:
    """An open file, which stays the same one if another takes its path. Only `read` touches a tensor's data.

    The library's reader will not do: it gives no float8, and its map of the file counts as a second copy in memory.
    """

    def __init__(self, path: Path, stream: BinaryIO) -> None:
        self.path, self._stream = path, stream
        self._opened_as = self._state()
        size, start = self._opened_as[0], stream.read(9)  # The length of the header, and its first character.
        if start == b"version h":
            raise UnusableFile(path, "is a Git LFS pointer, not the data; fetch that with git lfs pull")
        if start[8:] not in (b"{", b""):
            raise UnusableFile(path, f"is not a safetensors file: it starts with {start!r}")
        self._data = 8 + int.from_bytes(start[:8], "little")
        try:
            if not 8 < self._data <= min(size, _LONGEST_HEADER):
                raise ValueError(f"the header would end at byte {self._data}")
            header = json.loads(b"{" + stream.read(self._data - 9))
            self.metadata: dict[str, Any] = dict(header.pop("__metadata__", None) or {})
            self.tensors = {name: _tensor(name, **entry) for name, entry in header.items()}
            _check_packed(self.tensors.values(), size - self._data)
        except (ValueError, TypeError, RecursionError) as error:
            raise UnusableFile(path, f"is cut off or damaged, at {size} bytes ({error})") from None

    def read(self, name: str, out: np.ndarray, expected_checksum: int | None) -> None:
        """Fill ``out``, which holds the same numbers as the tensor."""
        row_major = out if out.flags.c_contiguous else np.empty(out.shape, out.dtype)
        tensor, room = self.tensors[name], row_major.reshape(-1).view(np.uint8)
        data = np.empty(tensor.end - tensor.start, np.uint8) if tensor.dtype == FLOAT4 else room
        self._stream.seek(self._data + tensor.start)
        count = self._stream.readinto(data)  # type: ignore[attr-defined]
        if count != data.nbytes or self._state() != self._opened_as:
            raise UnusableFile(self.path, "was written over while it was being read")
        if expected_checksum is not None and checksum(data) != expected_checksum:
            raise UnusableFile(self.path, f"is damaged: the data of {name!r} does not match its checksum")
        if data is not room:
            np.bitwise_and(data, 0xF, out=room[::2])
            np.right_shift(data, 4, out=room[1::2])
        if row_major is not out:
            out[...] = row_major

    def check_loadable(self, name: str) -> None:
        if (dtype := self.tensors[name].dtype) not in DTYPE_NAMES:
            raise UnusableFile(self.path, f"holds {name!r} as {dtype}; only {', '.join(_NAMES)} can be loaded")

    def _state(self) -> tuple[int, int]:
        status = os.fstat(self._stream.fileno())
        return status.st_size, status.st_mtime_ns


def _tensor(name: str, /, dtype: str, shape: list[int], data_offsets: list[int], **_: Any) -> Tensor:
    start, end = data_offsets
    if not all(type(number) is int and number >= 0 for number in (*shape, start, end)) or end < start:
        raise ValueError(f"{name!r} has the shape {shape} and the offsets {data_offsets}")
    if dtype in _NAMES and 8 * (end - start) != math.prod(shape) * _bits(_NAMES[dtype]):
        raise ValueError(f"{name!r} is {dtype}{shape}, but takes {end - start} bytes")
    return Tensor(_NAMES.get(dtype, str(dtype).upper()), tuple(shape), start, end)


def _bits(dtype: str) -> int:
    return 4 if dtype == FLOAT4 else 8 * jnp.dtype(dtype).itemsize


def _check_packed(tensors: Iterable[Tensor], size: int) -> None:
    """The format has the tensors fill the rest of the file, with no gap and no overlap."""
    position = 0
    for start, end in sorted((tensor.start, tensor.end) for tensor in tensors):
        if start != position:
            raise ValueError(f"a tensor starts at byte {start} of the data, and the one before ends at {position}")
        position = end
    if position != size:
        raise ValueError(f"the tensors take {position} bytes, and {size} follow the header")
