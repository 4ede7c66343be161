"""NumPy's text for an array."""

from typing import Any

import numpy as np

from apitensor._numpy.wrapping import Data


def array_str(a: Data, *args: Any, **kwargs: Any) -> str:
    """What NumPy's `str` gives for the same elements, with its options."""
    return np.array_str(np.asarray(a), *args, **kwargs)


def array_repr(arr: Data, *args: Any, **kwargs: Any) -> str:
    """What NumPy's `repr` gives for the same elements, with its options."""
    return np.array_repr(np.asarray(arr), *args, **kwargs)
