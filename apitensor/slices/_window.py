"""Windows of arrays that have no views of their own."""

import dataclasses
from typing import Any

import jax
import numpy as np

from apitensor._array.array import Array
from apitensor._array.boundary import ArrayLike
from apitensor._array.dtypes import DType
from apitensor._array.indexing import keys
from apitensor._array.indexing.access import taken
from apitensor._array.indexing.views import View


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Window:
    """An array and an index, made by ``view(array)[index]``. It copies nothing, and reads the array when it is used."""

    _array: Any
    _view: View

    @property
    def shape(self) -> tuple[int, ...]:
        return self._view.shape

    @property
    def dtype(self) -> DType:
        return self._array.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __repr__(self) -> str:
        return f"Window(shape={self.shape}, dtype={self.dtype}, of an array of shape {self._array.shape})"


@dataclasses.dataclass(frozen=True, eq=False)
class Indexer:
    """What `view` gives: index it for a `Window`."""

    _array: Any
    __iter__ = None  # or Python would iterate by indexing

    def __getitem__(self, index: Any) -> Window:
        entries = keys.as_entries(index)
        for entry in filter(keys.picks, entries):
            raise IndexError(
                f"view: the index holds {keys.describe(entry)}; it takes integers, slices, span, ... and None"
            )
        return Window(self._array, taken(self._array, keys.parse(entries, self._array.shape).layer))


def view(array: ArrayLike, /) -> Indexer:
    """Index the result to get a `Window` of ``array``, with integers, slices, `span`, ``...`` and ``None``.

    It is for JAX and NumPy arrays. An `Array` needs none, since indexing it gives a view.

    >>> view(np.zeros((4, 6)))[1:3, None, ::-2].shape
    (2, 1, 3)
    """
    if not isinstance(array, Array | jax.Array | np.ndarray | np.generic):
        raise TypeError(f"view: array is of type {type(array).__name__}; it must be an apitensor, JAX or NumPy array")
    return Indexer(array)
