"""The elements of a window of a rare size, copied by NumPy, since XLA would compile a program for each size."""

import jax
import numpy as np

from apitensor._array.eager.size_buckets import SizeHistory
from apitensor._array.execution import is_on_one_device, placed_like
from apitensor._array.host_memory import snapshot, strided
from apitensor._array.indexing.strides import address
from apitensor._array.indexing.views import View
from apitensor._array.ownership import inspecting, peek_buffer

_history = SizeHistory(first=3, calls=256, most=1024)


def copied_if_rare(view: View) -> jax.Array | None:
    """In eager code. None if a program should read the view."""
    value = peek_buffer(view.base)
    if not (view.layers and view.size < view.base.size) or view.part:
        return None
    if not is_on_one_device(value) or isinstance(sharding := value.sharding, jax.NamedSharding):
        return None
    # A CPU's array is in host memory already. One on any other device must be transferred whole.
    moved = view.size if next(iter(sharding.device_set)).platform == "cpu" else view.base.size
    if not _history.is_rare(len(view.shape), (value.shape, view.shape), moved * view.dtype.itemsize):
        return None
    if not view.size:
        return placed_like(np.zeros(view.shape, view.dtype), value)
    if (place := address(view.layers)) is None:
        return None
    return inspecting(view.base, lambda value: _copied(value, view, *place))


def _copied(value: jax.Array, view: View, offset: int, strides: list[int]) -> jax.Array | None:
    if value.is_deleted():
        return None  # The program gives the error.
    return placed_like(snapshot(strided(np.asarray(value), view.shape, offset, strides)), value)
