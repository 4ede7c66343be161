"""NumPy's array manipulation routines."""

from collections.abc import Sequence
from typing import Literal

from apitensor._array.arguments.checks import (
    check_choice,
)
from apitensor._array.arguments.intake import peek_array
from apitensor._array.boundary import ArrayLike
from apitensor._array.dtypes import (
    DTypeLike,
    as_dtype,
    check_same_kind,
)
from apitensor._array.indexing.strides import is_contiguous
from apitensor._numpy.lists import listed_as_array
from apitensor._standard.data_types import astype
from apitensor._standard.manipulation import as_view, concat, permute_dims, reshape


def concatenate(
    arrays: Sequence[ArrayLike] | ArrayLike, /, axis: int | None = 0, *, dtype: DTypeLike | None = None
) -> ArrayLike:
    """`concat`, after converting each array to `dtype` if there is one."""
    parts = list(map(listed_as_array, arrays))
    if dtype is not None:
        dtype = as_dtype("concatenate", dtype)
        for part in parts:
            check_same_kind("concatenate", peek_array("concatenate", part).dtype, dtype)
        parts = [astype(part, dtype, copy=False) for part in parts]
    return concat(parts, axis=axis)


def transpose(a: ArrayLike, axes: Sequence[int] | None = None) -> ArrayLike:
    """A view of `a` with its axes in the order `axes`, by default reversed."""
    a = listed_as_array(a)
    return permute_dims(a, tuple(range(peek_array("transpose", a).ndim)[::-1]) if axes is None else axes)  # type: ignore[arg-type]


def ravel(a: ArrayLike, order: Literal["C", "F"] = "C") -> ArrayLike:
    """The elements along one axis, row by row or for ``"F"`` column by column: a view if they lie so with no gaps."""
    check_choice("ravel", "order", order, ("C", "F"))
    a = transpose(a) if order == "F" else listed_as_array(a)
    return reshape(a, (-1,), copy=None if is_contiguous(as_view("ravel", a)) else True)
