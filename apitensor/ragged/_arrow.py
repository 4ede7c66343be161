"""Between Arrow's list columns and NumPy's values and lengths. pyarrow is imported only here, and only when needed."""

from collections.abc import Iterator
from typing import Any

import numpy as np


def is_column(x: Any) -> bool:
    return hasattr(x, "__arrow_c_array__") or hasattr(x, "__arrow_c_stream__")


def chunks(function: str, column: Any) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The values and the lengths of each chunk, of which there is at least one. The values may be views."""
    if not is_column(column):
        raise TypeError(
            f"{function}: column is of type {type(column).__name__}; it must be an Arrow array of lists, such as "
            "table['tokens'], or dataset.with_format('arrow')['tokens']"
        )
    import pyarrow as pa

    if not isinstance(column, pa.ChunkedArray):
        column = pa.chunked_array(column if hasattr(column, "__arrow_c_stream__") else [pa.array(column)])
    first = 0
    for chunk in column.chunks or [pa.array([], column.type)]:
        yield _unpacked(function, chunk, first)
        first += len(chunk)


def _unpacked(function: str, chunk: Any, first: int) -> tuple[np.ndarray, np.ndarray]:
    """``first`` is the chunk's first row in the column."""
    import pyarrow as pa

    levels: list[np.ndarray] = []  # the lengths of the lists, from the outermost in
    row_shape: list[int] = []

    def row_of(element: Any) -> int:
        for lengths in reversed(levels):
            element = int(np.cumsum(lengths).searchsorted(element, side="right"))
        return first + element

    array, is_number = chunk, (pa.types.is_boolean, pa.types.is_integer, pa.types.is_floating)
    while True:
        array = getattr(array, "storage", array)  # of an extension type
        if array.null_count:
            row = row_of(array.is_null().index(True).as_py())
            raise ValueError(
                f"{function}: row {row} {'holds a' if levels else 'is'} null; fill or drop the nulls first"
            )
        if not hasattr(array, "value_lengths") or pa.types.is_map(array.type):
            break
        lengths = array.value_lengths().to_numpy()
        if levels:
            row_shape.append(int(lengths[0]) if len(lengths) else getattr(array.type, "list_size", 0))
            if (other := np.flatnonzero(lengths != row_shape[-1])).size:
                raise ValueError(
                    f"{function}: row {row_of(other[0])} holds a list of {lengths[other[0]]}, and row {row_of(0)} one "
                    f"of {row_shape[-1]}; only the outermost lists may differ in length"
                )
        levels.append(lengths)
        array = array.flatten()
    if not levels or not (pa.types.is_null(array.type) or any(test(array.type) for test in is_number)):
        raise TypeError(f"{function}: column has type {chunk.type}; it must hold lists of booleans or numbers")
    values = np.zeros(0, np.float32) if pa.types.is_null(array.type) else array.to_numpy(zero_copy_only=False)
    return values.reshape(levels[0].sum(), *row_shape), levels[0]


def to_column(values: np.ndarray, offsets: np.ndarray) -> Any:
    import pyarrow as pa

    if values.dtype.kind not in "biuf" or values.dtype.name.startswith("float8"):
        raise TypeError(f"to_arrow: Arrow has no type for {values.dtype}; convert it first, with astype")
    values = values[: offsets[-1]]
    array = pa.array(values.reshape(-1))
    for axis in range(values.ndim - 1, 0, -1):
        kind, count = pa.list_(array.type, values.shape[axis]), int(np.prod(values.shape[:axis]))
        array = pa.Array.from_buffers(kind, count, [None], children=[array])
    return pa.ListArray.from_arrays(pa.array(offsets), array)
