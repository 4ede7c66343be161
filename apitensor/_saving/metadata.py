"""The metadata of apitensor's own files. docs/saving.md defines it, and every release must read every version."""

import contextlib
import json
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from apitensor._saving import leaves, outline
from apitensor._saving.tensor_file import TensorFile, UnusableFile
from apitensor._stored_form import Json, TreePath

VERSION = 2
# All in one entry of the metadata: the library writes several in any order, and equal trees should give equal bytes.
_KEY = "apitensor"
_BEFORE_CHECKSUM = ',"crc32":'


class Stored(NamedTuple):
    """What a file has at one path: a tensor, or else a Python value."""

    tensor: str | None
    dtype: str = ""
    shape: tuple[int, ...] = ()
    weak: bool = False
    value: Any = None
    file: TensorFile | None = None
    checksum: int | None = None

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}" if self.tensor is not None else f"a Python {type(self.value).__name__}"


def encode(records: list[Json], tree: Json) -> dict[str, str]:
    text = json.dumps({"version": VERSION, "leaves": records, "tree": tree}, separators=(",", ":")).removesuffix("}")
    return {_KEY: f"{text}{_BEFORE_CHECKSUM}{zlib.crc32(text.encode())}}}"}


def decode(file: TensorFile, *, partial: bool) -> tuple[dict[TreePath, Stored], Json] | None:
    """The leaves by path, and the outline of the tree. None for a file of another writer.

    With ``partial``, a leaf whose tensor has been taken out of the file is left out.
    """
    if _KEY not in file.metadata:
        if any(str(text).startswith(f'{{"version":{VERSION},"leaves":') for text in file.metadata.values()):
            raise UnusableFile(file.path, f"has damaged {_KEY!r} metadata (it is under another key)")
        return None
    with _parsing(file):
        contents = json.loads(text := file.metadata[_KEY])
        if (version := contents["version"]) not in range(1, VERSION + 1):
            problem = f"has format version {version!r}; this release reads 1 to {VERSION}, so upgrade apitensor"
            raise UnusableFile(file.path, problem)
        if version > 1 and contents["crc32"] != zlib.crc32(text.rpartition(_BEFORE_CHECKSUM)[0].encode()):
            raise ValueError("it does not match its checksum")
        records = [x for x in contents["leaves"] if not partial or "tensor" not in x or x["tensor"] in file.tensors]
        return {outline.as_tuples(x["path"]): _stored(file, x) for x in records}, contents["tree"]


def stand_ins(file: TensorFile, tree: Json) -> Any:
    """A ``like`` for the tree that was saved."""
    with _parsing(file):
        return outline.build(tree)


@contextlib.contextmanager
def _parsing(file: TensorFile) -> Iterator[None]:
    try:
        yield
    except UnusableFile:
        raise
    except outline.UnknownContainer as unknown:
        problem = f"holds a container of type '{unknown}', which this release lacks; upgrade apitensor, or give like"
        raise UnusableFile(file.path, problem) from None
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise UnusableFile(file.path, f"has damaged {_KEY!r} metadata ({type(error).__name__}: {error})") from error


def _stored(file: TensorFile, record: Json) -> Stored:
    if "python" in record:
        return Stored(None, value=leaves.VALUES[record["python"]](record["text"]))
    name, dtype = record["tensor"], record["dtype"]
    if name not in file.tensors:
        raise UnusableFile(file.path, f"lacks the tensor {name!r}, which its metadata lists")
    held, shape, *_ = file.tensors[name]
    element, last_axis = leaves.stored_as(dtype)
    rank = len(shape) - len(last_axis)
    if held != element or shape[rank:] != last_axis:
        raise UnusableFile(file.path, f"holds {name!r} as {held}{list(shape)}, but its metadata says {dtype}")
    return Stored(name, dtype, shape[:rank], record.get("weak", False), file=file, checksum=record.get("crc32"))
