"""`save` and `load`. They import the code that does the work when called, which keeps ``import apitensor`` light."""

import os
from pathlib import Path
from typing import Any

from apitensor._array.arguments.checks import check_choice


def save(path: str | os.PathLike[str], tree: Any) -> None:
    """Write an array, or a pytree of arrays, Python numbers and strings, to a safetensors file.

    The file is replaced in one step, so a save that fails or is killed leaves the old one whole.

    >>> save("model.safetensors", {"w": xp.eye(2), "step": 7})
    >>> load("model.safetensors")["step"]
    7
    """
    from apitensor._saving import tree_file

    tree_file.write(_as_path("save", path), tree)


def load(path: str | os.PathLike[str], *, like: Any = None, partial: bool = False, cast: bool = False) -> Any:
    """Read what `save` wrote, bit for bit. A safetensors file from another writer gives a dict of `Array`.

    ``path`` may also be the ``*.safetensors.index.json`` of a checkpoint in several files.

    With ``like``, the result has its containers, its kinds of array and its devices or shardings, and the file must
    have its paths, shapes and dtypes. Without, a container of a class other than Python's or apitensor's comes back as
    a dict, since loading never runs code that a file names. With ``partial``, the file may hold more than ``like``,
    and the rest is never read. With ``cast``, floats are rounded to the dtypes of ``like``, whose range must hold them.
    A key that was an enum comes back as its name or, if it was also a string or a number, as that.

    >>> save("pair.safetensors", [xp.ones(2), xp.zeros(1)])
    >>> first, second = load("pair.safetensors", like=(xp.empty(2), xp.empty(1)))
    >>> first.tolist()
    [1.0, 1.0]
    """
    from apitensor._saving import tree_file

    check_choice("load", "partial", partial, (False, True))
    if partial and like is None:
        raise ValueError("load: partial is True, but like is None; like must name the part to load")
    check_choice("load", "cast", cast, (False, True))
    if cast and like is None:
        raise ValueError("load: cast is True, but like is None; like must give the dtypes to convert to")
    return tree_file.read(_as_path("load", path), like, partial, cast)


def _as_path(function: str, path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{function}: path is of type {type(path).__name__}; it must be a string or a pathlib.Path")
    return Path(path)
