"""Checkpoints of other writers, as model hubs ship them: tensors by name, in one file or in the shards of an index."""

import json
from collections.abc import Callable, Collection
from pathlib import Path, PureWindowsPath
from typing import Any

from apitensor._saving import metadata
from apitensor._saving.metadata import Stored
from apitensor._saving.tensor_file import TensorFile, UnusableFile


def is_index(path: Path) -> bool:
    return path.suffix.lower() == ".json" and "index" in path.stem.lower().split(".")


def in_file(file: TensorFile) -> dict[str, Stored]:
    """Each tensor under its name, and a tied one under its other names too."""
    return _with_ties(tensors_in(file), file.metadata)


def in_shards(
    index: Path, wanted: Collection[str] | None, open_file: Callable[[Path], TensorFile]
) -> dict[str, Stored]:
    """Like `in_file`. If only some names are ``wanted``, only the shards that they need are opened."""
    shard_of, notes = _read_index(index)
    needed, names = set(shard_of.values()), set(shard_of)
    if wanted is not None:
        names = {_tied_to(name, notes, shard_of) for name in wanted}
        listed = {shard_of[name] for name in names if name in shard_of}
        # A name that the index lacks may be tied in the metadata of any shard.
        needed = listed if names <= shard_of.keys() else listed | {shard for shard in needed if shard.exists()}
    for shard in sorted(needed):
        if not shard.exists():
            raise FileNotFoundError(f"load: {index} lists the shard {shard}, which does not exist")
    files = {shard: open_file(shard) for shard in sorted(needed)}
    held = {shard: tensors_in(file) for shard, file in files.items()}
    found = {name: stored for tensors in held.values() for name, stored in tensors.items()}
    for name, shard in shard_of.items():
        if name in held.get(shard, ()):
            found[name] = held[shard][name]
        elif name in names:
            raise UnusableFile(shard, f"lacks the tensor {name!r}, which {index.name} places there")
        else:
            found.pop(name, None)  # The index decides, whatever old copy another shard holds.
    for name in notes.keys() - shard_of.keys():  # And so it does for a name that it ties to another.
        if _tied_to(name, notes, (found.keys() | shard_of.keys()) - {name}) != name:
            found.pop(name, None)
    for file in files.values():
        notes = file.metadata | notes
    return _with_ties(found, notes)


def tensors_in(file: TensorFile) -> dict[str, Stored]:
    own = metadata.decode(file, partial=True)  # `save` may have written a shard.
    checksums = {stored.tensor: stored.checksum for stored in own[0].values()} if own else {}
    return {
        name: Stored(name, tensor.dtype, tensor.shape, file=file, checksum=checksums.get(name))
        for name, tensor in file.tensors.items()
    }


def _tied_to(name: str, notes: dict[str, Any], tensors: Collection[str]) -> str:
    """The tensor that ``name`` stands for. Writers store tied weights once, and note ``{other name: stored name}``."""
    target = notes.get(name)
    return (
        target if name not in tensors and name != "format" and isinstance(target, str) and target in tensors else name
    )


def _with_ties(tensors: dict[str, Stored], notes: dict[str, Any]) -> dict[str, Stored]:
    targets = {name: _tied_to(name, notes, tensors) for name in sorted({*tensors, *notes})}
    return {name: tensors[target] for name, target in targets.items() if target in tensors}


def _read_index(index: Path) -> tuple[dict[str, Path], dict[str, Any]]:
    """The shard of each tensor, and the index's metadata."""
    try:
        contents = json.loads(index.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UnusableFile(index, f"is not valid JSON ({error})") from None
    weight_map = contents.get("weight_map") if isinstance(contents, dict) else None
    if not isinstance(weight_map, dict):
        raise UnusableFile(index, "has no 'weight_map'; an index must map each tensor's name to the name of its shard")
    for name, shard in weight_map.items():
        if not _stays_in_folder(shard):
            raise UnusableFile(index, f"places {name!r} in {shard!r}; a shard must be a file in the index's folder")
    notes = contents.get("metadata")
    return {name: index.parent / shard for name, shard in weight_map.items()}, notes if isinstance(notes, dict) else {}


def _stays_in_folder(shard: Any) -> bool:
    """By the name alone, since a hub's cache keeps every shard as a link into another folder."""
    if not isinstance(shard, str):
        return False
    path = PureWindowsPath(shard)  # which knows the separators and roots of every system
    return bool(path.parts) and not path.anchor and ".." not in path.parts
