"""Sequences as people keep them: Python's lists, and the arrays of any library."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from apitensor._array.arguments.checks import check_ndim
from apitensor._array.array import Array
from apitensor._array.boundary import unwrap
from apitensor._array.dtypes import INTEGER, SCALAR_RANKS, default_dtype, rank_of
from apitensor._standard.conversion import asarray, integer_dtype
from apitensor._standard.dlpack import from_dlpack


def as_array(function: str, argument: str, sequence: Any, *, narrow: bool = True) -> Any:
    """A NumPy or JAX array, which may share its memory. With ``narrow``, Python's numbers get the default dtypes."""
    if isinstance(sequence, np.ndarray | Array | jax.Array):
        rows = unwrap(sequence)
    elif hasattr(sequence, "__dlpack__"):
        rows = _from_dlpack(sequence)
    elif type(sequence) in SCALAR_RANKS or isinstance(sequence, str):
        raise TypeError(
            f"{function}: {argument} is of type {type(sequence).__name__}; it must be an array or a list of numbers"
        )
    else:
        try:
            rows = np.asarray(memoryview(sequence) if isinstance(sequence, bytes) else sequence)
        except jax.errors.TracerArrayConversionError:
            return unwrap(asarray(sequence))
        except ValueError:
            raise ValueError(f"{function}: the rows of {argument} differ in shape; all must have one shape") from None
    if (
        rows.dtype.kind not in "biufc"
        and not isinstance(rows, jax.Array)
        and not jnp.issubdtype(rows.dtype, jnp.number)
    ):
        raise TypeError(f"{function}: {argument} has dtype {rows.dtype}; it must hold only booleans or numbers")
    check_ndim(function, argument, rows.shape, 1)
    return _narrowed(function, rows) if narrow and _holds_python_numbers(sequence) else rows


def _from_dlpack(sequence: Any) -> Any:
    try:
        return np.from_dlpack(sequence)
    except (BufferError, RuntimeError):  # It is on a GPU, or of a dtype that NumPy lacks.
        return unwrap(from_dlpack(sequence))


def _holds_python_numbers(nested: Any) -> bool:
    while isinstance(nested, list | tuple | range):
        nested = nested[0] if nested else 0.0
    return type(nested) in (bool, int, float, complex)


def _narrowed(function: str, rows: np.ndarray) -> np.ndarray:
    if (rank := rank_of(rows.dtype)) == INTEGER:
        return rows.astype(integer_dtype(function, int(rows.min(initial=0)), int(rows.max(initial=0))))
    return rows.astype(default_dtype(rank))


def as_parts(function: str, labels: Sequence[str], sequences: Sequence[Any], *, narrow: bool = True) -> list[Any]:
    """Arrays that hold the rows of all the sequences in turn."""
    if all(type(sequence) is list for sequence in sequences):
        # One conversion is much faster than many. If it fails, those below name the sequence.
        with contextlib.suppress(TypeError, ValueError):
            return [as_array(function, "", list(itertools.chain.from_iterable(sequences)), narrow=narrow)]
    parts = [as_array(function, *each, narrow=narrow) for each in zip(labels, sequences, strict=True)]
    return with_rows_alike(function, labels, parts)


def check_rows_alike(function: str, labelled: Sequence[tuple[str, Any]]) -> None:
    for label, part in labelled:
        if part.shape[1:] != labelled[0][1].shape[1:]:
            raise ValueError(
                f"{function}: {label} has rows of shape {part.shape[1:]} and {labelled[0][0]} of "
                f"{labelled[0][1].shape[1:]}; all rows must have one shape"
            )


def with_rows_alike(function: str, labels: Sequence[str], parts: Sequence[Any]) -> list[Any]:
    """An empty list has no rows to show their shape, so it takes that of the others."""
    shaped = [(label, part) for label, part in zip(labels, parts, strict=True) if part.shape != (0,)]
    check_rows_alike(function, shaped)
    return [part for _, part in shaped] or list(parts)
